"""`ModelRunner`: runs one step on the device, a forward pass and then sampling. Each backend subclasses it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scaffolding.types.sampling import CONFIDENCE_TOKENS
from scaffolding.workers.engine.lora.layer import LoRALinear
from scaffolding.workers.engine.lora.manager import LoRAManager
from scaffolding.workers.engine.models.interface import Model
from scaffolding.workers.engine.models.linear import LinearMethod, QuantizedMethod, linear
from scaffolding.workers.engine.runner.image_inputs import ImageInputs
from scaffolding.workers.engine.runner.kv_cache import KVCache
from scaffolding.workers.engine.runner.prompt_logprobs import PromptLogprobs, score_chunk
from scaffolding.workers.engine.runner.sampling_batch import NOT_FINITE, SamplingBatch
from scaffolding.workers.engine.scheduler.batch import ForwardBatch
from scaffolding.workers.engine.scheduler.radix_cache import Ints
from scaffolding.workers.engine.scheduler.scheduler import SchedulerConfig
from scaffolding.workers.engine.scheduler.sequence import TokenLogprobs


class SamplerOutput(NamedTuple):
    """The results for B sequences, which padding may follow. A field is None unless some sequence asked for it."""

    tokens: Tensor
    logprobs: Tensor | None = None
    tempered_logprobs: Tensor | None = None
    confidences: Tensor | None = None
    top_tokens: Tensor | None = None  # [B, K], most likely first
    top_logprobs: Tensor | None = None


@dataclass
class PendingStep:
    """A step that the device may still be running."""

    step: ForwardBatch
    output: SamplerOutput  # host tensors, which are valid once `done` has fired
    done: torch.cuda.Event | None  # None on a CPU, where the step has already finished
    is_reward: bool  # the log-probabilities are a reward model's scores, and the tokens are all 0
    prompt_logprobs: list[PromptLogprobs]

    def results(self) -> tuple[Ints, list[TokenLogprobs]]:
        """Each sequence's token and log-probabilities, once `done`.

        The latter are valid only where they were asked for.
        """
        tokens, *token_logprobs = self.output
        nothing: list[Any] = [None] * len(self.step.decode_batch.sequences)
        if self.output.logprobs is None:
            return tokens.numpy()[: len(nothing)], nothing
        if self.is_reward:  # no sampler has looked at the scores, so report a NaN as a sampler would
            tokens.numpy()[np.isnan(self.output.logprobs.numpy()[: len(nothing)])] = NOT_FINITE
        columns = (nothing if column is None else column.tolist() for column in token_logprobs)
        return tokens.numpy()[: len(nothing)], list(zip(*columns, strict=False))


class ModelRunner(ABC):
    """Owns the model and its KV cache. A backend supplies the forward pass and the sampling kernels.

    On a GPU the runner is `asynchronous`: `launch` only queues a step's work, and returns before it has run.
    """

    lora_linear: type[LoRALinear] = LoRALinear  # the class for linear layers that have adapters
    uses_cuda_graphs = False  # if so, launching a step takes the host very little time

    def __init__(self, model: Model, lora_manager: LoRAManager, scheduler_config: SchedulerConfig) -> None:
        self.model = model
        self.lora_manager = lora_manager
        self.config = model.config
        self.scheduler_config = scheduler_config
        self.device, self.dtype = model.device, model.dtype
        self.kv_cache = KVCache(self.config, scheduler_config, self.device, self.dtype)
        lora_manager.reserve(self.max_tokens, self.device)
        self.images: ImageInputs | None = None
        if vision := self.config.vision:
            buffer = torch.empty((self.max_tokens, self.config.hidden_size), dtype=self.dtype, device=self.device)
            self.images = ImageInputs(vision, self.kv_cache, buffer)
        self.asynchronous = self.device.type == "cuda"
        self._sampling_batch: SamplingBatch | None = None
        # Each runner has its own stream, so that a reward model on the same GPU does not queue behind the generator.
        self.stream = torch.cuda.Stream(self.device) if self.asynchronous else None
        if self.asynchronous:
            torch.cuda.synchronize(self.device)  # the weights and the cache were written on another stream

    @property
    def max_tokens(self) -> int:
        """The most tokens in one step."""
        return self.scheduler_config.max_batch + self.scheduler_config.prefill_tokens

    @staticmethod
    def linear_method() -> LinearMethod:
        """How this runner lays out and multiplies a model's weights."""
        return linear

    @staticmethod
    def quantized_method() -> QuantizedMethod | None:
        """The same for quantized weights. If there is none, they are widened as they load."""
        return None

    @abstractmethod
    def forward(self, step: ForwardBatch) -> tuple[Tensor, Tensor]:
        """Run the model.

        Returns the hidden states [B, E] and positions [B] of the decodes, which other rows may follow. If the step has
        `scored` chunks, the hidden states are those of all its tokens.
        """

    @abstractmethod
    def sample(
        self,
        logits: Tensor,
        top_k_thresholds: Tensor | None,
        sampling_batch: SamplingBatch,
        step: ForwardBatch,
        positions: Tensor,
    ) -> Tensor:
        """Sample [B] int32 tokens, with `NOT_FINITE` for a row whose logits hold NaN or infinity.

        The random numbers depend only on a sequence's seed and position, so the rest of the batch never changes a draw.
        """

    @abstractmethod
    def apply_penalties(
        self, logits: Tensor, sampling_batch: SamplingBatch, step: ForwardBatch, positions: Tensor
    ) -> Tensor:
        """A float32 copy of `logits` with the batch's `penalties`, which are not None.

        The token history is read on the device, since the host may not have the newest token yet.
        """

    @staticmethod
    def top_k(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The k highest logits of each row, highest first, and their tokens."""
        return logits.topk(k)

    @staticmethod
    def kth_highest(logits: Tensor, k: int) -> Tensor:
        """The kth highest logit of each row, as [B] float32."""
        return logits.topk(k, sorted=False).values.amin(1).float()

    @abstractmethod
    def logprobs(self, logits: Tensor, tokens: Tensor) -> Tensor:
        """The log-probability of each row's token, as [B] float32."""

    @abstractmethod
    def apply_token_bitmask(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
        """Set the logits in `rows` to minus infinity where `allowed`, from `Matcher.token_bitmask`, has a 0 bit."""

    @torch.inference_mode()
    def launch(self, step: ForwardBatch, commit_previous: Callable[[], None] = lambda: None) -> PendingStep:
        """Start a step.

        A grammar's bitmask depends on the previous step's token. So if the batch has a grammar, this calls
        `commit_previous` between the forward pass and sampling.
        """
        with torch.cuda.stream(self.stream) if self.stream else nullcontext():
            self._fill_rows(step)
            self.lora_manager.set_batch(step, self.stage)
            if self.images:
                self.images.write(step.images, self.stage)
            hidden, positions = self.forward(step)
            prompt_logprobs = self._prompt_logprobs(step, hidden) if step.scored else []
            output = self._sample_or_score(step, hidden, positions, commit_previous)
            on_host = (None if each is None else each.to("cpu", non_blocking=self.asynchronous) for each in output)
            output, done = SamplerOutput._make(on_host), self.stream.record_event() if self.stream else None
            return PendingStep(step, output, done, self.model.is_reward_model, prompt_logprobs)

    def stage(self, array: NDArray[Any]) -> Tensor:
        """Wrap an array as a host tensor. For a GPU it is pinned, so that copying it does not block."""
        tensor = torch.from_numpy(array)
        return tensor.pin_memory() if self.asynchronous else tensor

    def upload(self, array: NDArray[Any]) -> Tensor:
        return self.stage(array).to(self.device, non_blocking=self.asynchronous)

    def _fill_rows(self, step: ForwardBatch) -> None:
        """Write the prefixes of new sequences into the device's slot table."""
        if step.new_rows:
            starts = [(row * self.scheduler_config.context, len(slots)) for row, slots in step.new_rows]
            places = np.concatenate([np.arange(start, start + length) for start, length in starts])
            slots = np.concatenate([slots for _, slots in step.new_rows])
            self.kv_cache.table.view(-1)[self.upload(places)] = self.upload(slots)

    def _prompt_logprobs(self, step: ForwardBatch, hidden: Tensor) -> list[PromptLogprobs]:
        rows = min(self.scheduler_config.max_batch, 256)  # The memory plan has room for a batch's logits.
        return [
            each for chunk in step.scored for each in score_chunk(chunk, hidden, self.model.head, self.upload, rows)
        ]

    def _sample_or_score(
        self, step: ForwardBatch, hidden: Tensor, positions: Tensor, commit_previous: Callable[[], None]
    ) -> SamplerOutput:
        size = len(step.decode_batch.sequences)
        if not size:
            return SamplerOutput(torch.empty(0, dtype=torch.int32))
        if self.model.is_reward_model:
            return SamplerOutput(torch.zeros(size, dtype=torch.int32), self._score(hidden, size))
        if self._sampling_batch is None or self._sampling_batch.batch is not step.decode_batch:
            self._sampling_batch = SamplingBatch(step.decode_batch, self.config.vocab_size, self.upload)
        return self._sample_tokens(step, self._sampling_batch, hidden, positions, commit_previous)

    def _score(self, hidden: Tensor, size: int) -> Tensor:
        return self.model.head(hidden[:size])

    def _sample_tokens(
        self,
        step: ForwardBatch,
        sampling_batch: SamplingBatch,
        hidden: Tensor,
        positions: Tensor,
        commit_previous: Callable[[], None],
    ) -> SamplerOutput:
        size = len(step.decode_batch.sequences)
        positions = positions[:size]
        logits = self.model.head(hidden[:size])
        penalized = (
            self.apply_penalties(logits, sampling_batch, step, positions) if sampling_batch.penalties else logits
        )
        if sampling_batch.matchers:
            if sampling_batch.logprobs and penalized is logits:  # log-probabilities come from the unmasked logits
                penalized = logits.clone()
            # This comes after the forward pass is launched, so that the device is busy while the host makes the masks.
            commit_previous()
            matcher, _ = sampling_batch.matchers[0]
            allowed = matcher.token_bitmask(sampling_batch.matchers, pinned=self.asynchronous)
            self.apply_token_bitmask(penalized, sampling_batch.grammar_rows, allowed)
        tokens = self.sample(
            penalized, sampling_batch.top_k_thresholds(penalized, self.kth_highest), sampling_batch, step, positions
        )
        valid = self.kv_cache.store_sampled(sampling_batch.rows, tokens)
        if not sampling_batch.logprobs:
            return SamplerOutput(tokens)
        logprobs = self.logprobs(logits, valid)
        tempered = None
        if sampling_batch.tempered_logprobs:
            tempered = self.logprobs(penalized / sampling_batch.temperatures, valid)
        if not (sampling_batch.top_logprobs or sampling_batch.confidence):
            return SamplerOutput(tokens, logprobs, tempered)
        wanted = sampling_batch.top_logprobs  # only these are copied to the host
        count = min(self.config.vocab_size, CONFIDENCE_TOKENS) if sampling_batch.confidence else wanted
        top_logits, top_tokens = self.top_k(logits, count)
        top_logprobs = top_logits - (logits.gather(1, valid[:, None].long()) - logprobs[:, None])
        alternatives = [each[:, :wanted].contiguous() for each in (top_tokens, top_logprobs) if wanted]
        return SamplerOutput(
            tokens, logprobs, tempered, -top_logprobs.mean(1) if sampling_batch.confidence else None, *alternatives
        )
