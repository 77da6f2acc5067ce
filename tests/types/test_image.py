"""Reading image files, and prompts that hold them."""

import base64
import json
import random
import subprocess
import sys
import zlib

import pytest
from pydantic import ValidationError

from scaffolding import Candidate, ConfigError, GenerateTask, Image, Message, Prompt, PromptError
from scaffolding.types.image import as_png_or_jpeg
from scaffolding.types.prompt import as_prompt, with_instruction

from tests.support.images import PIL, chunk, claiming, noise, part, saved, solid

RED, BLUE = solid("red"), solid("blue")
CORNERS = [(255, 0, 0), (0, 0, 255), (0, 0, 0), (255, 255, 255)]  # in reading order
TURNS = PIL.Image.Transpose


def scene():
    picture = PIL.Image.new("RGB", (64, 32))
    for index, colour in enumerate(CORNERS):
        picture.paste(PIL.Image.new("RGB", (32, 16), colour), (index % 2 * 32, index // 2 * 16))
    return picture


def turned(orientation, stored, format="JPEG"):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    return saved(scene().transpose(stored), format, exif=exif)


def see_through():
    """The white corner is transparent green."""
    picture = scene().convert("RGBA")
    picture.paste((0, 255, 0, 0), (32, 16, 64, 32))
    return picture


FILES = {
    "jpeg": saved(scene(), "JPEG", progressive=True),
    "mirrored": turned(2, TURNS.FLIP_LEFT_RIGHT),
    "upside down": turned(3, TURNS.ROTATE_180),
    "flipped": turned(4, TURNS.FLIP_TOP_BOTTOM),
    "transposed": turned(5, TURNS.TRANSPOSE),
    "portrait": turned(6, TURNS.ROTATE_90),
    "transverse": turned(7, TURNS.TRANSVERSE),
    "other portrait": turned(8, TURNS.ROTATE_270),
    **{f"portrait {format}": turned(6, TURNS.ROTATE_90, format) for format in ("PNG", "WEBP", "TIFF")},
    "damaged exif": saved(scene(), "JPEG", exif=b"Exif\0\0garbage"),
    "cmyk": saved(scene().convert("CMYK"), "JPEG"),
    "phone's pair": saved(scene(), "MPO", save_all=True, append_images=[scene().rotate(180)]),
    "palette": saved(scene().quantize(4)),
    "transparent": saved(see_through()),
    "transparent palette": saved(see_through().quantize(4)),
    "transparent webp": saved(see_through(), "WEBP", lossless=True),
    "animated gif": saved(scene(), "GIF", save_all=True, append_images=[scene().rotate(180)]),
    "big tiff": saved(scene(), "TIFF", big_tiff=True),
    "bmp": saved(scene(), "BMP"),
}


def assert_is_scene(picture):
    assert (picture.mode, picture.size) == ("RGB", (64, 32))
    for point, colour in zip([(8, 4), (56, 4), (8, 28), (56, 28)], CORNERS, strict=True):
        assert picture.getpixel(point) == pytest.approx(colour, abs=12)


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them_read_alike(name, tmp_path):
    (path := tmp_path / "wrong name.png").write_bytes(FILES[name])
    image = Image(path)
    assert_is_scene(image.to_pil())
    assert_is_scene(Image(image.to_pil()).to_pil())  # it is not turned twice
    assert_is_scene(Image(PIL.Image.open(path)).to_pil())
    path.write_bytes(as_png_or_jpeg(image).data)
    assert_is_scene(PIL.Image.open(path, formats=["PNG", "JPEG"]))  # by a reader that does nothing for it


@pytest.mark.parametrize("after_pixels", [False, True])
@pytest.mark.parametrize("head", [b"zTXtComment\0\0", b"iTXtXML:com.adobe.xmp\0\1\0\0\0", b"iCCPScanner\0\0"])
def test_a_png_with_megabytes_of_notes(head, after_pixels):
    clean = saved(scene())
    at = len(clean) - 12 if after_pixels else 33
    image = Image(clean[:at] + 2 * chunk(head + zlib.compress(b"<edit/>" * 200_000)) + clean[at:])
    assert_is_scene(image.to_pil())
    assert as_png_or_jpeg(image).data == clean


def test_sixteen_bits_are_scaled_and_not_clipped():
    assert Image(saved(PIL.Image.new("I;16", (2, 2), 100 * 257))).to_pil().getpixel((0, 0)) == (100, 100, 100)


def test_only_the_transparent_level_of_sixteen_bits_becomes_white():
    picture = PIL.Image.new("I;16", (2, 1), 100 * 257)
    picture.putpixel((1, 0), 100)
    assert Image(saved(picture, transparency=100)).to_pil().tobytes() == bytes([100] * 3 + [255] * 3)


@pytest.mark.parametrize("value", [0.4, 102.0])
@pytest.mark.parametrize("corner", [0.0, float("nan")])
def test_floats_run_to_one_or_to_255(value, corner):
    picture = PIL.Image.new("F", (2, 2), value)
    picture.putpixel((0, 0), corner)
    assert Image(saved(picture, "TIFF")).to_pil().getpixel((1, 1)) == (102, 102, 102)


def test_a_strip_at_the_limit_is_read():
    assert solid("red", (200, 1)).to_pil().size == (200, 1)


def test_a_clean_file_is_not_encoded_again():
    assert as_png_or_jpeg(RED) is RED


def test_every_source_gives_the_same_value(tmp_path):
    (path := tmp_path / "red").write_bytes(RED.data)
    wrapped = "data:image/jpeg;base64," + base64.encodebytes(RED.data).decode()
    prompt = Prompt("Q?", images=[path, str(path), RED.data, RED.url, wrapped, RED])
    assert set(prompt.images) == {RED} != {BLUE}
    assert repr(prompt.images[4]) == "Image(media_type='image/png')"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "empty"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "no format that can be read"),
        (b"\0\0\0\x18ftypheic", "HEIC"),
        (noise(64)[:900], "PNG image is truncated or corrupt"),
        (noise(64, "JPEG")[:900], "JPEG image is truncated or corrupt"),
        (claiming(9000, 9000), "9000 by 9000, over the limit"),
        (claiming(10**5, 10**5), "over the limit"),
        (claiming(201, 1), "201 by 1, and one side may be at most 200 times"),
        (claiming(1, 10**5), "at most 200 times"),
        ("data:image/png;base64,!!!!", "not valid base64"),
        ("http://127.0.0.1:1/a.png?key=secret", r"no URL or path is fetched\.$"),
        ("missing.png", "Cannot read the image 'missing.png': No such file"),
        (3, "An image is a path"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_says_why(source, message):
    with pytest.raises((PromptError, ConfigError), match=message):
        Image(source).to_pil()


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_decodes_or_raises_our_error():
    rng, refused = random.Random(0), 0
    for data in [*FILES.values()] * 10:
        at = rng.randrange(len(data))
        try:
            assert Image(data[:at] + rng.randbytes(2) + data[at + rng.choice([2, 50]) :]).to_pil().mode == "RGB"
        except PromptError:
            refused += 1
    assert refused


def test_parts_keep_their_order_everywhere():
    content = [{"type": "text", "text": "Is"}, part(RED), "like", "this:", BLUE]
    prompt = Prompt([{"role": "user", "content": content}])
    assert prompt.messages[0].parts == ("Is", RED, "like\nthis:", BLUE)
    assert with_instruction(prompt, "Say.").messages[0].parts == ("Is", RED, "like\nthis:", BLUE, "\n\nSay.")
    assert Prompt(prompt.messages, images=[BLUE]).messages[0].parts == (BLUE, "Is", RED, "like\nthis:", BLUE)
    reply = Candidate(prompt=prompt, text="No").reply(["And", RED])
    assert reply.images == (RED, BLUE, RED)
    task = GenerateTask(prompt=reply)
    again = GenerateTask.model_validate_json(task.model_dump_json(exclude_unset=True))
    assert (again, hash(again.prompt)) == (task, hash(reply))


def test_an_image_alone_is_a_prompt():
    assert as_prompt(Prompt("", images=[RED])).messages[0].parts == (RED,)
    with pytest.raises(ConfigError, match="last user turn"):
        Prompt(text="Q", images=[RED])
    with pytest.raises(ConfigError, match="must be a list"):
        Prompt("Q", images="photo.jpg")


def test_parsed_input_never_names_a_file(tmp_path):
    (path := tmp_path / "red.png").write_bytes(RED.data)
    file = str(path)
    turns = [{"content": [part(file)]}, {"content": [part(path.as_uri())]}]
    turns += [{"content": "Q", "images": [image]} for image in (file, {"data": file}, {"source": file})]
    for prompt in [{"messages": "Q", "images": [file]}, *({"messages": [{"role": "user"} | turn]} for turn in turns)]:
        with pytest.raises(ValidationError):
            GenerateTask.model_validate_json(json.dumps({"prompt": prompt}))
    assert Message(role="user", content=[file]).parts == (file,)


def test_a_message_that_was_stored_without_image_fields_loads():
    fields = {"role": "user", "content": "Q", "tool_calls": (), "tool_call_id": None, "token_ids": None}
    assert Message.model_validate(fields) == Message(role="user", content=["Q"])


def test_only_decoding_needs_pillow():
    code = "import sys; sys.modules['PIL'] = None; import scaffolding as s; print(s.Image(sys.argv[1]).media_type)"
    command = [sys.executable, "-c", f"{code}; s.Image(sys.argv[1]).to_pil()", RED.url]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stdout, "from the extra 'images'" in done.stderr) == ("image/png\n", True)
