"""Pydantic types for request fields, with the limits that every API shares."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

from gateway.errors import InvalidRequest
from gateway.model.limits import INT32_MAX

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_GENERATIONS = 256
MAX_BIASES = 1024
MAX_ALLOWED_IDS = 4096
MAX_PROMPT_SCORES = 500_000
MAX_TOOLS = 256
MAX_ECHO_SIZE = 16 * 2**20
MAX_TOP_LOGPROBS = 20  # OpenAI's limit on top_logprobs, which is also vLLM's default limit.
# A temperature below this means greedy decoding, because as FP32 it could round to 0, which
# TensorRT-LLM treats as a temperature of 1.
MIN_TEMPERATURE = 1e-5


def check_echo_size(field_name: str, size: int, unit: str = "characters") -> None:
    """Refuse a request whose reply would echo too much prompt, summed over its generations."""
    if size > MAX_ECHO_SIZE:
        raise InvalidRequest(
            f"{field_name} would repeat {size:,} {unit} of prompt, and the limit is "
            f"{MAX_ECHO_SIZE:,}. Leave it out."
        )


def check_scores_size(field_name: str, count: int) -> None:
    """Refuse a request whose reply would list too many prompt logprobs over all generations."""
    if count > MAX_PROMPT_SCORES:
        raise InvalidRequest(
            f"{field_name} would list {count:,} log probabilities of prompt tokens, and the limit "
            f"is {MAX_PROMPT_SCORES:,}. Send fewer prompts, or ask for fewer alternatives."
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
    # Only a prompt's first token id is type-checked here. The rest wait for the length check.
    if isinstance(prompt, str) or (
        isinstance(prompt, list) and set(map(type, prompt[:1])) <= {int}
    ):
        return prompt
    raise ValueError("must be text or a list of token ids (several prompts go in requests)")


def _several_prompts(prompt: Any) -> Any:
    match prompt:
        case str() | [] | [int(), *_]:
            return [prompt]
        case list() if set(map(type, prompt)) <= {str, list}:
            return prompt
    raise ValueError("must be text, a list of token ids, or a list of either")


def _check_keys_are_ids(biases: dict[str, float]) -> dict[str, float]:
    if not all(re.fullmatch("[0-9]{1,10}", key) for key in biases):
        raise ValueError('must have token ids as its keys, such as {"198": -100}')
    return biases


Prompts = Annotated[
    list[str | list[int]],
    PlainValidator(
        _several_prompts, json_schema_input_type=str | list[int] | list[str | list[int]]
    ),
]
Prompt = Annotated[
    str | list[int], PlainValidator(_text_or_ids, json_schema_input_type=str | list[int])
]
Count = Annotated[int, Field(ge=0, le=INT32_MAX), BeforeValidator(_as_int)]
Positive = Annotated[int, Field(ge=1, le=INT32_MAX), BeforeValidator(_as_int)]
PositiveOrMinusOne = Annotated[
    int, Field(ge=-1, le=INT32_MAX), BeforeValidator(_as_int), AfterValidator(_not_zero)
]
Seed = Annotated[int, Field(ge=0, lt=2**64), BeforeValidator(_as_int)]
# A seed that may be negative. It is taken modulo 2**64, because Triton's seeds are unsigned.
SignedSeed = Annotated[
    int, Field(lt=2**64), BeforeValidator(_as_int), AfterValidator(lambda seed: seed % 2**64)
]
# The ranges of the sampling parameters are wide, but cannot overflow the engine's FP32 arithmetic.
Temperature = Annotated[float, Field(ge=0, le=1e4)]
TopP = Annotated[float, Field(gt=0, le=1)]
RepetitionPenalty = Annotated[float, Field(ge=1e-4, le=1e4)]
Penalty = Annotated[float, Field(ge=-1e4, le=1e4)]
MinP = Annotated[float, Field(ge=0, le=1)]
LogitBias = Annotated[
    dict[str, Annotated[float, Field(ge=-100, le=100)]],
    Field(max_length=MAX_BIASES),
    AfterValidator(_check_keys_are_ids),
]
AllowedIds = Annotated[list[int], Field(min_length=1, max_length=MAX_ALLOWED_IDS)]
Alternatives = Annotated[Count, Field(le=MAX_TOP_LOGPROBS)]

Words = Annotated[
    list[Annotated[str, AfterValidator(_check_length)]],
    Field(max_length=MAX_STOPS),
    BeforeValidator(_as_list, json_schema_input_type=str | list[str]),
]
StopIds = Annotated[list[int], Field(max_length=MAX_STOPS)]
StopSequences = Annotated[
    list[Annotated[list[int], Field(max_length=MAX_STOP_LENGTH)]], Field(max_length=MAX_STOPS)
]
