"""`--compare adapters`, which reruns the workloads on a new engine with samples spread over random LoRA adapters."""

import gc
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from scaffolding import Scaffold, workers
from scaffolding.apps.bench.runner import Bench
from scaffolding.apps.bench.workloads import Workload
from scaffolding.workers.common import hub

COUNT, RANK = 8, 16


async def lora_seconds(
    model: str, options: dict[str, Any], workloads: list[Workload], repeats: int, scratch: Path
) -> list[float | None]:
    """The seconds for each workload. A search gets None, since its paths would change adapters at every step."""
    gc.collect()  # This frees the first engine's memory.
    with torch.device("meta"):
        modules = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model)).named_modules()
    sizes = {name: each.weight.shape for name, each in modules if isinstance(each, torch.nn.Linear) and "." in name}
    folders = {f"adapter-{index}": _random_adapter(scratch / f"adapter-{index}", sizes) for index in range(COUNT)}
    worker = workers.TorchWorker(model, adapters=folders, **options)
    async with Scaffold(worker) as scaffold:
        bench = Bench(scaffold, [worker.engine], repeats)
        return [
            None if each.step_tokens else (await bench.measure(replace(each, adapters=tuple(folders)), [])).seconds
            for each in workloads
        ]


def _random_adapter(folder: Path, sizes: dict[str, torch.Size]) -> Path:
    """Write an adapter in PEFT's format that covers every projection of every layer."""
    tensors = {
        f"base_model.model.{name}.lora_{side}.weight": torch.randn(size).mul_(0.01).bfloat16()
        for name, (outputs, inputs) in sizes.items()
        for side, size in (("A", (RANK, inputs)), ("B", (outputs, RANK)))
    }
    folder.mkdir()
    save_file(tensors, folder / hub.ADAPTER_WEIGHTS[0])
    (folder / hub.ADAPTER_CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))
    return folder
