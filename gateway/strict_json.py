"""A JSON decoder that refuses NaN and Infinity, which Python accepts although JSON does not."""

import json
from typing import Any, NoReturn


def decoder(**options: Any) -> json.JSONDecoder:
    return json.JSONDecoder(parse_constant=_refuse_constant, **options)


def _refuse_constant(name: str) -> NoReturn:
    raise json.JSONDecodeError(f"{name} is not a JSON number", name, 0)
