"""Pydantic types for request fields, with the limits that every API shares."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

from gateway.errors import InvalidRequest
from gateway.model.limits import INT32_MAX

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_GENERATIONS = 256
MAX_TOOLS = 256
MAX_ECHO_CHARS = 16 * 2**20
MAX_TOP_LOGPROBS = 20  # The limit of OpenAI's API, and vLLM's default.
# A lower temperature means greedy decoding. As FP32 it could round to 0, which TensorRT-LLM treats
# as a temperature of 1.
MIN_TEMPERATURE = 1e-5


def check_echo_size(field_name: str, characters: int) -> None:
    """Refuse a reply that would repeat a long prompt for each of many generations."""
    if characters > MAX_ECHO_CHARS:
        raise InvalidRequest(
            f"{field_name} would repeat {characters:,} characters of prompt, and the limit is "
            f"{MAX_ECHO_CHARS:,}. Leave it out."
        )


def _check_length(text: str) -> str:
    if len(text.encode()) > MAX_STOP_LENGTH:
        raise ValueError(f"must have at most {MAX_STOP_LENGTH} bytes")
    return text


def _as_list(words: Any) -> Any:
    if not isinstance(words, str | list):
        raise ValueError("must be a string or a list of strings")
    return [words] if isinstance(words, str) else words


def _as_int(value: Any) -> Any:
    """Accept 40.0 for 40, since some languages write every JSON number as a float."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _not_zero(value: int) -> int:
    if value == 0:
        raise ValueError("must be at least 1, or -1")
    return value


def _text_or_ids(prompt: Any) -> Any:
    # Only the first id is checked here. The rest are checked after the prompt's length is.
    if isinstance(prompt, str) or (
        isinstance(prompt, list) and set(map(type, prompt[:1])) <= {int}
    ):
        return prompt
    raise ValueError("must be text or a list of token ids (several prompts go in requests)")


Prompt = Annotated[
    str | list[int], PlainValidator(_text_or_ids, json_schema_input_type=str | list[int])
]
Count = Annotated[int, Field(ge=0, le=INT32_MAX), BeforeValidator(_as_int)]
Positive = Annotated[int, Field(ge=1, le=INT32_MAX), BeforeValidator(_as_int)]
PositiveOrMinusOne = Annotated[
    int, Field(ge=-1, le=INT32_MAX), BeforeValidator(_as_int), AfterValidator(_not_zero)
]
Seed = Annotated[int, Field(ge=0, lt=2**64), BeforeValidator(_as_int)]
# Triton's seeds are unsigned, so a negative one wraps around.
SignedSeed = Annotated[
    int, Field(lt=2**64), BeforeValidator(_as_int), AfterValidator(lambda seed: seed % 2**64)
]
# These ranges are wide, but narrow enough that the engine's FP32 arithmetic cannot overflow.
Temperature = Annotated[float, Field(ge=0, le=1e4)]
TopP = Annotated[float, Field(gt=0, le=1)]
RepetitionPenalty = Annotated[float, Field(ge=1e-4, le=1e4)]
Penalty = Annotated[float, Field(ge=-1e4, le=1e4)]

Words = Annotated[
    list[Annotated[str, AfterValidator(_check_length)]],
    Field(max_length=MAX_STOPS),
    BeforeValidator(_as_list, json_schema_input_type=str | list[str]),
]
StopIds = Annotated[list[int], Field(max_length=MAX_STOPS)]
StopSequences = Annotated[
    list[Annotated[list[int], Field(max_length=MAX_STOP_LENGTH)]], Field(max_length=MAX_STOPS)
]
