"""One turn in each thought format, with the template and the tokens of a model that writes it."""

from typing import NamedTuple

from tests.support.reciter import save_reciter
from tests.support.templates import OPENS_THOUGHT, PLAIN, SWITCHED

THOUGHT = "Perhaps \\boxed{17}. Hm; no.\n\nTwo more are needed."
FINAL = "Nineteen it is; so\n\nthe answer is \\boxed{19}."


class Style(NamedTuple):
    text: str
    template: str = PLAIN
    opener: str = ""  # the one that the template writes
    special: tuple = ()
    added: tuple = ()
    eos: str = "</s>"

    def save(self, folder, **options):
        tokens = {"special": self.special, "added": self.added, "eos": self.eos}
        return save_reciter(folder, self.text, template=self.template, **tokens | options)


_TAGS = "<think>", "</think>"
STYLES = {
    "model-opened": Style(f"<think>\n{THOUGHT}\n</think>\n\n{FINAL}", SWITCHED, added=_TAGS),
    "template-opened": Style(f"{THOUGHT}\n</think>\n\n{FINAL}", OPENS_THOUGHT, "<think>"),
    "special-tokens": Style(f"{THOUGHT}</think>{FINAL}", OPENS_THOUGHT, "<think>", special=_TAGS),
    "mistral": Style(f"[THINK]{THOUGHT}[/THINK]{FINAL}"),
    "kimi": Style(f"◁think▷{THOUGHT}◁/think▷{FINAL}"),
    "gemma4": Style(f"<|channel>thought\n{THOUGHT}<channel|>{FINAL}"),
    "gpt-oss": Style(
        f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant<|channel|>final<|message|>{FINAL}",
        "{% for m in messages %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endfor %}<|start|>assistant",
        eos="<|return|>",
    ),
}
