"""The text worker's loop: it answers the coordinator's requests, one at a time."""

import logging
import os
import signal
import subprocess
import sys

import zmq

from cohort import messages
from cohort.errors import InputError, describe
from cohort.hub import find_model
from cohort.task import Task

NAME = "text-worker"

log = logging.getLogger("cohort")


class TextWorker:
    _task: Task

    def answer(self, request: messages.Request) -> messages.Answer | None:
        match request:
            case messages.FindModel():
                return find_model(request)
            case messages.Prepare():
                self._task = Task(request)
                return self._task.summary()
            case messages.OpenLog():
                _open_log(request.file)
                log.info("Python %s, tokenizer %s", sys.version, self._task.tokenizer.name_or_path)
            case messages.Draw():
                return self._task.prompts.draw(request)
            case messages.Score():
                return self._task.score(request)
            case messages.Save():
                self._task.tokenizer.save_pretrained(request.folder)
                return messages.Saved()
        return None


def _open_log(file: str) -> None:
    handler = logging.FileHandler(file, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    log.addHandler(handler)


def _leave_signals_to_the_supervisor() -> None:
    # A handler, since SIG_IGN would pass to the programs that rewards start and later terminate.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))


def _take_helpers_along_when_killed() -> None:
    """Ends the programs that rewards start, even if no supervisor is left to do so."""
    if os.getpgrp() != os.getpid():
        return
    ended, alive = os.pipe()
    quiet = subprocess.DEVNULL
    subprocess.Popen(
        ["/bin/sh", "-c", "read _; kill -9 0"], stdin=ended, stdout=quiet, stderr=quiet
    )
    os.register_at_fork(after_in_child=lambda: os.dup2(ended, alive))


def _receive(socket: zmq.Socket[bytes]) -> messages.Request:
    """The supervisor bounds this wait: the process dies with it. Its probes are empty."""
    while not (frame := socket.recv()):
        pass
    return messages.decode(frame)


def main() -> None:
    address = sys.argv.pop()  # users' files may parse the arguments when they are imported
    _leave_signals_to_the_supervisor()
    _take_helpers_along_when_killed()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    log.setLevel(logging.INFO)
    log.propagate = False
    log.addHandler(logging.NullHandler())

    worker = TextWorker()
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.setsockopt(zmq.LINGER, 1000)
        socket.setsockopt(zmq.SNDHWM, 0)
        socket.setsockopt(zmq.RCVHWM, 0)  # a full queue would stop the heartbeats
        socket.connect(address)
        socket.send(messages.encode(messages.Hello(NAME)))
        while not isinstance(request := _receive(socket), messages.Stop):
            try:
                answer = worker.answer(request)
            except Exception as error:
                log.exception("%s failed", type(request).__name__)
                is_bad_input = isinstance(error, InputError)
                text = str(error) if is_bad_input else f"{NAME} failed ({describe(error)})."
                answer = messages.Failure(is_bad_input, text)
            if answer is not None:
                socket.send(messages.encode(answer))


if __name__ == "__main__":
    main()
