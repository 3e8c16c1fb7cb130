"""The text worker: the Python process that finds the model, tokenizes prompts, plays episodes
and scores completions for the coordinator, the C++ process that drives the run."""

import asyncio
import logging
import os
import sys
from pathlib import Path

import zmq

from cohort import messages, waiting
from cohort.data.demonstrations import Demonstrations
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
        self._may_have_request = asyncio.Event()

    def serve(self) -> None:
        """Answers requests until Stop. It needs no timeout, as this process dies with its
        parent."""
        self._send(messages.Hello(NAME))
        while True:
            try:
                request = messages.decode(waiting.wait(self._receive()))
                if isinstance(request, messages.Stop):
                    break
                self._answer(request)
            except Exception as error:
                log.exception("failed")
                has_user_message = isinstance(error, (InputError, ServiceError))
                text = str(error) if has_user_message else f"{NAME} failed ({describe(error)})."
                self._send(messages.Failure(isinstance(error, InputError), text))
                self._task = None
                waiting.cancel_all()
        if self._task:
            self._task.scorer.pool.close()

    def _send(self, answer: messages.Answer) -> None:
        self._socket.send(messages.encode(answer))
        self._may_have_request.set()  # sending may swallow the socket's signal of one

    async def _receive(self) -> bytes:
        loop = asyncio.get_running_loop()
        loop.add_reader(self._socket.fileno(), self._may_have_request.set)
        try:
            while True:
                self._may_have_request.clear()
                if not self._socket.poll(0):
                    await self._may_have_request.wait()
                elif frame := self._socket.recv():  # a probe is empty
                    return frame
        finally:
            loop.remove_reader(self._socket.fileno())

    async def _show_progress(self, task: Task) -> None:
        while True:
            await asyncio.sleep(0.2)
            if task.is_working:
                self._send(messages.StillWorking())

    def _answer(self, request: messages.Request) -> None:
        match request, self._task:
            case messages.FindModel() as request, _:
                self._send(find_model(request))
            case messages.Prepare() as request, _:
                self._task = Task(request, self._send)
                self._send(self._task.summary())
                waiting.spawn(self._show_progress(self._task))
            case messages.OpenLog(file), Task() as task:
                _open_log(file)
                task.scorer.pool.output.open_log(Path(file).with_name("rewards.log"))
                log.info("Python %s, tokenizer %s", sys.version, task.tokenizer.name_or_path)
            case messages.FetchPrompts() as request, Task() as task:
                self._send(task.fetch_prompts(request))
            case messages.EncodeImages(prompt), Task() as task:
                task.encode_images(prompt)
            case messages.FetchEvalPrompts(of_script), Task() as task:
                self._send(messages.EvalPromptsFetched(task.eval_prompts(of_script)))
            case messages.FetchExample() as request, Task() as task:
                self._send(task.example(request))
            case messages.Score() as request, Task() as task:
                task.score(request)
            case messages.ComputeAdvantages() as request, Task() as task:
                self._send(task.compute_advantages(request))
            case messages.ComputeLoss() as request, Task() as task:
                task.compute_loss(request)
            case messages.GatherState() as request, Task() as task:
                self._send(task.user_state.gather(request))
            case messages.RestoreState(state), Task() as task:
                task.user_state.restore(state)
            case messages.FetchDemonstrations() as request, Task(
                demonstrations=Demonstrations() as rows
            ):
                self._send(rows.fetch(request))
            case messages.Play() as request, Task() as task:
                task.play(request)
            case messages.TurnSampled() as sampled, Task(policy=Policy() as policy):
                policy.receive(sampled)
            case messages.Serve() as request, Task(policy=Policy() as policy):
                from cohort.episodes.endpoint import serve  # as aiohttp takes a while to import

                waiting.spawn(serve(policy, request))
            case messages.Save(folder), Task() as task:
                task.save(folder)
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
