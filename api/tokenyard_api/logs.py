"""Every process logs one JSON object a line to standard error. `extra={...}` adds fields."""

import json
import logging
import os
from contextlib import suppress
from datetime import UTC, datetime

import msgspec

_FIRST = ("time", "level", "component", "logger", "message")
# Whatever else a record holds came from `extra`.
_BUILT_IN = {*vars(logging.makeLogRecord({})), "asctime", *_FIRST}
_encode = msgspec.json.Encoder().encode


class JsonFormatter(logging.Formatter):
    def __init__(self, component: str) -> None:
        super().__init__()
        self._component = component

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        first = (time, record.levelname.lower(), self._component, record.name, record.getMessage())
        entry = dict(zip(_FIRST, first, strict=True))
        entry |= {key: value for key, value in vars(record).items() if key not in _BUILT_IN}
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str, separators=(",", ":"))


class RequestLog:
    """The same lines at the level `info`, for each request. `logging` would cost ten times as much."""

    # Set by `configure`, unless the level is higher.
    component = ""
    descriptor = 2

    def __init__(self, name: str) -> None:
        self._name = name

    def info(self, message: str, **fields: object) -> None:
        if component := self.component:
            first = {"time": datetime.now(UTC), "level": "info", "component": component, "logger": self._name}
            with suppress(OSError):
                os.write(self.descriptor, _encode({**first, "message": message, **fields}) + b"\n")


def configure(component: str) -> None:
    """Call once, at the start of a process. $TOKENYARD_LOG_LEVEL sets the level."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter(component))
    level = os.environ.get("TOKENYARD_LOG_LEVEL", "info").upper()
    logging.basicConfig(level=level, handlers=[handler], force=True)
    logging.captureWarnings(True)
    RequestLog.component = component if logging.getLogger().isEnabledFor(logging.INFO) else ""
