"""Small image files that are generated for tests."""

import io
import struct
import zlib

from scaffolding import Image

from tests.support import need_module

need_module("PIL")

import PIL.Image  # noqa: E402


def saved(picture, format="PNG", **options):
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def solid(colour, size=(8, 8)):
    return Image(saved(PIL.Image.new("RGB", size, colour)))


def noise(side, format="PNG"):
    return saved(PIL.Image.effect_noise((side, side), 100), format)


def chunk(body):
    """A PNG chunk. `body` is its 4-byte type followed by its content."""
    return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))


def claiming(width, height):
    """A PNG of a few bytes whose header claims this size."""
    data = solid("red").data
    return data[:8] + chunk(b"IHDR" + struct.pack(">II", width, height) + data[24:29]) + data[33:]


def part(image):
    """An OpenAI content part."""
    return {"type": "image_url", "image_url": {"url": image if isinstance(image, str) else Image(image).url}}


def colour_of(task):
    """A script for `ScriptedWorker` that names the colour of each image in the prompt."""
    names = {(255, 0, 0): "red", (0, 0, 255): "blue"}
    return " ".join(names[image.to_pil().getpixel((0, 0))] for image in task.prompt.images) or "nothing"
