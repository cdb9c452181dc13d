"""The server's routes, as a Starlette application."""

import asyncio
import contextlib
import hmac
import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from maxmoe.data.tokenization.backends import Tokenizer
from maxmoe.generation.server.choices import Chunk, choices_of, usage_of
from maxmoe.generation.server.listening import is_loopback
from maxmoe.generation.server.orders import Order, OrderReader
from maxmoe.generation.server.protocol import ApiError, Body, ChatBody, CompletionBody
from maxmoe.generation.server.worker import Progress, Worker

MOST_BODY_BYTES = 8 << 20


def _json_response(content: Any, status: int = 200) -> Response:
    """It is all ASCII, so even half of a surrogate pair, which an error may quote, can be sent."""
    return Response(json.dumps(content), status, media_type="application/json")


class Answer(Response):
    """The answer to one order, whole or as a stream. Its texts are cancelled as soon as the client hangs up."""

    def __init__(self, order: Order, worker: Worker, tokenizer: Tokenizer, model_name: str) -> None:
        self._order = order
        self._worker = worker
        self._choices = choices_of(order, tokenizer)
        self._progress: asyncio.Queue[Progress | None] = asyncio.Queue()  # None says that the client has gone.
        is_chat = isinstance(order.body, ChatBody)
        kind = "text_completion" if not is_chat else "chat.completion.chunk" if order.body.stream else "chat.completion"
        name = f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": name, "object": kind, "created": int(time.time()), "model": model_name}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop = asyncio.get_running_loop()

        def notify(progress: Progress) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._progress.put_nowait, progress)

        async def watch_client() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self._progress.put_nowait(None)

        self._worker.submit(self._order.requests, notify)
        watcher = asyncio.create_task(watch_client())
        try:
            if self._order.body.stream:
                stream = StreamingResponse(self._events(), 200, {"Cache-Control": "no-cache"}, "text/event-stream")
                await stream.stream_response(send)
            else:
                await (await self._whole())(scope, receive, send)
        finally:
            watcher.cancel()
            for request in self._order.requests:
                self._worker.cancel(request)

    async def _chunks(self) -> AsyncIterator[Chunk]:
        under_way = {choice.request: choice for choice in self._choices}
        while under_way:
            if (progress := await self._progress.get()) is None:
                raise ClientDisconnect
            if progress.finish_reason == "error":
                raise ApiError("The model's logits are not finite.", status=500)
            if choice := under_way.get(progress.request):
                chunk = choice.chunk(progress)
                if choice.finish_reason:
                    self._worker.cancel(under_way.pop(progress.request).request)
                yield chunk

    async def _whole(self) -> Response:
        chunks: list[list[Chunk]] = [[] for _ in self._choices]
        async for chunk in self._chunks():
            chunks[chunk["index"]].append(chunk)
        choices = [choice.whole(chunks[choice.index]) for choice in self._choices]
        return _json_response(self._head | {"choices": choices, "usage": usage_of(self._order, self._choices)})

    async def _events(self) -> AsyncIterator[str]:
        def event(content: Any) -> str:
            return f"data: {json.dumps(content)}\n\n"

        try:
            async for chunk in self._chunks():
                yield event(self._head | {"choices": [chunk]})
        except ApiError as error:
            yield event(error.body)
            return
        except ClientDisconnect:
            return
        if self._order.body.stream_options.include_usage:
            yield event(self._head | {"choices": [], "usage": usage_of(self._order, self._choices)})
        yield "data: [DONE]\n\n"


def create_app(worker: Worker, reader: OrderReader, tokenizer: Tokenizer, model_name: str, api_key: str) -> Starlette:
    model = {"id": model_name, "object": "model", "created": int(time.time()), "owned_by": "maxmoe"}

    def authorize(request: Request) -> None:
        """Without a key, the Host header keeps out a web page whose own name has been pointed at this machine."""
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if api_key and not (scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), api_key.encode())):
            raise ApiError("The API key is missing or wrong.", status=401, code="invalid_api_key")
        host = request.headers.get("host", "localhost")
        if not api_key and not is_loopback(
            host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        ):
            raise ApiError("Without serve_api_key, the server answers only to localhost.", status=403)

    async def health(_: Request) -> Response:
        return _json_response({"status": "ok"} | worker.status)

    async def models(request: Request) -> Response:
        authorize(request)
        return _json_response({"object": "list", "data": [model | {"max_model_len": reader.context}]})

    def generating(kind: type[Body]) -> Any:
        async def answer(request: Request) -> Response:
            authorize(request)
            order = await asyncio.to_thread(reader.read, kind, await _body_of(request))
            return Answer(order, worker, tokenizer, model_name)

        return answer

    async def refuse(_: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(f"{error.detail}.", status=error.status_code)
        elif isinstance(error, ClientDisconnect):
            error = ApiError("The client has hung up.")
        elif not isinstance(error, ApiError):
            error = ApiError("The server has failed on this request. Its log has the cause.", status=500)
        return _json_response(error.body, error.status)

    routes = [
        Route("/health", health),
        Route("/v1/models", models),
        Route("/v1/chat/completions", generating(ChatBody), methods=["POST"]),
        Route("/v1/completions", generating(CompletionBody), methods=["POST"]),
    ]
    handlers = dict.fromkeys([ApiError, HTTPException, ClientDisconnect, Exception], refuse)
    return Starlette(routes=routes, exception_handlers=handlers)


async def _body_of(request: Request) -> bytes:
    content = bytearray()
    async for part in request.stream():
        content += part
        if len(content) > MOST_BODY_BYTES:
            raise ApiError(f"The body is over its limit of {MOST_BODY_BYTES:,} bytes.")
    return bytes(content)
