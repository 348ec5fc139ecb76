"""Field types and error messages that every wire format shares."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationError,
)

from gateway.errors import InvalidRequest
from gateway.model.limits import INT32_MAX

M = TypeVar("M", bound=BaseModel)

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_GENERATIONS = 256
# Anything less is greedy. As FP32 it could round to 0, which the engine takes for 1.
LEAST_TEMPERATURE = 1e-5


def _short(text: str) -> str:
    if len(text.encode()) > MAX_STOP_LENGTH:
        raise ValueError(f"must have at most {MAX_STOP_LENGTH} bytes")
    return text


def _listed(words: Any) -> Any:
    if not isinstance(words, str | list):
        raise ValueError("must be a string or a list of strings")
    return [words] if isinstance(words, str) else words


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _text_or_ids(prompt: Any) -> Any:
    # The other ids are checked once it is known that there are not too many.
    if isinstance(prompt, str) or (
        isinstance(prompt, list) and set(map(type, prompt[:1])) <= {int}
    ):
        return prompt
    raise ValueError("must be text or a list of token ids (several prompts go in requests)")


Prompt = Annotated[
    str | list[int], PlainValidator(_text_or_ids, json_schema_input_type=str | list[int])
]
Count = Annotated[int, Field(ge=0, le=INT32_MAX), BeforeValidator(_whole)]
Positive = Annotated[int, Field(ge=1, le=INT32_MAX), BeforeValidator(_whole)]
Seed = Annotated[int, Field(ge=0, lt=2**64), BeforeValidator(_whole)]
# Wide, but far enough inside FP32 that the engine's arithmetic stays finite.
Temperature = Annotated[float, Field(ge=0, le=1e4)]
TopP = Annotated[float, Field(gt=0, le=1)]
RepetitionPenalty = Annotated[float, Field(ge=1e-4, le=1e4)]
Penalty = Annotated[float, Field(ge=-1e4, le=1e4)]

Words = Annotated[
    list[Annotated[str, AfterValidator(_short)]],
    Field(max_length=MAX_STOPS),
    BeforeValidator(_listed, json_schema_input_type=str | list[str]),
]
StopIds = Annotated[list[int], Field(max_length=MAX_STOPS)]
StopSequences = Annotated[
    list[Annotated[list[int], Field(max_length=MAX_STOP_LENGTH)]], Field(max_length=MAX_STOPS)
]


def validated(model: type[M], fields: dict[str, Any], given_as: dict[str, str]) -> M:
    """`given_as` has the caller's own names for the fields, for the message."""
    try:
        return model.model_validate(fields, strict=True)
    except ValidationError as errors:
        error = errors.errors(include_url=False)[0]
        name, *places = error["loc"]
        where = given_as.get(str(name), name)
        index = "".join(f"[{place}]" for place in places if isinstance(place, int))
        problem = error["msg"].removeprefix("Value error, ").replace(" after validation", "")
        if error["type"] == "missing":
            raise InvalidRequest(f"{where} is required.") from errors
        if not isinstance(error["input"], list | dict):
            problem += f", not {quoted(error['input'])}"
        raise InvalidRequest(f"{where}{index}: {problem[0].lower()}{problem[1:]}.") from errors


def unknown_name(name: str, known: Iterable[str]) -> InvalidRequest:
    [nearest] = get_close_matches(name[:100].lower(), list(known), n=1, cutoff=0)
    return InvalidRequest(f"Unknown parameter {quoted(name)}. The nearest known one is {nearest}.")


def quoted(value: object) -> str:
    return repr(f"{value[:40]}…" if isinstance(value, str) and len(value) > 40 else value)
