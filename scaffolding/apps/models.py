"""The workers that `--worker` and `--reward` name, each with the flags that apply to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from scaffolding import workers
from scaffolding.apps import user_code
from scaffolding.errors import ConfigError
from scaffolding.scaffold import Binding, Scaffold
from scaffolding.worker import Worker
from scaffolding.workers.specs import scheme_of

_APPLIES_TO = {
    "device": "a Hugging Face model id or a folder",
    "dtype": "a Hugging Face model id, a folder or trtllm:MODEL",
    "model": "a --worker that is an http(s) URL",
    "profile": "a --worker that is an http(s) URL",
    "reward_model": "a --reward that is an http(s) URL",
}


@dataclass(frozen=True)
class Models:
    generators: list[Worker]
    reward: Binding | None

    def scaffold(self) -> Scaffold:
        return Scaffold(self.generators, self.reward)

    def check(self) -> None:
        """Call this once the workers have started: a remote one knows only then what it can do."""
        for worker in self.generators:
            _check_role(worker, reward=False)
        if isinstance(self.reward, Worker):
            _check_role(self.reward, reward=True)


def connect_models(specs: Sequence[str], reward: str | None, flags: Mapping[str, Any]) -> Models:
    taken = {flag for spec in specs for flag in _options(spec, reward=False)}
    taken.update(() if reward is None else _options(reward, reward=True))
    for flag, place in _APPLIES_TO.items():
        if flags.get(flag) is not None and flag not in taken:
            raise ConfigError(f"--{flag.replace('_', '-')} applies only to {place}, and there is none here.")
    scorer = None if reward is None else _reward(reward, flags)
    return Models([_generator(spec, flags) for spec in specs], scorer)


def is_embedded(spec: str) -> bool:
    return _form(spec) == "embedded"


def _generator(spec: str, flags: Mapping[str, Any]) -> Worker:
    if _form(spec) != "file":
        return _connect(spec, flags, reward=False)
    if not isinstance(worker := user_code.load(spec), Worker):
        raise ConfigError(f"The worker {spec} must be an instance of Worker; got {worker!r:.60}")
    return worker


def _reward(spec: str, flags: Mapping[str, Any]) -> Binding:
    if _form(spec) != "file":
        return _connect(spec, flags, reward=True)
    reward: Binding = user_code.load(spec)
    if isinstance(reward, type) or not (callable(reward) or isinstance(reward, Worker)):
        raise ConfigError(f"The reward {spec} must be a function of a candidate, or a worker; got {reward!r:.60}")
    return reward


def _connect(spec: str, flags: Mapping[str, Any], *, reward: bool) -> Worker:
    names = _options(spec, reward=reward)
    options = {option: flags[flag] for flag, option in names.items() if flags.get(flag) is not None}
    worker = workers.connect(spec, reward=True, **options) if reward else workers.connect(spec, **options)
    if is_embedded(spec):  # it knows already, so spare the user the wait for its weights
        _check_role(worker, reward=reward)
    return worker


def _options(spec: str, *, reward: bool) -> dict[str, str]:
    """The flags that this worker takes, and their names in its constructor."""
    match _form(spec):
        case "embedded":
            return {"device": "device", "dtype": "dtype"}
        case "trtllm":
            return {"dtype": "dtype"}
        case "http" | "https":
            return {"reward_model": "model"} if reward else {"model": "model", "profile": "profile"}
    return {}


def _form(spec: str) -> str:
    if "://" not in spec and user_code.names_a_file(spec):
        return "file"
    return (scheme_of(spec) or "embedded").lower()


def _check_role(worker: Worker, *, reward: bool) -> None:
    if reward and not worker.capabilities.score:
        raise ConfigError(
            f"{worker.name} cannot score: give --reward a classifier, a process reward model, or file.py:name."
        )
    if not reward and not worker.capabilities.generate:
        raise ConfigError(f"{worker.name} cannot generate: give --worker a language model.")
