"""The methods under comparison: each is a controller, with the key that its results are stored under."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from scaffolding.apps import options, user_code
from scaffolding.controllers import BestOfN, MajorityVote, Sample
from scaffolding.controllers.voting.weighted_vote import WeightedVote
from scaffolding.errors import ConfigError
from scaffolding.runtime.context import Controller

MAX_METHODS = 26  # The report labels each method with a letter.


@dataclass(frozen=True)
class Method:
    spec: str  # This is the text that the user typed.
    key: str  # The key does not depend on spacing, quoting or the order of keyword arguments.
    controller: Controller

    @property
    def independent_samples(self) -> int | None:
        """The method's `n` if it always draws that many independent samples, or None. Only then is pass@k unbiased."""
        controller: Any = self.controller
        flat = type(controller) in (MajorityVote, WeightedVote, BestOfN) and type(controller.controller) is Sample
        return controller.n if flat else None


def methods_from(specs: Sequence[str]) -> list[Method]:
    if len(specs) > MAX_METHODS:
        raise ConfigError(f"One command compares at most {MAX_METHODS} controllers, and this one has {len(specs)}.")
    methods: dict[str, Method] = {}
    for spec in specs:
        controller = options.controller_from(spec)
        key = spec if user_code.names_a_file(spec) else _normalised(spec)
        if key in methods:
            raise ConfigError(f"--controller {key} is given twice.")
        methods[key] = Method(spec, key, controller)
    return list(methods.values())


def _normalised(spec: str) -> str:
    tree = ast.parse(spec.strip(), mode="eval")
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            node.keywords.sort(key=lambda keyword: keyword.arg or "")
    return ast.unparse(tree)
