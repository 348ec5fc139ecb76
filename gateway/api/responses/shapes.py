"""The JSON of the Responses API's replies. mypy checks our code against it; `/docs` shows it."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

ItemStatus = Literal["in_progress", "completed", "incomplete"]


class ContentPart(TypedDict):
    """The text of a message, or of a reasoning item."""

    type: Literal["output_text", "reasoning_text"]
    text: str
    annotations: NotRequired[list[Any]]
    logprobs: NotRequired[list[Any]]


class OutputItem(TypedDict):
    """An output item: reasoning, a message or a tool call. Its type decides its other fields."""

    type: Literal["reasoning", "message", "function_call", "custom_tool_call"]
    id: str
    status: ItemStatus
    role: NotRequired[Literal["assistant"]]
    content: NotRequired[list[ContentPart]]
    summary: NotRequired[list[Any]]
    encrypted_content: NotRequired[str]
    call_id: NotRequired[str]
    namespace: NotRequired[str]
    name: NotRequired[str]
    arguments: NotRequired[str]
    input: NotRequired[str]


class ResponseUsage(TypedDict):
    """A response's token counts. A cache count that the backend does not report is 0."""

    input_tokens: int
    input_tokens_details: dict[Literal["cached_tokens", "cache_write_tokens"], int]
    output_tokens: int
    output_tokens_details: dict[Literal["reasoning_tokens"], int]
    total_tokens: int


class ResponseObject(TypedDict):
    """The model's response, and the settings with which it was generated."""

    id: str
    object: Literal["response"]
    created_at: int
    completed_at: int | None
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    incomplete_details: dict[Literal["reason"], str] | None
    error: dict[Literal["code", "message"], str] | None
    model: str
    output: list[OutputItem]
    usage: ResponseUsage | None
    instructions: str | None
    tools: list[dict[str, Any]]
    tool_choice: Any
    parallel_tool_calls: bool
    text: dict[str, Any]
    reasoning: dict[str, str | None]
    max_output_tokens: int | None
    temperature: float
    top_p: float
    presence_penalty: float
    frequency_penalty: float
    metadata: dict[str, Any]
    truncation: Literal["disabled"]
    top_logprobs: int
    store: bool
    background: bool
    service_tier: Literal["default"]
    previous_response_id: str | None
    max_tool_calls: None
    safety_identifier: None
    prompt_cache_key: str | None


class ResponseEvent(TypedDict):
    """An event of a streamed response. Its type decides which other fields it has."""

    type: str
    sequence_number: int
    response: NotRequired[ResponseObject]
    output_index: NotRequired[int]
    item: NotRequired[OutputItem]
    item_id: NotRequired[str]
    content_index: NotRequired[int]
    part: NotRequired[ContentPart]
    delta: NotRequired[str]


class Deleted(TypedDict):
    """The reply to deleting a stored response."""

    id: str
    object: Literal["response.deleted"]
    deleted: bool


class InputTokens(TypedDict):
    """The number of tokens in a conversation's prompt."""

    object: Literal["response.input_tokens"]
    input_tokens: int
