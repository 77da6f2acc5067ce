"""A stand-in for `tensorrt_llm`, with the signatures and traps that its source and manual describe.

It runs no model: every request is answered with the tokens of `Library.reply`, or of one of `Library.samples`.
"""

import asyncio
import json
import sys
from dataclasses import dataclass, field, make_dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace

from transformers import AutoTokenizer

OLDEST, OLD, NEW = "1.0.0", "1.2.1", "1.3.0"
# How the library refuses a long prompt: on submission, in the executor, and in the executor of older releases.
TOO_LONG = {
    "max_num_tokens": "The sum of prompt length ({length}.0), query length (0) should not exceed max_num_tokens "
    "({limit})",
    "max_seq_len": "`default_max_tokens` (0) must be greater than 0: max_seq_len ({limit}) - `splited_prompt_len` "
    "({length})",
    "older": "No max_tokens fit: prompt length {length} plus query length 0 is larger than max_seq_len {limit}",
}
PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
LLM_KEYWORDS = {
    *("max_batch_size", "max_seq_len", "max_num_tokens", "enable_chunked_prefill", "kv_cache_config", "lora_config"),
    *("pipeline_parallel_size", "moe_expert_parallel_size", "moe_tensor_parallel_size", "enable_attention_dp"),
    "guided_decoding_backend",
}
PARAMS = {
    **dict.fromkeys(("temperature", "top_p", "top_k", "min_p", "seed", "stop", "stop_token_ids", "end_id", "logprobs")),
    **dict.fromkeys((*PENALTIES, "prompt_ignore_length", "guided_decoding")),
} | {"max_tokens": 32, "n": 1, "include_stop_str_in_output": False, "ignore_eos": False, "detokenize": True}
PARAMS |= {"add_special_tokens": True}
IMAGE_TOKENS = 16  # The tokens that the input processor inserts for each image.


class RequestError(RuntimeError):
    pass


class EngineDeadError(RuntimeError):
    pass


@dataclass
class LoRARequest:
    lora_name: str
    lora_int_id: int
    lora_path: str = ""


@dataclass(kw_only=True)
class GuidedDecodingParams:
    json: str | dict | None = None
    regex: str | None = None


def _check_params(params):
    if params.top_k is not None and params.top_k < 0:
        raise ValueError("top_k is negative")
    if params.top_p is not None and not 0 <= params.top_p <= 1:
        raise ValueError("top_p is out of range")
    if params.n > 1 and is_greedy(params):
        raise ValueError("n > 1 under greedy decoding")


def is_greedy(params):
    unset = (params.temperature, params.top_p, params.top_k) == (None, None, None)
    return unset or params.temperature == 0 or params.top_k == 1 or params.top_p == 0


@dataclass
class Library:
    """One installed release, with the fields that a test sets and inspects."""

    version: str
    reply: list = field(default_factory=list)  # Token ids.
    # If there are any, requests that really sample get these replies in turn. Seeds play no part, as in a batch.
    samples: list = field(default_factory=list)
    kv_cache_tokens: int | None = None  # The executor lowers `max_seq_len` to this, and does not update `llm.args`.
    continues: bool = False  # Later requests go on in `reply` by as many tokens as their input is longer.
    guided_reply: list | None = None  # What a request with a grammar gets, from its first token on.
    burst: int = 1  # Tokens in each response, as with `stream_interval`.
    pause_at: int | None = None  # No response comes after this many tokens.
    fault: Exception | str | None = None  # An exception or a finish reason, which comes after two tokens.
    input_processor: str = "DefaultInputProcessor"  # The class's name. The default one only tokenizes.
    llms: list = field(default_factory=list)
    results: list = field(default_factory=list)

    def install(self, monkeypatch):
        fields = PARAMS | ({"logprobs_mode": "raw"} if self.version not in (OLDEST, OLD) else {})
        if self.version == OLDEST:
            del fields["prompt_ignore_length"]
        self.SamplingParams = make_dataclass(
            "SamplingParams",
            [(name, object, default) for name, default in fields.items()],
            kw_only=True,
            namespace={"__post_init__": _check_params},
        )
        modules = {
            "tensorrt_llm": {
                "__version__": self.version,
                "__path__": [],
                "SamplingParams": self.SamplingParams,
                "LLM": type("LLM", (LLM,), {"library": self, "backend": "pytorch"}),
            },
            "tensorrt_llm.executor": {"LoRARequest": LoRARequest},
            "tensorrt_llm.sampling_params": {"GuidedDecodingParams": GuidedDecodingParams},
        }
        if self.version in (OLDEST, OLD):
            engine = type("LLM", (LLM,), {"library": self, "backend": "tensorrt"})
            modules["tensorrt_llm._tensorrt_engine"] = {"LLM": engine}
        for name, members in modules.items():
            module = ModuleType(name)
            vars(module).update(members)
            monkeypatch.setitem(sys.modules, name, module)
        return self


class LLM:
    def __init__(
        self, model, tokenizer=None, trust_remote_code=False, tensor_parallel_size=1, dtype="auto", revision=None, **kw
    ):
        known = LLM_KEYWORDS | {"moe_config" if self.backend == "pytorch" else "enable_lora"}
        self.always_greedy = False
        if self.library.version == OLDEST and self.backend == "pytorch":
            known.add("enable_trtllm_sampler")
            self.always_greedy = not kw.get("enable_trtllm_sampler")
        for name in kw.keys() - known:
            raise ValueError(f"LLM got invalid argument: {name}")
        defaults = {"max_batch_size": 2048, "max_seq_len": None, "max_num_tokens": 8192, "lora_config": None}
        defaults |= {"enable_chunked_prefill": False, "enable_lora": self.backend == "pytorch"}
        self.args = SimpleNamespace(**defaults | kw, tensor_parallel_size=tensor_parallel_size)
        found = Path(tokenizer or model, "tokenizer.json").exists()
        self.tokenizer = SimpleNamespace(tokenizer=AutoTokenizer.from_pretrained(tokenizer or model)) if found else None
        self.input_processor = type(self.library.input_processor, (), {})()
        built = json.loads(Path(model, "config.json").read_text()).get("build_config", {})
        self.built_length = built.get("max_seq_len") if self.backend == "tensorrt" else None
        self.shut_down = False
        self.library.llms.append(self)

    def generate_async(self, inputs, sampling_params=None, lora_request=None, streaming=False, cache_salt=None):
        asyncio.get_running_loop()  # A result that is made outside an event loop cannot be awaited.
        library, params = self.library, sampling_params
        if self.shut_down:
            raise RuntimeError("LLM is shutting down")
        if not isinstance(inputs, str | list | dict) or not isinstance(params, library.SamplingParams):
            raise TypeError("unsupported inputs or sampling_params")
        assert all(params is not other.params for other in library.results), "SamplingParams is written to"
        assert not lora_request or (self.args.lora_config and self.args.enable_lora), "LoRA is not enabled"
        if library.version in (OLDEST, OLD) and self.backend == "pytorch":
            assert not params.min_p and params.repetition_penalty in (None, 1), "silently ignored"
            assert not params.presence_penalty and not params.frequency_penalty, "silently ignored"
        given = inputs
        if isinstance(inputs, dict):
            images = inputs["multi_modal_data"]["image"] if library.input_processor != "DefaultInputProcessor" else []
            text = self.tokenizer.tokenizer.encode(inputs["prompt"], add_special_tokens=params.add_special_tokens)
            inputs = text + [0] * IMAGE_TOKENS * len(images)
        if len(inputs) > self.args.max_num_tokens and not self.args.enable_chunked_prefill:
            raise RequestError(TOO_LONG["max_num_tokens"].format(length=len(inputs), limit=self.args.max_num_tokens))
        if library.kv_cache_tokens and len(inputs) >= library.kv_cache_tokens:
            message = TOO_LONG["older" if library.version == OLDEST else "max_seq_len"]
            raise RequestError(message.format(length=len(inputs), limit=library.kv_cache_tokens))
        if self.built_length and len(inputs) + params.max_tokens > self.built_length:
            raise ValueError(f"The prompt and max_tokens should not exceed max_seq_len ({self.built_length})")
        if library.kv_cache_tokens:  # The executor lowers the limit, and only logs that.
            params.max_tokens = min(params.max_tokens, library.kv_cache_tokens - len(inputs))
        if params.end_id is None:
            params.end_id = self.tokenizer.tokenizer.eos_token_id
        library.results.append(Result(self, inputs, params, lora_request, streaming))
        library.results[-1].given = given
        return library.results[-1]

    def shutdown(self):
        self.shut_down = True


class Result:
    """Iterating gives this same object each time, with longer lists. Nothing but `abort` stops it early."""

    def __init__(self, llm, inputs, params, lora_request, streaming):
        self.prompt_token_ids, self.params, self.lora_request = inputs, params, lora_request
        self.outputs = [SimpleNamespace(text="", token_ids=[], logprobs=[], finish_reason=None)]
        self.finished = self.aborted = False
        self._llm, self._library, self._streaming = llm, llm.library, streaming
        samples = [] if llm.always_greedy or is_greedy(params) else llm.library.samples
        self._reply = samples[len(llm.library.results) % len(samples)] if samples else llm.library.reply
        if llm.library.continues:
            self._reply = self._reply[len(inputs) - len((llm.library.results or [self])[0].prompt_token_ids) :]
        if params.guided_decoding and llm.library.guided_reply:
            self._reply = llm.library.guided_reply
        # The default scheduler, GUARANTEED_NO_EVICT, starts a request only when the KV cache has this much room.
        self.reserved = len(inputs) + params.max_tokens
        repeated = any(other.prompt_token_ids == inputs for other in llm.library.results)
        self.cached_tokens = len(inputs) - 1 if repeated else 0
        if llm.library.version not in (OLDEST, OLD):
            self.error = None

    def abort(self):
        self.aborted = True

    def __aiter__(self):
        return self

    async def __anext__(self):
        if self.finished:
            raise StopAsyncIteration
        library, output = self._library, self.outputs[0]
        await (asyncio.Event().wait() if len(output.token_ids) == library.pause_at else asyncio.sleep(0))
        if library.fault and len(output.token_ids) == 2:
            return self._fail(library.fault)
        for _ in range(library.burst if self._streaming else self.params.max_tokens):
            if not self.finished:
                self._sample(self._reply[len(output.token_ids)])
        if self.params.detokenize:
            output.text = self._llm.tokenizer.tokenizer.decode(output.token_ids, skip_special_tokens=True)
        return self

    def _sample(self, token):
        """The sampled token has the log-probability -2, behind two others unless decoding is greedy."""
        params, output, old = self.params, self.outputs[0], self._library.version in (OLDEST, OLD)
        listed = not params.ignore_eos and token in (params.stop_token_ids or ())
        if listed or (not params.ignore_eos and token == params.end_id):
            output.finish_reason = "stop"
        elif len(output.token_ids) + 1 == params.max_tokens:
            output.finish_reason = "length"
        self.finished = output.finish_reason is not None
        if token == params.end_id and self.finished and self._llm.backend == "tensorrt":
            return  # The C++ runtime leaves the EOS token out.
        if not listed or token == params.end_id or params.include_stop_str_in_output:
            output.token_ids.append(token)  # A second end token is otherwise trimmed, and its log-probability is not.
        if params.logprobs or (params.logprobs == 0 and not old):
            order = [(token, -2.0)] if is_greedy(params) else [(66, -1.0), (67, -1.5), (token, -2.0)]
            table = dict(order[: params.logprobs]) | ({} if old else {token: -2.0})
            output.logprobs.append({id_: SimpleNamespace(logprob=value) for id_, value in table.items()})

    def _fail(self, fault):
        self.finished = True
        if isinstance(fault, str):
            self.outputs[0].finish_reason = fault
        elif isinstance(fault, RequestError) and self._library.version not in (OLDEST, OLD):
            self.error = str(fault)
        else:
            raise fault
        return self
