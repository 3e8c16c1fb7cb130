"""Writes the caller's functions, rows and models to a run's folder, for the program to read.

Each goes to a folder of its own, so an earlier run that was set aside keeps its inputs. What
follows a ~ in that folder's name only makes it unique, and `cohort compare` leaves it out. The
pickles are read only from there, never from a socket.
"""

import hashlib
import inspect
import itertools
import json
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from cohort.errors import describe
from cohort.hub import find_model
from cohort.messages import FindModel

MAX_PICKLE_BYTES = 1 << 30
MAX_STREAMED_ROWS = 1_000_000
LOADER = """\
# Written by cohort. It loads the functions of the script that started the run: {fingerprint}
import json, pathlib, pickle, sys

folder = pathlib.Path(__file__).parent
paths = json.loads((folder / "paths.json").read_text())
sys.path[:0] = [path for path in paths if path not in sys.path]
globals().update(pickle.loads((folder / "functions.pickle").read_bytes()))
"""


def name_of(function: Any) -> str:
    """A reward's name, as TRL logs it."""
    function = getattr(function, "func", function)  # of a partial
    return str(getattr(function, "__name__", type(function).__name__))


def distinct(names: list[str]) -> list[str]:
    """Numbers the names that repeat, such as those of lambdas."""
    repeats = [names[:index].count(name) for index, name in enumerate(names)]
    return [f"{name}_{n + 1}" if n else name for name, n in zip(names, repeats, strict=True)]


def called_as_in_trl(reward: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a reward so that it gets all of TRL's arguments whatever its signature, and NaN means
    None."""

    def without_nan(scores: Any) -> Any:
        if not isinstance(scores, Iterable) or isinstance(scores, str):
            return scores  # for the reward process to refuse
        return [None if score != score else score for score in scores]

    def blocking(**arguments: Any) -> Any:
        return without_nan(reward(**arguments))

    async def awaiting(**arguments: Any) -> Any:
        return without_nan(await reward(**arguments))

    inner = getattr(reward, "func", reward)
    is_async = any(map(inspect.iscoroutinefunction, (inner, type(inner).__call__)))
    wrapper: Any = awaiting if is_async else blocking
    wrapper.func = inner  # as a partial has it
    return wrapper  # type: ignore[no-any-return]


def fingerprint_of(functions: Iterable[Any]) -> str:
    """A digest of functions' own instructions, and of the numbers and texts that they use. Unlike
    their pickle, it is the same in every process."""

    def plain(values: Iterable[Any]) -> list[Any]:
        return [value for value in values if isinstance(value, (str, int, float))]

    def facts_of(function: Any) -> object:
        if hasattr(function, "func"):  # a partial
            given = [*getattr(function, "args", []), *getattr(function, "keywords", {}).values()]
            return facts_of(function.func), plain(given)
        if not inspect.isfunction(function):
            return name_of(function), plain(getattr(function, "__dict__", {}).values())
        code, used = function.__code__, inspect.getclosurevars(function)
        variables = sorted({**used.globals, **used.nonlocals}.items(), key=lambda item: item[0])
        values = [*code.co_consts, *(function.__defaults__ or []), *(v for _, v in variables)]
        return code.co_code, code.co_names, plain(values)

    return _digest(repr([*map(facts_of, functions)]).encode())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


class Inputs:
    def __init__(self, output: Path) -> None:
        self.folder = output.absolute() / "inputs"
        self.folder.mkdir(parents=True, exist_ok=True)

    def new_folder(self, kind: str) -> Path:
        return Path(tempfile.mkdtemp(prefix=f"{kind}~", dir=self.folder))

    def functions(self, functions: dict[str, Any], labels: dict[str, str]) -> Path:
        """Returns a Python file that defines `functions`, which `labels` name in errors. One pickle
        holds them all, so that they still share their globals."""
        import cloudpickle

        for name, function in functions.items():
            try:
                if len(cloudpickle.dumps(function)) > MAX_PICKLE_BYTES:
                    raise ValueError("it holds over 1 GiB")
            except Exception as error:
                raise ValueError(
                    f"{labels[name]} cannot be sent to the run's processes ({describe(error)}). If "
                    "it uses a client, a model or the trainer, make that inside the function, or "
                    "move the function to a module that can be imported."
                ) from error
        pickled = cloudpickle.dumps(functions)
        fingerprint = fingerprint_of(functions.values())  # by which a resume warns of a change
        folder = self.folder / f"functions-{fingerprint}~{_digest(pickled)}"
        folder.mkdir(exist_ok=True)
        (folder / "functions.pickle").write_bytes(pickled)
        (folder / "paths.json").write_text(json.dumps([str(Path(p).absolute()) for p in sys.path]))
        (folder / "functions.py").write_text(LOADER.format(fingerprint=fingerprint))
        return folder / "functions.py"

    def rows(self, dataset: Any, streamed_rows: int = MAX_STREAMED_ROWS) -> str:
        """Saves a Dataset or a list of rows, or the first `streamed_rows` of a stream."""
        from datasets import Dataset

        if not hasattr(dataset, "__len__"):
            dataset = itertools.islice(dataset, min(streamed_rows, MAX_STREAMED_ROWS))
        if not isinstance(dataset, Dataset) or dataset.format["type"] == "custom":  # a transform
            rows = list(dataset)
            if not all(isinstance(row, Mapping) for row in rows):
                raise ValueError(
                    'Each row of a data set must be a dict, such as {"prompt": "..."}.'
                )
            dataset = Dataset.from_list(rows)
        folder = self.folder / f"rows-{dataset._fingerprint}"
        if not (folder / "state.json").exists():  # which is written last
            dataset.save_to_disk(str(folder))
        return str(folder)

    def model(self, model: Any, tokenizer: Any, revision: str | None = None) -> dict[str, Any]:
        """Returns the `path`, and for an adapter the `base`, of a model's name or object, with
        `tokenizer` in place of its own."""
        from transformers import AutoTokenizer

        if isinstance(model, str) and tokenizer is None:
            return {"path": local_or_hub(model), "revision": revision}
        name = model if isinstance(model, str) else model.name_or_path
        folder = self.new_folder(f"model-{Path(name).name}")
        found: dict[str, Any] = {"path": str(folder)}
        (tokenizer or AutoTokenizer.from_pretrained(model.name_or_path)).save_pretrained(folder)
        if isinstance(model, str):
            source = find_model(FindModel(local_or_hub(model), weights=True, revision=revision))
            for file in Path(source.adapter or source.folder).iterdir():
                if not (folder / file.name).exists() and "chat_template" not in file.name:
                    (folder / file.name).symlink_to(file)
        elif hasattr(model, "peft_config"):
            model.save_pretrained(folder)
            base = model.get_base_model()
            weights = {
                name.replace(".base_layer", ""): weight
                for name, weight in base.state_dict().items()
                if ".lora_" not in name
            }
            found["base"] = str(self.new_folder("base"))
            base.save_pretrained(found["base"], state_dict=weights)
        else:
            model.save_pretrained(folder)
        return found


def local_or_hub(name: str) -> str:
    path = Path(name).expanduser()
    return str(path.absolute()) if path.exists() else name
