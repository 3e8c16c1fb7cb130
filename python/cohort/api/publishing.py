"""Takes a trained model from its run: into the caller's object, to a folder, or to the hub."""

import json
import shutil
from pathlib import Path
from typing import Any

from cohort.hub import ADAPTER_CONFIG


def with_weights_of(folder: Path, model: Any) -> Any:
    """Gives `model` the weights or the adapter in `folder`, and returns it or its PeftModel."""
    if not (folder / ADAPTER_CONFIG).exists():
        model.load_state_dict(type(model).from_pretrained(folder, dtype=model.dtype).state_dict())
        return model
    from peft import PeftModel, load_peft_weights, set_peft_model_state_dict

    if not isinstance(model, PeftModel):
        return PeftModel.from_pretrained(model, folder, is_trainable=True)
    set_peft_model_state_dict(model, load_peft_weights(str(folder), device="cpu"))
    return model


def copy_model(source: Path, folder: Path, base: str) -> None:
    """An adapter names its base by the run's copy of it, where the caller passed an object. In the
    copy it names `base`, as PEFT would."""
    if folder.resolve() == source.resolve():
        return
    # transformers would prefer an earlier model's one file to the new one's shards.
    for stale in folder.glob("model*.safetensors*"):
        stale.unlink()
    shutil.copytree(source, folder, dirs_exist_ok=True)
    if (file := folder / ADAPTER_CONFIG).exists():
        settings = json.loads(file.read_bytes())
        if Path(settings["base_model_name_or_path"]).parent.name == "inputs" and base:
            file.write_text(json.dumps(settings | {"base_model_name_or_path": base}, indent=2))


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
