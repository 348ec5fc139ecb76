"""The request body of `/v1/chat/completions`, and its translation into a `ChatRequest`."""

from typing import Annotated, Any

from pydantic import Field

from gateway.api.common import custom_tools
from gateway.api.common.params import fields
from gateway.api.openai.messages import read_message
from gateway.api.openai.params import OpenAiParams
from gateway.chat.request import ChatRequest, NamedTool, Tool, ToolChoice, function_tool
from gateway.errors import InvalidRequest, quoted
from gateway.model.limits import INT32_MAX


class ChatParams(OpenAiParams):
    """A conversation to reply to, and how to generate the reply."""

    default_max_tokens = INT32_MAX  # By default, only the context size limits a reply's length.

    messages: list[Any] = Field(
        min_length=1, description="The conversation. Each message has a role and content."
    )
    tools: list[Any] = Field(
        [], max_length=fields.MAX_TOOLS, description="Functions and custom tools to offer."
    )
    tool_choice: str | dict[str, Any] = Field(
        "auto", description="auto, none, required, or an object that names the tools to call."
    )
    parallel_tool_calls: bool = Field(
        True, description="If false, a reply has at most one tool call."
    )
    chat_template_kwargs: dict[str, Any] = Field(
        default_factory=dict,
        description="Variables to pass to the chat template, such as enable_thinking.",
    )
    add_generation_prompt: bool = Field(
        True, description="End the prompt with the header of the assistant's turn."
    )
    continue_final_message: bool = Field(
        False, description="Go on with the last message's text, instead of starting a new turn."
    )
    documents: list[dict[str, Any]] = Field(
        default_factory=list,
        description="Sources, each with a title and text, for a template that lists them.",
    )
    reasoning_effort: str | None = Field(
        None, description="Such as low or high. none turns reasoning off."
    )
    reasoning: Any = Field(None, description="An object whose effort is read as reasoning_effort.")
    verbosity: str | None = Field(None, description="Passed to the template, such as low or high.")
    include_reasoning: bool = Field(
        True, description="If false, the model may still reason, but the reply leaves that out."
    )
    thinking_token_budget: Annotated[int, Field(ge=-1, le=INT32_MAX)] | None = Field(
        None, description="The most tokens that the reasoning may take. -1 means no limit."
    )
    logprobs: bool = Field(False, description="Return each generated token's log probability.")
    top_logprobs: fields.Alternatives = Field(
        0, description="With logprobs, also return this many of each position's likeliest tokens."
    )

    @property
    def custom_tool_names(self) -> set[str]:
        return {_name_in(tool) for tool in self.tools if _is_custom(tool)}

    def to_chat_request(self) -> ChatRequest:
        listed = [_read_tool(tool, f"tools[{n}]") for n, tool in enumerate(self.tools)]
        tools, tool_choice = _offer(listed, self.tool_choice)
        budget = self.thinking_token_budget
        return ChatRequest(
            messages=[read_message(m, f"messages[{n}]") for n, m in enumerate(self.messages)],
            tools=tools,
            withheld_tools=set(map(_name_in, listed)),
            tool_choice=tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            # A custom tool's input is known only when the JSON around it is whole.
            may_stream_arguments=not self.custom_tool_names,
            response_format=self.grammar(),
            thinking_budget=None if budget == -1 else budget,
            documents=self.documents,
            reasoning_effort=self.reasoning_effort or _effort_in(self.reasoning),
            verbosity=self.verbosity,
            add_generation_prompt=self.add_generation_prompt and not self.continue_final_message,
            continue_final_message=self.continue_final_message,
            include_reasoning=self.include_reasoning,
            template_kwargs=self.chat_template_kwargs,
        )


def _effort_in(reasoning: Any) -> str | None:
    match reasoning:
        case {"effort": str(effort)}:
            return effort
    return None


def _read_tool(tool: Any, where: str) -> Tool:
    match tool:
        case {"function": {"name": str(name)} as function} if name:
            if isinstance(function.get("parameters") or {}, dict):
                return dict(tool)
        case {"custom": {"name": str(name)} as custom} if name and _is_custom(tool):
            texts = (custom.get("description"), custom_tools.describe_format(custom.get("format")))
            description = "\n\n".join(str(text) for text in texts if text) or None
            return function_tool(name, description, custom_tools.SCHEMA, strict=False)
    raise InvalidRequest(
        f'{where} must be {{"type": "function", "function": {{"name": …, "parameters": SCHEMA}}}}.'
    )


def _is_custom(tool: Any) -> bool:
    return isinstance(tool, dict) and "function" not in tool


def _name_in(tool: Any) -> str:
    """The name in a tool, or in a reference to one. Empty if it has none."""
    match tool:
        case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}}:
            return name
    return ""


def _offer(tools: list[Tool], choice: Any) -> tuple[list[Tool], ToolChoice]:
    """Parse a request's `tool_choice`, and return the tools to show the model with it."""
    match choice:
        case "none" | "auto" | "required":
            return tools, choice
        case {"allowed_tools": {"tools": list(allowed)} as options}:
            names, mode = set(map(_name_in, allowed)), options.get("mode") or "auto"
            if unknown := names - set(map(_name_in, tools)):
                raise InvalidRequest(
                    f"tool_choice names {quoted(min(unknown))}, which is not listed in tools."
                )
            return _offer([tool for tool in tools if _name_in(tool) in names], str(mode))
        case _ if name := _name_in(choice):
            return tools, NamedTool(name)
    raise InvalidRequest(
        'tool_choice must be "none", "auto", "required", {"type": "function", "function": '
        '{"name": …}}, or have the type custom or allowed_tools.'
    )
