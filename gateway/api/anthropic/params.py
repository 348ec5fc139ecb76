"""The request body of `/v1/messages`, and its translation into a `ChatRequest`."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel, Field

from gateway.api.anthropic.messages import read_message, read_system
from gateway.api.common.params import fields, grammars
from gateway.api.common.params.conversation import ConversationParams
from gateway.chat.prompt.turns import merge_assistant_messages
from gateway.chat.request import ChatRequest, Message, NamedTool, Tool, ToolChoice, function_tool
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

    effort: str | None = Field(None, description="Passed to the template as reasoning_effort.")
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
    max_new_tokens: fields.Positive | None = Field(
        None, description="The most tokens to generate. It is lowered to the room in the context."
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

    def to_chat_request(self, model: Model) -> ChatRequest:
        messages = model.chat.turn_order.arrange(list(merge_assistant_messages(self._messages())))
        if messages and messages[-1] == Message(role="assistant", tool_calls=[]):
            messages.pop()  # An empty prefill (last assistant message) asks for an ordinary reply.
        if not messages:
            raise InvalidRequest("messages has no content to reply to.")
        is_prefill = messages[-1].role == "assistant" and not messages[-1].tool_calls
        is_thinking_off = self.thinking.type == "disabled"
        switch = {} if self.thinking.type is None else {"enable_thinking": not is_thinking_off}
        tools = list(self._tools())
        return ChatRequest(
            messages=messages,
            tools=tools,
            tool_choice=self._tool_choice(tools),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            response_format=grammars.at_most_one(
                _read_format(self.output_config.format, "output_config.format"),
                _read_format(self.output_format, "output_format"),
            ),
            reasoning_effort="none" if is_thinking_off else self.output_config.effort,
            thinking_budget=None if is_thinking_off else self.thinking.budget_tokens,
            add_generation_prompt=not is_prefill,
            continue_final_message=is_prefill,
            include_reasoning=self.include_reasoning,
            template_kwargs=switch | self.chat_template_kwargs,
        )

    def _output_limit(self, model: Model, prompt_tokens: int) -> int:
        # Lower max_tokens to fit the context: Claude Code asks for 32,000 however little is left.
        wanted = self.max_new_tokens or self.default_max_tokens
        return min(wanted, model.limits.room_after(prompt_tokens))

    def _messages(self) -> Iterator[Message]:
        yield from read_system(self.system, "system")
        for position, message in enumerate(self.messages):
            yield from read_message(message, f"messages[{position}]")

    def _tools(self) -> Iterator[Tool]:
        for position, tool in enumerate(self.tools):
            match tool:
                case {"type": str(kind)} if kind not in ("custom", "function"):
                    continue  # Skip Anthropic's built-in tools, whose schemas only its models know.
                case {"name": str(name), "input_schema": dict(schema)} if name:
                    description, strict = tool.get("description"), bool(tool.get("strict"))
                    if not isinstance(description, str | None):
                        raise InvalidRequest(f"tools[{position}].description must be a string.")
                    yield function_tool(name, description, schema, strict=strict)
                case _:
                    raise InvalidRequest(
                        f"tools[{position}] needs a name, and a JSON schema as its input_schema."
                    )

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
