"""Traces of scripted runs, and stored ones."""

from concurrent.futures import ThreadPoolExecutor

from scaffolding import Scaffold, Trace
from scaffolding.controllers import BeamSearch
from scaffolding.testing import ScriptedWorker

from tests.support import ROOT

SCORES = {"a": 0.9, "b": 0.2, "c": 0.8, "d": 0.1, "aa": 0.3, "ac": 0.4, "cb": 0.7, "cd": 0.6}
FIXTURES = ROOT / "tests/fixtures"


def stored_trace(name):
    return Trace.model_validate_json((FIXTURES / name).read_bytes())


def trace_of(controller, script, reward=None, prompt="Q", **options):
    def run():
        with Scaffold(script if isinstance(script, ScriptedWorker) else ScriptedWorker(script), reward) as scaffold:
            return next(scaffold.map_sync(controller, [prompt], seed=1, **options)).trace

    # The run gets its own thread, because an open browser keeps Playwright's event loop running on this one.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def search(controller=None):
    """Rounds of a, b, c, d. `a` and `c` survive the first, `cb` and `cd` the second, and the third ends with 1 to 4."""

    def step(task):
        place = task.path[-3] % 4
        return f"is {place + 1}" if task.prefix.count(";") == 2 else "abcd"[place] + ";"

    def reward(candidate):
        return SCORES.get(candidate.text.replace(";", ""), 0.5 + (candidate.answer == "3"))

    return trace_of(controller or BeamSearch(n=4, branching=2, step=";"), step, reward)


SEARCH = [
    "BeamSearch",
    "  a;",
    "    a; [pruned]",
    "    c; [pruned]",
    "  b; [pruned]",
    "  c;",
    "    b;",
    "      is 1",
    "      is 3 [winner]",
    "    d;",
    "      is 2",
    "      is 4",
    "  d; [pruned]",
]
