"""Each sequence's next token, by its own options and seed."""

import numpy as np
import torch
from torch import Tensor

from scaffolding.types.sampling import CONFIDENCE_TOKENS
from scaffolding.workers.engine.runner.reference.sampling import sample
from scaffolding.workers.engine.runner.sampling_batch import GREEDY_BELOW
from scaffolding.workers.engine.scheduler.sequence import Sequence, TokenLogprobs


def draw(sequences: list[Sequence], logits: Tensor) -> list[tuple[int, TokenLogprobs]]:
    """`logits` is [B, V] in float32. A row that is not finite gets the token `NOT_FINITE`."""
    samplings = [sequence.sampling for sequence in sequences]
    penalized = torch.stack([_penalized(*pair) for pair in zip(sequences, logits, strict=True)])
    top_k_thresholds = None
    if any(sampling.top_k for sampling in samplings):
        top_k_thresholds = torch.stack(
            [_floor(row, each.top_k) for each, row in zip(samplings, penalized, strict=True)]
        )
    temperature_top_p_min_p = logits.new_tensor(
        [(s.temperature * (s.temperature >= GREEDY_BELOW), s.top_p, s.min_p) for s in samplings]
    )
    seeds = np.array([sequence.seed for sequence in sequences], np.int64)
    positions = np.array([len(sequence.tokens) - 1 for sequence in sequences], np.int32)
    tokens = sample(penalized, top_k_thresholds, temperature_top_p_min_p, seeds, positions).long()
    if not any(sampling.logprobs or sampling.confidence for sampling in samplings):
        return [(token, (0.0, 0.0, [], [])) for token in tokens.tolist()]
    logprobs = logits.log_softmax(1)
    chosen = logprobs.gather(1, tokens.clamp(min=0)[:, None])[:, 0]
    top = logprobs.topk(min(CONFIDENCE_TOKENS, logits.shape[1]))  # which is also the most that top_logprobs can ask for
    details = zip(
        chosen.tolist(), (-top.values.mean(1)).tolist(), top.indices.tolist(), top.values.tolist(), strict=True
    )
    return list(zip(tokens.tolist(), details, strict=True))


def _penalized(sequence: Sequence, logits: Tensor) -> Tensor:
    sampling = sequence.sampling
    if (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty) == (1, 0, 0):
        return logits
    vocab, tokens = len(logits), torch.tensor(sequence.tokens, device=logits.device)
    # An image's placeholder may have an id past the last that the model can write.
    seen, uses = (each.bincount(minlength=vocab)[:vocab] for each in (tokens, tokens[sequence.turn_start :]))
    scaled = torch.where(logits > 0, logits / sampling.repetition_penalty, logits * sampling.repetition_penalty)
    return (
        torch.where(seen > 0, scaled, logits)
        - sampling.presence_penalty * (uses > 0)
        - sampling.frequency_penalty * uses
    )


def _floor(logits: Tensor, top_k: int) -> Tensor:
    return logits.topk(top_k).values[-1] if 0 < top_k < len(logits) else logits.new_tensor(-torch.inf)
