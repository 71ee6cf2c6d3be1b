"""Tells a frontend whether what other workers made for a forwarded request has arrived.

vLLM's handlers open their stream before they know, and report a failed transfer inside it, where it is
too late to try again. So the reply is held back until the engine's first output, and if that is a
failure, the call ends with DATA_LOSS instead.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from contextvars import ContextVar
from typing import Any

from grpc import StatusCode

from tokenyard_api.errors import WorkerError
from tokenyard_api.stubs.link_pb2 import HttpReply

# The finish reason of the request's first output, once there is one.
_first: ContextVar[list[str | None]] = ContextVar("first")


def watch_first_outputs(llm: Any) -> None:
    generate = llm.generate

    async def watched(*arguments: Any, **options: Any) -> AsyncGenerator[Any]:
        first = _first.get([])
        async with aclosing(generate(*arguments, **options)) as outputs:
            async for output in outputs:
                if not first and output.outputs:
                    first.append(output.outputs[0].finish_reason)
                yield output

    llm.generate = watched


async def once_arrived(replies: AsyncGenerator[HttpReply]) -> AsyncGenerator[HttpReply]:
    first, held = list[str | None](), list[HttpReply]()
    _first.set(first)
    async with aclosing(replies):
        async for reply in replies:
            if first == ["error"]:
                raise WorkerError(StatusCode.DATA_LOSS, "A transfer from another worker failed.")
            held.append(reply)
            while first and held:
                yield held.pop(0)
    for reply in held:
        yield reply
