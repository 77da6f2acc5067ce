"""The flags that commands share, and the objects that they stand for."""

import argparse
from typing import Any, TypeVar

from scaffolding import workers
from scaffolding.answers.kinds import resolve
from scaffolding.apps import user_code
from scaffolding.apps.specs import CONTROLLERS, parse_controller
from scaffolding.budget import Budget
from scaffolding.context import Controller
from scaffolding.errors import ConfigError
from scaffolding.sampling import Sampling
from scaffolding.scaffold import Binding, Scaffold
from scaffolding.values import Value, check_controller
from scaffolding.worker import Worker

V = TypeVar("V", bound=Value)

DEFAULT_WORKER = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_CONTROLLER = "vote(n=8)"


def add_worker_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("models").add_argument
    add(
        "--worker",
        action="append",
        metavar="SPEC",
        help=f"a Hugging Face model id or a folder; repeat for a pool (default: {DEFAULT_WORKER})",
    )
    add("--reward", metavar="SPEC", help="a sequence classifier, or file.py:name (default: mean log-probability)")
    add("--device", help="cpu, cuda or cuda:N (default: the GPU, if there is one)")
    add("--dtype", help="float32, bfloat16 or float16 (default: chosen for the device)")


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    usual = Sampling()
    add = parser.add_argument_group("method").add_argument
    add(
        "--controller",
        metavar="SPEC",
        default=DEFAULT_CONTROLLER,
        help=f"a call of {', '.join(CONTROLLERS)}, which nest; or file.py:name (default: %(default)s)",
    )
    add("--kind", default="math", help="how answers are read and compared: math, choice or text (default: math)")
    add("--instruction", metavar="TEXT", help="appended to the question")
    add("--seed", type=int, metavar="N", help="repeats a run (default: drawn, and reported)")
    add = parser.add_argument_group("sampling and budget").add_argument
    add("--max-tokens", type=int, metavar="N", help=f"the most in one sample (default: {usual.max_tokens})")
    add("--temperature", type=float, metavar="T", help=f"0 is greedy (default: {usual.temperature})")
    add("--top-p", type=float, metavar="P", help=f"nucleus sampling (default: {usual.top_p})")
    add("--budget-tokens", type=int, metavar="N", help="the most completion tokens in a whole run")
    add("--budget-seconds", type=float, metavar="S", help="the longest that a run generates, loading aside")


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")


def controller_from(spec: str) -> Controller:
    if not user_code.names_a_file(spec):
        return parse_controller(spec)
    controller: Controller = user_code.load(spec)
    check_controller(controller)
    return controller


def run_options_from(args: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `Scaffold.run` and `Scaffold.map`."""
    try:
        (args.instruction or "").encode()
    except UnicodeError:
        raise ConfigError("--instruction is not valid UTF-8: convert it to that encoding.") from None
    return {
        "sampling": _value(Sampling, args, max_tokens="max_tokens", temperature="temperature", top_p="top_p"),
        "budget": _value(Budget, args, tokens="budget_tokens", seconds="budget_seconds"),
        "seed": args.seed,
        "kind": resolve(args.kind),
        "instruction": args.instruction,
    }


def worker_specs(args: argparse.Namespace) -> list[str]:
    return args.worker or [DEFAULT_WORKER]


def scaffold_from(args: argparse.Namespace) -> Scaffold:
    """A scaffold that has loaded nothing yet. This imports torch and asks the hub, so check all else first."""
    reward = None if args.reward is None else _reward(args.reward, args)
    generators = [_connect(spec, args) for spec in worker_specs(args)]
    for worker in generators:
        if not worker.capabilities.generate:
            raise ConfigError(f"{worker.name} cannot generate: give --worker a language model.")
    return Scaffold(generators, reward)


def _reward(spec: str, args: argparse.Namespace) -> Binding:
    if user_code.names_a_file(spec):
        reward: Binding = user_code.load(spec)
        if isinstance(reward, type) or not (callable(reward) or isinstance(reward, Worker)):
            raise ConfigError(f"The reward {spec} must be a function of a candidate, or a worker; got {reward!r:.60}")
        return reward
    worker = _connect(spec, args)
    if not worker.capabilities.score:
        raise ConfigError(f"{worker.name} cannot score: give --reward a sequence classifier, or file.py:name.")
    return worker


def _connect(spec: str, args: argparse.Namespace) -> Worker:
    placement = {name: value for name in ("device", "dtype") if (value := getattr(args, name)) is not None}
    return workers.connect(spec, **placement)


def _value(model: type[V], args: argparse.Namespace, **flags: str) -> V:
    """A `model` with each field taken from its flag, if that was given. Errors name the flag."""
    given = {field: value for field, flag in flags.items() if (value := getattr(args, flag)) is not None}
    try:
        return model(**given)
    except ConfigError as error:
        message = str(error)
        for field, flag in flags.items():
            message = message.replace(f"{model.__name__}.{field}:", f"--{flag.replace('_', '-')}:")
        raise ConfigError(message) from None
