"""A reward model behind vLLM, SGLang or `scaffolding serve`."""

import math
import os
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Literal, TypeAlias, get_args

from pydantic import BaseModel, Field

from scaffolding.errors import ConfigError
from scaffolding.types.base import check_count, check_type
from scaffolding.types.candidate import Candidate
from scaffolding.types.prompt import Message
from scaffolding.types.tasks import Score, ScoreTask
from scaffolding.worker import Capabilities, check_scorable
from scaffolding.workers.remote.client import TIMEOUT
from scaffolding.workers.remote.openai.chat_template import LocalTemplate
from scaffolding.workers.remote.openai.discovery import client_for, discover
from scaffolding.workers.remote.openai.profiles import PROFILES, check_profile
from scaffolding.workers.remote.openai.request import wire_messages, with_extra
from scaffolding.workers.remote.openai.schema import M, Usage, parse
from scaffolding.workers.remote.openai.served_model import ServedWorker

Reads: TypeAlias = Literal["chat", "pair", "text"]


class _Counted(BaseModel):
    usage: Usage | None = None

    def worth(self, value: float) -> Score:
        return Score(value=value, tokens=(self.usage and self.usage.prompt_tokens) or 0)


class _Scored(_Counted):
    score: float


class _Embedded(_Counted):
    embedding: list[float] = Field(min_length=1)
    usage: Usage | None = Field(default=None, alias="meta_info")


class _Logits(BaseModel):
    probs: list[float] = Field(min_length=1)


class _Steps(BaseModel):
    data: list[list[float]]


class _Classified(_Counted):
    data: tuple[_Logits]


class _Paired(_Counted):
    data: tuple[_Scored]


class _Pooled(_Counted):
    data: tuple[_Steps]


class RemoteRewardWorker(ServedWorker):
    """Scores on the server's route for it. Our own server decides how; the other options are for vLLM and SGLang.

    With one output, the score is its logit. With more, it is the probability of the output at index `label`, by default
    the second of two. The model `reads` the "chat", question and answer as a "pair" (vLLM), or the answer's "text".
    With `step_tag` it is a process reward model (vLLM): each paragraph ends in that tag, and the score is the last
    step's probability. SGLang needs the chat template here, from `tokenizer` or else the served model's name.
    The remaining arguments are those of `OpenAIWorker`.
    """

    capabilities = Capabilities(score=True)

    def __init__(
        self,
        url: str,
        *,
        model: str | None = None,
        api_key: str | None = None,
        profile: str | None = None,
        capacity: int | None = None,
        timeout: float = TIMEOUT,
        label: int | None = None,
        reads: Reads = "chat",
        step_tag: str | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
        extra_body: Mapping[str, Any] | None = None,
    ) -> None:
        self._routes: dict[str, Callable[[Candidate], Awaitable[Score]]] = {
            "scaffolding": self._on_ours,
            "vllm": self._on_vllm,
            "sglang": self._on_sglang,
        }
        check_type("step_tag", step_tag, str, optional=True)
        check_profile(profile, self._routes)
        if label is not None:
            check_count("label", label, least=0)
        if reads not in get_args(Reads):
            raise ConfigError(f"reads must be one of {', '.join(get_args(Reads))}, got {reads!r:.60}")
        if step_tag and reads != "chat":
            raise ConfigError("A process reward model reads the chat: drop reads, or step_tag.")
        super().__init__(client_for(url, api_key, timeout, headers), profile, model, capacity, extra_body)
        self._tokenizer = tokenizer
        self._label, self._reads, self._step_tag = label, reads, step_tag
        self._profile = "scaffolding"  # until `start` finds out

    async def start(self) -> None:
        client = self._client
        await client.open()
        served = await discover(client, *self._asked)
        if served.profile not in self._routes:
            known = ", ".join(self._routes)
            raise ConfigError(
                f"{client.name} has no score route that is known here: if it does, set profile ({known})."
            )
        if served.offer and not served.offer.score:
            raise ConfigError(f"{client.name} serves no reward: start it with --reward.")
        if served.offer and (self._label is not None or self._reads != "chat" or self._step_tag):
            raise ConfigError(f"{client.name} decides how its reward reads: drop label, reads and step_tag.")
        if served.profile == "sglang" and (self._step_tag or self._reads == "pair"):
            raise ConfigError(f"{client.name} is SGLang, whose score route reads neither steps nor pairs: use vLLM.")

        shown = client.sanitize(served.model)
        self._name = f"{'the reward' if served.offer else shown} at {client.name} ({served.profile})"
        self._model, self._profile = served.model, served.profile
        self._template = LocalTemplate(self._tokenizer or served.model, f"{self._name} scores only raw text")
        shows_images = self._reads == "text" or (served.profile, self._reads) == ("vllm", "chat")
        self.capabilities = Capabilities(score=True, images=served.offer.score_images if served.offer else shows_images)
        self.capacity = self._capacity or served.capacity or PROFILES[served.profile].capacity

    async def score(self, task: ScoreTask) -> Score:
        check_scorable(self, task.candidate.prompt)
        return await self._routes[self._profile](task.candidate)

    async def _on_ours(self, candidate: Candidate) -> Score:
        prompt = candidate.prompt
        asked = (
            {"messages": await wire_messages(prompt.messages, native=True)}
            if prompt.messages
            else {"prompt": prompt.text or prompt.token_ids}
        )
        reply = await self._post("score", _Scored, **asked, text=candidate.text)
        return reply.worth(reply.score)

    async def _on_vllm(self, candidate: Candidate) -> Score:
        if tag := self._step_tag:
            # A tag in the model's own text would add a step of its choosing.
            steps = [step.replace(tag, " ") for step in candidate.text.split("\n\n") if step.strip()] or [""]
            chat = await wire_messages(self._chat(candidate, tag.join(steps) + tag))
            pooled = await self._post("../pooling", _Pooled, model=self._model, messages=chat)
            rows = pooled.data[0].data[-len(steps) :]  # the prompt may hold tags too
            if len(rows) != len(steps):
                raise ConfigError(f"{self._name} judged {len(rows)} of {len(steps)} steps: check step_tag.")
            return pooled.worth(rows[-1][self._index(rows[-1])])
        if self._reads == "pair":
            texts = {"text_1": self._question(candidate), "text_2": candidate.text}
            paired = await self._post("../score", _Paired, model=self._model, use_activation=False, **texts)
            return paired.worth(paired.data[0].score)
        read: dict[str, Any] = {"input": candidate.text}
        if self._reads == "chat":
            read = {"messages": await wire_messages(self._chat(candidate, candidate.text))}
        reply = await self._post("../classify", _Classified, model=self._model, use_activation=False, **read)
        return reply.worth(self._value(reply.data[0].probs))

    async def _on_sglang(self, candidate: Candidate) -> Score:
        text = candidate.text
        if self._reads == "chat":
            text = await self._template.render(self._chat(candidate, text), add_generation_prompt=False)
        # Not /v1/classify, whose softmax makes every score of a one-output model 1.
        reply = await self._post("../classify", _Embedded, text=text)
        return reply.worth(self._value(reply.embedding))

    async def _post(self, route: str, shape: type[M], **body: Any) -> M:
        return parse(shape, await self._client.post(route, with_extra(body, self._extra)), self._name)

    def _question(self, candidate: Candidate) -> str:
        if candidate.prompt.token_ids is not None:
            raise ConfigError(f"{self._name} reads the question, and this prompt is token ids: use reads='text'.")
        return candidate.prompt.question

    def _chat(self, candidate: Candidate, answer: str) -> list[Message]:
        asked = candidate.prompt.messages or [Message(role="user", content=self._question(candidate))]
        return [*asked, Message(role="assistant", content=answer)]

    def _value(self, logits: list[float]) -> float:
        index = self._index(logits)
        if len(logits) == 1:
            return logits[index]
        peak = max(logits)
        weights = [math.exp(logit - peak) for logit in logits]
        return weights[index] / sum(weights)

    def _index(self, outputs: list[float]) -> int:
        index = len(outputs) - 1 if self._label is None and len(outputs) <= 2 else self._label
        if index is None or not 0 <= index < len(outputs):
            raise ConfigError(f"{self._name} has {len(outputs)} outputs: give the index of the good one as label.")
        return index
