"""Log lines, each with the id of the request that it is about."""

import logging
from contextvars import ContextVar

# Tasks and timers inherit it from the request that made them.
request_id: ContextVar[str] = ContextVar("request_id", default="")


def configure() -> None:
    handler = logging.StreamHandler()
    handler.addFilter(_tag)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(tag)s%(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("gateway").setLevel(logging.INFO)


def _tag(record: logging.LogRecord) -> bool:
    record.tag = f"[{request_id.get()}] " if request_id.get() else ""
    return True
