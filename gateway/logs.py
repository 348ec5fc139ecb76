"""Log formatting, as text or JSON. Each line carries the id of the request that it is about."""

import json
import logging
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

# The current request's id. Tasks and timers inherit it from the request that created them.
request_id: ContextVar[str] = ContextVar("request_id", default="")


def configure(log_format: str = "text") -> None:
    # No format shows a record's source line, thread or process, so do not look them up.
    logging._srcfile = None
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if log_format == "json" else _Text())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("gateway").setLevel(logging.INFO)


class _Text(logging.Formatter):
    """Formats a record as one line of text, followed by its fields as name=value."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        tag = f"[{_request_id(record)}] " if _request_id(record) else ""
        # Values are written as JSON, so that none can break the line or imitate another field.
        fields = "".join(f" {name}={_as_json(value)}" for name, value in _fields(record).items())
        return f"{self.formatTime(record)} {record.levelname} {tag}{record.message}{fields}"


class _Json(logging.Formatter):
    """Formats a record and its fields as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "message": record.getMessage(),
            "request_id": _request_id(record) or None,
            **_fields(record),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


def _as_json(value: object) -> str:
    """Most fields are numbers or null, for which `json.dumps` would cost several times as much."""
    if value is None:
        return "null"
    return repr(value) if type(value) in (int, float) else json.dumps(value)


def _request_id(record: logging.LogRecord) -> str:
    return getattr(record, "request_id", request_id.get())


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    return getattr(record, "fields", {})
