"""The JSON that the `/v1` routes return. mypy checks the code against it, and `/docs` shows it."""

from typing import Generic, Literal, NotRequired, TypeVar

from typing_extensions import TypedDict

Choice = TypeVar("Choice")
FinishReason = Literal["stop", "length", "tool_calls"]
StopReason = str | int | list[int] | None


class Usage(TypedDict):
    """Token counts for the whole request. A prompt counts once, however many choices it has."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: NotRequired[dict[Literal["cached_tokens"], int]]
    completion_tokens_details: NotRequired[dict[Literal["reasoning_tokens"], int]]


class RankedLogprob(TypedDict):
    """A token's log probability at one position of the prompt. The likeliest has `rank` 1."""

    logprob: float
    rank: int
    decoded_token: str


# vLLM's prompt_logprobs: for each prompt token but the first, that token and the likeliest, by id.
PromptLogprobs = list[dict[str, RankedLogprob] | None]


class Completion(TypedDict, Generic[Choice]):
    """A completion or chat completion: the whole reply, or one chunk of a streamed reply."""

    id: str
    object: str
    created: int
    model: str
    choices: list[Choice]
    usage: NotRequired[Usage | None]
    prompt_logprobs: NotRequired[PromptLogprobs]
    prompt_token_ids: NotRequired[list[int]]


class TextLogprobs(TypedDict):
    """A completion's log probabilities, with `echo` the prompt's too. Offsets count characters."""

    tokens: list[str]
    token_logprobs: list[float | None]
    text_offset: list[int]
    top_logprobs: list[dict[str, float] | None]


class TextChoice(TypedDict):
    """One completion. `stop_reason` is the stop string, id or ids that matched, if any."""

    index: int
    text: str
    logprobs: TextLogprobs | None
    prompt_logprobs: NotRequired[PromptLogprobs]
    prompt_token_ids: NotRequired[list[int]]
    token_ids: NotRequired[list[int]]
    finish_reason: FinishReason | None
    stop_reason: StopReason


class TopLogprob(TypedDict):
    """A token and its log probability. `bytes` is exact even for half a character."""

    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    """A generated token, with the most likely tokens at its position."""

    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    """The log probability of each generated token."""

    content: list[TokenLogprob]


class Function(TypedDict):
    """The name of the called tool, and its arguments as JSON text."""

    name: NotRequired[str]
    arguments: str


class CustomCall(TypedDict):
    """The name of the called custom tool, and its input."""

    name: str
    input: str


class ChatToolCall(TypedDict):
    """A tool call. When streamed it has an `index`, and later chunks may add to its arguments."""

    index: NotRequired[int]
    id: NotRequired[str]
    type: NotRequired[Literal["function", "custom"]]
    function: NotRequired[Function]
    custom: NotRequired[CustomCall]


class ChatMessage(TypedDict, total=False):
    """An assistant's message, or the part of it that one streamed chunk adds."""

    role: Literal["assistant"]
    content: str | None
    reasoning: str
    reasoning_content: str
    tool_calls: list[ChatToolCall]


class ChatChoice(TypedDict):
    """An assistant's reply: `message` when whole, or `delta` when streamed."""

    index: int
    message: NotRequired[ChatMessage]
    delta: NotRequired[ChatMessage]
    logprobs: ChatLogprobs | None
    token_ids: NotRequired[list[int]]
    finish_reason: FinishReason | None
    stop_reason: StopReason


class Embedding(TypedDict):
    """The embedding of the input at `index`, as numbers or in base64."""

    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Embeddings(TypedDict):
    """An embedding for each input."""

    object: Literal["list"]
    data: list[Embedding]
    model: str
    usage: dict[Literal["prompt_tokens", "total_tokens"], int]


class ModelCard(TypedDict):
    """A served model. `parent` is a LoRA adapter's base model.

    `max_model_len` is the size of the model's context, if known.
    """

    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    parent: str | None
    max_model_len: int | None


class ModelList(TypedDict):
    """The served models, with one entry for each served name."""

    object: Literal["list"]
    data: list[ModelCard]
