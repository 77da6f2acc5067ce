"""Decodes and encodes image files with Pillow, so that a model sees what a photo viewer would show."""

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

MAX_PIXELS = 80_000_000  # This is below the size at which Pillow warns of a decompression bomb.
# The largest ratio of the long side to the short. Many image processors scale the short side up to a few hundred pixels
# before they crop, so a tiny file that is one pixel high would take tens of gigabytes.
_MAX_ASPECT = 200

# The magic bytes of the formats that we accept, under Pillow's names. Pillow is limited to these, because it decodes
# some other formats by running external programs.
_SIGNATURES = {
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "JPEG": rb"\xff\xd8\xff",
    "WEBP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM....\0\0\0\0",
    "TIFF": rb"II[*+]\0|MM\0[*+]",  # "+" marks a BigTIFF.
}
# The content's size and the chunk's type. The content and a 4-byte checksum follow.
_PNG_CHUNK_HEADER = struct.Struct(">I4s")
_COMPRESSED_METADATA = re.compile(rb"zTXt|iCCP|iTXt[^\0]{1,79}\0\x01")
_SAFE_METADATA_BYTES = 1000  # zlib expands data at most 1,032 times, so this stays under Pillow's 1 MiB.


def media_type_of(data: bytes) -> str:
    return f"image/{_format_of(data).lower()}"


def decode(data: bytes, max_pixels: int = MAX_PIXELS) -> "PIL.Image.Image":
    """Decode the first frame to upright RGB. The size is checked from the header, before any pixel is decoded."""
    with _opened(data, max_pixels) as image:
        return _upright_rgb(image)


def check_size(data: bytes, max_pixels: int) -> None:
    """Raise `PromptError` if the image has too many pixels or is too narrow. Only the header is read."""
    with _opened(data, max_pixels):
        pass


def to_png_or_jpeg(data: bytes) -> bytes:
    """Convert to a file that any decoder reads as `decode` does. An upright, opaque 8-bit PNG or JPEG is kept."""
    with _opened(data, MAX_PIXELS) as image:
        image.load()
        name = _format_of(data)
        simple = image.mode in ("RGB", "L") and not image.has_transparency_data and _exif_transpose(image) is None
        if simple and name in ("PNG", "JPEG"):
            return _without_large_metadata(data)
        file = io.BytesIO()
        if name == "JPEG":  # A photo stays a JPEG, because a PNG would be several times the size.
            _upright_rgb(image).save(file, "JPEG", quality=95)
        else:
            _upright_rgb(image).save(file, "PNG", compress_level=3)
        return file.getvalue()


def encode(image: "PIL.Image.Image") -> bytes:
    """Encode a PIL image as a PNG file, which is lossless."""
    file = io.BytesIO()
    with _translating_errors("PIL"):
        _upright_rgb(image).save(file, "PNG", compress_level=1)
    return file.getvalue()


def _format_of(data: bytes) -> str:
    for name, signature in _SIGNATURES.items():
        if re.match(signature, data, re.DOTALL):
            return name
    if not data:
        raise PromptError("The image is empty.")
    found = "a HEIC, AVIF or video file" if data[4:8] == b"ftyp" else "in no format that can be read"
    raise PromptError(f"The image is {found}: save it as PNG, JPEG, WebP, GIF, BMP or TIFF.")


def _without_large_metadata(data: bytes) -> bytes:
    """Drop a PNG's large compressed text and colour-profile chunks.

    Pillow refuses a file in which one of them expands to over 1 MiB, as an image editor's history can.
    """
    if _format_of(data) != "PNG":
        return data
    kept, start, at = [], 0, 8
    while at + 8 <= len(data):
        size, kind = _PNG_CHUNK_HEADER.unpack_from(data, at)
        if size > _SAFE_METADATA_BYTES and _COMPRESSED_METADATA.match(data, at + 4):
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
    with _translating_errors(name):
        try:
            image = PIL.Image.open(io.BytesIO(_without_large_metadata(data)), formats=[name])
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
def _translating_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (PromptError, ConfigError):
        raise
    except Exception as error:  # Pillow's decoders raise many types, from SyntaxError to struct.error.
        reason = "its header cannot be read" if "cannot identify" in str(error) else f"{error!s:.100}"
        raise PromptError(f"The {name} image is truncated or corrupt: {reason}") from error


def _upright_rgb(image: "PIL.Image.Image") -> "PIL.Image.Image":
    """Apply the EXIF orientation, reduce to 8-bit RGB, and put any transparency on white."""
    import PIL.Image

    image.load()  # Loading applies a TIFF's orientation, so it must come before the tag is read.
    if (transpose := _exif_transpose(image)) is not None:
        image = image.transpose(transpose)
    if image.mode.startswith("I;16") or (image.mode == "I" and image.getextrema()[1] > 255):  # type: ignore[operator]
        image = _to_eight_bits(image)
    # A float image in the range 0 to 1 is scaled to 0 to 255. The range is measured in 8 bits, because a NaN in the
    # first pixel would make the float extrema NaN.
    if image.mode == "F" and image.convert("L").getextrema()[1] <= 1:  # type: ignore[operator]
        image = image.point(lambda value: value * 255 + 0.5)
    if image.has_transparency_data:
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}  # Drop the EXIF data, or the next reader would apply the orientation again.
    return image


def _to_eight_bits(image: "PIL.Image.Image") -> "PIL.Image.Image":
    """Scale 16-bit grey to 8 bits, where `convert` would clip it. Its transparent level, if any, becomes white."""
    clear = image.info.get("transparency")
    image = image.convert("I").point([255 if level == clear else round(level / 257) for level in range(2**16)], "L")
    image.info = {}  # The 16-bit transparent level must not be applied to the 8-bit values.
    return image


def _exif_transpose(image: "PIL.Image.Image") -> "PIL.Image.Transpose | None":
    """The transpose that the EXIF orientation asks for, if any.

    `ImageOps.exif_transpose` is not used because it also rewrites the other tags, and fails if they are damaged.
    """
    from PIL.ExifTags import Base
    from PIL.Image import Transpose

    transposes = {
        2: Transpose.FLIP_LEFT_RIGHT,
        3: Transpose.ROTATE_180,
        4: Transpose.FLIP_TOP_BOTTOM,
        5: Transpose.TRANSPOSE,
        6: Transpose.ROTATE_270,
        7: Transpose.TRANSVERSE,
        8: Transpose.ROTATE_90,
    }
    try:
        return transposes.get(image.getexif().get(Base.Orientation, 1))
    except Exception:  # Viewers show a photo with unreadable EXIF as it is stored.
        return None
