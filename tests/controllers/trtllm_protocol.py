"""The shapes of `tensorrt_llm.scaffolding`'s tasks and controllers, in its older and its newer layout."""

import copy
from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from types import SimpleNamespace


class Tag(Enum):
    GENERATION = "generation"


@dataclass(slots=True)  # so that writing a field that the layout lacks is an error
class _Inputs:
    input_str: str | None = None
    input_tokens: list | None = None
    skip_tokenizer: bool = False
    worker_tag: object = Tag.GENERATION
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop: object = field(default_factory=list)
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    num_logprobs: int | None = None
    n: int = 1
    best_of: int | None = None
    seed: int | None = None
    echo: bool = False
    logit_bias: dict | None = None
    suffix: str | None = None
    return_context_logits: bool = False


def _view(name):
    return property(lambda task: getattr(task.result.outputs[0], name) if task.result else None)


class Older:
    """Outputs are read-only views of `result`, and a winner is picked by assigning that."""

    @dataclass(slots=True)
    class GenerationTask(_Inputs):
        _result: object = None
        result = property(lambda task: task._result, lambda task, result: setattr(task, "_result", result))
        output_str, output_tokens, logprobs = _view("text"), _view("token_ids"), _view("logprobs")

        def adopt(self, other, text=None):
            self.result = other.result
            if text is not None:
                self.result.outputs[0].text = text

        def create_scaffolding_output(self):
            return self.result


class Newer:
    """Outputs are fields, and there is no `result`. A task takes any other attribute too."""

    @dataclass
    class GenerationTask(_Inputs):
        output_str: str | None = None
        output_tokens: list | None = None
        logprobs: list | None = None
        finish_reason: str | None = None

        def adopt(self, other, text=None):
            self.output_str = other.output_str if text is None else text

        def create_scaffolding_output(self):
            return SimpleNamespace(text=self.output_str, token_ids=self.output_tokens)


for _layout in (Older, Newer):

    @dataclass(slots=True)
    class StreamGenerationTask(_layout.GenerationTask):
        cancel_flag: bool = False
        streaming_step: int = 1
        request_handle: object = None
        end_flag: bool = False

    _layout.StreamGenerationTask = StreamGenerationTask


class ParallelProcess:
    def __init__(self, *generators):
        # With task collections, the library's are iterables and not generators.
        self.sub_gens = [type("Wrapped", (), {"__iter__": lambda _, each=each: each})() for each in generators]


class Controller:
    """`process` is a generator function of the task that holds the prompt."""

    def __init__(self, layout, process):
        self.layout, self.process, self.used = layout, process, False

    def clone(self):
        return copy.deepcopy(self)

    def generate(self, prompt):
        assert not self.used, "a controller holds the state of one request"
        self.used = True
        task = self.layout.GenerationTask(input_str=prompt)
        yield from self.process(task)
        return task.create_scaffolding_output()


def vote_by_result(process, n):
    """A vote that picks its winner as the library's does in both layouts: by assigning `result`."""

    def vote(task):
        samples = [copy.deepcopy(task) for _ in range(n)]
        yield ParallelProcess(*map(process, samples))
        counts = Counter(sample.output_str for sample in samples)
        task.result = max(samples, key=lambda sample: counts[sample.output_str]).result

    return vote


def built_in_controllers(layout):
    """The names of `tensorrt_llm.scaffolding` that the migration guide imports."""

    def generation(sampling_params):
        def process(task):
            for name, value in sampling_params.items():
                setattr(task, name, value)
            yield [task]

        return Controller(layout, process)

    def vote(generation_controller, default_sample_num):
        return Controller(layout, vote_by_result(generation_controller.process, default_sample_num))

    return SimpleNamespace(NativeGenerationController=generation, MajorityVoteController=vote)
