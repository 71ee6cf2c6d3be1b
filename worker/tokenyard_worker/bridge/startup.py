"""The steps from nothing to a loaded engine.

They block, some for minutes, so they run in a thread while the server answers. vLLM is imported inside
them for the same reason.
"""

import asyncio
import importlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

from tokenyard_api.options import BridgeOptions
from tokenyard_worker.bridge.hub import downloaded_bytes, find_model
from tokenyard_worker.server.engine import Engine

PROGRESS_SECONDS = 5
# Not the loop's own executor, which the loop waits for when it is told to stop.
_thread = ThreadPoolExecutor(1)


def preflight(options: BridgeOptions, flags: Sequence[str]) -> None:
    revision = find_model(options, flags)
    from tokenyard_worker.bridge.config import check_model, parse_flags

    check_model(parse_flags(options, flags, revision))


async def start(
    options: BridgeOptions, flags: Sequence[str], cleanup: ExitStack, report: Callable[[str], None]
) -> Engine:
    def step(name: str, work: Callable[..., Any], *arguments: object) -> asyncio.Future[Any]:
        report(name)
        return asyncio.wrap_future(_thread.submit(work, *arguments))

    revision = await step("finding the model", find_model, options, flags)
    await step("importing vLLM", importlib.import_module, "tokenyard_worker.bridge.engine")
    from tokenyard_worker.bridge.compat import names as vllm
    from tokenyard_worker.bridge.config import engine_config, parse_flags
    from tokenyard_worker.bridge.engine import VllmEngine
    from tokenyard_worker.bridge.load import LoadMeter

    args = await step("reading the flags", parse_flags, options, flags, revision)
    config = await step("reading the model's configuration", engine_config, args, options.listen)
    if revision and config.parallel_config.data_parallel_size_local:
        loader = vllm.get_model_loader(config.load_config)
        download = step("downloading the weights", loader.download_model, config.model_config)
        while not (await asyncio.wait([download], timeout=PROGRESS_SECONDS))[0]:
            size = downloaded_bytes(args.model, args.download_dir)
            report(f"downloading the weights: {size / 1e9:.1f} GB so far")
        download.result()
    meter = LoadMeter()
    launch = partial(
        vllm.AsyncLLM.from_vllm_config,
        usage_context=vllm.UsageContext.OPENAI_API_SERVER,
        stat_loggers=[meter.logger_for],
        enable_log_requests=args.enable_log_requests,
        aggregate_engine_logging=args.aggregate_engine_logging,
        disable_log_stats=args.disable_log_stats,
    )
    llm = await step("loading the model", launch, config)
    cleanup.callback(llm.shutdown)
    report("preparing vLLM's handlers")
    return await VllmEngine.over(llm, args, options, meter, revision.resolved if revision else "")
