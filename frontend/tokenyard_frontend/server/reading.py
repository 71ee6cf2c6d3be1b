"""From a call on a route that needs a worker to its `Request`."""

from typing import Any

from tokenyard_api import forwarding
from tokenyard_api.errors import ApiError
from tokenyard_api.options import FrontendOptions
from tokenyard_frontend.dialects.routes import compute
from tokenyard_frontend.media import images
from tokenyard_frontend.request import Request
from tokenyard_frontend.server import bodies
from tokenyard_frontend.server.call import Call

PATHS = {forwarding.NATIVE_GENERATE, *(path for paths in forwarding.ROUTES.values() for path in paths)}
_HEADERS_FOR_WORKERS = ("anthropic-beta", "anthropic-version", "traceparent", "tracestate", "x-session-id")
_PRIORITIES = range(-(2**31), 2**31)


async def read_request(call: Call, options: FrontendOptions) -> Request:
    _check_route(call.route, options)
    raw = await bodies.read(call.http, options)
    body = await compute(len(raw), lambda: _parse(raw, options))
    found: list[images.Image] = []
    if options.multimodal:
        found, raw = await images.admit(body, raw, options)
    given = call.http.headers
    return Request(
        id=call.id,
        named=call.named,
        route=call.route,
        caller=call.caller,
        headers={
            name: value for name in _HEADERS_FOR_WORKERS if name in given and (value := call.header(name))
        },
        raw=raw,
        body=body,
        images=found,
        priority=_priority(call, body),
        choices=_count_choices(body),
        traceparent=call.traceparent,
    )


def _check_route(route: str, options: FrontendOptions) -> None:
    task = options.task
    if route == forwarding.NATIVE_GENERATE:
        if not options.native_generate:
            raise ApiError(501, f"{route} needs `capabilities.nativeGenerate`, which is off.")
    elif route not in forwarding.ROUTES[task]:
        served = ", ".join(forwarding.ROUTES[task])
        raise ApiError(404, f"This deployment's task is `{task}`, so it has no {route}. It serves: {served}.")


def _parse(raw: bytes, options: FrontendOptions) -> dict[str, Any]:
    body = bodies.parse(raw, options)
    if not isinstance(body.get("model"), str | None):
        raise ApiError(400, "`model` must be a string.", "model")
    forwarding.guard(body, options.multimodal, urls=True)
    if (choices := _count_choices(body)) > options.choices:
        raise ApiError(
            400, f"{choices} choices are more than {options.choices} (frontend.limits.choices).", "n"
        )
    inputs = body.get("input")
    if (
        options.task == "embed"
        and isinstance(inputs, list)
        and len(inputs) > options.choices
        and not isinstance(inputs[0], int)
    ):
        raise ApiError(
            400, f"{len(inputs)} inputs are more than {options.choices} (frontend.limits.choices).", "input"
        )
    return body


def _priority(call: Call, body: dict[str, Any]) -> int:
    """As in `vllm serve`, a header that holds a number beats the body."""
    for value in (call.header("X-Vllm-Priority"), body.get("priority", 0)):
        try:
            number = int(value)
        except (TypeError, ValueError):
            continue
        if number not in _PRIORITIES:
            raise ApiError(400, "priority must fit in 32 bits.", "priority")
        return number
    return 0


def _count_choices(body: dict[str, Any]) -> int:
    prompt = body.get("prompt")
    prompts = len(prompt) if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else 1
    try:
        return prompts * int(float(body.get("n") or 1))
    except (TypeError, ValueError, OverflowError):
        return prompts  # the request's own validation names the fault
