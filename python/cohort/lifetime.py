"""A Python process as one of a run's: when it ends, what ends with it, and what it outlasts."""

import contextlib
import io
import os
import signal
import subprocess
import sys
import time
from typing import Any


def leave_signals_to_the_supervisor() -> None:
    # A handler, since SIG_IGN would pass to the programs that rewards start and later terminate.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))


class _ForgivingFile(io.FileIO):
    def write(self, data: Any) -> int:
        with contextlib.suppress(OSError):
            return super().write(data) or len(data)
        return len(data)


def forgive_lost_output() -> None:
    """A closed pipe or terminal is then no failure of the code that prints."""
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(
            _ForgivingFile(descriptor, "w", closefd=False),
            "utf-8",
            "backslashreplace",
            write_through=True,
        )
        for descriptor in (1, 2)
    )


class RunningClock:
    """To be read several times a second. A longer pause was a stop of the whole job, which is no
    reward's fault, and is left out."""

    def __init__(self) -> None:
        self._last = time.monotonic()
        self._seconds = 0.0

    def __call__(self) -> float:
        before, self._last = self._last, time.monotonic()
        self._seconds += min(self._last - before, 0.5)
        return self._seconds


class Lifeline:
    """Kills a process group when it is cut, or when this process has ended, however it did."""

    def __init__(self, group: int) -> None:
        ended, alive = os.pipe()
        self._alive = [alive]  # a bare descriptor, which outlasts Python's exit handlers
        self._watcher = subprocess.Popen(
            ["/bin/sh", "-c", f"trap '' INT TERM; read _; kill -9 -{group}"],
            stdin=ended,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=group,
        )
        os.close(ended)
        os.register_at_fork(after_in_child=self._let_go)

    def _let_go(self) -> None:
        while self._alive:
            os.close(self._alive.pop())

    def cut(self) -> None:
        self._let_go()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._watcher.wait(5)
