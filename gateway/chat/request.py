"""A chat request in no particular wire format. Each chat API translates its body into this."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from gateway.chat.reply.parts import ToolCall
from gateway.request import Grammar

Role = Literal["system", "developer", "user", "assistant", "tool"]
SYSTEM_ROLES = ("system", "developer")
# A tool as chat templates expect it, which is also how the model sees it:
# {"type": "function", "function": {"name": …, "description": …, "parameters": SCHEMA}}
Tool = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class NamedTool:
    """The `tool_choice` that forces a call to one particular tool."""

    name: str


ToolChoice = Literal["none", "auto", "required"] | NamedTool


@dataclass(frozen=True, slots=True, kw_only=True)
class Message:
    """One message of a chat conversation, in no particular API's format."""

    role: Role
    content: str = ""  # The message's text, with any images embedded by `prompt.images.mark`.
    reasoning: str | None = None  # What the assistant thought before it wrote this message.
    tool_calls: Sequence[ToolCall] = ()
    # In a tool's result, the id of the call that it answers and the name of its tool, if known.
    tool_call_id: str = ""
    tool_name: str = ""
    # Further fields of the message, such as `name`, which go to the chat template unchanged.
    extra: Mapping[str, Any] = field(default_factory=dict)
    # Whether this is part of the assistant's unfinished turn. `prompt.history` sets it.
    is_current: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class ChatRequest:
    """A conversation, and the form that the reply to it must take."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    # The names of the client's tools. A call to one that is not in `tools` too stays text, since
    # the client might run it.
    withheld_tools: Collection[str] = ()
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    may_stream_arguments: bool = True  # If not, calls are sent whole whatever the settings say.
    response_format: Grammar | None = None
    documents: Sequence[Mapping[str, Any]] = ()  # RAG documents for the chat template.
    reasoning_effort: str | None = None  # An effort of "none" turns reasoning off.
    verbosity: str | None = None  # The wanted answer length, as a chat template variable.
    thinking_budget: int | None = None  # The most tokens that the reasoning may take.
    include_reasoning: bool = True  # Whether the client is sent the model's reasoning.
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # Whether the last message is a prefill to continue.
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def offered_tools(self) -> Sequence[Tool]:
        """The tools that the model is told about."""
        return () if self.tool_choice == "none" else self.tools


def function_tool(name: str, description: str | None, schema: Any, *, strict: bool) -> Tool:
    """A tool definition without its null or false fields, since each field costs prompt tokens."""
    given = {"name": name, "description": description, "parameters": schema, "strict": strict}
    function = {key: value for key, value in given.items() if value not in (None, False)}
    return {"type": "function", "function": function}


def without_earlier_reasoning(messages: Sequence[Message]) -> list[Message]:
    """The messages, with reasoning kept only in the turn that follows the user's last message."""
    last = max((n for n, message in enumerate(messages) if message.role == "user"), default=0)
    return [*(replace(message, reasoning=None) for message in messages[:last]), *messages[last:]]
