"""The images of a request, checked before any worker decodes one."""

import asyncio
from collections.abc import Callable, Sequence

from scaffolding.apps.server.errors import ApiError, invalid
from scaffolding.apps.server.protocol.parts import Turn
from scaffolding.apps.server.settings import Settings
from scaffolding.errors import PromptError
from scaffolding.types import image_io
from scaffolding.types.candidate import Candidate
from scaffolding.types.image import Image
from scaffolding.types.prompt import Prompt

_AT_ONCE = 2  # requests being decoded: an image at the default limit takes 128 MB, and more while it is converted


class ImageGate:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._decoding = asyncio.Semaphore(_AT_ONCE)

    def count(self, turns: Sequence[Turn]) -> None:
        if (count := sum(turn.pictures for turn in turns)) > (most := self._settings.max_images):
            message = f"A request has at most {most:,} images, and this one has {count:,}."
            raise ApiError(400, "too_many_images", message, param="messages")

    async def check(self, start: Prompt | Candidate) -> None:
        """A damaged file is the client's mistake, and must not reach it as a failure of every sample."""
        if images := (start.prompt if isinstance(start, Candidate) else start).images:
            async with self._decoding:
                await asyncio.to_thread(self._check, images)

    def _check(self, images: Sequence[Image]) -> None:
        """Every header comes before any pixel, so that a bomb is refused at once wherever it is."""
        _each(images, lambda image: image_io.check_size(image.data, self._settings.max_image_pixels))
        _each(images, Image.to_pil)


def _each(images: Sequence[Image], check: Callable[[Image], object]) -> None:
    for number, image in enumerate(images, 1):
        try:
            check(image)
        except PromptError as error:
            raise invalid(f"Image {number}: {error}", "messages") from None
