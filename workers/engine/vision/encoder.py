"""`ImageEncoder`: runs the vision tower once for each image, on a thread of its own, and places images in prompts."""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from torch import Tensor

from scaffolding.errors import PromptError, PromptTooLong, WorkerLost
from scaffolding.types.image import Image
from scaffolding.workers.common.text.token_array import Tokens, token_array
from scaffolding.workers.engine.scheduler.batch import ON_DEVICE
from scaffolding.workers.engine.scheduler.images import PlacedImage
from scaffolding.workers.engine.scheduler.radix_cache import Ints
from scaffolding.workers.engine.vision.tower import ProcessedImage, VisionTower

CACHE_BYTES = 2**29  # of host memory, for the embeddings of the latest images
_KNOWN_IMAGES = 2**16  # An image keeps its id for far longer than its embeddings, since its KV cache may last longer.


@dataclass(frozen=True, eq=False)
class EncodedImage:
    tokens: Ints  # as in `ProcessedImage`
    rope_grid: Ints | None
    embeddings: Tensor
    content_id: int  # negative, and never given to another image


class ImagePrompt(NamedTuple):
    tokens: Tokens  # as the model's processor would give them
    cache_keys: Tokens  # the same, with each image's content id for its placeholders
    images: tuple[PlacedImage, ...]
    encoded: list[EncodedImage]  # While a task holds these, other tasks find them even if the cache has dropped them.


class ImageEncoder:
    """Embeddings are cached by the digest of their image's file, in LRU order (vLLM's encoder cache)."""

    def __init__(self, tower: VisionTower, context: int) -> None:
        self._tower, self._context = tower, context
        self._thread = ThreadPoolExecutor(1, "scaffolding-vision")
        self._closed = False
        ids = count(ON_DEVICE - 1, -1)
        self._content_id = lru_cache(_KNOWN_IMAGES)(lambda digest: next(ids))
        self._lock = threading.Lock()  # guards the next three
        self._alive: WeakValueDictionary[str, EncodedImage] = WeakValueDictionary()
        self._recent: OrderedDict[str, EncodedImage] = OrderedDict()
        self._recent_bytes = 0

    async def expand(self, tokens: Tokens, images: Sequence[Image]) -> ImagePrompt:
        """Put `images` into a prompt that has one placeholder for each."""
        if (found := tokens.count(self._tower.placeholder)) != len(images):
            raise PromptError(
                f"The model's chat template shows {found} of these {len(images)} images: put them in user messages."
            )
        text_length = len(tokens) - len(images)
        encoded = [each for image in images if (each := self._cached(image))]
        if len(encoded) < len(images):
            loop = asyncio.get_running_loop()
            encoded = await loop.run_in_executor(self._thread, self._encode, images, text_length)
        self._check_length(text_length + sum(len(each.tokens) for each in encoded))
        return self._place(np.frombuffer(tokens, np.int32), encoded)

    def close(self) -> None:
        """Fail the images that wait. This blocks until the tower has ended its current one."""
        self._closed = True
        self._thread.shutdown()

    def _encode(self, images: Sequence[Image], length: int) -> list[EncodedImage]:
        """All images are measured first, so that a prompt that is too long is refused before the tower runs."""
        found: dict[Image, EncodedImage | ProcessedImage] = {}
        for image in images:
            if image not in found:
                self._check_open()
                found[image] = self._cached(image) or self._tower.process(image)
            length += len(found[image].tokens)
            self._check_length(length)
        encoded = {image: self._embedded(image, each) for image, each in found.items()}
        return [encoded[image] for image in images]

    def _embedded(self, image: Image, found: EncodedImage | ProcessedImage) -> EncodedImage:
        if isinstance(found, EncodedImage):
            return found
        self._check_open()
        encoded = EncodedImage(found.tokens, found.rope_grid, self._tower.embed(found), self._content_id(image.digest))
        with self._lock:
            self._alive[image.digest] = self._recent[image.digest] = encoded
            self._recent_bytes += encoded.embeddings.nbytes
            while self._recent_bytes > CACHE_BYTES:
                self._recent_bytes -= self._recent.popitem(last=False)[1].embeddings.nbytes
        return encoded

    def _cached(self, image: Image) -> EncodedImage | None:
        digest = image.digest
        with self._lock:
            if digest in self._recent:
                self._recent.move_to_end(digest)
            return self._alive.get(digest)

    def _place(self, text: Ints, encoded: list[EncodedImage]) -> ImagePrompt:
        placeholder = self._tower.placeholder
        first, *rest = np.split(text, np.flatnonzero(text == placeholder))
        pieces, placed, length, shift = [first], [], len(first), 0
        for image, after in zip(encoded, rest, strict=True):
            positions, rope_positions = length + np.flatnonzero(image.tokens == placeholder).astype(np.int32), None
            if image.rope_grid is not None:  # text goes on from the image's highest position on any axis
                rope_positions = image.rope_grid + (positions.item(0) + shift)
                shift = int(rope_positions.max()) - positions.item(-1)
            placed.append(PlacedImage(positions, image.embeddings, placeholder, rope_positions, shift))
            pieces += [image.tokens, after[1:]]
            length += len(image.tokens) + len(after) - 1
        tokens = np.concatenate(pieces)
        if tokens[-1] == placeholder:  # the last token is a decode's input, and only prefill takes embeddings
            raise PromptError("The model's chat template ends with an image: add a question after it.")
        keys = tokens.copy()
        for image, each in zip(encoded, placed, strict=True):
            keys[each.positions] = image.content_id
        return ImagePrompt(token_array(tokens.tobytes()), token_array(keys.tobytes()), tuple(placed), encoded)

    def _check_open(self) -> None:
        if self._closed:
            raise WorkerLost("The worker was closed with work in flight.")

    def _check_length(self, length: int) -> None:
        if length >= self._context:
            raise PromptTooLong(
                f"The prompt has at least {length} tokens with its images, and the context holds {self._context} with "
                "the answer: shorten it, or use fewer images."
            )
