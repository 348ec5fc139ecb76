"""What `/v1` answers. mypy holds the code to these, and `/docs` shows them."""

from typing import Generic, Literal, NotRequired, TypeVar

from typing_extensions import TypedDict

Choice = TypeVar("Choice")
FinishReason = Literal["stop", "length", "tool_calls"]
StopReason = str | int | list[int] | None


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    completion_tokens_details: NotRequired[dict[Literal["reasoning_tokens"], int]]


class Envelope(TypedDict, Generic[Choice]):
    id: str
    object: str
    created: int
    model: str
    choices: list[Choice]
    usage: NotRequired[Usage | None]


class TextLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float]
    text_offset: list[int]
    top_logprobs: None


class TextChoice(TypedDict):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: FinishReason | None
    stop_reason: StopReason


class TokenLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]
    top_logprobs: list[None]


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]


class Function(TypedDict):
    name: str
    arguments: str


class ToolCall(TypedDict):
    index: NotRequired[int]
    id: str
    type: Literal["function"]
    function: Function


class Message(TypedDict, total=False):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str
    tool_calls: list[ToolCall]


class ChatChoice(TypedDict):
    index: int
    message: NotRequired[Message]
    delta: NotRequired[Message]
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None
    stop_reason: StopReason


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int | None


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]
