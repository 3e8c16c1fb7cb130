"""Finds a model's files, on disk or on the Hugging Face hub."""

import functools
import json
import sys
from pathlib import Path

from cohort.errors import InputError, describe
from cohort.messages import FindModel, ModelFound

ADAPTER_CONFIG = "adapter_config.json"
SETTINGS = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
WEIGHTS = ["model*.safetensors", "adapter_model.safetensors"]


def find_model(request: FindModel) -> ModelFound:
    """Finds the settings and the tokenizer, and the weights if asked, of a model or an adapter."""
    base, key, revision, adapter = request.path, "model.path", request.revision, None
    if _is_adapter(request.path):
        adapter = _find(request.path, key, "", request.weights)
        file = Path(adapter) / ADAPTER_CONFIG
        try:
            settings = json.loads(file.read_bytes())
            base, key = settings["base_model_name_or_path"], f"base_model_name_or_path in {file}"
            revision = revision or settings.get("revision") or ""
            if Path(base).is_dir():  # PEFT writes a folder as it was typed
                base = str(Path(base).absolute())
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{file} names no base model ({describe(error)}).") from error
    folder = _find(base, key, revision, request.weights)
    return ModelFound(folder, base, adapter, "" if folder == base else Path(folder).name)


def _is_adapter(path: str) -> bool:
    return Path(_find(path, "model.path", "", False), ADAPTER_CONFIG).exists()


@functools.cache
def _find(path: str, key: str, revision: str, weights: bool) -> str:
    if Path(path).is_absolute():
        if not Path(path).is_dir():
            raise InputError(f"{key} is {path}, which is not a folder.")
        if not Path(path, "config.json").exists() and Path(path, "config.yaml").exists():
            raise InputError(
                f"{key} is {path}, which is a run or a checkpoint; name the run's model folder, "
                "or one that `cohort export` wrote."
            )
        return path
    if not weights:
        return _download(path, key, SETTINGS, revision or None, show_progress=False)
    folder = Path(_find(path, key, revision, False))  # named after its commit
    is_news = sys.stderr.isatty() and not any(folder.glob("*.safetensors"))
    return _download(path, key, WEIGHTS, folder.name, show_progress=is_news)


def _download(
    hub_id: str, key: str, patterns: list[str], revision: str | None, show_progress: bool
) -> str:
    # Imported here, as a local model need not wait for it.
    from huggingface_hub import constants, snapshot_download, utils

    (utils.enable_progress_bars if show_progress else utils.disable_progress_bars)()
    try:
        return str(
            snapshot_download(
                hub_id,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns=["*/*"],
                # Given a commit, it would ask the hub for a listing that older caches lack.
                local_files_only=constants.HF_HUB_OFFLINE,
            )
        )
    except Exception as error:
        raise InputError(
            f"{key} is {hub_id}, which is no folder here and could not be fetched from the "
            f"Hugging Face hub ({describe(error)[:200]})."
        ) from error
