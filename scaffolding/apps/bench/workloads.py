"""The built-in workloads, and the reader for datasets in trtllm-bench's format."""

import io
import json
import random
import string
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from scaffolding.errors import ConfigError
from scaffolding.types.base import check_count
from scaffolding.types.prompt import Prompt

# These ids are ordinary tokens in any real vocabulary. They are odd because some even ids of a random checkpoint have a
# blank line after their `word`.
_TOKEN_IDS = range(1001, 30000, 2)


class BenchRequest(NamedTuple):
    prompt: Prompt
    new_tokens: int


@dataclass(frozen=True)
class Workload:
    name: str
    questions: Callable[[random.Random], list[BenchRequest]]
    fresh: bool = True  # Each call to `questions` gives new prompts, which no prefix cache holds.
    samples: int = 1  # Samples per question.
    step_tokens: int | None = None  # If set, the workload is a reward-guided beam search with steps of this length.
    # Stream every sample. Otherwise only each question's first is streamed, to time its first token.
    stream: bool = False
    sampling: dict[str, Any] = field(default_factory=dict)
    adapters: tuple[str | None, ...] = (None,)  # Samples are assigned to these LoRA adapters round-robin.


def word(token: int) -> str:
    """The text of a token in the random checkpoints' tokenizer."""
    return " " + "".join(string.ascii_lowercase[token // 26**place % 26] for place in range(4))


def _random_questions(
    count: int, prompt: int | range, new: int | range, *, text: bool = False
) -> Callable[[random.Random], list[BenchRequest]]:
    def questions(rng: random.Random) -> list[BenchRequest]:
        lengths = random.Random(0)  # The lengths are seeded, so that runs can be compared.
        drawn = []
        for _ in range(count):
            size, new_tokens = (each if isinstance(each, int) else lengths.choice(each) for each in (prompt, new))
            ids = rng.choices(_TOKEN_IDS, k=size)
            drawn.append(
                BenchRequest(Prompt(text="".join(map(word, ids))) if text else Prompt(token_ids=ids), new_tokens)
            )
        return drawn

    return questions


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("one", _random_questions(1, 512, 256), samples=16),
        Workload("vote", _random_questions(16, 256, 512), samples=32),
        Workload("long", _random_questions(8, 4096, 256), samples=64),
        Workload("unrelated", _random_questions(256, range(100, 1025), range(100, 1025))),
        Workload("tree", _random_questions(16, 256, 512, text=True), samples=32, step_tokens=64),
        Workload(
            "spread",
            _random_questions(1536, 256, range(64, 2049)),
            stream=True,
            sampling={"stop": ("</answer>", "\nQ:")},
        ),
        Workload("cpu-a", _random_questions(4, 600, 64), samples=16, sampling={"top_k": 50}),
        Workload("cpu-b", _random_questions(1, 60, 128), samples=8, sampling={"top_k": 50}),
    )
}


def probe() -> Prompt:
    """A short warm-up prompt that shares no prefix with any workload."""
    return Prompt(text="Warm up.")


def from_file(path: Path) -> Workload:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot read the dataset {path}: {error}") from None
    questions = []
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            try:
                questions.append(_question(json.loads(line)))
            except (ValueError, RecursionError) as error:
                raise ConfigError(f"{path}, line {number}: {error}") from None
    if not questions:
        raise ConfigError(f"The dataset {path} is empty.")
    return Workload(path.name, lambda _: questions, fresh=False)


def _question(row: object) -> BenchRequest:
    if not isinstance(row, dict):
        raise ValueError("each line must be one JSON object")
    if unsupported := [key for key in ("media_paths", "lora_request") if row.get(key)]:
        raise ValueError(f"{unsupported[0]} is not supported: remove it")
    check_count("output_tokens", row.get("output_tokens"))
    if ids := row.get("input_ids") or row.get("logits"):  # "logits" is trtllm-bench's older name for the field.
        return BenchRequest(Prompt(token_ids=ids), row["output_tokens"])
    if not row.get("prompt"):
        raise ValueError("it needs input_ids or a prompt")
    return BenchRequest(Prompt(text=row["prompt"]), row["output_tokens"])
