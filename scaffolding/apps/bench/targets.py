"""What a benchmark is run on, and what can be known about it beyond its times."""

import argparse
import platform
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from scaffolding import ConfigError, workers
from scaffolding.apps.terminal import say
from scaffolding.apps.worker_flags import Models, connect_models, is_embedded

if TYPE_CHECKING:
    from scaffolding.apps.bench.hf_baseline import Generate
    from scaffolding.workers.engine.engine import Engine


@dataclass(frozen=True)
class Subject:
    """Any worker, seen from outside."""

    models: Models
    name: str

    @property
    def usual_workloads(self) -> list[str]:
        return ["one", "vote", "long"]

    def engines(self) -> list["Engine"]:
        return []

    def hardware(self) -> str | None:
        return None

    def peak_memory(self) -> int | None:
        return None

    def baseline(self) -> "Generate | None":
        return None


@dataclass(frozen=True)
class Embedded(Subject):
    """One `TorchWorker`, which must be running for all but `usual_workloads`."""

    on_gpu: bool

    @property
    def usual_workloads(self) -> list[str]:
        return super().usual_workloads if self.on_gpu else ["cpu-a", "cpu-b"]

    def engines(self) -> list["Engine"]:
        from scaffolding.workers.engine.client import EngineWorker

        candidates = [*self.models.generators, self.models.reward]
        return [worker._running[1] for worker in candidates if isinstance(worker, EngineWorker)]

    def hardware(self) -> str:
        import torch

        runner = self.engines()[0].runner
        device = (
            torch.cuda.get_device_name(runner.device)
            if self.on_gpu
            else f"{torch.get_num_threads()} threads of {platform.machine()} CPU"
        )
        return f"{device}, {str(runner.dtype).removeprefix('torch.')}, torch {torch.__version__}"

    def peak_memory(self) -> int | None:
        import torch

        if self.on_gpu:
            return torch.cuda.max_memory_allocated(self.engines()[0].runner.device)
        if sys.platform != "linux":
            return None
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    def baseline(self) -> "Generate":
        from scaffolding.apps.bench.hf_baseline import Generate

        runner = self.engines()[0].runner
        return Generate(self.models.generators[0].name, runner.device, runner.dtype)


def choose(args: argparse.Namespace, *, searches: bool, scratch: Path) -> Subject:
    if args.worker and not (len(args.worker) == 1 and is_embedded(args.worker[0])):
        _refuse_engine_flags(args, "give one model id or folder")
        models = connect_models(args.worker, args.reward, vars(args))
        return Subject(models, ", ".join(worker.name for worker in models.generators))

    from scaffolding.apps.bench.random_models import random_checkpoint
    from scaffolding.workers.common.devices import parse_device, parse_dtype

    device, dtype = parse_device(args.device), parse_dtype(args.dtype)
    on_gpu = device.type == "cuda"
    if "idle" in args.compare and not on_gpu:
        raise ConfigError("--compare idle measures a GPU, and this run is on the CPU.")
    if args.worker:
        name, specs, reward = args.worker[0], args.worker, args.reward
    else:
        shape, root = args.shape or ("1.5B" if on_gpu else "135M"), args.weights_dir or scratch
        say(f"Preparing random weights of the {shape} shape")
        name, specs, reward = f"random {shape}", [str(random_checkpoint(root, shape, args.layers, device))], args.reward
        name += f" with {args.layers} layers" if args.layers else ""
        if searches and reward is None:
            reward = str(random_checkpoint(root, shape, args.layers, device, reward=True))
    models = connect_models(specs, reward, vars(args))
    if not isinstance(models.generators[0], workers.TorchWorker):  # it has fallen back to transformers
        _refuse_engine_flags(args, f"drop them, since it cannot run {name}")
        return Subject(models, name)
    if args.cache_tokens:
        sized = workers.TorchWorker(specs[0], device=device, dtype=dtype, cache_tokens=args.cache_tokens)
        models = Models([sized], models.reward)
    return Embedded(models, name, on_gpu)


def _refuse_engine_flags(args: argparse.Namespace, advice: str) -> None:
    if args.compare or args.cache_tokens:
        raise ConfigError(f"--compare and --cache-tokens need the embedded engine: {advice}.")
