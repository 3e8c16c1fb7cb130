"""The forms of an image, its limits, and its place in a chat."""

import base64
import io
import pickle
import struct
import zlib

import pytest
from PIL import Image

from cohort.data.chats import as_plain_text, words_of
from cohort.images.parts import likely_image_column, read_column, with_pictures
from cohort.images.picture import read_picture


def file_of(image, form="PNG", **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


RED = Image.new("RGB", (3, 2), "red")
PNG = file_of(RED)
URL = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"


def test_every_form_gives_another_process_the_same_pixels(tmp_path):
    (tmp_path / "red.png").write_bytes(PNG)
    forms = [RED, RED.convert("CMYK"), PNG, URL, "red.png", f"file://{tmp_path}/red.png"]
    forms += [{"bytes": PNG, "path": "gone.png"}, {"bytes": None, "path": "red.png"}, {"url": URL}]
    for form in forms:
        assert pickle.loads(pickle.dumps(read_picture(form, tmp_path))).tobytes() == RED.tobytes()


def test_a_photograph_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert read_picture(file_of(RED, "JPEG", exif=exif)).size == (2, 3)
    assert read_picture(Image.open(io.BytesIO(file_of(RED, "JPEG", exif=exif)))).size == (2, 3)


@pytest.mark.parametrize("mode", ["1", "L", "P", "LA", "RGBA", "I;16"])
def test_any_mode_has_a_thumbnail(mode):
    thumbnail = read_picture(Image.new(mode, (1200, 600))).thumbnail()
    assert read_picture(thumbnail).size == (256, 128)


def test_what_cannot_be_read_is_refused_and_a_large_one_before_it_is_decoded(tmp_path):
    header = b"IHDR" + struct.pack(">II", 9000, 9000) + PNG[24:29]
    large = PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]
    for value, problem in [
        (large, "9000 x 9000 pixels"),
        (PNG[:45], "cannot be read"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "is no file of PNG"),
        ("https://example.org/a.png", "fetches no address"),
        ("gone.png", "gone.png does not exist"),
        ([[1, 2]], "must be one of PIL"),
        ({"image": RED, "max_pixels": 4}, "data.processor_kwargs"),
    ]:
        with pytest.raises(ValueError, match=problem):
            read_picture(value, tmp_path)
    with pytest.raises(ValueError, match="at most 64 images"):
        read_column({"images": [b""] * 65}, None, tmp_path)


def test_an_empty_cell_is_no_image_and_a_column_of_images_is_recognised(tmp_path):
    assert read_column({"image": "", "a": ""}, None, tmp_path) == ({"image": None, "a": ""}, [])
    for value in "a/b.JPG", [URL], RED, {"bytes": PNG, "path": None}:
        assert likely_image_column({"prompt": "See a.png", "photo": value}) == "photo"
    assert likely_image_column({"prompt": "See a.png", "answer": {"a": []}}) is None


@pytest.mark.parametrize(
    ("content", "count", "expected"),
    [
        ("a", 2, "# # a"),
        ("a<image>b", 1, "a # b"),
        ("a<image>b", 0, "a<image>b"),
        ([{"type": "text", "text": "a", "image": None}, {"type": "image", "text": None}], 1, "a #"),
        ([{"type": "image_url", "image_url": {"url": URL}}, {"type": "image"}], 1, "# #"),
        ("a<image>b", 2, None),
        ([{"type": "image"}], 0, None),
    ],
)
def test_a_rows_images_take_their_places(content, count, expected):
    chat, given = [{"role": "user", "content": content}], [read_picture(PNG)] * count
    if expected is None:
        with pytest.raises(ValueError, match="places for 1 images"):
            with_pictures(chat, given)
    else:
        [message] = as_plain_text(with_pictures(chat, given))
        assert words_of(message).replace("[image of 3 x 2]", "#") == expected
