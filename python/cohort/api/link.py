"""Starts the `cohort` program, and exchanges the messages of run/report/caller_link.h with it."""

import collections
import contextlib
import json
import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cohort.api.script import Script
from cohort.launcher import PROGRAM

BAD_INPUT = 2
WAKE = signal.SIGURG  # ends a call that has outlived its run; by default it does nothing


@dataclass
class CallerOptions:
    leads: bool = False
    shows_completions: bool = True
    wants_checkpoints: bool = False
    resume_step: int | None = None
    prompts_per_call: int = 1
    eval_prompts_per_call: int = 1


@dataclass
class Paused:
    metrics: dict[str, Any] | None
    by_update: list[dict[str, float | None]]
    evaluation: dict[str, Any] | None


class GoOn: ...


class Stop: ...


class Save: ...


@dataclass
class Evaluate:
    is_recorded: bool


@dataclass
class WriteModel:
    folder: str


def _program() -> list[str]:
    if PROGRAM.exists():
        return [sys.executable, "-P", "-m", "cohort.launcher"]
    if program := os.environ.get("COHORT_PROGRAM"):
        return [program]
    raise RuntimeError(
        "This cohort is not installed, so it has no program. Install it with pip, or in a clone "
        "run your script with scripts/cohort python."
    )


def run(arguments: Sequence[str | Path], **options: Any) -> str:
    """Runs a command that does not pause, and returns its standard output."""
    with Link(arguments, **options) as link:
        link.wait()
    return link.output.decode(errors="replace")


class Link:
    """A running command. If its block is left by an exception, such as an interrupt, the run saves
    before that goes on. No wait here needs a timeout, as the program limits all its own."""

    def __init__(
        self,
        arguments: Sequence[str | Path],
        script: Script | None = None,
        options: CallerOptions | None = None,
        environment: dict[str, str] | None = None,
    ) -> None:
        self.output = b""
        self._script = script or Script()
        self._pauses = collections.deque[Paused]()
        self._errors: list[str] = []
        self._has_ended, self._has_model = threading.Event(), threading.Event()
        self._is_serving = False
        self._raised: BaseException | None = None
        with contextlib.ExitStack() as stack:
            variables = (environment or os.environ) | stack.enter_context(self._script.listening())
            self._socket, theirs = map(stack.enter_context, socket.socketpair())
            self._process = subprocess.Popen(
                [*_program(), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=variables | {"COHORT_CALLER": str(theirs.fileno())},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so that it gets a Ctrl-C once, from here
            )
            theirs.close()
            stack.enter_context(self._process)
            stack.callback(self._process.kill)  # which a second interrupt comes to at once
            self._wakes_main_thread = threading.current_thread() is threading.main_thread()
            if self._wakes_main_thread:
                stack.callback(signal.signal, WAKE, signal.signal(WAKE, self._on_wake))
            self._send(options or CallerOptions())
            threading.Thread(target=self._follow, daemon=True).start()
            self._stack = stack.pop_all()

    def __enter__(self) -> "Link":
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            self._process.terminate()
            self._has_ended.wait()

    def wait(self) -> Paused | None:
        """Serves the run's jobs until it pauses, or ends and so gives None. Raises ValueError for
        bad input, and RuntimeError for any other failure."""
        self._is_serving = True
        try:
            while not self._pauses and not self._has_ended.is_set():
                self._script.main_thread.run_next()
        except _RunEnded:
            pass
        except BaseException as error:
            self._raised = error
            raise
        finally:
            self._is_serving = False
        if self._pauses:
            return self._pauses.popleft()
        self._raise_failure()
        return None

    def ask(self, command: GoOn | Stop | Save | Evaluate) -> Paused | None:
        if self._raised:  # the script has caught it, but the run still waits for that call
            raise self._raised
        if self._is_serving:
            raise RuntimeError("A run saves and evaluates between steps. Do it in a callback.")
        self._send(command)
        return self.wait()

    def write_model(self, folder: Path) -> None:
        """Has the run write its present weights. Any thread may call it, at any time."""
        self._has_model.clear()
        self._send(WriteModel(str(folder)))
        while not self._has_model.wait(0.1):
            if self._has_ended.is_set():
                self._raise_failure()
                raise RuntimeError("The run has ended.")

    def _send(self, message: object) -> None:
        fields = {"type": type(message).__name__, **vars(message)}
        with contextlib.suppress(OSError):  # the program has ended, and has told why
            self._socket.sendall(json.dumps(fields).encode() + b"\n")

    def _raise_failure(self) -> None:
        if (status := self._process.returncode) != 0:
            text = "\n".join(self._errors) or f"cohort ended with status {status}."
            raise (ValueError if status == BAD_INPUT else RuntimeError)(text)

    def _on_wake(self, *_: object) -> None:
        if self._is_serving and self._has_ended.is_set():
            raise _RunEnded

    def _follow(self) -> None:
        """Reads until the process has ended. What it detached may keep the pipes open."""
        assert self._process.stdout and self._process.stderr
        stdout, stderr = self._process.stdout.fileno(), self._process.stderr.fileno()
        unread = dict.fromkeys([stdout, stderr, self._socket.fileno()], b"")
        selector = selectors.PollSelector()
        for descriptor in unread:
            selector.register(descriptor, selectors.EVENT_READ)
        try:
            while True:
                has_ended = self._process.poll() is not None
                ready = [key.fd for key, _ in selector.select(0 if has_ended else 0.02)]
                if has_ended and not ready:
                    return
                for descriptor in ready:
                    if not (data := _read(descriptor)):
                        selector.unregister(descriptor)
                    elif descriptor == stdout:
                        self.output += data
                    else:
                        *lines, unread[descriptor] = (unread[descriptor] + data).split(b"\n")
                        for line in lines:
                            (_show if descriptor == stderr else self._take_event)(line)
        finally:
            self._has_ended.set()
            self._script.main_thread.calls.put(lambda: None)
            if self._is_serving and self._wakes_main_thread and self._process.returncode:
                signal.pthread_kill(threading.main_thread().ident or 0, WAKE)

    def _take_event(self, line: bytes) -> None:
        fields = json.loads(line)
        match fields.pop("type"):
            case "Paused":
                self._pauses.append(Paused(**fields))
                self._script.main_thread.calls.put(lambda: None)
            case "ModelWritten":
                self._has_model.set()
            case "Failed":  # the script has no command line
                self._errors = [e.removeprefix("On the command line: ") for e in fields["lines"]]


class _RunEnded(BaseException):
    pass


def _read(descriptor: int) -> bytes:
    with contextlib.suppress(OSError):  # a socket whose peer has left a message unread
        return os.read(descriptor, 1 << 16)
    return b""


def _show(line: bytes) -> None:
    from tqdm.auto import tqdm

    with contextlib.suppress(OSError):  # above any progress bar, and in a notebook's cell
        tqdm.write(line.decode(errors="replace"), file=sys.stderr)
