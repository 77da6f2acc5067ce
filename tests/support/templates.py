"""Chat templates: the real ones that `make servers` unpacks from trl's wheel, and small ones of our own."""

from tests.support import missing
from tests.support.servers import INSTALLED

_REAL = INSTALLED / "trl" / "trl" / "chat_templates"


def real_template_names():
    """For parametrizing. Without the templates it still gives one name, so that the test skips or fails."""
    return sorted(file.stem for file in _REAL.glob("*.jinja") if "_training" not in file.stem) or ["qwen3"]


def real_template(name):
    if not _REAL.is_dir():
        missing("trl's chat templates are not installed: run `make servers`")
    return (_REAL / f"{name}.jinja").read_text()


def chat_template(generation_prompt="", earlier_thought=""):
    """A template whose model's turn begins with `generation_prompt`, and earlier ones with `earlier_thought`.

    Both are Jinja, and the second may read the message `m`.
    """
    return (
        "{% for m in messages %}<s>{{ m.role }}\n"
        f"{{% if m.role == 'assistant' %}}{earlier_thought}{{% endif %}}"
        "{{ m.content }}</s>{% endfor %}"
        f"{{% if add_generation_prompt %}}<s>assistant\n{generation_prompt}{{% endif %}}"
    )


PLAIN = chat_template()
OPENS_THOUGHT = chat_template("<think>\n")  # as DeepSeek-R1's does
# The model opens its own thought unless that is switched off, as Qwen3 does.
SWITCHED = chat_template("{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}")
