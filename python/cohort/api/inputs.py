"""Writes a trainer's model for a run's ranks, unless its name will do.

A run keeps these copies in inputs/, since a resume needs the model that it began with. What follows
the ~ in such a folder's name only makes it unique, and `cohort compare` leaves that out.
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub import save_torch_state_dict
from safetensors.torch import save_file
from transformers import AutoTokenizer

from cohort.api import images, quantization
from cohort.api.weights import PEFT_PREFIX, Weights
from cohort.hub import ADAPTER_CONFIG, find_model
from cohort.messages import FindModel

LINKED = "*.safetensors", "*.index.json", "*processor_config.json", "config.json", "generation_*"
ORIGIN = "origin.txt"  # in a copy: the name of the script's model


class Inputs:
    def __init__(self, weights: Weights, output: Path) -> None:
        self._weights, self._output = weights, output
        self._written: list[Path] = []

    def new_model(self) -> dict[str, Any]:
        """Returns the config's `model`, for the model as it is now."""
        weights = self._weights
        if not weights.adapters:
            return self._whole(with_tokenizer=not weights.has_named_tokenizer)
        base = self._whole(with_tokenizer=False)
        folder, lora = self._new_folder("model"), weights.model.peft_config[weights.adapters[0]]
        factors = weights.learners()
        tensors = {PEFT_PREFIX + name: each.detach().cpu() for name, each in factors.items()}
        save_file(tensors, folder / "adapter_model.safetensors")
        settings = {"peft_type": "LORA", "r": lora.r, "lora_alpha": lora.lora_alpha}
        settings |= {"use_rslora": lora.use_rslora, "revision": base["revision"]}
        settings |= {"base_model_name_or_path": base["path"], **_of_experts(weights)}
        (folder / ADAPTER_CONFIG).write_text(json.dumps(settings))
        weights.base.generation_config.to_json_file(folder / "generation_config.json")
        if not weights.has_named_tokenizer or not weights.has_named_weights:
            weights.tokenizer.save_pretrained(folder)
        targets = sorted({_target_of(*each) for each in weights.adapted().items()})
        own = {"rank": lora.r, "alpha": lora.lora_alpha, "rslora": lora.use_rslora}
        return {"path": str(folder), "base": base["path"], "lora": own | {"targets": targets}}

    def _whole(self, with_tokenizer: bool) -> dict[str, Any]:
        weights = self._weights
        name = local_or_hub(weights.base_name)
        may_move = self._is_in_run(name)
        if (
            weights.has_named_weights
            and weights.has_named_settings
            and not (with_tokenizer or may_move)
        ):
            return {"path": name, "revision": weights.base_revision}
        folder = self._new_folder("base" if weights.adapters else "model")
        with weights.trained_folder() as trained:
            if trained and not (trained / ADAPTER_CONFIG).exists():
                weights.save(folder)
            elif weights.has_named_weights:
                self._link_named_files(folder, copies=may_move)
            elif weights.adapters:
                _save_base(weights, folder)
            else:
                weights.base.save_pretrained(folder)
        if not weights.has_named_weights:
            images.save_processor(weights, folder)
        weights.tokenizer.save_pretrained(folder)
        return {"path": str(folder), "revision": None}

    def _named_folder(self) -> Path:
        name, revision = local_or_hub(self._weights.base_name), self._weights.base_revision
        return Path(find_model(FindModel(name, weights=True, revision=revision)).folder)

    def _link_named_files(self, folder: Path, copies: bool) -> None:
        weights, source = self._weights, self._named_folder()
        weights.save_changed_settings(folder)
        for file in (file for pattern in LINKED for file in source.glob(pattern)):
            if (folder / file.name).exists():
                continue
            if copies:
                shutil.copy(file, folder)
            else:
                (folder / file.name).symlink_to(file)
        if copies:  # the original is about to be set aside with its run
            weights.base_name = str(folder)

    def resumed_model(self, stored: dict[str, Any], checkpoint: Path) -> dict[str, Any]:
        """Returns the `model` that a checkpoint's run began with. Raises ValueError if the script
        now has another. It may have the checkpoint's own, as it can in TRL."""
        weights = self._weights
        settings = {key: self.moved(value) for key, value in stored.items() if key != "frozen"}
        key = "base" if settings.get("base") else "path"
        name = local_or_hub(weights.base_name)
        is_checkpoints = self._is_in_run(name) or Path(name) == checkpoint.parent
        difference = self._difference_from(checkpoint / "settings")
        if not difference and not is_checkpoints:
            if _is_copy(settings["path"]) and not Path(settings["path"]).exists():
                return self.new_model()  # of which the run checks that it is the same
            if weights.has_named_weights and not _is_copy(settings[key]):  # the same
                settings |= {key: name} | ({"revision": weights.revision} if key == "path" else {})
            elif not self._began_with_this(settings["path"]):
                difference = "model"
        if difference:
            raise ValueError(
                f"The script has another {difference} than the run in {checkpoint}. Restore it, or "
                "train without resume_from_checkpoint."
            )
        weights.begin_from(settings[key], settings.get("revision"))
        return settings

    def _began_with_this(self, path: str) -> bool:
        """An object is known by the name that it was loaded from. A folder that has gone may be the
        one of that name."""
        name, note = local_or_hub(self._weights.name), Path(path, ORIGIN)
        if _is_copy(path) and not note.exists():
            return Path(path).name.startswith(f"model-{self._short_name}~")
        origin = note.read_text() if _is_copy(path) else path
        has_gone = Path(origin).is_absolute() and not Path(origin).exists()
        return origin == name or (has_gone and Path(origin).name == Path(name).name)

    def _difference_from(self, settings: Path) -> str | None:
        weights = self._weights
        config = json.loads((settings / "config.json").read_bytes())
        if config["model_type"] != weights.base.config.model_type:
            return "model"
        if quantization.is_nf4(config.get("quantization_config")) != weights.is_quantized:
            return "quantization_config"
        if weights.adapters:
            file, lora = settings / ADAPTER_CONFIG, weights.model.peft_config[weights.adapters[0]]
            stored = json.loads(file.read_bytes()) if file.exists() else {}
            if (stored.get("r"), stored.get("lora_alpha")) != (lora.r, lora.lora_alpha):
                return "peft_config"
        if weights.has_named_tokenizer:
            return None
        template = AutoTokenizer.from_pretrained(settings).chat_template
        return "chat template" if template != weights.tokenizer.chat_template else None

    def moved(self, value: Any) -> Any:
        """Finds an input of a run whose folder has moved."""
        if not _is_copy(value):
            return value
        here = self._output / "inputs" / Path(value).name
        return str(here) if here.exists() else value

    def remove_unused(self) -> None:
        """Deletes what this has written, unless the run has opened with it."""
        config = self._output / "config.yaml"
        text = config.read_text(encoding="utf-8") if config.exists() else ""
        for folder in self._written:
            if folder.name not in text and str(folder) != self._weights.base_name:
                shutil.rmtree(folder)

    @property
    def _short_name(self) -> str:
        return Path(self._weights.name).name

    def _is_in_run(self, name: str) -> bool:
        return Path(name).is_relative_to(self._output) and not _is_copy(name)

    def _new_folder(self, kind: str) -> Path:
        (self._output / "inputs").mkdir(parents=True, exist_ok=True)
        prefix = f"{kind}-{self._short_name}~"
        self._written.append(Path(tempfile.mkdtemp(prefix=prefix, dir=self._output / "inputs")))
        (self._written[-1] / ORIGIN).write_text(local_or_hub(self._weights.name))
        return self._written[-1]


def _save_base(weights: Weights, folder: Path) -> None:
    """Without its adapters."""
    base, state = weights.base, weights.base.state_dict().items()
    plain = {n.replace(".base_layer", ""): w for n, w in state if ".lora_" not in n}
    if not weights.is_quantized:
        base.save_pretrained(folder, state_dict=plain)
        return
    # Of such a model, save_pretrained would ignore the state_dict.
    save_torch_state_dict(plain, folder, shared_tensors_to_discard=["lm_head.weight"])
    base.config.save_pretrained(folder)
    base.generation_config.to_json_file(folder / "generation_config.json")


def _target_of(name: str, layer: Any) -> str:
    """As in the config's model.lora.targets."""
    last = name.replace(".base_layer", "").rpartition(".")[2]
    if last == "experts":
        return f"experts.{layer.parameter_name}"
    return "router" if last == "gate" else last


def _of_experts(weights: Weights) -> dict[str, Any]:
    """The adapter's settings for the experts, as PEFT has resolved them."""
    settings: dict[str, Any] = {"target_parameters": [], "rank_pattern": {}, "alpha_pattern": {}}
    for name, layer in weights.adapted().items():
        if (target := _target_of(name, layer)).startswith("experts."):
            rank, alpha = layer.r[weights.adapters[0]], layer.lora_alpha[weights.adapters[0]]
            settings["target_parameters"].append(name.partition("experts")[0] + target)
            settings["rank_pattern"].setdefault(target, rank)
            if (rank, alpha) != (
                settings["rank_pattern"][target],
                settings["alpha_pattern"].setdefault(target, alpha),
            ):
                raise ValueError(
                    "peft_config: the experts need the same rank and alpha in every layer."
                )
    return settings


def _is_copy(path: Any) -> bool:
    return isinstance(path, str) and Path(path).parent.name == "inputs"


def local_or_hub(name: str) -> str:
    path = Path(name).expanduser()
    return str(path.absolute()) if name and path.exists() else name
