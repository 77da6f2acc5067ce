from tests.apps.evaluation.helpers import evaluate_fixture  # noqa: F401
