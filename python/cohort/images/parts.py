"""Puts a row's images, and those of messages, into a chat: each as a part whose `image` is a
Picture. Whatever is at fault raises ValueError."""

import copy
import itertools
import re
from pathlib import Path
from typing import Any

from cohort.data.chats import Chat
from cohort.data.rows import IMAGE_COLUMNS, Row
from cohort.images.picture import Picture, read_picture, source_in
from cohort.processes.results import IMAGE_TYPES, is_pil_image
from cohort.user_code import find_column

MAX_PICTURES = 64
IMAGE_PLACE = re.compile(r"data:image/|\S+\.(png|jpe?g|webp|gif|bmp|tiff?)$", re.IGNORECASE)
MARK = "<image>"  # verl's, for the place of the next one


def image_column_of(row: Row, named: str | None) -> str | None:
    return next((name for name in _columns_of(row, named) if row[name] not in (None, "", [])), None)


def _columns_of(row: Row, named: str | None) -> list[str]:
    names = [named] if named and find_column(named, row) else IMAGE_COLUMNS
    return [*filter(None, (find_column(name, row) for name in names))]


def likely_image_column(row: Row) -> str | None:
    """One that seems to hold images, for a warning."""

    def is_image(value: Any) -> bool:
        if isinstance(value, list):
            return any(map(is_image, value[:1]))
        if isinstance(value, dict):
            return value.keys() == {"bytes", "path"}
        is_place = isinstance(value, str) and IMAGE_PLACE.match(value)
        return bool(is_place) or is_pil_image(value)

    return next((name for name, value in row.items() if is_image(value)), None)


def read_column(row: Row, named: str | None, folder: Path) -> tuple[Row, list[Picture]]:
    """Returns the row with Pictures in its column of images, and those. A CSV file's empty cell
    becomes None."""
    row = copy.copy(row)
    row.update({name: None for name in _columns_of(row, named) if row[name] == ""})
    if not (column := image_column_of(row, named)):
        return row, []
    is_list = isinstance(row[column], (list, tuple))
    values = row[column] if is_list else [row[column]]
    check_count(len(values))
    pictures = [read_picture(value, folder) for value in values]
    row[column] = pictures if is_list else pictures[0]
    return row, pictures


def with_pictures(chat: Chat, given: list[Picture], folder: Path | None = None) -> Chat:
    """The `given` ones fill the image parts that have none. Without any such parts they take the
    places of the marks in the text, or else come first in the user's first message."""
    if given and not image_parts(chat):
        chat = _with_empty_parts(chat, len(given))
    parts = image_parts(chat)
    check_count(len(parts))
    empty = sum(source_in(part) is None for part in parts)
    if len(given) != empty and (empty or len(given) != len(parts)):
        raise ValueError(
            f"the messages have places for {empty or len(parts)} images, but the row has "
            f"{len(given)}; check data.image_column"
        )
    spare = iter(given)

    def read(part: Any) -> Any:
        if not _is_image(part):
            return part
        picture = next(spare) if source_in(part) is None else read_picture(part, folder)
        return {"type": "image", "image": picture}

    return [
        each | {"content": [*map(read, each["content"])]} if image_parts([each]) else each
        for each in chat
    ]


def _with_empty_parts(chat: Chat, count: int) -> Chat:
    def parts_of(message: dict[str, Any]) -> list[Any]:
        content = message.get("content") or []
        return content if isinstance(content, list) else [{"type": "text", "text": content}]

    def split(part: Any) -> list[Any]:
        text = part.get("text") if isinstance(part, dict) else part
        if not isinstance(text, str):
            return [part]
        pieces = filter(None, re.split(f"({MARK})", text))
        return [{"type": "image"} if p == MARK else {"type": "text", "text": p} for p in pieces]

    def with_marks(message: dict[str, Any]) -> dict[str, Any]:
        parts = [*itertools.chain.from_iterable(map(split, parts_of(message)))]
        has_marks = message["role"] != "assistant" and any(map(_is_image, parts))
        return message | {"content": parts} if has_marks else message

    if image_parts(marked := [*map(with_marks, chat)]):
        return marked
    first = next((at for at, each in enumerate(chat) if each["role"] == "user"), None)
    if first is None:
        raise ValueError("the row has an image, but no message of the user's to put it in")
    opened = chat[first] | {"content": [{"type": "image"}] * count + parts_of(chat[first])}
    return [*chat[:first], opened, *chat[first + 1 :]]


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in IMAGE_TYPES


def image_parts(chat: Chat) -> list[dict[str, Any]]:
    lists = (each["content"] for each in chat if isinstance(each.get("content"), list))
    return [*filter(_is_image, itertools.chain.from_iterable(lists))]


def check_count(count: int) -> None:
    if count > MAX_PICTURES:
        raise ValueError(f"a prompt may have at most {MAX_PICTURES} images, but it has {count}")
