"""Gives each episode its own state of `random` and `numpy.random`.

Episodes run side by side. With one shared state, what an environment draws would depend on timing,
so a group's members would get different problems, and a seed would not repeat its run.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import random
from typing import Any

Generators = dict[str, Any]  # by the name of the module whose functions each one serves

_shared: Generators = {}
current: contextvars.ContextVar[Generators] = contextvars.ContextVar("generators", default=_shared)


def install() -> None:
    """Makes the modules' functions use the `current` generators. Call it before importing users'
    code, which may hold on to those functions."""
    _redirect(random, random._inst)
    with contextlib.suppress(ImportError):
        import numpy.random

        _redirect(numpy.random, numpy.random.mtrand._rand)


def seeded(*key: object) -> Generators:
    """Returns new generators, whose numbers depend on `key` alone."""
    seed = random.Random(str(key)).getrandbits(32)
    return {name: type(generator)(seed) for name, generator in _shared.items()}


def _redirect(module: Any, generator: Any) -> None:
    _shared[module.__name__] = generator
    for name in module.__all__:
        if hasattr(generator, name):
            setattr(module, name, functools.partial(_draw, module.__name__, name))


def _draw(module: str, name: str, /, *arguments: Any, **keywords: Any) -> Any:
    return getattr(current.get()[module], name)(*arguments, **keywords)
