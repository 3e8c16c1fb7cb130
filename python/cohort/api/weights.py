"""Where a trainer's model is: under a name, in the caller's object, or in its run."""

import contextlib
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

from cohort.api import program
from cohort.api.inputs import Inputs
from cohort.api.runs import Run
from cohort.hub import ADAPTER_CONFIG

WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


class Weights:
    """While a run trains, the model is its checkpoint. Otherwise it is the object, if the caller
    has passed or asked for one, and else the last run's folder or the name."""

    def __init__(self, model: Any, tokenizer: Any, revision: str | None, run: Run) -> None:
        self.name: str = model if isinstance(model, str) else model.name_or_path
        self.tokenizer = tokenizer
        self.training_step: int | None = None  # the steps that the run has made, while it trains
        self._object = None if isinstance(model, str) else model
        self._revision, self._run = revision, run
        self._trained: tuple[Path, int] | None = None  # a folder, and its inode
        self._export: tuple[int, Path] | None = None  # of a step

    def load_tokenizer(self) -> Any:
        return self.tokenizer or AutoTokenizer.from_pretrained(self.name, revision=self._revision)

    def load(self) -> Any:
        if self._object is not None and self.training_step is None:
            return self._object
        source = self._folder() or self.name
        if Path(source, ADAPTER_CONFIG).exists():
            from peft import PeftConfig, PeftModel

            adapter = PeftConfig.from_pretrained(source)
            base = _load_whole(adapter.base_model_name_or_path, adapter.revision)
            model = PeftModel.from_pretrained(base, source)
            self._name_the_base_of(model)
        else:
            model = _load_whole(source, self._revision if source is self.name else None)
        if self.training_step is None:
            self._object = model
        return model

    def save(self, folder: Path) -> None:
        """Writes the model or the adapter, with its tokenizer."""
        source = self._folder()
        if source is None:
            self.load().save_pretrained(folder)
            self.load_tokenizer().save_pretrained(folder)
            return
        if folder.resolve() == source.resolve():
            return
        if not (source / ADAPTER_CONFIG).exists():  # it replaces a model of any number of files
            for stale in [file for file in folder.glob("*") if WEIGHT_FILE.fullmatch(file.name)]:
                stale.unlink()
        shutil.copytree(source, folder, dirs_exist_ok=True)
        if (source / ADAPTER_CONFIG).exists():
            settings = json.loads((source / ADAPTER_CONFIG).read_bytes())
            settings["base_model_name_or_path"] = self._base_name(
                settings["base_model_name_or_path"]
            )
            (folder / ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2))

    def as_settings(self, inputs: Inputs, outlives_run: bool = False) -> dict[str, Any]:
        """The config's `model` for the model as it is. With `outlives_run`, it is not in the run,
        which is about to be set aside."""
        source = self._folder()
        if source is None:
            model = self.name if self._object is None else self._object
            return inputs.model(model, self.tokenizer, self._revision)
        if outlives_run:
            source = shutil.copytree(source, inputs.new_folder("model"), dirs_exist_ok=True)
        return {"path": source}

    def newest_of_run(self) -> Path:
        """The finished run's model, or else an export of its newest checkpoint."""
        if self._run.model_path.exists():
            return self._run.model_path
        step = self._run.saved_step
        if self._export and self._export[0] != step:
            shutil.rmtree(self._export[1])
        if not self._export or self._export[0] != step:
            self._export = step, Inputs(self._run.path).new_folder(f"step_{step}")
            program.run(["export", self._run.path, self._export[1]])
        return self._export[1]

    def take(self, folder: Path, is_bf16: bool | None) -> None:
        """Makes `folder`, which a run has trained, the model."""
        self._trained, self._export = (folder, folder.stat().st_ino), None
        model = self._object
        if model is None:
            return
        if not (folder / ADAPTER_CONFIG).exists():
            if not is_bf16:
                model.float()  # as a cast to 16 bits can undo the training
            model.load_state_dict(
                type(model).from_pretrained(folder, dtype=model.dtype).state_dict()
            )
            return
        from peft import PeftModel, load_peft_weights, set_peft_model_state_dict

        if isinstance(model, PeftModel):
            set_peft_model_state_dict(model, load_peft_weights(str(folder), device="cpu"))
        else:
            self._object = PeftModel.from_pretrained(model, folder, is_trainable=True)
            self._name_the_base_of(self._object)

    @contextlib.contextmanager
    def off_the_gpu(self) -> Iterator[None]:
        """Leaves the object's GPU to a run. One that is spread over several devices stays."""
        model = self._object
        devices = {weight.device for weight in model.parameters()} if model is not None else set()
        if model is None or len(devices) > 1 or model.device.type == "cpu":
            yield
            return
        model.to("cpu")
        torch.cuda.empty_cache()
        try:
            yield
        finally:
            self.load().to(*devices)

    def _folder(self) -> Path | None:
        """Where the model is, unless it is the object or the name."""
        if self.training_step:
            if self._run.saved_step != self.training_step:
                raise RuntimeError("While it trains, the model can be read only in on_save.")
            return self.newest_of_run()
        if self._object is not None or self._trained is None:
            return None
        folder, inode = self._trained
        if not folder.exists() or folder.stat().st_ino != inode:
            raise RuntimeError(f"Another run has taken {self._run.path}, and set this one aside.")
        return folder

    def _base_name(self, stored: str) -> str:
        """An adapter names its base by the run's copy of it, if there is one. PEFT would not."""
        return self.name if Path(stored).parent.name == "inputs" and self.name else stored

    def _name_the_base_of(self, model: Any) -> None:
        config = model.active_peft_config
        config.base_model_name_or_path = self._base_name(config.base_model_name_or_path)


def _load_whole(source: str | Path, revision: str | None) -> Any:
    """A wrapped text model keeps its wrapper, since an adapter's names include it."""
    is_wrapped = hasattr(AutoConfig.from_pretrained(source, revision=revision), "vision_config")
    loader = AutoModelForImageTextToText if is_wrapped else AutoModelForCausalLM
    return loader.from_pretrained(source, revision=revision, dtype="float32")
