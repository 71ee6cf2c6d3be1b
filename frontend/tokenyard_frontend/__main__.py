"""The frontend's process: two listeners over one fleet of workers, and an orderly end."""

import asyncio
import gc
import logging
import signal
from collections.abc import Awaitable, Callable
from time import monotonic

import uvloop
from aiohttp import web

from tokenyard_api import heap, logs
from tokenyard_api.errors import ApiError
from tokenyard_api.options import FrontendOptions
from tokenyard_frontend.dialects.embeddings.inputs import sample_input_ids
from tokenyard_frontend.dialects.prompts import sample_ids
from tokenyard_frontend.models.library import Library
from tokenyard_frontend.models.model import Model
from tokenyard_frontend.pools.fleet import Fleet
from tokenyard_frontend.server.api import Api
from tokenyard_frontend.server.keys import Keys
from tokenyard_frontend.server.status import Status

log = logging.getLogger("tokenyard_frontend")

_QUIET_SECONDS = 1

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


def tokenize_sample(model: Model, body: dict[str, object]) -> list[int]:
    return sample_input_ids(model, body) if "input" in body else sample_ids(model, body)


async def listen(handler: Handler, options: FrontendOptions, port: int) -> web.ServerRunner:
    server = web.Server(
        handler, handler_cancellation=True, keepalive_timeout=options.keep_alive, access_log=None
    )
    runner = web.ServerRunner(server, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, options.host, port, backlog=4096).start()
    except OSError as error:
        raise SystemExit(f"Cannot listen on port {port}: {error.strerror}") from None
    return runner


async def serve(options: FrontendOptions) -> None:
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    fleet = Fleet(options, Library(None if options.use_vllm_tokenizer else tokenize_sample))
    keys = Keys(options.api_keys) if options.api_keys else None
    api = Api(options, fleet, keys)
    api_runner = await listen(api.handle, options, options.port)
    status_runner = await listen(Status(options, fleet, api).handle, options, options.status_port)
    log.info("Listening", extra={"port": options.port, "status_port": options.status_port})

    async with asyncio.TaskGroup() as group:
        duties = [group.create_task(duty) for duty in (fleet.run(), *([keys.follow()] if keys else []))]
        if await signals.get() == signal.SIGTERM:
            await drain(api, api_runner, options)
        fleet.close(ApiError(503, "The frontend shut down before the reply was complete."))
        await api_runner.cleanup()
        await status_runner.cleanup()
        for duty in duties:
            duty.cancel()


async def drain(api: Api, runner: web.ServerRunner, options: FrontendOptions) -> None:
    log.info("Draining", extra={"requests": api.open_requests})
    api.draining, deadline = True, monotonic() + options.drain_timeout
    # The Service goes on sending connections until every node has heard that this pod is leaving.
    await asyncio.sleep(options.drain_delay)
    for site in runner.sites:
        await site.stop()
    # A client whose reply began before the drain has not been told, and may send its next request at once.
    quiet_since = monotonic()
    while monotonic() < min(quiet_since + _QUIET_SECONDS, deadline):
        await asyncio.sleep(0.1)
        quiet_since = monotonic() if api.open_requests else quiet_since


def main() -> None:
    options = FrontendOptions.parse()
    logs.configure("frontend")
    # It quotes malformed requests, which may hold a key or a prompt.
    logging.getLogger("aiohttp.server").setLevel(logging.CRITICAL)
    # Full collections stall every stream. What was imported is never garbage, and little else is.
    gc.freeze()
    gc.set_threshold(50_000)
    heap.keep_small()
    uvloop.run(serve(options))


if __name__ == "__main__":
    main()
