"""Finds a model's files, on disk or on the Hugging Face hub."""

from pathlib import Path

from cohort.errors import InputError, describe

SETTINGS = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
WEIGHTS = ["model*.safetensors"]


def find_model(path: str, weights: bool) -> str:
    """Returns a folder with the model's settings and tokenizer, and its weights if asked."""
    if Path(path).is_absolute():
        if not Path(path).is_dir():
            raise InputError(f"model.path is {path}, which is not a folder.")
        return path

    import huggingface_hub  # here, as a local model need not wait for it

    try:
        folder = huggingface_hub.snapshot_download(
            path,
            allow_patterns=SETTINGS + (WEIGHTS if weights else []),
            ignore_patterns=["*/*"],
        )
    except Exception as error:
        raise InputError(
            f"model.path is {path}, which is no folder here and could not be fetched from the "
            f"Hugging Face hub ({describe(error)[:200]})."
        ) from error
    return str(folder)
