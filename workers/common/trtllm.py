"""Facts about TensorRT-LLM's releases, which hold in this process, behind trtllm-serve and behind Triton."""

import re

# These apply to the model's turn alone. The library counts the prompt too, unless it gets `prompt_ignore_length`.
TURN_PENALTIES = frozenset({"presence_penalty", "frequency_penalty"})
# The PyTorch backend's sampler accepts these and ignores them before 1.3.0.
OPTIONS_SINCE_1_3 = TURN_PENALTIES | {"min_p", "repetition_penalty"}

# The errors for a prompt that passes `max_num_tokens`, or that leaves nothing of `max_seq_len` for an answer.
PROMPT_TOO_LONG = re.compile(
    r"(?:should not exceed|is (?:larger|greater) than) `?max_(?:num_tokens|seq_len)|`default_max_tokens` \(-?\d"
)
_PROMPT_LENGTH = re.compile(r"(?:prompt length|`splited_prompt_len`|`prompt_token_ids` length) \(?(\d{1,9})")


def refused_prompt_length(message: str) -> int | None:
    """The token count that an error of `PROMPT_TOO_LONG` gives for its prompt."""
    return int(found[1]) if (found := _PROMPT_LENGTH.search(message)) else None


def is_at_least(version: str, major: int, minor: int) -> bool:
    """Previews of that release do not count, since features arrive partway through them."""
    release = tuple(map(int, re.findall(r"\d{1,9}", version)[:2]))
    return release >= (major, minor) and not re.match(rf"{major}\.{minor}\.0\.?(a|b|rc|dev)", version)
