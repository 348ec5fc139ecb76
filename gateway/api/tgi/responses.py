"""What `/generate` answers. mypy holds the code to these, and `/docs` shows them."""

from typing import NotRequired

from typing_extensions import TypedDict

from gateway.api.http.errors import Error
from gateway.request import FinishReason


class Token(TypedDict):
    id: int
    text: str
    logprob: float | None
    special: bool


class Details(TypedDict):
    finish_reason: FinishReason
    matched_stop: str | list[int] | None
    generated_tokens: int
    input_length: int
    seed: int | None
    prefill: list[Token]
    tokens: list[Token]


class Generated(TypedDict):
    generated_text: str
    details: Details


class Results(TypedDict):
    results: list[Generated | Error]


class Event(TypedDict):
    index: int
    token: Token
    generated_text: str | None
    details: Details | None
    request: NotRequired[int]
