"""A trainer's model and tokenizer, as objects of transformers and PEFT.

A model that is given by name begins hollow, and reads its files only if something uses a weight.
One in NF4 is loaded at once, and then counts as the script's own object.
While a run trains, and after it, the trained parameters are stale in the same way.
"""

import contextlib
import json
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
)
from transformers.utils import find_adapter_config_file

from cohort.api import quantization, stale
from cohort.hub import ADAPTER_CONFIG

WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
PEFT_PREFIX = "base_model.model."

# Gives a model's folder, which may last only as long as its block.
Finder = Callable[[], AbstractContextManager[Path]]


class Weights:
    def __init__(
        self, model: Any, processing_class: Any, loading: dict[str, Any], use_cpu: bool
    ) -> None:
        """`loading` is as TRL's model_init_kwargs."""
        revision, quantization_config = loading.get("revision"), loading.get("quantization_config")
        self.is_named = isinstance(model, str)
        self.name: str = model if self.is_named else model.name_or_path
        self.revision = revision if self.is_named else None
        self.base_name, self.base_revision = self.name, self.revision  # where the base is read from
        self._start = stale.Source(lambda: self._read_whole(self.base_name, self.base_revision))
        self._trained = stale.Source(self._read_trained)
        self._find_trained: Finder | None = None
        self._is_adapter = False  # whether that is what the name holds
        self._seen: dict[str, object] = {}
        self._start.on_refresh = self._trained.on_refresh = self.note_values
        if self.is_named:
            model = self._open(quantization_config, use_cpu)
        elif quantization_config:
            raise ValueError("quantization_config: the model is loaded already; give it there.")
        self.model = getattr(model, "_orig_mod", model)
        self.processing_class = processing_class or self._open_tokenizer()
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        self._first_settings = self._settings()
        self._first_tokenizer = None if processing_class else self._tokenizer_facts()

    def _open(self, asked: Any, use_cpu: bool) -> Any:
        """`asked` is the script's quantization config."""
        noted = None
        if file := find_adapter_config_file(self.name, revision=self.revision):
            adapter, self._is_adapter = json.loads(Path(file).read_bytes()), True
            self.base_name = adapter["base_model_name_or_path"]
            self.base_revision = adapter.get("revision")
            noted = quantization.under_adapter(self.name, self.revision)
            asked = asked or noted
        config = AutoConfig.from_pretrained(self.base_name, revision=self.base_revision)
        stored = getattr(config, "quantization_config", None)
        quantization.check(asked, stored)
        # A wrapped text model keeps its wrapper, since an adapter's names include it.
        is_wrapped = hasattr(config, "vision_config")
        loader = AutoModelForImageTextToText if is_wrapped else AutoModelForCausalLM
        if quantization.is_nf4(stored or asked):
            model = quantization.load(loader, self.base_name, self.base_revision, asked, use_cpu)
            if noted:
                quantization.check_note(model, noted)
            self.is_named = False
        else:
            model = self._open_hollow(loader, config)
        for name, revision in (self.base_name, self.base_revision), (self.name, self.revision):
            with contextlib.suppress(OSError):  # it has none
                model.generation_config = GenerationConfig.from_pretrained(name, revision=revision)
        if not self._is_adapter:
            return model.eval()
        from peft import PeftModel

        return PeftModel.from_pretrained(
            model, self.name, revision=self.revision, is_trainable=True
        )

    def _open_hollow(self, loader: Any, config: Any) -> Any:
        from accelerate import init_empty_weights

        with init_empty_weights(), torch.random.fork_rng([]):
            model = loader.from_config(config, dtype="float32")
        model.tie_weights()
        stale.make_hollow(model)
        self._start.mark(dict(model.named_parameters()))
        return model

    def _open_tokenizer(self) -> Any:
        try:
            return AutoTokenizer.from_pretrained(
                self.name, revision=self.revision, padding_side="left"
            )
        except (OSError, ValueError):  # an adapter need not bring one
            return AutoTokenizer.from_pretrained(
                self.base_name, revision=self.base_revision, padding_side="left"
            )

    def add_adapter(self, peft_config: Any) -> None:
        from peft import get_peft_model

        if self.adapters:
            raise ValueError(
                "The model has an adapter already. Merge it, or leave out peft_config."
            )
        self.model = get_peft_model(self.model, peft_config)

    def replace(self, model: Any) -> None:
        """A wrapper around the same model keeps its name."""
        base, self.model = self.base, getattr(model, "_orig_mod", model)
        if self.base is not base:
            self.is_named, self.name = False, self.model.name_or_path
            self.base_name, self.revision, self.base_revision = self.name, None, None

    @property
    def tokenizer(self) -> Any:
        return getattr(self.processing_class, "tokenizer", self.processing_class)

    @property
    def base(self) -> Any:
        """The model without PEFT's wrapper. Its modules may still hold adapters."""
        return self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model

    @property
    def adapters(self) -> list[str]:
        """The names of the active ones."""
        active = self.model.active_adapters if hasattr(self.model, "peft_config") else []
        return [*(active() if callable(active) else active)]

    @property
    def is_quantized(self) -> bool:
        return bool(getattr(self.base, "is_quantized", False))

    @property
    def has_tower(self) -> bool:
        return hasattr(self.base.config, "vision_config")

    @property
    def text_module(self) -> str:
        """Of a model that has a tower."""
        return "text_model" if hasattr(self.base.base_model, "text_model") else "language_model"

    def parameters(self, of_adapter: bool) -> dict[str, Any]:
        """Those of the base or of the active adapter, by their names in a model's files."""
        named = self.base.named_parameters()
        if not of_adapter:
            return {n.replace(".base_layer", ""): p for n, p in named if ".lora_" not in n}
        own = re.compile(rf"(\.lora_\w+)\.{re.escape(self.adapters[0])}\b")
        return {own.sub(r"\1", name): each for name, each in named if own.search(name)}

    def learners(self) -> dict[str, Any]:
        """The parameters that a run trains, unless they are frozen. A vision tower has none."""
        every = self.parameters(of_adapter=bool(self.adapters))
        if not self.has_tower:
            return every
        return {n: p for n, p in every.items() if f"{self.text_module}." in n or "lm_head." in n}

    def adapted(self) -> dict[str, Any]:
        """The active adapter's layers, by name."""
        names = {name.partition(".lora_")[0] for name in self.learners()}
        return {name: self.base.get_submodule(name) for name in sorted(names)}

    def frozen(self) -> list[str]:
        """The config's `model.frozen`, with one pattern for a layer that is frozen whole."""
        learners = self.learners()
        layer_of = {name: re.sub(r"(\.layers\.\d+\.).*", r"\1*", name) for name in learners}
        training = {layer_of[name] for name, each in learners.items() if each.requires_grad}
        frozen = [name for name, each in learners.items() if not each.requires_grad]
        return sorted({name if layer_of[name] in training else layer_of[name] for name in frozen})

    # What the script has changed

    def _settings(self) -> tuple[str, str]:
        return self.base.config.to_json_string(), self.base.generation_config.to_json_string()

    def _tokenizer_facts(self) -> object:
        return self.tokenizer.chat_template, self.tokenizer.special_tokens_map, len(self.tokenizer)

    @property
    def has_named_weights(self) -> bool:
        """Whether the base's weights are still those of its name."""
        return self.is_named and all(map(self._start.holds, self.parameters(False).values()))

    @property
    def has_named_settings(self) -> bool:
        return self._settings() == self._first_settings

    @property
    def has_named_tokenizer(self) -> bool:
        return not self._is_adapter and self._tokenizer_facts() == self._first_tokenizer

    def save_changed_settings(self, folder: Path) -> None:
        files = "config.json", "generation_config.json"
        for file, now, first in zip(files, self._settings(), self._first_settings, strict=True):
            if now != first:
                (folder / file).write_text(now)

    def note_values(self) -> None:
        self._seen = self._glance()

    def changed_parameter(self) -> str | None:
        """One that has been written, frozen or thawed since `note_values`."""
        now = self._glance()
        return next((name for name in now if now[name] != self._seen.get(name)), None)

    def _glance(self) -> dict[str, object]:
        def sample_of(parameter: Any) -> object:
            if stale.is_stale(parameter):
                return None
            values = parameter.detach().flatten()[:: parameter.numel() // 64 + 1]
            return parameter._version, values.float().cpu().numpy().tobytes()

        return {n: (p.requires_grad, sample_of(p)) for n, p in self.model.named_parameters()}

    # The weights of a run

    def begin_training(self, is_bf16: bool) -> None:
        """Call it once the run has its inputs."""
        if not is_bf16 and not self.adapters and self.base.dtype != torch.float32:
            self.model.float()  # as a cast to 16 bits can undo the training
        generation, eos = self.base.generation_config, self.tokenizer.eos_token_id
        ends = generation.eos_token_id
        ends = [ends] if isinstance(ends, int) else ends or []
        if eos is not None and eos not in ends:
            generation.eos_token_id = [eos, *ends]
        self.note_values()

    def follow(self, find: Finder) -> None:
        """From now on, the trained parameters are those of the folder that `find` gives."""
        self._find_trained = find
        self._trained.mark({n: p for n, p in self.learners().items() if p.requires_grad})
        self.note_values()

    def begin_from(self, name: str, revision: str | None) -> None:
        """Takes a resumed run's base for the parameters that do not train."""
        if self.is_quantized:  # by the script, as it was for that run
            return
        self.base_name, self.base_revision = name, revision
        base = self.parameters(of_adapter=False).items()
        self._start.mark({n: p for n, p in base if self.adapters or not p.requires_grad})

    def take(self, find: Finder) -> None:
        """As `follow`, once a run has ended. The script's own object then needs no folder."""
        self.follow(find)
        if not self.is_named:
            self._trained.refresh()

    @property
    def follows_a_run(self) -> bool:
        return self._find_trained is not None

    def leave_run(self, model: dict[str, Any]) -> None:
        """Ends `follow`. A parameter keeps its last values, and a hollow one gets those of `model`,
        a config's section."""
        self._find_trained = None
        hollow = self._trained.release()
        if hollow:
            self.base_name, self.base_revision = model["path"], model["revision"]
            self._start.mark(hollow)

    @contextlib.contextmanager
    def trained_folder(self) -> Iterator[Path | None]:
        """A folder that holds the model, if that would otherwise have to be loaded for it."""
        every = self.model.parameters()
        is_unread = self.is_named and not self.adapters and all(map(stale.is_stale, every))
        with (
            self._find_trained()
            if is_unread and self._find_trained
            else contextlib.nullcontext() as folder
        ):
            yield folder

    def _read_whole(self, name: str | Path, revision: str | None = None) -> dict[str, Any]:
        options = {"dtype": self.base.dtype} | quantization.widening_of(self.base.config)
        loaded = type(self.base).from_pretrained(name, revision=revision, **options)
        values: dict[str, Any] = loaded.state_dict()
        for key, buffer in self.base.named_buffers():
            buffer.copy_(values.get(key, buffer))
        return values

    def _read_trained(self) -> dict[str, Any]:
        assert self._find_trained
        with self._find_trained() as folder:
            if not (folder / ADAPTER_CONFIG).exists():
                return self._read_whole(folder)
            from peft import PeftModel, load_peft_weights

            if self.adapters:
                factors = load_peft_weights(str(folder), device="cpu")
                return {name.removeprefix(PEFT_PREFIX): each for name, each in factors.items()}
            # The run has an adapter by cohort's own keys, and the model has none.
            name = json.loads((folder / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"]
            base = type(self.base).from_pretrained(name, revision=self.revision, dtype="float32")
            return dict(PeftModel.from_pretrained(base, folder).merge_and_unload().state_dict())

    def save(self, folder: Path) -> None:
        """Writes the model or the adapter, with its tokenizer."""
        with self.trained_folder() as source:
            if source and folder.resolve() != source.resolve():
                _copy_model(source, folder)
        if source:
            self.save_changed_settings(folder)
        else:
            only_factors = {}
            if self.adapters and self.has_named_weights:  # PEFT would go through the base too
                named = self.model.named_parameters()
                factors = {name: each.detach() for name, each in named if ".lora_" in name}
                only_factors = {"state_dict": factors, "save_embedding_layers": False}
            self.model.save_pretrained(folder, **only_factors)
            if self.adapters and self.is_quantized:
                quantization.write_note(self.base, folder)
        if not source or not self.has_named_tokenizer:
            self.processing_class.save_pretrained(folder)

    @contextlib.contextmanager
    def off_the_gpu(self) -> Iterator[None]:
        """Leaves the model's GPU to a run. One that is spread over several devices stays."""
        devices = {parameter.device for parameter in self.model.parameters()}
        if len(devices) > 1 or self.model.device.type == "cpu":
            yield
            return
        self.model.to("cpu")
        torch.cuda.empty_cache()
        try:
            yield
        finally:
            self.model.to(*devices)


def _copy_model(source: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if not (source / ADAPTER_CONFIG).exists():  # it replaces a model of any number of files
        for old in [file for file in folder.iterdir() if WEIGHT_FILE.fullmatch(file.name)]:
            old.unlink()
    left_out = shutil.ignore_patterns("step_*", "*_state.json")  # of a checkpoint-N
    shutil.copytree(source, folder, ignore=left_out, dirs_exist_ok=True)
