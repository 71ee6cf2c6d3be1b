"""Every name that the bridge imports from vLLM. Most are not public, so a new pin starts here.

`scheduler` has its own, because the engine core imports it and should not pay for the HTTP server.
"""

from vllm import PoolingParams, SamplingParams
from vllm.config import KVEventsConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import (
    init_parser_plugin,
    make_arg_parser,
    propagate_flash_late_interaction,
    validate_api_server_args,
    validate_parsed_serve_args,
)
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.entrypoints.openai.chat_completion.message_assembly import assemble_chat_message_fields
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest, ChatMessage
from vllm.entrypoints.openai.chat_completion.stream_processor import ChatStreamProcessor
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.entrypoints.serve.lora.protocol import LoadLoRAAdapterRequest, UnloadLoRAAdapterRequest
from vllm.entrypoints.serve.utils.tool_calls_utils import resolve_finish_reason
from vllm.envs import environment_variables
from vllm.inputs import tokens_input
from vllm.logger import configure_logging_from_args
from vllm.model_executor.model_loader import get_model_loader
from vllm.parser import ParserManager
from vllm.renderers.chat_utils import get_tool_call_id_type
from vllm.renderers.hf import HfRenderer, resolve_chat_template, resolve_chat_template_content_format
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.detokenizer import IncrementalDetokenizer
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope
from vllm.v1.metrics.loggers import StatLoggerBase
from vllm.version import __version__

__all__ = [
    "AsyncEngineArgs",
    "AsyncLLM",
    "ChatCompletionRequest",
    "ChatMessage",
    "ChatStreamProcessor",
    "CompletionRequest",
    "EngineDeadError",
    "ErrorResponse",
    "FlexibleArgumentParser",
    "HfRenderer",
    "IncrementalDetokenizer",
    "KVEventsConfig",
    "KvHintAction",
    "KvHintsEnvelope",
    "LoadLoRAAdapterRequest",
    "ParserManager",
    "PoolingParams",
    "RequestOutputKind",
    "SamplingParams",
    "StatLoggerBase",
    "StructuredOutputsParams",
    "UnloadLoRAAdapterRequest",
    "UsageContext",
    "__version__",
    "assemble_chat_message_fields",
    "build_app",
    "cached_tokenizer_from_config",
    "configure_logging_from_args",
    "create_error_response",
    "environment_variables",
    "get_model_loader",
    "get_tool_call_id_type",
    "init_app_state",
    "init_parser_plugin",
    "make_arg_parser",
    "propagate_flash_late_interaction",
    "resolve_chat_template",
    "resolve_chat_template_content_format",
    "resolve_finish_reason",
    "tokens_input",
    "validate_api_server_args",
    "validate_parsed_serve_args",
]
