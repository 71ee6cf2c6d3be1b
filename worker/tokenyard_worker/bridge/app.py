"""`Forward`: vLLM's own HTTP application, called in process. No port is opened for it."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator
from typing import Any

from grpc import StatusCode

from tokenyard_api.errors import ApiError, WorkerError
from tokenyard_api.forwarding import METRICS, NATIVE_GENERATE, ROUTES, guard
from tokenyard_api.stubs.link_pb2 import Capabilities, HttpReply, HttpRequest
from tokenyard_worker.bridge.compat.errors import from_exception
from tokenyard_worker.server.host import in_background

logger = logging.getLogger(__name__)
# A batch of embeddings can be larger than a message may be.
PIECE_BYTES = 4 * 2**20


def admit(request: HttpRequest, capabilities: Capabilities, embeddings: bool) -> None:
    """Refuses what vLLM must not see, and only then adds the frontend's transfer parameters to the body.

    `embeddings` is the user's own --enable-mm-embeds. vLLM sets that itself once it has a connector.
    """
    if (request.method, request.path) == ("GET", METRICS):
        return
    if request.path == NATIVE_GENERATE and not capabilities.native_generate:
        raise ApiError(501, f"{NATIVE_GENERATE} needs the nativeGenerate capability, which is off.")
    listed = request.path == NATIVE_GENERATE or any(
        request.path in ROUTES[task] for task in capabilities.tasks
    )
    if request.method != "POST" or not listed:
        raise ApiError(404, f"This model does not serve {request.method} {request.path}.")
    try:
        # With vLLM's own parser, so that the guard sees what vLLM will.
        body = json.loads(request.body)
    except RecursionError:
        raise ApiError(400, "The body is nested too deeply.") from None
    except ValueError as error:
        raise ApiError(400, f"The body is not JSON: {error}") from None
    if isinstance(body, dict):
        transfer = json.loads(request.transfer or b"{}")
        guard(body, capabilities.multimodal, embeddings=embeddings or "ec_transfer_params" in transfer)
        if transfer:
            request.body = json.dumps(body | transfer).encode()


async def exchange(app: Any, request: HttpRequest) -> AsyncGenerator[HttpReply]:
    """Closing the generator looks to vLLM like a client that hung up."""
    to_app, from_app = asyncio.Queue[dict[str, Any]](), asyncio.Queue[dict[str, Any] | None]()
    scope, failure = _scope(request), WorkerError(StatusCode.INTERNAL, "vLLM's handler broke off its reply.")

    async def call() -> None:
        nonlocal failure
        try:
            await app(scope, to_app.get, from_app.put)
        except Exception as error:
            # The error's text may quote the prompt.
            logger.warning("%s raised %s", request.path, type(error).__name__)
            # Starlette wraps an error that came too late to be the reply.
            cause = error.__cause__ if type(error) is RuntimeError else None
            failure = from_exception(cause if isinstance(cause, Exception) else error)
        finally:
            from_app.put_nowait(None)

    to_app.put_nowait({"type": "http.request", "body": request.body})
    in_background(call())
    head: dict[str, Any] = {}
    try:
        while message := await from_app.get():
            if message["type"] == "http.response.start":
                content_type = dict(message["headers"]).get(b"content-type", b"").decode()
                head = {"status": message["status"], "content_type": content_type}
                continue
            body = message.get("body", b"")
            for start in range(0, len(body) or bool(head), PIECE_BYTES):
                yield HttpReply(body=body[start : start + PIECE_BYTES], **head, **_usage(scope))
                head = {}
            if not message.get("more_body"):
                return
        raise failure
    finally:
        to_app.put_nowait({"type": "http.disconnect"})


def _usage(scope: dict[str, Any]) -> dict[str, Any]:
    """vLLM's handlers leave it there for middleware."""
    usage = getattr(scope["state"].get("request_metadata"), "final_usage_info", None)
    return {"prompt_tokens": usage.prompt_tokens, "output_tokens": usage.completion_tokens} if usage else {}


def _scope(request: HttpRequest) -> dict[str, Any]:
    headers = {
        "content-type": "application/json",
        **request.headers,
        "content-length": str(len(request.body)),
    }
    return {
        "type": "http",
        "method": request.method,
        "path": request.path,
        "query_string": b"",
        "state": {},
        "headers": [(name.encode(), value.encode()) for name, value in headers.items()],
    }
