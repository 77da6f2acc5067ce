"""The tags with which models mark their thoughts. To support another model, add a row to `FORMATS`."""

from typing import NamedTuple


class ThoughtFormat(NamedTuple):
    """One way to mark a thought. Tags are matched without regard to case."""

    opener: str
    closer: str
    header: str = ""  # what the model writes between the closer and its final text
    other_openers: tuple[str, ...] = ()
    other_closers: tuple[str, ...] = ()
    framing: tuple[str, ...] = ()  # Tags outside the thought that are not part of the final text, such as `header`'s.
    prompted: bool = (
        False  # A prompt may ask any model for these tags, so they do not show that it is a thinking model.
    )

    @property
    def ending(self) -> str:
        """The text to append to an open thought so that the model writes its final text next."""
        return self.closer + self.header

    @property
    def tags(self) -> tuple[str, ...]:
        return (self.opener, self.closer, *self.other_openers, *self.other_closers, *self.framing)


THINK = ThoughtFormat("<think>", "</think>")  # DeepSeek, Qwen, GLM, Nemotron and most others
HARMONY = ThoughtFormat(  # gpt-oss
    "<|channel|>analysis<|message|>",
    "<|end|>",
    header="<|start|>assistant<|channel|>final<|message|>",
    other_openers=("<|channel|>analysis",),
    other_closers=("<|channel|>final<|message|>", "<|channel|>final"),
    framing=(
        "<|start|>assistant",
        "<|channel|>commentary<|message|>",
        "<|constrain|>json<|message|>",  # It may follow the channel's name when the reply is JSON.
        "<|end|>",
        "<|return|>",
    ),
)

FORMATS = (
    THINK,
    HARMONY,
    ThoughtFormat("[THINK]", "[/THINK]"),  # Mistral
    ThoughtFormat("◁think▷", "◁/think▷"),  # Kimi
    ThoughtFormat("<|channel>thought", "<channel|>"),  # Gemma 4
    ThoughtFormat("<seed:think>", "</seed:think>"),  # Seed-OSS
    ThoughtFormat(  # Command A
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        header="<|START_RESPONSE|>",
        framing=("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    ),
    ThoughtFormat(  # Muse
        "to=self<|message|>",
        "<|eom|>",
        header="<|start|>assistant to=user<|message|>",
        framing=("<|start|>assistant", "to=user<|message|>", "<|eom|>"),
    ),
    ThoughtFormat(  # Inkling
        "<|content_thinking|>",
        "<|end_message|>",
        header="<|message_model|><|content_text|>",
        framing=("<|message_model|>", "<|content_text|>", "<|end_message|>"),
    ),
    ThoughtFormat(  # OpenThoughts and its descendants
        "<|begin_of_thought|>", "<|end_of_thought|>", framing=("<|begin_of_solution|>", "<|end_of_solution|>")
    ),
    *(
        ThoughtFormat(f"<{name}>", f"</{name}>", prompted=True)
        for name in ("thinking", "thought", "reasoning", "scratchpad")
    ),
)

TAGS = frozenset(tag for each in FORMATS for tag in each.tags)


def opener_at_end(prompt: str) -> str:
    """The tag with which a rendered prompt opens the model's thought, or "" if the turn starts outside one."""
    end = prompt[-100:].rstrip()
    return next((each.opener for each in FORMATS if end.endswith((each.opener, *each.other_openers))), "")


def format_in(template: str) -> ThoughtFormat | None:
    """The format that a chat template mentions, if any. A template may write a tag only in pieces, or only one tag."""
    if "<|channel|>" in template:
        return HARMONY
    for each in FORMATS:
        if each.opener in template or (each.closer in template and each.closer not in each.framing):
            return each
    return None
