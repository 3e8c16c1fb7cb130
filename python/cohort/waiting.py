"""The text worker's one way to wait: for its sockets, while its coroutines run.

The event loop runs only inside `wait`. So users' data functions, which the text worker calls in
between, may run an event loop of their own.
"""

import asyncio
import functools
from collections.abc import Coroutine, Sequence
from typing import Any

_running: set[asyncio.Task[None]] = set()  # the loop itself does not keep them alive
_ended: list[asyncio.Task[None]] = []


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    return asyncio.new_event_loop()


def spawn(coroutine: Coroutine[Any, Any, None]) -> None:
    """Starts a coroutine. If it raises, so does `wait`."""
    task = _loop().create_task(coroutine)
    _running.add(task)
    task.add_done_callback(_on_end)


def _on_end(task: asyncio.Task[None]) -> None:
    _running.remove(task)
    _ended.append(task)
    wake()


def wake() -> None:
    """Ends the present `wait`, or else the next, since its caller has something to do."""
    _loop().stop()


def wait(readers: Sequence[int], writers: Sequence[int]) -> None:
    """Runs the coroutines for up to 0.1 s, until one of these file descriptors is ready."""
    loop = _loop()
    timer = loop.call_later(0.1, wake)
    for descriptor in readers:
        loop.add_reader(descriptor, wake)
    for descriptor in writers:
        loop.add_writer(descriptor, wake)
    loop.run_forever()
    timer.cancel()
    for descriptor in readers:
        loop.remove_reader(descriptor)
    for descriptor in writers:
        loop.remove_writer(descriptor)
    while _ended:
        _ended.pop().result()
