"""Puts a trained model on the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any


def model_card(name: str, base: str, dataset: str | None, tags: list[str]) -> str:
    """A path of the user's machine stays out of it."""
    facts: dict[str, Any] = {"library_name": "transformers", "tags": ["grpo", "cohort", *tags]}
    for key, value in {"base_model": base, "datasets": dataset}.items():
        if value and not Path(value).exists():
            facts[key] = value
    header = "".join(f"{key}: {json.dumps(value)}\n" for key, value in facts.items())
    origin = facts.get("base_model", "a local model")
    return f"---\n{header}---\n\n# {name}\n\nThis is {origin}, trained with GRPO by cohort.\n"


def upload(folder: Path, name: str, args: Any, message: str) -> tuple[str, Any]:
    """Returns the repository's whole name, and the commit."""
    from huggingface_hub import HfApi

    hub = HfApi(token=args.hub_token)
    repository = hub.create_repo(name, private=args.hub_private_repo, exist_ok=True).repo_id
    if args.hub_revision:
        hub.create_branch(repository, branch=args.hub_revision, exist_ok=True)
    commit = hub.upload_folder(
        repo_id=repository, folder_path=folder, commit_message=message, revision=args.hub_revision
    )
    return repository, commit
