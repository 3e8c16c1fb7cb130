"""The text worker: the Python process that finds the model, tokenizes prompts, plays episodes
and scores completions for the coordinator, the C++ process that drives the run."""

import logging
import os
import sys
import time
from pathlib import Path

import zmq

from cohort import messages, waiting
from cohort.advantage import AdvantageFunction
from cohort.episodes.episode import Policy
from cohort.errors import InputError, ServiceError, describe, without_controls
from cohort.hub import find_model
from cohort.lifetime import ProcessGroupGuard, ignore_output_errors, leave_signals_to_the_supervisor
from cohort.task import Task

NAME = "text-worker"

log = logging.getLogger("cohort")


class TextWorker:
    """Answers the coordinator's requests, which cohort.messages defines, on a ZeroMQ socket."""

    def __init__(self, socket: zmq.Socket[bytes]) -> None:
        self._socket = socket
        self._task: Task | None = None
        self._last_progress_time = 0.0

    def serve(self) -> None:
        """Answers requests until Stop. It needs no timeout, as this process dies with its
        parent."""
        self._send(messages.Hello(NAME))
        while True:
            try:
                request = self._receive()
                if isinstance(request, messages.Stop):
                    break
                self._answer(request)
            except Exception as error:
                log.exception("failed")
                has_user_message = isinstance(error, (InputError, ServiceError))
                text = str(error) if has_user_message else f"{NAME} failed ({describe(error)})."
                self._send(messages.Failure(isinstance(error, InputError), text))
                self._task = None
        if self._task:
            self._task.scorer.pool.close()

    def _send(self, answer: messages.Answer) -> None:
        self._socket.send(messages.encode(answer))
        waiting.wake()  # sending may swallow the socket's signal that a request has come

    def _receive(self) -> messages.Request:
        """Waits for the next request, and keeps reward calls and episodes going meanwhile."""
        while True:
            while self._task and not self._socket.poll(0):
                self._task.scorer.pool.advance(also_wake_on=self._socket.fileno())
                is_due = time.monotonic() - self._last_progress_time > 0.2
                if is_due and self._task.is_working:
                    self._last_progress_time = time.monotonic()
                    self._send(messages.StillWorking())
            if frame := self._socket.recv():  # a probe is empty
                return messages.decode(frame)

    def _answer(self, request: messages.Request) -> None:
        match request, self._task:
            case messages.FindModel() as request, _:
                self._send(find_model(request))
            case messages.Prepare() as request, _:
                self._task = Task(request, self._send)
                self._send(self._task.summary())
            case messages.OpenLog(file), Task() as task:
                _open_log(file)
                task.scorer.pool.output.open_log(Path(file).with_name("rewards.log"))
                log.info("Python %s, tokenizer %s", sys.version, task.tokenizer.name_or_path)
            case messages.FetchPrompts() as request, Task() as task:
                self._send(task.prompts.fetch(request))
            case messages.FetchExample() as request, Task() as task:
                self._send(task.example(request))
            case messages.Score() as request, Task() as task:
                task.score(request, self._send)
            case messages.ComputeAdvantages() as request, Task(
                advantage=AdvantageFunction() as function
            ):
                self._send(function.compute(request))
            case messages.Play() as request, Task() as task:
                task.play(request)
            case messages.TurnSampled() as sampled, Task(policy=Policy() as policy):
                policy.receive(sampled)
            case messages.Serve() as request, Task(policy=Policy() as policy):
                from cohort.episodes.endpoint import serve  # as aiohttp takes a while to import

                waiting.spawn(serve(policy, request))
            case messages.Save(folder), Task() as task:
                task.save_tokenizer(folder)
                self._send(messages.Saved())


class _PrintableFormatter(logging.Formatter):
    """Escapes control characters. Users' errors may hold some, which a terminal would obey when it
    shows the log."""

    def format(self, record: logging.LogRecord) -> str:
        return without_controls(super().format(record))


def _open_log(file: str) -> None:
    handler = logging.FileHandler(file, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(_PrintableFormatter("%(asctime)s %(levelname)s %(message)s"))
    log.addHandler(handler)


def main() -> None:
    address = sys.argv.pop()  # users' files may parse the arguments when they are imported
    leave_signals_to_the_supervisor()
    ProcessGroupGuard(os.getpid())
    os.dup2(2, 1)  # what users' code prints must not mix with a command's result
    ignore_output_errors()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    log.setLevel(logging.INFO)
    log.propagate = False
    log.addHandler(logging.NullHandler())

    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.setsockopt(zmq.LINGER, 1000)
        socket.setsockopt(zmq.SNDHWM, 0)
        socket.setsockopt(zmq.RCVHWM, 0)  # a full queue would stop the heartbeats
        socket.connect(address)
        TextWorker(socket).serve()


if __name__ == "__main__":
    main()
