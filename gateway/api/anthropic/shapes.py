"""The JSON that the Messages API returns. mypy checks the code against it, and `/docs` shows it."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

StopReason = Literal[
    "end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded"
]


class TextBlock(TypedDict):
    """Text of the assistant's answer."""

    type: Literal["text"]
    text: str


class ThinkingBlock(TypedDict):
    """The model's reasoning. The signature is a placeholder, and is never checked."""

    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUseBlock(TypedDict):
    """A tool call. `input` is the JSON object of its arguments."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: Any


ContentBlock = TextBlock | ThinkingBlock | ToolUseBlock


class MessageUsage(TypedDict):
    """A reply's token counts. `input_tokens` leaves out the tokens read from the KV cache."""

    input_tokens: int
    cache_read_input_tokens: NotRequired[int]
    output_tokens: int
    output_tokens_details: NotRequired[dict[Literal["thinking_tokens"], int]]


class Stop(TypedDict):
    """Why a reply ended. `stop_sequence` is the stop that matched, if one did."""

    stop_reason: StopReason | None
    stop_sequence: str | None


class AssistantMessage(Stop):
    """The assistant's reply on `/v1/messages`."""

    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ContentBlock]
    usage: MessageUsage


class MessageEvent(TypedDict):
    """An event of a streamed reply. Its type decides which other fields it has."""

    type: Literal[
        "message_start",
        "content_block_start",
        "content_block_delta",
        "content_block_stop",
        "message_delta",
        "message_stop",
    ]
    message: NotRequired[AssistantMessage]
    index: NotRequired[int]
    content_block: NotRequired[ContentBlock]
    delta: NotRequired[dict[str, str] | Stop]
    usage: NotRequired[MessageUsage]


class TokenCount(TypedDict):
    """The number of tokens in a conversation's prompt."""

    input_tokens: int
