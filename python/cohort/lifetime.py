"""Leaves it to the supervisor when a Python process ends, and ends its children with it."""

import contextlib
import os
import signal
import subprocess


def leave_signals_to_the_supervisor() -> None:
    # A handler, since SIG_IGN would pass to the programs that rewards start and later terminate.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))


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
