"""Image files to pixels and back, so that a model sees what a photo viewer would show."""

import io
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from scaffolding.errors import ConfigError, PromptError
from scaffolding.extras import needs_extra

if TYPE_CHECKING:
    import PIL.Image

MAX_PIXELS = 80_000_000  # below where Pillow starts to warn of a bomb
# Of the long side to the short. Many processors scale the short side up to a few hundred pixels before they crop, so a
# file of a few hundred bytes that is one pixel high would take tens of gigabytes.
_MAX_ASPECT = 200

# By Pillow's names. It reads many more formats, some by running other programs, and is never let to try them.
_SIGNATURES = {
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "JPEG": rb"\xff\xd8\xff",
    "WEBP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM....\0\0\0\0",
    "TIFF": rb"II[*+]\0|MM\0[*+]",  # "+" marks a BigTIFF
}
_CHUNK_HEAD = struct.Struct(">I4s")  # of a PNG: the size of a chunk's content and its kind; a checksum follows that
_PACKED_NOTE = re.compile(rb"zTXt|iCCP|iTXt[^\0]{1,79}\0\x01")
_SAFE_NOTE_BYTES = 1000  # zlib unpacks to at most 1,032 times the size


def media_type_of(data: bytes) -> str:
    return f"image/{_format_of(data).lower()}"


def decode(data: bytes, max_pixels: int = MAX_PIXELS) -> "PIL.Image.Image":
    """Upright RGB, of the first frame if there are several. The size is checked from the header, before decoding."""
    with _opened(data, max_pixels) as image:
        return _flattened(image)


def check_size(data: bytes, max_pixels: int) -> None:
    """Reads only the header."""
    with _opened(data, max_pixels):
        pass


def plain(data: bytes) -> bytes:
    """A file that any decoder reads as `decode` does. An upright, opaque 8-bit PNG or JPEG is not encoded again."""
    with _opened(data, MAX_PIXELS) as image:
        image.load()
        name = _format_of(data)
        simple = image.mode in ("RGB", "L") and not image.has_transparency_data and _turn_of(image) is None
        if simple and name in ("PNG", "JPEG"):
            return _without_notes(data)
        file = io.BytesIO()
        if name == "JPEG":  # as a PNG, a photo would be several times the size
            _flattened(image).save(file, "JPEG", quality=95)
        else:
            _flattened(image).save(file, "PNG", compress_level=3)
        return file.getvalue()


def encode(image: "PIL.Image.Image") -> bytes:
    """As a PNG file, which loses nothing."""
    file = io.BytesIO()
    with _reading("PIL"):
        _flattened(image).save(file, "PNG", compress_level=1)
    return file.getvalue()


def _format_of(data: bytes) -> str:
    for name, signature in _SIGNATURES.items():
        if re.match(signature, data, re.DOTALL):
            return name
    if not data:
        raise PromptError("The image is empty.")
    found = "a HEIC, AVIF or video file" if data[4:8] == b"ftyp" else "in no format that can be read"
    raise PromptError(f"The image is {found}: save it as PNG, JPEG, WebP, GIF, BMP or TIFF.")


def _without_notes(data: bytes) -> bytes:
    """Pillow refuses a PNG whose text or colour profile unpacks to over 1 MiB, as an editor's history can."""
    if _format_of(data) != "PNG":
        return data
    kept, start, at = [], 0, 8
    while at + 8 <= len(data):
        size, kind = _CHUNK_HEAD.unpack_from(data, at)
        if size > _SAFE_NOTE_BYTES and _PACKED_NOTE.match(data, at + 4):
            kept.append(data[start:at])
            start = at + size + 12
        at = len(data) if kind == b"IEND" or not kind.isalpha() else at + size + 12
    return b"".join([*kept, data[start:]]) if kept else data


@contextmanager
def _opened(data: bytes, max_pixels: int) -> Iterator["PIL.Image.Image"]:
    with needs_extra("images", "Reading an image"):
        import PIL.Image

    name = _format_of(data)
    advice = f"over the limit of {max_pixels:,} pixels: scale it down."
    with _reading(name):
        try:
            image = PIL.Image.open(io.BytesIO(_without_notes(data)), formats=[name])
        except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
            raise PromptError(f"The image is {advice}") from None
        if image.width * image.height > max_pixels:
            raise PromptError(f"The image is {image.width} by {image.height}, {advice}")
        if max(image.size) > _MAX_ASPECT * min(image.size):
            raise PromptError(
                f"The image is {image.width} by {image.height}, and one side may be at most {_MAX_ASPECT} times the "
                "other: crop it."
            )
        yield image


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (PromptError, ConfigError):
        raise
    except Exception as error:  # Pillow's decoders raise many kinds, from SyntaxError to struct.error
        reason = "its header cannot be read" if "cannot identify" in str(error) else f"{error!s:.100}"
        raise PromptError(f"The {name} image is truncated or corrupt: {reason}") from error


def _flattened(image: "PIL.Image.Image") -> "PIL.Image.Image":
    import PIL.Image

    image.load()  # which turns a TIFF upright by itself
    if (turn := _turn_of(image)) is not None:
        image = image.transpose(turn)
    if image.mode.startswith("I;16") or (image.mode == "I" and image.getextrema()[1] > 255):  # type: ignore[operator]
        image = _eight_bits(image)
    # In 8 bits, since a first pixel that is NaN would make the extremes NaN.
    if image.mode == "F" and image.convert("L").getextrema()[1] <= 1:  # type: ignore[operator]
        image = image.point(lambda value: value * 255 + 0.5)  # or it would be all black
    if image.has_transparency_data:
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}  # or the next reader would apply the orientation again
    return image


def _eight_bits(image: "PIL.Image.Image") -> "PIL.Image.Image":
    """Of 16-bit grey, which `convert` would clip. Its transparent level, if it has one, becomes white."""
    clear = image.info.get("transparency")
    image = image.convert("I").point([255 if level == clear else round(level / 257) for level in range(2**16)], "L")
    image.info = {}  # or that level would be looked for among the new ones
    return image


def _turn_of(image: "PIL.Image.Image") -> "PIL.Image.Transpose | None":
    """What EXIF asks for. `ImageOps.exif_transpose` also rewrites the other tags, and fails on damaged ones."""
    from PIL.ExifTags import Base
    from PIL.Image import Transpose

    turns = {
        2: Transpose.FLIP_LEFT_RIGHT,
        3: Transpose.ROTATE_180,
        4: Transpose.FLIP_TOP_BOTTOM,
        5: Transpose.TRANSPOSE,
        6: Transpose.ROTATE_270,
        7: Transpose.TRANSVERSE,
        8: Transpose.ROTATE_90,
    }
    try:
        return turns.get(image.getexif().get(Base.Orientation, 1))
    except Exception:  # viewers show a photo with unreadable EXIF as it is stored
        return None
