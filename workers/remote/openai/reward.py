"""`RemoteRewardWorker`: a reward model behind vLLM, SGLang or `scaffolding serve`."""

import asyncio
import math
import os
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Literal, TypeAlias, get_args

from pydantic import BaseModel, Field

from scaffolding.errors import ConfigError
from scaffolding.types.base import check_count, check_type
from scaffolding.types.candidate import Candidate, response_text
from scaffolding.types.prompt import Message
from scaffolding.types.tasks import Score, ScoreTask
from scaffolding.worker import Capabilities, check_scorable
from scaffolding.workers.remote.errors import expecting_a_reply
from scaffolding.workers.remote.openai.discovery import client_for, discover
from scaffolding.workers.remote.openai.identity import ServedIdentity
from scaffolding.workers.remote.openai.profiles import PROFILES, check_profile
from scaffolding.workers.remote.openai.prompting.chat_template import LocalChatTemplate
from scaffolding.workers.remote.openai.protocol.request import encode_messages, with_extra_body
from scaffolding.workers.remote.openai.protocol.schema import M, Usage, parse
from scaffolding.workers.remote.openai.served_model import ServedModelWorker

Reads: TypeAlias = Literal["chat", "pair", "text"]

_BLANK_LINES = re.compile(r"\n(?:[^\S\n]*\n)+")


class _WithUsage(BaseModel):
    usage: Usage | None = None

    def to_score(self, value: float) -> Score:
        usage = self.usage or Usage()
        is_counted = usage.prompt_tokens is not None and not usage.lower_bound
        return Score(value=value, tokens=usage.prompt_tokens or 0, lower_bound=not is_counted)


class _ScoreResponse(_WithUsage):
    score: float


class _SglangClassifyResponse(_WithUsage):
    embedding: list[float] = Field(min_length=1)
    usage: Usage | None = Field(default=None, alias="meta_info")


class _ClassifyResult(BaseModel):
    probs: list[float] = Field(min_length=1)


class _PoolingResult(BaseModel):
    data: list[list[float]]


class _VllmClassifyResponse(_WithUsage):
    data: tuple[_ClassifyResult]


class _VllmScoreResponse(_WithUsage):
    data: tuple[_ScoreResponse]


class _VllmPoolingResponse(_WithUsage):
    data: tuple[_PoolingResult]


class RemoteRewardWorker(ServedModelWorker):
    """Scores candidates on a server's classify, score or pooling route.

    Our own server decides how its reward model reads a candidate. The following options are for vLLM and SGLang.

    If the model has one output, the score is its logit. If it has more, the score is the probability of the output at
    index `label`, by default the second of two. `reads` selects the input: the "chat", the question and answer as a
    "pair" (vLLM only), or the answer's "text". `step_tag` selects a process reward model (vLLM only): the tag is put
    after each paragraph, and the score is the last step's probability. For SGLang the chat template is applied on the
    client, from `tokenizer` or else from the served model's name.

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
        timeout: float | None = None,
        label: int | None = None,
        reads: Reads = "chat",
        step_tag: str | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
        extra_body: Mapping[str, Any] | None = None,
    ) -> None:
        self._routes: dict[str, Callable[[Candidate], Awaitable[Score]]] = {
            "scaffolding": self._score_native,
            "vllm": self._score_vllm,
            "sglang": self._score_sglang,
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
        self._profile = "scaffolding"  # `start` replaces this with the detected profile.

    async def start(self) -> None:
        client = self._client
        await client.open()
        server = await discover(client, *self._requested)
        if server.profile not in self._routes:
            known = ", ".join(self._routes)
            raise ConfigError(
                f"{client.name} has no score route that is known here: if it does, set profile ({known})."
            )
        if server.capabilities and not server.capabilities.score:
            raise ConfigError(f"{client.name} serves no reward: start it with --reward.")
        if server.capabilities and (self._label is not None or self._reads != "chat" or self._step_tag):
            raise ConfigError(f"{client.name} decides how its reward reads: drop label, reads and step_tag.")
        if server.profile == "sglang" and (self._step_tag or self._reads == "pair"):
            raise ConfigError(f"{client.name} is SGLang, whose score route reads neither steps nor pairs: use vLLM.")

        shown = client.sanitize(server.model)
        self._name = f"{'the reward' if server.capabilities else shown} at {client.name} ({server.profile})"
        self._model, self._profile = server.model, server.profile
        self._identity = ServedIdentity(client, server, "reward")
        self._template: LocalChatTemplate | None = None  # It is loaded on first use, as that imports transformers.
        self._loading = asyncio.Lock()
        accepts_images = self._reads == "text" or (server.profile, self._reads) == ("vllm", "chat")
        self.capabilities = Capabilities(
            score=True, images=server.capabilities.score_images if server.capabilities else accepts_images
        )
        self.capacity = self._capacity or server.capacity or PROFILES[server.profile].capacity

    async def score(self, task: ScoreTask) -> Score:
        check_scorable(self, task.candidate.prompt)
        await self._identity.check()
        with expecting_a_reply():
            return await self._routes[self._profile](task.candidate)

    async def _score_native(self, candidate: Candidate) -> Score:
        prompt = candidate.prompt
        asked = (
            {"messages": await encode_messages(prompt.messages, native=True)}
            if prompt.messages
            else {"prompt": prompt.text or prompt.token_ids}
        )
        opener = {"thought_opener": candidate.thought_opener} if candidate.thought_opener else {}
        reply = await self._post("score", _ScoreResponse, **asked, **opener, text=candidate.text)
        return reply.to_score(reply.score)

    async def _score_vllm(self, candidate: Candidate) -> Score:
        if tag := self._step_tag:
            # Tags in the generated text are removed, or the generator could add steps of its own choosing.
            paragraphs = _BLANK_LINES.split(candidate.text.replace(tag, " "))
            steps = [paragraph.strip("\n") for paragraph in paragraphs if paragraph.strip()] or [""]
            *asked, answer = self._chat(candidate, tag.join(steps) + tag)
            # `encode_messages` would drop the answer's thought, which a process reward reads too.
            chat = [*await encode_messages(asked), {"role": answer.role, "content": answer.content}]
            pooled = await self._post("../pooling", _VllmPoolingResponse, model=self._model, messages=chat)
            rows = pooled.data[0].data[-len(steps) :]  # The prompt may hold tags too, so we count from the end.
            if len(rows) != len(steps):
                raise ConfigError(f"{self._name} judged {len(rows)} of {len(steps)} steps: check step_tag.")
            return pooled.to_score(rows[-1][self._label_index(rows[-1])])
        if self._reads == "pair":
            texts = {"text_1": self._question(candidate), "text_2": response_text(candidate)}
            paired = await self._post("../score", _VllmScoreResponse, model=self._model, use_activation=False, **texts)
            return paired.to_score(paired.data[0].score)
        read: dict[str, Any] = {"input": response_text(candidate)}
        if self._reads == "chat":
            read = {"messages": await encode_messages(self._chat(candidate, response_text(candidate)))}
        reply = await self._post("../classify", _VllmClassifyResponse, model=self._model, use_activation=False, **read)
        return reply.to_score(self._score_from_logits(reply.data[0].probs))

    async def _score_sglang(self, candidate: Candidate) -> Score:
        text = response_text(candidate)
        if self._reads == "chat":
            async with self._loading:
                source, reason = self._tokenizer or str(self._model), f"{self._name} scores only raw text"
                self._template = self._template or await LocalChatTemplate.load(source, reason)
            text = self._template.render_finished(self._chat(candidate, text))
        # /v1/classify would apply a softmax, which makes every score of a one-output model 1.
        reply = await self._post("../classify", _SglangClassifyResponse, text=text)
        return reply.to_score(self._score_from_logits(reply.embedding))

    async def _post(self, route: str, model_class: type[M], **body: Any) -> M:
        # Behind our own server, the reward may be a judge that thinks at length.
        watch = self._client.traffic.watch(is_silent=self._profile == "scaffolding")
        reply = await self._client.post(route, with_extra_body(body, self._extra_body), watch)
        watch.on_output()
        return parse(model_class, reply, self._name)

    def _question(self, candidate: Candidate) -> str:
        if candidate.prompt.token_ids is not None:
            raise ConfigError(f"{self._name} reads the question, and this prompt is token ids: use reads='text'.")
        return candidate.prompt.question

    def _chat(self, candidate: Candidate, answer: str) -> list[Message]:
        asked = candidate.prompt.messages or [Message(role="user", content=self._question(candidate))]
        return [*asked, Message(role="assistant", content=answer)]

    def _score_from_logits(self, logits: list[float]) -> float:
        index = self._label_index(logits)
        if len(logits) == 1:
            return logits[index]
        peak = max(logits)
        weights = [math.exp(logit - peak) for logit in logits]
        return weights[index] / sum(weights)

    def _label_index(self, outputs: list[float]) -> int:
        index = len(outputs) - 1 if self._label is None and len(outputs) <= 2 else self._label
        if index is None or not 0 <= index < len(outputs):
            raise ConfigError(f"{self._name} has {len(outputs)} outputs: give the index of the good one as label.")
        return index
