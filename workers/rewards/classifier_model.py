"""Loads a Hugging Face sequence classifier, and tokenizes and scores batches with it. Every call here blocks."""

import re
from typing import Any, Literal, TypeAlias

import torch

from scaffolding.errors import ConfigError, PromptError, PromptTooLong
from scaffolding.types.candidate import Candidate, response_text
from scaffolding.types.prompt import Message
from scaffolding.workers.common import hub
from scaffolding.workers.common.adapter_advice import takes_no_adapter
from scaffolding.workers.common.checkpoint import LEGACY_BUFFERS
from scaffolding.workers.common.devices import MemoryReservation
from scaffolding.workers.common.model_files import ModelFiles
from scaffolding.workers.common.pretrained import check_quantization, load_model
from scaffolding.workers.common.text import chat_template

Reads: TypeAlias = Literal["chat", "pair", "text"]
Encoding: TypeAlias = dict[str, list[int]]  # `input_ids` and the model's other inputs, all of one length.

_MAX_TOKEN_CHARACTERS = 100  # We assume that no token is longer.
# Weights of the transformer layers and of the classification head.
_SCORING_WEIGHTS = re.compile(r"\.(layers?|h|blocks?)\.\d+\.|^(score|classifier)\.")
_MEDIA_WEIGHTS = re.compile(r"vision|visual|audio")  # Text never passes through these.


class Classifier:
    def __init__(
        self,
        name: str,
        revision: str | None,
        reservation: MemoryReservation,
        dtype: torch.dtype | None,
        label: str | int | None,
        reads: Reads | None,
        truncate: bool,
    ) -> None:
        self._name, self._truncate = name, truncate
        with reservation, hub.load_lock, takes_no_adapter("a reward", name):
            folder = hub.fetch(name, revision)
            config = hub.load_config(folder, name)
            if not hub.is_classifier(config.architectures):
                raise ConfigError(f"{name} is not a sequence classifier: give a reward model or a text classifier.")
            self._label = _label_index(config, label, name)
            self._hf_tokenizer = hub.load_tokenizer(folder, name)
            default = torch.float32 if reservation.device.type == "cpu" else "auto"
            self._model, self.files = _load_model(name, revision, config, reservation.device, dtype or default)
        self._hf_tokenizer.truncation_side = "left"  # An answer's end matters more than its start.
        self.reads = reads or (
            "chat" if self._hf_tokenizer.chat_template else "pair" if config.num_labels == 1 else "text"
        )
        if self.reads == "chat" and not self._hf_tokenizer.chat_template:
            raise ConfigError(f"{name} has no chat template: use reads='pair' or reads='text'.")
        self._limit: int = min(self._hf_tokenizer.model_max_length, _max_tokens(self._model))
        self._pad_id: int | None = config.get_text_config().pad_token_id
        self.pads_safely = self._padding_is_harmless()

    def encode(self, candidate: Candidate) -> Encoding:
        prompt = candidate.prompt
        if self.reads != "text" and prompt.token_ids is not None:
            raise ConfigError(f"{self._name} reads the question, and this prompt is token ids: use reads='text'.")
        question, text = "" if self.reads == "text" else prompt.question, response_text(candidate)
        max_characters = self._limit * _MAX_TOKEN_CHARACTERS  # Tokenizing megabytes would delay every other score.
        if self._truncate:
            question, text = question[-max_characters:], text[-max_characters:]
        elif len(question) + len(text) > max_characters:
            raise self._too_long(f"{len(question) + len(text)} characters")
        if self.reads == "chat":
            chat = [
                *(prompt.messages or [Message(role="user", content=question)]),
                Message(role="assistant", content=text),
            ]
            ids = chat_template.encode_chat(self._hf_tokenizer, chat, add_generation_prompt=False)
            ids = ids[-self._limit :] if self._truncate else ids
            encoding = {"input_ids": ids, "attention_mask": [1] * len(ids)}
        else:
            chat_template.check_unicode(question + text)
            encoding = self._hf_tokenizer(
                *([question, text] if self.reads == "pair" else [text]),
                split_special_tokens=True,
                truncation=self._truncate,
                max_length=self._limit if self._truncate else None,
                return_attention_mask=True,
                verbose=False,
            )
        if not (length := len(encoding["input_ids"])):
            raise PromptError(f"{self._name} cannot score an empty text.")
        if length > self._limit:
            raise self._too_long(f"{length} tokens")
        return dict(encoding)

    def _too_long(self, size: str) -> PromptTooLong:
        return PromptTooLong(
            f"The candidate has {size}, and {self._name} reads {self._limit} tokens: "
            "lower max_tokens, or pass truncate=True to score its end."
        )

    @torch.inference_mode()
    def score(self, encodings: list[Encoding]) -> list[float]:
        logits = self._logits(encodings)
        if logits.shape[1] == 1:
            return logits[:, 0].tolist()
        independent = self._model.config.problem_type == "multi_label_classification"
        return (logits.sigmoid() if independent else logits.softmax(1))[:, self._label].tolist()

    def _logits(self, encodings: list[Encoding]) -> torch.Tensor:
        """Return the logits [batch, labels]. Right padding leaves the positions of the real tokens unchanged."""
        pad_id = self._pad_id
        if pad_id is None:
            # A decoder-only classifier pools at its last non-padding token, so the pad id must not end any of the
            # texts.
            pad_id = min(set(range(len(encodings) + 1)) - {encoding["input_ids"][-1] for encoding in encodings})
            self._model.config.get_text_config().pad_token_id = pad_id
        length = max(len(encoding["input_ids"]) for encoding in encodings)
        inputs = {
            key: torch.tensor(
                [each[key] + [pad_id if key == "input_ids" else 0] * (length - len(each[key])) for each in encodings],
                device=self._model.device,
            )
            for key in encodings[0]
        }
        logits: torch.Tensor = self._model(**inputs).logits
        return logits.float()

    @torch.inference_mode()
    def _padding_is_harmless(self) -> bool:
        """Some architectures let padding affect their output despite the mask. Those get batches of equal lengths."""
        short, long = (
            dict(self._hf_tokenizer(text, return_attention_mask=True)) for text in ("A", "A longer test. " * 3)
        )
        tolerance = 1e-4 if self._model.dtype == torch.float32 else 3e-2
        return torch.allclose(self._logits([short])[0], self._logits([short, long])[0], tolerance, tolerance)


def _max_tokens(model: Any) -> int:
    """The most tokens that the model has positions for."""
    config = model.config.get_text_config()
    stated = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None) or 0
    if stated <= 0:
        return 2**20
    for name, module in model.named_modules():
        # RoBERTa and its kin number their positions from just after the padding id.
        if name.endswith(".position_embeddings") and getattr(module, "padding_idx", None) is not None:
            return int(stated - module.padding_idx - 1)
    return int(stated)


def _label_index(config: Any, label: str | int | None, name: str) -> int:
    names = [str(config.id2label[index]) for index in range(config.num_labels)]
    if label is None and len(names) <= 2:
        return len(names) - 1
    if isinstance(label, int) and 0 <= label < len(names):
        return label
    if isinstance(label, str) and label.casefold() in (folded := [each.casefold() for each in names]):
        return folded.index(label.casefold())
    raise ConfigError(f"Say which label of {name} is the good one, with label= one of {names[:20]}; got {label!r}")


def _load_model(
    name: str, revision: str | None, config: Any, device: torch.device, dtype: torch.dtype | str
) -> tuple[Any, ModelFiles]:
    from transformers import AutoModelForSequenceClassification

    hub.check_no_remote_code(config, name)
    quantized = check_quantization(config, name, device)
    folder = hub.fetch(name, revision, weights=True)
    files = ModelFiles(folder)
    model = load_model(
        AutoModelForSequenceClassification,
        folder,
        config,
        name,
        device,
        dtype,
        quantized=quantized,
        is_ignorable=_is_ignorable,
    )
    return model, files


def _is_ignorable(weight: str) -> bool:
    """Many classifiers keep an unused pooler, vision tower or LM head from the model that they were tuned from."""
    return not _SCORING_WEIGHTS.search(weight) or bool(LEGACY_BUFFERS.search(weight) or _MEDIA_WEIGHTS.search(weight))
