"""Every process logs one JSON object a line to standard error. `extra={...}` adds fields."""

import json
import logging
import os
from datetime import UTC, datetime

# Whatever else a record holds came from `extra`.
_BUILT_IN = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class JsonFormatter(logging.Formatter):
    def __init__(self, component: str) -> None:
        super().__init__()
        self._component = component

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "component": self._component,
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        extra = {key: value for key, value in vars(record).items() if key not in _BUILT_IN | entry.keys()}
        return json.dumps(entry | extra, default=str)


def configure(component: str) -> None:
    """Call once, at the start of a process. $TOKENYARD_LOG_LEVEL sets the level."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter(component))
    level = os.environ.get("TOKENYARD_LOG_LEVEL", "info").upper()
    logging.basicConfig(level=level, handlers=[handler], force=True)
    logging.captureWarnings(True)
