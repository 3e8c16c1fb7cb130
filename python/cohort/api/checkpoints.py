"""The script's part of a checkpoint-N. The run writes the model there, and its own checkpoint."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from transformers import TrainerState

from cohort.api.runs import Run

STATE_FILE, RANDOM_FILE = "trainer_state.json", "rng_state.json"


def folder_of(run: Run, updates: int) -> Path:
    return run.path / f"checkpoint-{updates}"


def random_state() -> list[Any]:
    return [random.getstate(), np.random.get_state(), torch.get_rng_state()]


def save_state(folder: Path, state: TrainerState, randomness: list[Any]) -> None:
    (folder / RANDOM_FILE).write_text(json.dumps(randomness, default=lambda each: each.tolist()))
    state.save_to_json(folder / f".{STATE_FILE}")  # so that a kill leaves no half of it
    (folder / f".{STATE_FILE}").rename(folder / STATE_FILE)


@dataclass
class Resumed:
    """The checkpoint that `resume_from_checkpoint` means."""

    folder: Path  # step_N, in a run's checkpoints/ or in a checkpoint-N
    is_own: bool  # whether it is of the run in output_dir

    @classmethod
    def find(cls, given: str | Path | bool, run: Run) -> "Resumed":
        path = run.path if given is True else Path(str(given)).absolute()
        places = "", "step_*/", "checkpoints/step_*/", "checkpoint-*/step_*/"
        found = (file.parent for each in places for file in path.glob(f"{each}manifest.json"))
        steps = [each for each in found if each.name.removeprefix("step_").lstrip("-").isdigit()]
        if not steps:
            is_model = (path / STATE_FILE).exists() or any(path.glob(f"*/{STATE_FILE}"))
            remedy = " To start from another trainer's, give it as the model." * is_model
            raise ValueError(
                f"There is no checkpoint of cohort's in {path} to resume from.{remedy}"
            )
        folder = max(steps, key=lambda each: int(each.name[5:]))
        own = run.path / "checkpoints" / folder.name
        is_own = folder.parent.parent.resolve() == run.path.resolve() and own.exists()
        return cls(own if is_own else folder, is_own)

    @property
    def position(self) -> dict[str, int]:
        return dict(json.loads((self.folder / "manifest.json").read_bytes())["position"])

    @property
    def config(self) -> Any:
        return yaml.safe_load((self.folder / "config.yaml").read_bytes())

    def restore(self, logging_steps: int) -> TrainerState:
        """Returns the trainer's state, and restores the script's random numbers. A script that was
        killed has saved neither. Its logs since its last save then come from the run's metrics."""
        position, trunk = self.position, Run(self.folder.parent.parent)
        if position["step"] <= 0:  # of the warm-up
            return TrainerState()
        updates = position["updates"] + position["skipped_updates"]
        saved = {
            int(f.parent.name[11:]): f for f in trunk.path.glob(f"checkpoint-*[0-9]/{STATE_FILE}")
        }
        if (self.folder.parent / STATE_FILE).exists():  # it may have been renamed
            saved[updates] = self.folder.parent / STATE_FILE
        newest = max((each for each in saved if each <= updates), default=0)
        state = TrainerState.load_from_json(saved[newest]) if newest else TrainerState()
        if newest == updates:
            python, numpy, pytorch = json.loads(saved[newest].with_name(RANDOM_FILE).read_bytes())
            random.setstate((python[0], tuple(python[1]), python[2]))
            np.random.set_state(tuple(numpy))
            torch.set_rng_state(torch.tensor(pytorch, dtype=torch.uint8))
        for line in trunk.metrics if (trunk.path / "metrics.jsonl").exists() else []:
            step = line.get("updates", 0) + line.get("skipped_updates", 0)
            if newest < step <= updates and logging_steps and step % logging_steps == 0:
                state.log_history.append(line | {"step": step})
        state.global_step, state.num_input_tokens_seen = updates, position["tokens"]
        if state.best_model_checkpoint:  # the folder may have moved
            best = trunk.path / Path(state.best_model_checkpoint).name
            state.best_model_checkpoint = str(best) if best.is_dir() else None
        return state
