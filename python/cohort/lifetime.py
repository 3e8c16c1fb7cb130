"""Signals, output, clocks and cleanup for the Python processes that a run starts."""

import contextlib
import io
import os
import resource
import signal
import subprocess
import sys
import time
from typing import Any


def leave_signals_to_the_supervisor() -> None:
    """Ignores SIGINT and SIGTERM. The supervisor, the `cohort` process that started the run,
    handles them and decides when this process stops."""
    # A handler, since SIG_IGN would pass to the programs that rewards start and later terminate.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))


def allow_more_open_files() -> None:
    """Raises the limit on open files as far as it goes, since each agent holds a connection."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


class _ErrorIgnoringFile(io.FileIO):
    def write(self, data: Any) -> int:
        with contextlib.suppress(OSError):
            return super().write(data) or len(data)
        return len(data)


def ignore_output_errors() -> None:
    """Makes stdout and stderr drop what they cannot write, so that a closed pipe or terminal does
    not raise in the code that prints."""
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(
            _ErrorIgnoringFile(descriptor, "w", closefd=False),
            "utf-8",
            "backslashreplace",
            write_through=True,
        )
        for descriptor in (1, 2)
    )


class RunningClock:
    """A clock in seconds that leaves out time during which the job was suspended, as by Ctrl-Z.

    Call it several times a second. A longer gap is taken for a suspension and counts as half a
    second, so that it does not make a reward time out.
    """

    def __init__(self) -> None:
        self._last = time.monotonic()
        self._seconds = 0.0

    def __call__(self) -> float:
        before, self._last = self._last, time.monotonic()
        self._seconds += min(self._last - before, 0.5)
        return self._seconds


class ProcessGroupGuard:
    """Kills a process group when `kill` is called, or when this process ends, even by SIGKILL.

    A shell in that group waits on a pipe whose write end only this process holds. When the pipe
    closes, for whatever reason, the shell kills the group.
    """

    def __init__(self, group: int) -> None:
        read_end, write_end = os.pipe()
        self._write_end = [write_end]  # a bare descriptor, which outlasts Python's exit handlers
        self._watcher = subprocess.Popen(
            ["/bin/sh", "-c", f"trap '' INT TERM; read _; kill -9 -{group}"],
            stdin=read_end,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=group,
        )
        os.close(read_end)
        os.register_at_fork(after_in_child=self._close_pipe)

    def _close_pipe(self) -> None:
        while self._write_end:
            os.close(self._write_end.pop())

    def kill(self) -> None:
        self._close_pipe()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._watcher.wait(5)
