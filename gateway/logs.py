"""Log formatting, as text or JSON. Each line carries the id of the request that it is about."""

import json
import logging
from datetime import UTC, datetime
from typing import Any

from gateway import request_context


def configure(log_format: str = "text") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if log_format == "json" else _Text())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("gateway").setLevel(logging.INFO)


class _Text(logging.Formatter):
    """Formats a record as one line of text, followed by its fields as name=value."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        tag = f"[{request_id}] " if (request_id := request_context.current().id) else ""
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
            "request_id": request_context.current().id or None,
            **_fields(record),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


def _as_json(value: object) -> str:
    """A log field as JSON. Numbers and null skip `json.dumps`, which costs several times more."""
    if value is None:
        return "null"
    return repr(value) if type(value) in (int, float) else json.dumps(value)


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    return getattr(record, "fields", {})
