"""Loads a model's tokenizer as its files define it, and writes it for transformers 4 and 5."""

import contextlib
import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

from cohort.errors import InputError, describe
from cohort.messages import ModelFound

MAX_TEMPLATE_BYTES = 1 << 20
CONFIG_FILE, TEMPLATE_FILE = "tokenizer_config.json", "chat_template.jinja"
PROCESSOR_TEMPLATE_FILE = "chat_template.json"  # where some wrapped checkpoints keep theirs
OLDER_FORMATS = ["vocab.json", "merges.txt", "tokenizer.model"]


def load_tokenizer(model: ModelFound, chat_template: str | None) -> Any:
    """Loads tokenizer.json exactly as written. `chat_template` names a file that overrides the
    model's template.

    AutoTokenizer would rebuild the tokenizer as the class that tokenizer_config.json names, which
    can give other ids. So it is used only for what tokenizer.json does not say, or if that file is
    missing.
    """
    from transformers import PreTrainedTokenizerFast  # here, so that bad data is refused sooner

    folder = _vocabulary_folder(model)
    try:
        if (folder / "tokenizer.json").exists():
            tokenizer = PreTrainedTokenizerFast.from_pretrained(
                _folder_with(model, CONFIG_FILE), tokenizer_file=str(folder / "tokenizer.json")
            )
            _add_default_tokens(tokenizer, model)
        else:
            tokenizer = _load_auto_tokenizer(folder)
    except Exception as error:
        raise InputError(f"The tokenizer in {folder} does not load ({describe(error)}).") from error
    # Without its files, transformers makes a tokenizer of special tokens alone.
    if not set(tokenizer.get_vocab().values()) - set(tokenizer.all_special_ids):
        raise InputError(f"The tokenizer in {folder} has no vocabulary; add its tokenizer.json.")
    tokenizer.clean_up_tokenization_spaces = False  # which would show rewards "it's" for "it 's"
    if (
        model.adapter
        and Path(model.adapter, TEMPLATE_FILE).exists()
        and not Path(model.adapter, CONFIG_FILE).exists()
    ):
        chat_template = chat_template or str(Path(model.adapter, TEMPLATE_FILE))
    file = folder / PROCESSOR_TEMPLATE_FILE
    if file.exists() and "image" not in str(tokenizer.chat_template):
        tokenizer.chat_template = json.loads(file.read_bytes()).get("chat_template")
    if chat_template is not None:
        tokenizer.chat_template = _read_template(chat_template)
    return tokenizer


def require_same_vocabulary(tokenizer: Any, teachers: Any) -> None:
    """A teacher scores the model's ids, so each must be the same token to it. It may have more."""
    theirs = teachers.get_vocab()
    for token, index in sorted(tokenizer.get_vocab().items(), key=lambda item: item[1]):
        if theirs.get(token) != index:
            raise InputError(
                f"teacher.path has another vocabulary: the model's token {index} is {token!r:.40}, "
                "but not the teacher's. Choose a teacher with the model's tokenizer."
            )


def tokenizer_digests(
    tokenizer: Any, model: ModelFound, chat_template: str | None, resumes: bool
) -> list[str]:
    """Returns the digests by which a checkpoint may know this tokenizer: its own and, on a resume,
    that of AutoTokenizer's version of the same files, which some checkpoints hold."""
    digests = [_digest(tokenizer, tokenizer.chat_template)]
    if resumes:
        with contextlib.suppress(Exception):  # then no checkpoint has that digest
            auto = _load_auto_tokenizer(_folder_with(model, CONFIG_FILE))
            digests.append(_digest(auto, (tokenizer if chat_template else auto).chat_template))
    return digests


def tokenizer_files(model: ModelFound) -> list[Path]:
    """The files that decide how text becomes ids. Some may not exist."""
    vocabulary = [_vocabulary_folder(model) / name for name in ("tokenizer.json", *OLDER_FORMATS)]
    is_whole = vocabulary[0].exists()
    return [
        *(vocabulary[:1] if is_whole else vocabulary),
        _folder_with(model, CONFIG_FILE) / CONFIG_FILE,
    ]


def save_tokenizer(tokenizer: Any, model: ModelFound, folder: Path) -> None:
    """Saves the tokenizer so that transformers 4 and 5 both load it with the same ids."""
    tokenizer.save_pretrained(folder)
    for name in OLDER_FORMATS:  # which converters to other runtimes read
        if (source := _vocabulary_folder(model) / name).exists():
            shutil.copyfile(source, folder / name)
    settings = json.loads((folder / CONFIG_FILE).read_bytes())
    # With this class, transformers 4 and 5 both take tokenizer.json as it is.
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    for name in ("add_bos_token", "add_eos_token", "auto_map", "is_local", "local_files_only"):
        settings.pop(name, None)
    if isinstance(settings.get("extra_special_tokens"), list):  # which is a dict in transformers 4
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    # transformers 4 would impose its own defaults of these.
    pre_tokenizer = tokenizer.backend_tokenizer.pre_tokenizer
    settings["add_prefix_space"] = getattr(pre_tokenizer, "add_prefix_space", False)
    settings["model_input_names"] = ["input_ids", "attention_mask"]
    settings["clean_up_tokenization_spaces"] = False
    (folder / CONFIG_FILE).write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")


def _folder_with(model: ModelFound, *names: str) -> Path:
    """The adapter's folder if it has any of these files, or else the base model's."""
    adapter = Path(model.adapter or model.folder)
    return adapter if any((adapter / name).exists() for name in names) else Path(model.folder)


def _vocabulary_folder(model: ModelFound) -> Path:
    return _folder_with(model, "tokenizer.json", *OLDER_FORMATS)


def _load_auto_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def _add_default_tokens(tokenizer: Any, model: ModelFound) -> None:
    """Adds the BOS and EOS tokens that tokenizer_config.json leaves to its class's defaults."""
    unstated = [name for name in ("bos_token", "eos_token") if name not in tokenizer.init_kwargs]
    if not unstated:
        return
    auto = _load_auto_tokenizer(_folder_with(model, CONFIG_FILE))
    for name in unstated:
        if (token := getattr(auto, name)) in tokenizer.get_vocab():
            tokenizer.add_special_tokens({name: token})


def _read_template(file: str) -> str:
    try:
        if Path(file).stat().st_size > MAX_TEMPLATE_BYTES:
            raise ValueError("it is over the limit of 1 MiB")
        return Path(file).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise InputError(
            f"data.chat_template must be a Jinja file, but {file:.200} cannot be read "
            f"({getattr(error, 'strerror', error)})."
        ) from error


def _digest(tokenizer: Any, chat_template: Any) -> str:
    identity = [tokenizer.get_vocab(), tokenizer.eos_token_id, chat_template]
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]
