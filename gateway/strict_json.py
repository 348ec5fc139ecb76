"""Reading JSON that a model wrote. Python's own decoder accepts NaN and Infinity; JSON does not."""

import json
from typing import Any, NoReturn


def decoder(**options: Any) -> json.JSONDecoder:
    """A `JSONDecoder` with these options that raises on NaN and Infinity."""
    return json.JSONDecoder(parse_constant=_refuse_constant, **options)


def _refuse_constant(name: str) -> NoReturn:
    raise json.JSONDecodeError(f"{name} is not a JSON number", name, 0)
