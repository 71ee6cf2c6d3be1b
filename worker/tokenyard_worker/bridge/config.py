"""From our options and the user's flags to vLLM's configuration, as `vllm serve` would get there."""

import argparse
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from huggingface_hub import ResolvedRevision
from pydantic import ValidationError

from tokenyard_api.failures import EngineFailure, Reason, explain
from tokenyard_api.options import BridgeOptions
from tokenyard_api.pipes import address_beside
from tokenyard_worker.bridge.compat import names as vllm
from tokenyard_worker.bridge.hub import pin

RESUMING_SCHEDULERS = {
    False: "tokenyard_worker.bridge.compat.scheduler.ResumingScheduler",
    True: "tokenyard_worker.bridge.compat.scheduler.AsyncResumingScheduler",
}
# These set up the listeners of `vllm serve`, which the bridge does not open.
LISTENER_FLAGS = (
    *("host", "port", "uds", "root_path", "api_key", "allowed_origins", "allow_credentials"),
    *("ssl_keyfile", "ssl_certfile", "ssl_ca_certs", "grpc", "grpc_port", "headless", "api_server_count"),
)


class Parser(vllm.FlexibleArgumentParser):  # type: ignore[misc]
    def error(self, message: str) -> NoReturn:
        raise EngineFailure(Reason.BAD_ENGINE_FLAG, message)


@contextmanager
def blaming_flags() -> Iterator[None]:
    """vLLM refuses a configuration with whichever exception comes to hand."""
    try:
        yield
    except (ValueError, TypeError, KeyError, AssertionError, NotImplementedError) as error:
        message = str(error.args[0]) if isinstance(error, KeyError) else str(error)
        if isinstance(error, ValidationError):
            message = "; ".join(" ".join([*map(str, each["loc"]), each["msg"]]) for each in error.errors())
        reason, line = explain(" ".join(message.split()) or type(error).__name__)
        raise EngineFailure(
            Reason.BAD_ENGINE_FLAG if reason is Reason.ENGINE_CRASHED else reason, line
        ) from error


def parse_flags(
    options: BridgeOptions, flags: Sequence[str], revision: ResolvedRevision | None
) -> argparse.Namespace:
    parser = vllm.make_arg_parser(Parser(prog="vllm serve"))
    # As defaults, ours also give way to a file that the user names with --config.
    parser.set_defaults(**_defaults(options))
    with blaming_flags():
        args: argparse.Namespace = parser.parse_args(list(flags))
        _refuse_unusable(args, parser)
        if revision:
            pin(args, revision)
        args.enable_auto_tool_choice |= options.tool_parser is not None
        vllm.configure_logging_from_args(args)
        vllm.validate_parsed_serve_args(args)
        vllm.init_parser_plugin(args)
        args.structured_outputs_config.reasoning_parser = (
            args.reasoning_parser or args.structured_outputs_config.reasoning_parser
        )
        vllm.validate_api_server_args(args)
    return args


def check_model(args: argparse.Namespace) -> None:
    """All that can be known without the device."""
    with blaming_flags():
        _check_parsers(args, _engine_args(args).create_model_config())


def engine_config(args: argparse.Namespace, listen: str) -> Any:
    with blaming_flags():
        config = _engine_args(args).create_engine_config(vllm.UsageContext.OPENAI_API_SERVER)
        _check_parsers(args, config.model_config)
    # Only now is it known how the engine schedules, and whether the model brings a scheduler of its own.
    scheduling = config.scheduler_config
    scheduling.scheduler_cls = (
        scheduling.scheduler_cls or RESUMING_SCHEDULERS[bool(scheduling.async_scheduling)]
    )
    caches = config.cache_config.enable_prefix_caching and config.model_config.runner_type == "generate"
    if caches and config.kv_events_config is None and config.parallel_config.data_parallel_size == 1:
        config.kv_events_config = vllm.KVEventsConfig(
            enable_kv_cache_events=True, publisher="zmq", endpoint=f"ipc://{address_beside(listen, 'kv')}"
        )
    return config


def _defaults(options: BridgeOptions) -> dict[str, Any]:
    wanted = {
        "model": options.model,
        "revision": options.revision,
        "served_model_name": [options.served_name or options.model],
        "runner": options.task != "generate" and "pooling",
        "scheduling_policy": "priority",
        "enable_scale_out": options.native_generate,
        "enable_lora": options.lora,
        "tool_call_parser": options.tool_parser,
        "reasoning_parser": options.reasoning_parser,
        # An empty list would let vLLM fetch from any host.
        "allowed_media_domains": ["none.invalid"],
    }
    return {name: value for name, value in wanted.items() if value}


def _refuse_unusable(args: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    if args.model_tag or args.model != parser.get_default("model"):
        parser.error(f"unrecognized arguments: {args.model_tag or '--model'} (the model is not a flag here)")
    for name in LISTENER_FLAGS:
        if getattr(args, name) != parser.get_default(name):
            parser.error(f"--{name.replace('_', '-')} would have no effect: clients talk to the frontend.")
    if os.environ.get("VLLM_API_KEY"):
        parser.error("$VLLM_API_KEY would lock the frontend out. Use credentials.apiKeys.")


def _engine_args(args: argparse.Namespace) -> Any:
    engine_args = vllm.AsyncEngineArgs.from_cli_args(args)
    vllm.propagate_flash_late_interaction(args, engine_args)
    return engine_args


def _check_parsers(args: argparse.Namespace, model_config: Any) -> None:
    """A parser may need tokens that the model lacks, which vLLM finds out only after loading it."""
    if args.tool_call_parser or args.reasoning_parser:
        vllm.ParserManager.get_parser(
            tool_parser_name=args.tool_call_parser,
            reasoning_parser_name=args.reasoning_parser,
            enable_auto_tools=args.enable_auto_tool_choice,
            model_name=model_config.model,
            is_harmony=model_config.hf_config.model_type == "gpt_oss",
            tokenizer=vllm.cached_tokenizer_from_config(model_config),
        )
