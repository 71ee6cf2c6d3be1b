"""Keeps prompts and answers out of vLLM's log.

Its parsers, handlers and crash dump log the values that they stumble over. Their lines keep their wording and
their tracebacks here, and lose the values. What a user asked to have logged, by a flag or at DEBUG, stays.
"""

import logging
import traceback
from typing import Any

_SEE_CONTENT = (
    "py.warnings",
    "vllm.entrypoints",
    "vllm.logging_utils.dump_input",
    "vllm.multimodal",
    "vllm.parser",
    "vllm.reasoning",
    "vllm.renderers",
    "vllm.sampling_params",
    "vllm.tokenizers",
    "vllm.tool_parsers",
    "vllm.v1.core.sched",
    "vllm.v1.engine.detokenizer",
    "vllm.v1.structured_output",
)
_ASKED_FOR = (".request_logger", ".log_response")
_WITHHELD = "(values withheld: they may hold a prompt or an answer)"


def withhold_content() -> None:
    """Call it once the engine has started, since the same loggers explain a failure to start."""
    make_record = logging.getLogRecordFactory()

    def make_private_record(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*arguments, **options)
        name = record.name or ""
        if name.startswith(_SEE_CONTENT) and not name.endswith(_ASKED_FOR) and record.levelno > logging.DEBUG:
            _withhold(record)
        return record

    logging.setLogRecordFactory(make_private_record)


def _withhold(record: logging.LogRecord) -> None:
    if not _is_literal(record):
        record.msg = _WITHHELD
    elif record.args:
        record.msg = f"{record.msg} {_WITHHELD}"
    record.args = None
    if record.exc_info and (kind := record.exc_info[0]):
        frames = "".join(traceback.format_tb(record.exc_info[2]))
        record.msg += f"\n{frames}{kind.__name__}"
    record.exc_info = None


def _is_literal(record: logging.LogRecord) -> bool:
    """Whether the message stands in the source, and so was not put together from a request."""
    callers = (frame.f_code for frame, _ in traceback.walk_stack(None))
    return any(record.msg in code.co_consts for code in callers if code.co_filename == record.pathname)
