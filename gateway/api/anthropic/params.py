"""The request body of `/v1/messages`, and its translation into a `ChatRequest`."""

from itertools import takewhile
from typing import Any, Literal

from pydantic import BaseModel, Field

from gateway.api.anthropic.messages import Conversation
from gateway.api.common.params import fields, grammars
from gateway.api.common.params.conversation import ConversationParams
from gateway.chat.request import ChatRequest, Message, NamedTool, Tool, ToolChoice
from gateway.errors import InvalidRequest
from gateway.model.model import Model
from gateway.request import Grammar

TOOL_CHOICES: dict[str, ToolChoice] = {"auto": "auto", "any": "required", "none": "none"}


class Thinking(BaseModel, frozen=True):
    """Whether the model thinks, and for how long. With no type, the chat template decides."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"] | None = None
    budget_tokens: fields.Count | None = Field(
        None, description="The most tokens that the thinking may take."
    )


class OutputConfig(BaseModel, frozen=True):
    """The reasoning effort for the reply, and the JSON schema that it must fit."""

    effort: str | None = Field(None, description="Such as low or high.")
    format: dict[str, Any] | None = Field(
        None, description="Structured output: the type json_schema, and a schema."
    )


class ToolChoiceParams(BaseModel, frozen=True):
    """Whether the model may, must or must not call a tool."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = Field(None, description="With the type tool, the tool to call.")
    disable_parallel_tool_use: bool | None = Field(
        None, description="If true, a reply has at most one tool call."
    )


class MessagesParams(ConversationParams):
    """A conversation to reply to, and how to generate the reply."""

    aliases = {"stop": "stop_sequences", "max_completion_tokens": "max_tokens"}  # noqa: RUF012
    unsupported = {  # noqa: RUF012
        **ConversationParams.unsupported,
        "compaction": [],
        "container": [],
        "mcp_servers": [[]],
        "output_config.task_budget": [],
        "resumption": [{"type": "disabled"}],
        "thread": [],
    }
    misplaced = {  # noqa: RUF012
        name: f"On /v1/messages, {name} is called {own_name}."
        for name, own_name in {
            "max_output_tokens": "max_tokens",
            "parallel_tool_calls": "tool_choice.disable_parallel_tool_use",
            "reasoning_effort": "output_config.effort",
            "response_format": "output_config.format",
            "thinking_token_budget": "thinking.budget_tokens",
        }.items()
    }

    messages: list[Any] = Field(
        min_length=1,
        description="The conversation. A last message of the assistant's is a prefill.",
    )
    system: Any = Field("", description="The system prompt, as a string or a list of text blocks.")
    max_new_tokens: fields.Count | None = Field(
        None,
        description="The most tokens to generate. It is lowered to the room in the context. "
        "0 only reads the prompt into the backend's cache.",
    )
    stop: fields.Words = Field(
        [], alias="stop_sequences", description="Strings that end the reply wherever they occur."
    )
    tool_choice: ToolChoiceParams = ToolChoiceParams()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: dict[str, Any] | None = Field(
        None, description="The older name of output_config.format."
    )

    @property
    def max_tokens(self) -> int:
        return self.default_max_tokens if self.max_new_tokens is None else self.max_new_tokens

    @property
    def is_prewarm(self) -> bool:
        return self.max_tokens == 0

    def to_chat_request(self) -> ChatRequest:
        conversation = Conversation(self.system, self.tools, self.messages)
        messages, tools = conversation.messages, conversation.tools
        while messages and messages[-1] == Message(role="assistant"):
            messages.pop()  # An empty prefill (last assistant message) asks for an ordinary reply.
        if not messages:
            raise InvalidRequest("messages has no content to reply to.")
        last_turn = list(takewhile(lambda message: message.role == "assistant", reversed(messages)))
        is_prefill = bool(last_turn) and not any(message.tool_calls for message in last_turn)
        effort = conversation.effort or self.output_config.effort
        is_thinking_off = self.thinking.type == "disabled"
        switch = {} if self.thinking.type is None else {"enable_thinking": not is_thinking_off}
        return ChatRequest(
            messages=messages,
            tools=tools,
            withheld_tools=conversation.withdrawn,
            tool_choice=self._tool_choice(tools),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            response_format=grammars.at_most_one(
                _read_format(self.output_config.format, "output_config.format"),
                _read_format(self.output_format, "output_format"),
            ),
            reasoning_effort="none" if is_thinking_off else effort,
            thinking_budget=None if is_thinking_off else self.thinking.budget_tokens,
            add_generation_prompt=not is_prefill,
            continue_final_message=is_prefill,
            include_reasoning=self.include_reasoning,
            template_kwargs=switch | self.chat_template_kwargs,
        )

    def _output_limit(self, model: Model, prompt_tokens: int) -> int:
        # Lower max_tokens to fit the context: Claude Code asks for 32,000 however little is left.
        return min(self.max_tokens or 1, model.limits.room_after(prompt_tokens))

    def _tool_choice(self, tools: list[Tool]) -> ToolChoice:
        choice, names = self.tool_choice, [tool["function"]["name"] for tool in tools]
        cannot_be_met = {"any": not tools, "tool": choice.name not in names}.get(choice.type)
        if cannot_be_met and len(tools) < len(self.tools):
            raise InvalidRequest(
                "tool_choice must force a tool that has an input_schema. This server skips "
                "Anthropic's built-in tools, such as web_search."
            )
        if choice.type != "tool":
            return TOOL_CHOICES[choice.type]
        if not choice.name:
            raise InvalidRequest("tool_choice.name is required with the type tool.")
        return NamedTool(choice.name)


def _read_format(output_format: dict[str, Any] | None, field_name: str) -> Grammar | None:
    match output_format:
        case None:
            return None
        case {"type": "json_schema", "schema": dict(schema)}:
            return Grammar.of_schema(schema, field_name)
    raise InvalidRequest(f'{field_name} must be {{"type": "json_schema", "schema": SCHEMA}}.')
