"""Reads an image in any of the forms in which data sets, tools and clients give one."""

import base64
import hashlib
import io
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cohort.errors import describe
from cohort.processes.results import is_pil_image, open_image, png_of

MAX_PIXELS = 64_000_000
MAX_BYTES = 64 << 20
FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"
THUMBNAIL = 256, 256
ORIENTATION = 0x0112  # EXIF's tag


@dataclass(frozen=True)
class Layout:
    """How the model's processor writes a picture of some size into a prompt."""

    marker: str  # which the chat template writes
    text: str  # which takes its place
    lengths: list[int]  # of each run of placeholders in that
    columns: int  # as in messages.Image


class Picture:
    """An image file that is known to decode. Another process gets it as an image of PIL."""

    layout: Layout  # once a Tower has measured it
    features: Any = None  # the Tower's task that encodes it, which lives as long as it does

    def __init__(self, data: bytes) -> None:
        from PIL import Image, UnidentifiedImageError

        try:
            image = Image.open(io.BytesIO(data), formats=FORMATS)
            _check_size(image.size)
            image.load()
            if image.getexif().get(ORIENTATION, 1) != 1:
                data = png_of(image)
                image = Image.open(io.BytesIO(data))
        except UnidentifiedImageError:
            raise ValueError(f"an image is no file of {', '.join(FORMATS)}") from None
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise ValueError(f"an image cannot be read ({describe(error)})") from error
        self.data, self.size = data, image.size
        self.digest = hashlib.sha256(data).hexdigest()[:32]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Picture) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return "[image of {} x {}]".format(*self.size)

    def __reduce__(self) -> tuple[Any, ...]:
        return open_image, (self.data,)

    def thumbnail(self) -> str:
        """As a data URL."""
        from PIL import Image

        small, file = open_image(self.data).convert("RGBA"), io.BytesIO()
        small.thumbnail(THUMBNAIL)
        on_white = Image.alpha_composite(Image.new("RGBA", small.size, "white"), small)
        on_white.convert("RGB").save(file, "JPEG")
        return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def read_picture(value: Any, folder: Path | None = None) -> Picture:
    """A path is relative to `folder`, or else to the current one. Without a folder, as for a
    request, no file is read. Raises ValueError."""
    if isinstance(value, dict):  # as `datasets`, verl and OpenAI's API have it
        if sizes := [key for key in value if re.search("pixels|resized", key) and value[key]]:
            raise ValueError(f"an image has its own {sizes[0]}; set that in data.processor_kwargs")
        return read_picture(source_in(value), folder)
    if is_pil_image(value):
        _check_size(value.size)
        return Picture(png_of(value))
    data = _bytes_at(str(value), folder) if isinstance(value, (str, Path)) else value
    if not isinstance(data, bytes):
        raise ValueError(
            f"an image is {value!r:.60}, but it must be one of PIL, bytes, a path or a data URL"
        )
    if len(data) > MAX_BYTES:
        raise ValueError("an image may have at most 64 MiB")
    return Picture(data)


def source_in(holder: dict[str, Any]) -> Any:
    """What a dict or a message's part has of its image, or None."""
    keys = "bytes", "image", "image_url", "url", "path"
    return next((holder[key] for key in keys if holder.get(key) is not None), None)


def _bytes_at(place: str, folder: Path | None) -> bytes:
    if found := re.match(r"data:[^,]*;base64,", place):
        return base64.b64decode(place[found.end() :])
    path = place.removeprefix("file://")
    if folder is None or re.match(r"[\w+]+://", path):
        raise ValueError(
            f"an image is at {place:.100}, but cohort fetches no address; give it as a data URL"
            + ", or download it" * (folder is not None)
        )
    try:
        file = next(each for each in (folder / path, Path(path)) if each.is_file())
        with file.open("rb") as stream:
            return stream.read(MAX_BYTES + 1)
    except (StopIteration, OSError) as error:
        why = (
            f"cannot be read ({error.strerror})" if isinstance(error, OSError) else "does not exist"
        )
        raise ValueError(f"the image {folder / path!s:.300} {why}") from None


def _check_size(size: tuple[int, int]) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise ValueError(
            f"an image has {size[0]} x {size[1]} pixels, but the limit is {MAX_PIXELS:,} in all"
        )
