"""Gets the prompt that a server's chat template makes, so that a partial turn can be appended to it as raw text.

A server's own way to continue a last assistant message passes that message through the template, which may close its
thought, insert an empty one, or trim it.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel

from scaffolding.types.prompt import Message, ToolSpec, tool_json
from scaffolding.workers.remote.client import HttpClient
from scaffolding.workers.remote.openai.protocol import ollama
from scaffolding.workers.remote.openai.protocol.request import encode_messages, with_extra_body
from scaffolding.workers.remote.openai.protocol.schema import M, parse


class RenderedPrompt(NamedTuple):
    text: str
    token_ids: tuple[int, ...] | None = None
    defaults: Mapping[str, Any] | None = None  # The sampling options that the server would use, if it says.


class Renderer(ABC):
    @abstractmethod
    async def render(
        self, messages: Sequence[Message], tools: Sequence[ToolSpec], controls: Mapping[str, Any]
    ) -> RenderedPrompt:
        """The prompt of a chat request that has the fields `controls`."""

    async def raw_prompt(self, prompt: RenderedPrompt, turn: str) -> str | Sequence[int]:
        """The `prompt` field with which the model sees `prompt` and then `turn`."""
        return prompt.text + turn

    async def added_bos(self) -> str:
        """The text of the token that the server puts before raw text, even if that already begins with one."""
        return ""


class ServerRenderer(Renderer):
    def __init__(
        self, client: HttpClient, model: str, thought_fields: Sequence[str], extra_body: Mapping[str, Any]
    ) -> None:
        self._client, self._model, self._thought_fields, self._extra_body = client, model, thought_fields, extra_body

    async def _chat(
        self, messages: Sequence[Message], tools: Sequence[ToolSpec], controls: Mapping[str, Any]
    ) -> dict[str, Any]:
        turns = await encode_messages(messages, thought_fields=self._thought_fields)
        offered = {"tools": list(map(tool_json, tools))} if tools else {}
        return with_extra_body({"messages": turns, **offered, **controls}, self._extra_body)

    async def _post(self, route: str, reply: type[M], body: Mapping[str, Any]) -> M:
        return parse(reply, await self._client.post(route, {"model": self._model, **body}), self._client.name)


class _Tokens(BaseModel):
    tokens: tuple[int, ...]


class _Detokenized(BaseModel):
    prompt: str | None = None  # vLLM's name.
    text: str | None = None  # SGLang's.


class TokenizeRenderer(ServerRenderer):
    """Uses /tokenize and /detokenize, as vLLM and SGLang have them. A continuation is sent as token ids."""

    _bos: str | None = None

    async def render(
        self, messages: Sequence[Message], tools: Sequence[ToolSpec], controls: Mapping[str, Any]
    ) -> RenderedPrompt:
        ids = (await self._post("../tokenize", _Tokens, await self._chat(messages, tools, controls))).tokens
        return RenderedPrompt(await self._decode(ids), ids)

    async def raw_prompt(self, prompt: RenderedPrompt, turn: str) -> Sequence[int]:
        ids = prompt.token_ids or ()
        if not turn:
            return ids
        # SentencePiece would put a space before a turn that is encoded alone. But the prompt must keep its own tokens,
        # which are in the prefix cache, and which its text does not always give back.
        whole = await self._encode(prompt.text + turn)
        return whole if whole[: len(ids)] == ids else ids + await self._encode(turn)

    async def added_bos(self) -> str:
        if self._bos is None:
            plain, special = await self._encode("a"), await self._encode("a", special=True)
            self._bos = await self._decode(special[:1]) if special[:1] != plain[:1] else ""
        return self._bos

    async def _encode(self, text: str, *, special: bool = False) -> tuple[int, ...]:
        return (await self._post("../tokenize", _Tokens, {"prompt": text, "add_special_tokens": special})).tokens

    async def _decode(self, ids: Sequence[int]) -> str:
        reply = await self._post("../detokenize", _Detokenized, {"tokens": ids, "skip_special_tokens": False})
        return reply.prompt or reply.text or ""


class _RenderedRequest(BaseModel):
    token_ids: tuple[int, ...]
    sampling_params: dict[str, Any]


class VllmRenderer(TokenizeRenderer):
    """Uses vLLM's render route. Unlike /tokenize, it shares all of the chat route's code, gpt-oss's included."""

    async def render(
        self, messages: Sequence[Message], tools: Sequence[ToolSpec], controls: Mapping[str, Any]
    ) -> RenderedPrompt:
        body = await self._chat(messages, tools, controls)
        request = await self._post("chat/completions/render", _RenderedRequest, body)
        return RenderedPrompt(await self._decode(request.token_ids), request.token_ids, request.sampling_params)


class _AppliedTemplate(BaseModel):
    prompt: str


class _Piece(BaseModel):
    piece: Any


class _Pieces(BaseModel):
    tokens: list[_Piece]


class LlamaCppRenderer(ServerRenderer):
    """Uses /apply-template, which leaves out a BOS token that the tokenizer will add."""

    _bos: str | None = None

    async def render(
        self, messages: Sequence[Message], tools: Sequence[ToolSpec], controls: Mapping[str, Any]
    ) -> RenderedPrompt:
        body = await self._chat(messages, tools, controls)
        return RenderedPrompt((await self._post("../apply-template", _AppliedTemplate, body)).prompt)

    async def added_bos(self) -> str:
        if self._bos is None:
            body = {"content": "", "add_special": True, "with_pieces": True}
            tokens = (await self._post("../tokenize", _Pieces, body)).tokens
            self._bos = str(tokens[0].piece) if tokens else ""
        return self._bos

    async def has_special_token(self, text: str) -> bool:
        bodies = [{"content": text, "parse_special": special} for special in (True, False)]
        return await self._post("../tokenize", _Tokens, bodies[0]) != await self._post(
            "../tokenize", _Tokens, bodies[1]
        )


class OllamaRenderer(ServerRenderer):
    """Uses `_debug_render_only`. Ollama tokenizes that text in the same way on its chat route and as a raw prompt."""

    async def render(
        self, messages: Sequence[Message], tools: Sequence[ToolSpec], controls: Mapping[str, Any]
    ) -> RenderedPrompt:
        # A release without that field answers the chat instead, and then stops after one token.
        body = await self._chat(messages, tools, controls) | {"_debug_render_only": True, "max_tokens": 1}
        route, body = ollama.request(body)
        return RenderedPrompt((await self._post(route, ollama.Rendered, body)).debug_info.rendered_template)
