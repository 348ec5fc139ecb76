"""The request body of `/v1/responses`, and its translation into a `ChatRequest`."""

from functools import cached_property
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from gateway.api.common.params import fields
from gateway.api.common.params.conversation import ConversationParams
from gateway.api.responses.input_items import InputItems
from gateway.chat.request import ChatRequest, Message, without_earlier_reasoning
from gateway.errors import InvalidRequest
from gateway.model.model import Model
from gateway.model.registry import ModelRegistry
from gateway.request import Grammar

# The Responses fields that are refused because they need more than stored responses, each with
# what to do instead.
STATEFUL = {
    "conversation": "Give previous_response_id, or send the whole conversation in input.",
    "background": "Leave it out, and set stream to follow a long response.",
    "prompt": "Send the prompt's text in instructions and input.",
}


class ReasoningParams(BaseModel, frozen=True):
    """How much the model reasons."""

    effort: str | None = Field(None, description="Such as low or high. none turns reasoning off.")
    context: Literal["auto", "current_turn", "all_turns"] | None = Field(
        None, description="With current_turn, the reasoning of earlier turns is left out."
    )


class TextParams(BaseModel, frozen=True):
    """The format and the verbosity that the response's text must have."""

    format: dict[str, Any] | None = Field(
        None, description="Structured output, with the type text, json_object or json_schema."
    )
    verbosity: str | None = Field(None, description="Passed to the template, such as low or high.")


class CacheOptions(BaseModel, frozen=True):
    """Options for the backend's prefix cache."""

    prewarm: bool | None = Field(None, description="Only read the prompt, and return no output.")


class ResponsesParams(ConversationParams):
    """A conversation to respond to, and how to generate the response."""

    aliases = dict.fromkeys(["max_tokens", "max_completion_tokens"], "max_output_tokens")
    unsupported = {  # noqa: RUF012
        **{name: n for name, n in ConversationParams.unsupported.items() if "prewarm" not in name},
        "enable_response_messages": [False],
        "personality": [],
        "previous_input_messages": [[]],
    }
    misplaced = {  # noqa: RUF012
        name: f"On /v1/responses, {name} is called {own_name}."
        for name, own_name in {
            "messages": "input",
            "reasoning_effort": "reasoning.effort",
            "response_format": "text.format",
            "system": "instructions",
        }.items()
    }

    input: Any = Field(description="The user's text, or the conversation as a list of items.")
    instructions: str | None = Field(None, description="The system prompt.")
    max_new_tokens: fields.Positive | None = Field(
        None,
        alias="max_output_tokens",
        description="The most tokens to generate. Default: the room left in the context.",
    )
    tool_choice: Any = Field(
        "auto", description="auto, none, required, or an object that names the tools to call."
    )
    parallel_tool_calls: bool = Field(
        True, description="If false, a response has at most one tool call."
    )
    text: TextParams = TextParams()
    reasoning: ReasoningParams = ReasoningParams()
    thinking_token_budget: fields.Count | None = Field(
        None, description="The most tokens that the reasoning may take."
    )
    include: list[Any] = Field(
        default_factory=list, description="Extra output. Log probabilities are refused."
    )
    truncation: Literal["auto", "disabled"] = Field(
        "disabled", description="With either value, a prompt that is too long is an error."
    )
    store: bool = Field(True, description="Keep the response, by default for an hour.")
    previous_response_id: str | None = Field(
        None, description="A stored response, whose input and output come before this input."
    )
    prompt_cache_options: CacheOptions = CacheOptions()
    metadata: dict[str, Any] = Field(
        default_factory=dict, description="Labels that the response repeats."
    )

    @classmethod
    def read(cls, models: ModelRegistry, body: dict[str, Any]) -> tuple[Model, Self]:
        for name, way_out in STATEFUL.items():
            if body.get(name):
                raise InvalidRequest(f"{name} is not supported. {way_out}")
        model, params = super().read(models, body)
        if "message.output_text.logprobs" in params.include:
            raise InvalidRequest("include cannot ask for logprobs. /v1/chat/completions has them.")
        return model, params

    @property
    def is_prewarm(self) -> bool:
        return bool(self.prompt_cache_options.prewarm)

    def to_chat_request(self) -> ChatRequest:
        conversation = self.conversation
        messages = [Message(role="system", content=self.instructions)] if self.instructions else []
        if not (messages := messages + conversation.messages):
            raise InvalidRequest("input has no message to respond to.")
        if self.reasoning.context == "current_turn":
            messages = without_earlier_reasoning(messages)
        tools, tool_choice = conversation.toolbox.offer(self.tool_choice)
        return ChatRequest(
            messages=messages,
            tools=tools,
            withheld_tools=conversation.toolbox.tools,
            tool_choice=tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=_read_format(conversation.text_format or self.text.format),
            reasoning_effort=conversation.effort or self.reasoning.effort,
            verbosity=self.text.verbosity,
            thinking_budget=self.thinking_token_budget,
            include_reasoning=self.include_reasoning,
            template_kwargs=self.chat_template_kwargs,
        )

    @cached_property
    def conversation(self) -> InputItems:
        return InputItems(self.tools, self.input)


def _read_format(text_format: Any) -> Grammar | None:
    match text_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return Grammar("json", field_name="text.format")
        case {"type": "json_schema", "schema": dict(schema)}:
            return Grammar.of_schema(schema, "text.format")
    raise InvalidRequest(
        "text.format must have the type text or json_object, or else json_schema with the schema "
        "in text.format.schema."
    )
