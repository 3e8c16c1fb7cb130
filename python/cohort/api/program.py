"""Starts the `cohort` program, and passes on what it says."""

import contextlib
import os
import re
import select
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from cohort.launcher import PROGRAM

BAD_INPUT = 2
ERROR_PREFIX = "cohort: "
GENERATED_PLACE = re.compile(r"^(On the command line|.*/inputs/config\.yaml(:\d+)?): ")


def _command() -> list[str]:
    if PROGRAM.exists():
        return [sys.executable, "-P", "-m", "cohort.launcher"]
    if program := os.environ.get("COHORT_PROGRAM"):
        return [program]
    raise RuntimeError(
        "This cohort is not installed, so it has no program. Install it with pip, or in a clone "
        "run your script with scripts/cohort python."
    )


def _say(line: str) -> None:
    from tqdm.auto import tqdm

    tqdm.write(line, file=sys.stderr)  # above any progress bar, and in a notebook's cell


def run(
    arguments: Sequence[str | Path],
    on_written: Callable[[], bool] = lambda: True,
    environment: dict[str, str] | None = None,
    hides: Callable[[str], object] = lambda _: False,
) -> str | None:
    """Runs a command, and returns its standard output. The lines of its standard error are shown,
    unless `hides` says so. Raises ValueError for bad input, and RuntimeError for any other failure.

    `on_written` is called when a run has written a step, an evaluation or a checkpoint, and the run
    waits for it. If it returns False, the run saves and stops, and this returns None. If it raises,
    or the caller is interrupted, the run saves before the exception goes on.

    This needs no timeout, as the program limits all its own waits.
    """
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [*_command(), *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=(environment or os.environ) | {"COHORT_CALLER": str(theirs.fileno())},
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # so that it gets a Ctrl-C once, from here
        )
    with ours, process:
        child = _Child(process, ours, hides)
        try:
            child.follow(on_written)
        except BaseException:
            child.stop()
            try:
                child.follow(lambda: True)
            finally:
                process.kill()  # which a second interrupt does at once
            raise
    if process.returncode == 0:
        return child.output.decode(errors="replace")
    if child.was_stopped and process.returncode > 128:
        return None
    text = "\n".join(child.errors) or f"cohort ended with status {process.returncode}."
    raise (ValueError if process.returncode == BAD_INPUT else RuntimeError)(text)


class _Child:
    def __init__(
        self, process: subprocess.Popen[bytes], link: socket.socket, hides: Callable[[str], object]
    ) -> None:
        assert process.stdout and process.stderr
        self.output = b""
        self.errors: list[str] = []
        self.was_stopped = False
        self._process, self._link, self._hides = process, link, hides
        self._stdout, self._stderr = process.stdout.fileno(), process.stderr.fileno()
        self._open = [self._stdout, self._stderr, link.fileno()]
        self._unfinished_line = b""
        self._owes_answer = False

    def stop(self) -> None:
        self.was_stopped = True
        self._process.terminate()

    def follow(self, on_written: Callable[[], bool]) -> None:
        """Reads until the process has ended. What it detached may keep the pipes open."""
        while True:
            if self._owes_answer:
                self._owes_answer = False
                with contextlib.suppress(OSError):  # the process has ended
                    self._link.send(b"\0")
            has_ended = self._process.poll() is not None
            ready, _, _ = select.select(self._open, [], [], 0 if has_ended else 0.05)
            if has_ended and not ready:
                return
            for descriptor in ready:
                self._read(descriptor, on_written)

    def _read(self, descriptor: int, on_written: Callable[[], bool]) -> None:
        data = os.read(descriptor, 1 << 16)
        if not data:
            self._open.remove(descriptor)
        elif descriptor == self._stdout:
            self.output += data
        elif descriptor == self._stderr:
            *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
            for line in lines:
                self._show(line.decode(errors="replace"))
        else:
            self._owes_answer = True
            if not on_written():
                self.stop()

    def _show(self, line: str) -> None:
        if line.startswith(ERROR_PREFIX) and "this build is for" not in line:
            self.errors.append(GENERATED_PLACE.sub("", line.removeprefix(ERROR_PREFIX)))
        elif not self._hides(line):
            _say(line)
