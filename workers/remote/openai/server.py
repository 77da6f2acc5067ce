"""What a worker learns of its server when it starts. Nothing here makes the model generate."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from scaffolding.errors import ConfigError
from scaffolding.reasoning.formats import FORMATS
from scaffolding.types.sampling import THINKING_MAX_TOKENS, Sampling
from scaffolding.worker import Capabilities
from scaffolding.workers.common.sampling_defaults import checkpoint_defaults
from scaffolding.workers.remote.client import HttpClient
from scaffolding.workers.remote.errors import NotFound
from scaffolding.workers.remote.openai.defaults import OUR_DEFAULTS, SERVER_DEFAULTS, corrections
from scaffolding.workers.remote.openai.discovery import ServerInfo
from scaffolding.workers.remote.openai.profiles import OLLAMA_API, PROFILES, Profile
from scaffolding.workers.remote.openai.prompting.chat_template import LocalChatTemplate
from scaffolding.workers.remote.openai.prompting.controls import QUESTION, Controls, probe_controls
from scaffolding.workers.remote.openai.prompting.rendering import (
    LlamaCppRenderer,
    OllamaRenderer,
    RenderedPrompt,
    Renderer,
    ServerRenderer,
    TokenizeRenderer,
    VllmRenderer,
)
from scaffolding.workers.remote.openai.protocol import ollama
from scaffolding.workers.remote.openai.protocol.schema import LlamaCppProps, ServerVersion, parse
from scaffolding.workers.remote.probing import ask, ask_if_supported

_RENDERERS: Mapping[str | None, tuple[type[ServerRenderer], ...]] = {
    "vllm": (VllmRenderer, TokenizeRenderer),
    "tokenize": (TokenizeRenderer,),
    "apply-template": (LlamaCppRenderer,),
    "ollama": (OllamaRenderer,),
}
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_TOKEN_IN_TAG = re.compile(r"<[^<>]+>|\[/?\w+\]")
_PASS_TOKENIZER = "pass the model's tokenizer=, a Hugging Face id or folder, so that we can send the turn as raw text."


@dataclass(kw_only=True)
class Server:
    name: str
    info: ServerInfo
    profile: Profile
    controls: Controls
    props: LlamaCppProps
    renderer: Renderer | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)  # What we send for options that a task leaves unset.
    raw_defaults: Mapping[str, Any] = field(default_factory=dict)  # Likewise on /completions.
    knows_defaults: bool = True  # Otherwise only its samples can show that it decodes greedily.
    special_token_fields: Mapping[str, Any] = field(default_factory=dict)  # These keep a thought's tags in the text.
    erased: re.Pattern[str] | None = None  # Other special tokens that those fields let into the text.
    chat_erases_tags: bool = False  # Those fields work only on /completions.
    no_continuation: str = ""  # Why it cannot continue a turn, if it cannot.
    probes: int = 0  # How many requests have made its model generate for no sample.

    def capabilities(self) -> Capabilities:
        profile, props = self.profile, self.props
        fields: dict[str, Any] = {
            # Without the template that it needs for a chat, a server can still continue raw text.
            "continuation": not self.no_continuation or (profile.renderer == "local" and self.renderer is None),
            "tools": profile.tools and props.chat_template_caps.supports_tools,
            "images": profile.images and props.modalities.vision,
            "thinks": self.controls.thinks,
            "sampling": profile.sampling,
        }
        if listed := self.info.capabilities:
            fields = {name: getattr(listed, name) for name in fields} | {"sampling": profile.sampling & listed.sampling}
        limit = {} if profile.native else {"max_tokens": THINKING_MAX_TOKENS}
        fields["defaults"] = Sampling(**self.defaults, **limit)
        fields["continues_with_images"] = profile.prefill_fields is not None
        return Capabilities.model_validate(
            {"generate": True, "adapters": self.info.adapters, "note": self.no_continuation, **fields}
        )


async def inspect_server(
    client: HttpClient,
    info: ServerInfo,
    name: str,
    tokenizer: str | os.PathLike[str] | None,
    extra_body: Mapping[str, Any],
) -> Server:
    profile = PROFILES[info.profile]
    if profile.for_release:
        profile = profile.for_release(profile, await _fetch_version(client))
    if not profile.keep_alive:
        await client.open(keep_alive=False)
    props = await _fetch_props(client, profile)
    server = Server(name=name, info=info, profile=profile, controls=Controls(profile=profile), props=props)
    if listed := info.capabilities:
        server.profile = replace(profile, options={k: v for k, v in profile.options.items() if k in listed.sampling})
        server.defaults = server.raw_defaults = corrections(listed.defaults)
        return server

    stated: Mapping[str, Any] | None = props.default_generation_settings.params or None
    source, has_controls = props.chat_template, True
    rendered = await _find_renderer(server, client, tokenizer, extra_body)
    if rendered and profile.renderer == "ollama":
        details = parse(ollama.ModelDetails, await ask(lambda: client.post("../api/show", {"model": info.model})), name)
        stated, source, has_controls = details.defaults, details.template, "thinking" in details.capabilities
        server.profile = profile = OLLAMA_API
        props.modalities.vision = "vision" in details.capabilities  # It silently drops images for a text model.
        props.chat_template_caps.supports_tools = "tools" in details.capabilities
        server.controls = Controls(profile=profile, takes_controls=has_controls)
    if rendered and server.renderer:
        stated = stated if rendered.defaults is None else rendered.defaults
        server.controls = await probe_controls(server.controls, server.renderer, rendered.text, source)
    elif profile.prefill_fields is None:
        cause = "it continues only raw text" if profile.renderer == "local" else "its API starts a new turn"
        server.no_continuation = f"{cause}. Use whole samples" + (
            f"; or {_PASS_TOKENIZER}" if profile.raw_prompts else "."
        )
    if isinstance(local := server.renderer, LocalChatTemplate):
        server.controls = replace(server.controls, format=server.controls.format or local.thinking.format)
        if (
            "token ids" not in profile.raw_prompts
            and rendered
            and not rendered.text.startswith(await local.added_bos())
        ):
            server.no_continuation = "it adds a BOS token to raw text, and not to a chat. Use whole samples."
    _choose_defaults(server, stated)
    await _keep_thought_tags(server)
    return server


async def _find_renderer(
    server: Server, client: HttpClient, tokenizer: str | os.PathLike[str] | None, extra_body: Mapping[str, Any]
) -> RenderedPrompt | None:
    """Set `server.renderer` to the first that works, and return its prompt for `QUESTION`."""
    profile, model = server.profile, server.info.model
    reason, keeps_thoughts = f"{server.name} continues only raw text", bool(profile.thought_fields)
    candidates: list[Renderer] = []
    if tokenizer and profile.raw_prompts:
        candidates.append(await LocalChatTemplate.load(tokenizer, reason, keeps_thoughts=keeps_thoughts))
    elif profile.renderer == "local" and (_HUB_ID.fullmatch(model) or os.path.isdir(model)):  # noqa: ASYNC240
        with suppress(ConfigError):  # Whole samples need no template.
            candidates.append(await LocalChatTemplate.load(model, reason))
    candidates += [
        each(client, model, profile.thought_fields, extra_body) for each in _RENDERERS.get(profile.renderer, ())
    ]
    for renderer in candidates:
        # An older release or a gateway may lack the route.
        if (rendered := await ask_if_supported(partial(renderer.render, [QUESTION], (), {}))) and rendered.text:
            server.renderer = renderer
            return rendered
    return None


def _choose_defaults(server: Server, stated: Mapping[str, Any] | None) -> None:
    own = OUR_DEFAULTS
    if local := server.renderer if isinstance(server.renderer, LocalChatTemplate) else None:
        own = checkpoint_defaults(local.folder, None).model_dump(include=set(SERVER_DEFAULTS))
    needs = server.profile.needs_defaults
    server.knows_defaults = needs == "always" or stated is not None
    server.defaults = own if needs == "always" else corrections(stated or {})
    server.raw_defaults = own if needs else server.defaults


async def _keep_thought_tags(server: Server) -> None:
    profile, format = server.profile, server.controls.format
    server.special_token_fields = profile.special_token_fields
    if profile.preserves_tokens:
        # Of an unknown format, tags such as <|end|> are left out: in another model they end the turn.
        tags = [format.opener, format.ending] if format else [t for f in FORMATS if not f.framing for t in f.tags]
        server.special_token_fields = {"preserved_tokens": sorted(set(_TOKEN_IN_TAG.findall("".join(tags))))}
        if format is None and isinstance(server.renderer, LlamaCppRenderer):  # A chat keeps only the template's tags.
            erases = await ask_if_supported(partial(server.renderer.has_special_token, " ".join(tags)))
            server.chat_erases_tags = bool(erases)
    elif isinstance(local := server.renderer, LocalChatTemplate) and local.thinking.special_tokens:
        if profile.generation_config:
            server.no_continuation = "it erases this model's thought tags from raw text. Use whole samples."
        elif not profile.special_token_fields:
            server.special_token_fields = {"skip_special_tokens": False, "spaces_between_special_tokens": False}
            server.erased = local.other_special_tokens()


async def _fetch_version(client: HttpClient) -> str:
    reply = await ask_if_supported(lambda: client.get("../version"))  # A gateway may forward only the routes under /v1.
    return parse(ServerVersion, reply or {}, client.name).version


async def _fetch_props(client: HttpClient, profile: Profile) -> LlamaCppProps:
    if route := profile.props_route:
        with suppress(NotFound):  # A gateway may forward only the routes under /v1.
            return parse(LlamaCppProps, await ask(lambda: client.get(route)), client.name)
    return LlamaCppProps()
