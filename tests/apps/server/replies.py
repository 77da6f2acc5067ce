"""Reads replies of the official client, streamed or not."""

import pytest

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


async def choices(pending):
    """For each choice, its chunks as JSON; a whole reply is one chunk."""
    reply, found = await pending, {}
    for chunk in [reply] if hasattr(reply, "choices") else [chunk async for chunk in reply]:
        for choice in chunk.choices:
            found.setdefault(choice.index, []).append(choice.to_dict())
    return [found[index] for index in range(len(found))]


def text_of(chunks):
    return "".join(c["text"] if "text" in c else (c.get("delta") or c["message"])["content"] or "" for c in chunks)


def turn_of(chunks):
    """A chat choice's thought and content."""
    return "".join((c.get("delta") or c["message"]).get("reasoning_content", "") for c in chunks), text_of(chunks)
