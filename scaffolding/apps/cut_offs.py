"""What `ask` and `eval` say when samples were cut off: how many, and if they are many, what to do about it."""

from collections.abc import Mapping
from typing import Any

from scaffolding.apps.terminal import counted

_MANY = 0.1  # as a share of the samples


def remark(cut_off: int, samples: int, advice: str) -> str:
    verb = "was" if cut_off == 1 else "were"
    count = f"{cut_off:,} of {counted(samples, 'sample')} {verb} cut off at a limit on tokens."
    return f"{count} {advice}" if advice and cut_off >= _MANY * samples else count


def advice(flags: Mapping[str, Any], *, thinks: bool) -> str:
    """Say what would let samples finish. `flags` holds the values of the command's flags, by name."""
    if flags.get("max_tokens"):
        remedy = "Raise --max-tokens"
    elif flags.get("budget_tokens"):
        remedy = "Raise --budget-tokens, or lower n"
    elif is_replay(flags):
        return "They were recorded that way."
    elif thinks:
        remedy = "Raise --max-tokens if the model's context allows"
    else:
        return (
            "That is the default limit or the end of the model's context. "
            "If the model repeats itself or runs on, see --repetition-penalty and --stop."
        )
    if thinks and not is_replay(flags):
        return f"{remedy}, or have the model think less, if it takes --reasoning-effort low or --no-thinking."
    return f"{remedy}."


def is_replay(flags: Mapping[str, Any]) -> bool:
    return all(spec.lower().startswith("replay:") for spec in flags.get("worker") or [""])
