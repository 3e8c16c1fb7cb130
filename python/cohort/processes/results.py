"""Turns whatever a reward returns or logs into plain JSON values."""

from __future__ import annotations

import base64
import inspect
import io
import itertools
import json
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

MAX_SCORE = 1e100  # its square, summed over a batch, is still finite
MAX_NAMES = 200  # of metrics, and of extras, in one call
MAX_NAME_LENGTH = 200
MAX_EXTRA_BYTES = 1 << 20
MAX_TRACEBACK = 8000
IMAGE_TYPES = "image", "image_url", "input_image"  # of a message's parts


@dataclass
class CallResult:
    """The scores, logged values and errors of one call."""

    scores: list[float | None]
    extras: list[dict[str, Any]]
    # Each fault is (first completion, end completion, what went wrong, traceback).
    faults: list[tuple[int, int, str, str]] = field(default_factory=list)
    # Set if the whole call failed: "error" if the reward raised or returned no list of scores, or
    # "process" if it timed out, its process died, or its row could not be sent.
    failure: str | None = None
    metrics: list[tuple[str, float]] = field(default_factory=list)
    returned: list[tuple[str, float]] = field(default_factory=list)  # beside a dict's score
    value: Any = None  # the answer to a job that is no reward's, such as a tool's result
    seconds: float = 0

    @classmethod
    def for_count(cls, completions: int) -> CallResult:
        return cls([None] * completions, [{} for _ in range(completions)])

    def log_metric(self, name: str, value: float) -> None:
        if len({name, *dict(self.metrics)}) > MAX_NAMES:
            raise ValueError(f"log_metric takes at most {MAX_NAMES} names")
        if abs(float(value)) <= MAX_SCORE:
            self.metrics.append((_name(name), float(value)))

    def log_extra(self, column: str, values: list[Any]) -> None:
        if len(values) != len(self.extras):
            raise ValueError(f"log_extra needs {len(self.extras)} values, one for each completion")
        for index, value in enumerate(values):
            self._add_extra(index, column, value)

    def fail(self, what: str, traceback: str = "", failure: str = "error") -> None:
        """Fails the whole call. `what` continues the sentence "The reward ..."."""
        self.failure = failure
        self.scores = [None] * len(self.scores)
        self.faults = [(0, len(self.scores), what, traceback)]

    def set_scores(self, result: Any) -> None:
        """Records what the reward returned, which should hold a number, None or a dict with a
        "score" for each completion. A bad item fails only its own completion."""
        count = len(self.scores)
        if inspect.isgenerator(result) or isinstance(result, map):
            result = list(itertools.islice(result, count + 1))
        is_list = hasattr(result, "__len__") and not isinstance(result, (str, bytes, Mapping, set))
        if not is_list or getattr(result, "ndim", 1) == 0 or len(result) != count:
            self.fail(f"returned {result!r:.120}, not a list of {count} scores")
            return
        for index, value in enumerate(result):
            try:
                self.scores[index] = self._score(index, value)
            except (TypeError, ValueError, KeyError, OverflowError, RuntimeError):
                what = f"returned {value!r:.120}, not a finite number or None"
                self.faults.append((index, index + 1, what, ""))

    def _score(self, index: int, value: Any) -> float | None:
        score = value["score"] if isinstance(value, Mapping) else value
        is_text = isinstance(score, (str, bytes))
        is_valid = score is None or (not is_text and abs(float(score)) <= MAX_SCORE)
        if isinstance(value, Mapping):
            for name, item in value.items():
                if name == "score":
                    continue
                self._add_extra(index, name, item)
                number = self.extras[index][_name(name)]
                if is_valid and isinstance(number, (int, float)) and abs(number) <= MAX_SCORE:
                    self.returned.append((_name(name), float(number)))
        if not is_valid:
            raise ValueError(score)
        return None if score is None else float(score)

    def _add_extra(self, index: int, name: str, value: Any) -> None:
        plain = to_json_value(value)
        names = self.extras[index].keys() | {_name(name)}
        if len(names) > MAX_NAMES or len(json.dumps(plain)) > MAX_EXTRA_BYTES:
            raise ValueError(f"a completion may have {MAX_NAMES} extras, of 1 MiB each")
        self.extras[index][_name(name)] = plain


def _name(name: Any) -> str:
    return str(name)[:MAX_NAME_LENGTH]


def to_json_value(value: Any, of_other: Callable[[Any], str] = str) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): to_json_value(item, of_other) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [to_json_value(item, of_other) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    is_plain = (
        value is None or isinstance(value, str) or (isinstance(value, int) and abs(value) < 2**63)
    )
    return value if is_plain else of_other(value)


def is_pil_image(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def open_image(data: bytes) -> Any:
    """A reward_python need not have Pillow."""
    try:
        from PIL import Image
    except ImportError:
        return data
    return Image.open(io.BytesIO(data))


def png_of(image: Any) -> bytes:
    """It is upright, as the image's EXIF says."""
    from PIL import ImageOps

    file, image = io.BytesIO(), ImageOps.exif_transpose(image)
    is_png_mode = image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
    (image if is_png_mode else image.convert("RGB")).save(file, "PNG", compress_level=1)
    return file.getvalue()


def data_url_or_text(value: Any) -> str:
    """For to_json_value, where a model is to read the images."""
    data = png_of(value) if is_pil_image(value) else value
    if not isinstance(data, bytes):
        return str(value)
    return f"data:;base64,{base64.b64encode(data).decode()}"
