"""Finds a model's files, on disk or on the Hugging Face hub."""

import functools
import sys
from pathlib import Path

from cohort.errors import InputError, describe

SETTINGS = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
WEIGHTS = ["model*.safetensors"]


@functools.cache
def find_model(path: str, weights: bool) -> str:
    """Returns a folder with the model's settings and tokenizer, and its weights if asked."""
    if Path(path).is_absolute():
        if not Path(path).is_dir():
            raise InputError(f"model.path is {path}, which is not a folder.")
        return path
    if not weights:
        return _download(path, SETTINGS, revision=None, show_progress=False)
    folder = Path(find_model(path, False))  # named after its commit
    is_news = sys.stderr.isatty() and not any(folder.glob("*.safetensors"))
    return _download(path, WEIGHTS, revision=folder.name, show_progress=is_news)


def _download(hub_id: str, patterns: list[str], revision: str | None, show_progress: bool) -> str:
    from huggingface_hub import snapshot_download, utils  # here, as a local model need not wait

    (utils.enable_progress_bars if show_progress else utils.disable_progress_bars)()
    try:
        return str(
            snapshot_download(
                hub_id, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]
            )
        )
    except Exception as error:
        raise InputError(
            f"model.path is {hub_id}, which is no folder here and could not be fetched from the "
            f"Hugging Face hub ({describe(error)[:200]})."
        ) from error
