"""Reads a text file, whatever its encoding and its line ends, and perhaps compressed."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator

from cohort.data.spool import MAX_ROW_BYTES
from cohort.errors import InputError


def read_text(path: str, chunk: int | None = None) -> Iterator[str]:
    """Yields lines, or chunks of that size. Bytes that are not UTF-8 come as lone surrogates."""
    try:
        with gzip.open(path) if path.endswith(".gz") else open(path, "rb") as raw:
            text = io.TextIOWrapper(raw, _encoding_of(raw.peek(2)[:2]), errors="surrogateescape")
            while piece := text.read(chunk) if chunk else text.readline(MAX_ROW_BYTES + 1):
                yield piece.lstrip("\ufeff") if not chunk else piece  # joined files have a BOM each
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"The data file {path} cannot be read ({cause}).") from error
    except (UnicodeError, EOFError, zlib.error) as error:
        raise InputError(f"{path} is cut short or is not text; save it as UTF-8.") from error


def _encoding_of(start: bytes) -> str:
    if start in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "utf-16"
    if b"\0" in start:
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return "utf-8-sig"
