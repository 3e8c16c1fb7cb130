"""GRPO post-training of language models.

`GRPOTrainer` and `GRPOConfig` take TRL's arguments. `train` and `compare` take cohort's own configs
and runs. The rest of this package is the text side of the C++ program: data, chat templates,
episodes and rewards.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cohort.api.config import GRPOConfig
    from cohort.api.runs import Run, compare, train
    from cohort.api.trainer import GRPOTrainer

__all__ = ["GRPOConfig", "GRPOTrainer", "Run", "compare", "train"]

_MODULES = {"GRPOConfig": "config", "GRPOTrainer": "trainer"}


def __getattr__(name: str) -> Any:
    """Imports the API on its first use, since the program's own processes must start quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'cohort' has no attribute {name!r}")
    return getattr(importlib.import_module(f"cohort.api.{_MODULES.get(name, 'runs')}"), name)
