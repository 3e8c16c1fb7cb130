"""An HTTP server on loopback that speaks OpenAI's API. A request's key says who answers it."""

import asyncio
import collections
import itertools
import json
import secrets
import socket
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from cohort.episodes.episode import Episode, Policy, PromptTooLongError
from cohort.episodes.openai_api import ChatCompletions, Json, as_chunks
from cohort.errors import InputError
from cohort.lifetime import allow_more_open_files
from cohort.messages import Play, Serve, Serving

MAX_BODY_BYTES = 16 << 20
MAX_REQUESTS = 256  # at once, with one key
BODY_TIMEOUT_S = 60

Answerer = Callable[[Any], Awaitable[Json]]


class Endpoint:
    def __init__(self, model: str, port: int = 0) -> None:
        """Takes the port. Requests wait there until `start` has run."""
        allow_more_open_files()
        try:
            self._socket = socket.create_server(("127.0.0.1", port), backlog=4096)
        except OSError as error:
            raise InputError(f"Port {port} is not free ({error.strerror}); set --port.") from error
        self.base_url = f"http://127.0.0.1:{self._socket.getsockname()[1]}/v1"
        self._model = model
        self._answerers: dict[str, Answerer] = {}  # by key
        self._requests = collections.Counter[str]()  # in progress, by key

    async def start(self) -> None:
        application = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[self._guard])
        application.router.add_get("/v1/models", self._list_models)
        application.router.add_post("/v1/chat/completions", self._complete_chat)
        self._runner = web.AppRunner(application, access_log=None)
        await self._runner.setup()
        await web.SockSite(self._runner, self._socket, backlog=4096).start()

    def open(self, answerer: Answerer, key: str | None = None) -> str:
        """Has `answerer` take the requests that bear the key which this returns."""
        key = key or f"sk-{secrets.token_urlsafe(24)}"
        self._answerers[key] = answerer
        return key

    def close(self, key: str) -> None:
        del self._answerers[key]

    @web.middleware
    async def _guard(self, request: web.Request, handler: Any) -> Any:
        """Checks the key and the limits, and words every refusal as OpenAI does."""
        key = _key_of(request)
        self._requests[key] += 1
        try:
            self._answerer_of(request)
            if self._requests[key] > MAX_REQUESTS:
                raise web.HTTPTooManyRequests(
                    text=f"A key may have {MAX_REQUESTS} requests at once."
                )
            return await handler(request)
        except web.HTTPNotFound:
            return _error(404, "This server has only /v1/chat/completions and /v1/models.")
        except web.HTTPException as refusal:
            return _error(refusal.status, refusal.text or refusal.reason)
        except PromptTooLongError as error:
            return _error(400, f"Refused, as {error}.", "context_length_exceeded")
        except ValueError as error:
            return _error(400, f"Refused, as {error}.")
        except InputError as error:
            return _error(400, str(error))
        finally:
            self._requests[key] -= 1
            if not self._requests[key]:
                del self._requests[key]

    def _answerer_of(self, request: web.Request) -> Answerer:
        if answerer := self._answerers.get(_key_of(request)):
            return answerer
        raise web.HTTPUnauthorized(
            text="The API key is wrong, or was for an episode that has ended."
        )

    async def _list_models(self, _: web.Request) -> web.Response:
        model = {"id": self._model, "object": "model", "created": 0, "owned_by": "cohort"}
        return web.json_response({"object": "list", "data": [model]})

    async def _complete_chat(self, request: web.Request) -> web.Response:
        try:
            body = json.loads(await asyncio.wait_for(request.read(), BODY_TIMEOUT_S))
        except TimeoutError:
            raise web.HTTPRequestTimeout from None
        except (ValueError, RecursionError):
            raise ValueError("the body is not JSON") from None
        completion = await self._answerer_of(request)(body)  # its episode may have ended meanwhile
        if not body.get("stream"):
            return web.json_response(completion)
        events = [*map(json.dumps, as_chunks(completion, body)), "[DONE]"]
        text = "".join(f"data: {event}\n\n" for event in events)
        return web.Response(text=text, content_type="text/event-stream")


async def serve(policy: Policy, request: Serve) -> None:
    """Starts `cohort serve`, in which each request is an episode that nothing keeps."""
    groups = itertools.count()

    async def answer(body: Any) -> Json:
        episode = Episode(policy, Play(next(groups), row=0, members=1), member=0)
        return await ChatCompletions(episode, is_training=False).answer(body)

    endpoint = Endpoint(request.model, request.port)
    await endpoint.start()
    policy.send(Serving(endpoint.base_url, endpoint.open(answer, request.key)))


def _key_of(request: web.Request) -> str:
    return request.headers.get("Authorization", "").removeprefix("Bearer ")


def _error(status: int, message: str, code: str | None = None) -> web.Response:
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
    return web.json_response({"error": error}, status=status)
