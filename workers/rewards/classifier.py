"""`ClassifierWorker`, which scores candidates with a sequence classifier in dynamic batches."""

import asyncio
import os
from collections.abc import Iterator
from functools import partial
from typing import get_args

import torch

from scaffolding.concurrency import in_thread
from scaffolding.errors import ConfigError, ScaffoldingError, WorkerError, WorkerLost
from scaffolding.types.base import check_count
from scaffolding.types.candidate import Candidate
from scaffolding.types.tasks import Score, ScoreTask
from scaffolding.worker import Capabilities, Worker, check_scorable
from scaffolding.workers.common.devices import MemoryReservation, parse_device, parse_dtype
from scaffolding.workers.common.hub import first_line
from scaffolding.workers.rewards.classifier_model import Classifier, Encoding, Reads


class ClassifierWorker(Worker):
    """Scores with any Hugging Face sequence classifier: a model id or a folder.

    With one output, the score is its logit. With more, it is the probability of `label`, by default the second of two.
    The model `reads` the "chat" through its template, question and answer as a "pair", or the answer's "text" alone: by
    default the chat if it has a template, else a pair if it has one output, else the text. A candidate that is too long
    for it is refused, unless `truncate` lets it read the end. One forward pass takes at most `batch_tokens`.
    """

    capabilities = Capabilities(score=True)
    capacity = 256

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        label: str | int | None = None,
        reads: Reads | None = None,
        truncate: bool = False,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        revision: str | None = None,
        batch_tokens: int | None = None,
    ) -> None:
        if reads is not None and reads not in get_args(Reads):
            raise ConfigError(f"reads must be one of {', '.join(get_args(Reads))}, got {reads!r}")
        if batch_tokens is not None:
            check_count("batch_tokens", batch_tokens)
        self._name = os.fspath(model)
        self._device = parse_device(device)
        self._load = partial(
            Classifier, self._name, revision, dtype=parse_dtype(dtype), label=label, reads=reads, truncate=truncate
        )
        self._batch_tokens = batch_tokens or (16384 if self._device.type == "cuda" else 2048)
        self._classifier: Classifier | None = None
        self._waiting: dict[asyncio.Future[Score], Candidate] = {}
        self._serving: asyncio.Task[None] | None = None

    @property
    def name(self) -> str:
        return self._name

    async def start(self) -> None:
        if self._classifier is None:
            self._classifier = await in_thread(partial(self._load, MemoryReservation(self._device, wants_cache=False)))
        self.capabilities = Capabilities(score=True, images=self._classifier.reads == "text")

    async def close(self) -> None:
        self._classifier = None
        if self._serving and not self._serving.done():
            await asyncio.wait([self._serving])  # This waits for at most one forward pass.

    async def model_identity(self) -> dict[str, str]:
        return await in_thread(self._classifier.files.identity) if self._classifier else {}

    async def score(self, task: ScoreTask) -> Score:
        if self._classifier is None:
            raise WorkerLost(f"{self.name} is not running: use it inside a Scaffold, or in `async with`.")
        check_scorable(self, task.candidate.prompt)
        future: asyncio.Future[Score] = asyncio.get_running_loop().create_future()
        self._waiting[future] = task.candidate
        if self._serving is None or self._serving.done():
            self._serving = asyncio.create_task(self._serve(self._classifier))
        return await future

    async def _serve(self, classifier: Classifier) -> None:
        """Score all waiting candidates. Those that arrive meanwhile are scored together in the next round."""
        while self._waiting:
            pending, self._waiting = self._waiting, {}
            try:
                await self._score_pending(classifier, pending)
            except Exception as error:
                for future in pending:
                    failure = WorkerError(f"{self.name} failed: {type(error).__name__}: {first_line(error)}")
                    failure.__cause__ = error
                    _resolve(future, failure)

    async def _score_pending(self, classifier: Classifier, pending: dict[asyncio.Future[Score], Candidate]) -> None:
        encodings: dict[asyncio.Future[Score], Encoding] = {}
        # `in_thread` uses a daemon thread, and torch aborts the process if one is in a forward pass at exit.
        encoded = await asyncio.to_thread(lambda: [_encode(classifier, candidate) for candidate in pending.values()])
        for future, encoding in zip(pending, encoded, strict=True):
            if isinstance(encoding, ScaffoldingError):
                _resolve(future, encoding)
            else:
                encodings[future] = encoding
        lengths = {future: len(encoding["input_ids"]) for future, encoding in encodings.items()}
        for batch in _batches(lengths, self._batch_tokens, pad=classifier.pads_safely):
            if self._classifier is None:
                raise WorkerLost("it was closed with work in flight")
            if wanted := [future for future in batch if not future.done()]:
                values = await asyncio.to_thread(classifier.score, [encodings[future] for future in wanted])
                for future, value in zip(wanted, values, strict=True):
                    _resolve(future, Score(value=value, tokens=lengths[future]))


def _encode(classifier: Classifier, candidate: Candidate) -> Encoding | ScaffoldingError:
    try:
        return classifier.encode(candidate)
    except ScaffoldingError as error:
        return error


def _batches(
    lengths: dict[asyncio.Future[Score], int], tokens: int, *, pad: bool
) -> Iterator[list[asyncio.Future[Score]]]:
    """Group by length into batches of at most `tokens` padded tokens. Lengths in a batch differ at most twofold."""
    batch: list[asyncio.Future[Score]] = []
    for future in sorted(lengths, key=lengths.__getitem__):
        length = lengths[future]
        if batch and (length * (len(batch) + 1) > tokens or length > lengths[batch[0]] * (2 if pad else 1)):
            yield batch
            batch = []
        batch.append(future)
    yield batch


def _resolve(future: asyncio.Future[Score], result: Score | Exception) -> None:
    if future.done():  # Its caller was cancelled.
        return
    if isinstance(result, Score):
        future.set_result(result)
    else:
        future.set_exception(result)
