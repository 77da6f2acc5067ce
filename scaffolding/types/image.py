"""`Image`, an image in a prompt. It holds the bytes of the encoded file, so Pillow is needed only to decode it."""

import base64
import hashlib
import os
import re
import threading
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from pydantic import Field, field_serializer

from scaffolding.errors import ConfigError, PromptError
from scaffolding.types import image_io
from scaffolding.types.base import Value

if TYPE_CHECKING:
    import PIL.Image

ImageLike: TypeAlias = "Image | str | os.PathLike[str] | bytes | PIL.Image.Image"

MAX_BYTES = 64 * 2**20
_DATA_URI = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_URL = re.compile(r"data:|[a-z][a-z0-9+.-]{1,20}://", re.IGNORECASE)
_converting = threading.Lock()  # Without this lock, every sample of a vote would convert the same image at once.


class Image(Value):
    """`Image(source)` takes a path, the bytes of a file, a data URI or a PIL image. No URL is ever fetched."""

    data: bytes = Field(repr=False)  # It is serialized as base64.
    media_type: str  # It is detected from `data`, because file names and declared types are often wrong.

    # Pydantic passes parsed JSON to `__init__` as keywords. `source` is positional-only, so that such input can never
    # make us read a file.
    def __init__(self, source: "ImageLike | None" = None, /, **fields: Any) -> None:
        data = fields.pop("data", None) if source is None else _bytes_of(source)
        if isinstance(data, str):
            data = _from_base64(data)
        if not isinstance(data, bytes):
            raise ConfigError("An Image takes a path, bytes, a data URI or a PIL image.")
        if len(data) > MAX_BYTES:
            raise PromptError(f"The image is over the limit of {MAX_BYTES >> 20} MiB: scale it down.")
        super().__init__(**fields | {"data": data, "media_type": image_io.media_type_of(data)})

    @property
    def url(self) -> str:
        """The file as a data URI."""
        return f"data:{self.media_type};base64,{self._base64}"

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of `data` in hex, which stands for the image in recordings and traces."""
        return hashlib.sha256(self.data).hexdigest()

    def to_pil(self) -> "PIL.Image.Image":
        """Decode it to upright RGB, with transparency on white. This blocks, and raises `PromptError` if it fails."""
        return image_io.decode(self.data)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Image) and self.data == other.data

    def __hash__(self) -> int:
        return hash(self.data)  # A bytes object caches its hash.

    @cached_property
    def _plain(self) -> "Image | None":
        """The result of `as_png_or_jpeg`, cached. None means that this image needs no conversion."""
        data = image_io.to_png_or_jpeg(self.data)
        # Caching `self` would make a reference cycle, which delays freeing the bytes.
        return None if data is self.data else Image(data)

    @cached_property
    def _base64(self) -> str:
        return base64.b64encode(self.data).decode()

    @field_serializer("data")
    def _dumped(self, data: bytes) -> str:
        return self._base64


def as_png_or_jpeg(image: Image) -> Image:
    """The image as an upright PNG or JPEG, for a server that may ignore EXIF or read only those formats.

    The first call for each image blocks while it decodes, and the result is cached.
    """
    with _converting:
        return image._plain or image


def from_url(url: str) -> Image:
    """The image in a data URI. Any other string is refused, so that no input can make us read a file or a URL."""
    return Image(_from_url(url))


def _from_url(url: str) -> bytes:
    if not (head := _DATA_URI.match(url)):  # The error does not quote the URL, because a signed URL is a secret.
        raise PromptError("An image must be inline, as data:image/png;base64,...: no URL or path is fetched.")
    return _from_base64(url[head.end() :])


def _from_base64(text: str) -> bytes:
    text = "".join(text.split())  # The `base64` command wraps its output in lines.
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise PromptError("The image's data is not valid base64.") from None


def _bytes_of(source: ImageLike) -> bytes:
    if isinstance(source, Image):
        return source.data
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, str) and _URL.match(source):
        return _from_url(source)
    if isinstance(source, str | os.PathLike):
        return _read(Path(source))
    if hasattr(source, "getexif"):
        return image_io.encode(source)
    raise ConfigError(f"An image is a path, bytes, a data URI or a PIL image, got {source!r:.60}")


def _read(path: Path) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"Cannot read the image {str(path)!r:.200}: {reason}") from None
