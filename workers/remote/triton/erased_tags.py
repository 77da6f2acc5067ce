"""A deployment decodes its reply without special tokens, which erases some models' thought tags."""

from scaffolding.errors import ConfigError
from scaffolding.reasoning.parser import parse_turn
from scaffolding.workers.common.text.detokenizer import TurnStart
from scaffolding.workers.common.text.thinking import Thinking


def check_readable(thinking: Thinking, prompt: str, start: TurnStart) -> None:
    """Refuse a turn whose thought would leave no trace of its end, since a guess in it would count as the answer."""
    if (marks := thinking.format) is None or _remains(thinking, marks.ending):
        return
    # Some models that never think have the tokens too. One that has no switch is told of its tags in the prompt.
    if start.may_think and (thinking.thinks or marks.opener in prompt):
        raise ConfigError(
            f"A Triton deployment erases {marks.closer}, so this model's thought cannot be told from its answer: "
            "set thinking=False if it has that switch, or serve it another way."
        )


def restore_tags(thinking: Thinking, start: TurnStart, reply: str) -> str:
    """Put back the tags that leave words behind, as gpt-oss's leave the names of its channels."""
    if (marks := thinking.format) is None or not thinking.special_tokens:
        return reply
    opener, ending, header = (_remains(thinking, tag) for tag in (marks.opener, marks.ending, marks.header))
    in_thought = parse_turn(start.prefix, start.opener).unclosed is not None
    if opener and not (start.prefix or start.opener) and reply.lstrip().startswith(opener):
        reply, in_thought = reply.replace(opener, marks.opener, 1), True
    elif header and start.prefix.endswith(marks.closer) and reply.startswith(header):
        reply = reply.replace(header, marks.header, 1)
    return reply.replace(ending, marks.ending, 1) if in_thought and ending else reply


def _remains(thinking: Thinking, tag: str) -> str:
    for token in thinking.special_tokens:
        tag = tag.replace(token, "")
    return tag
