"""The request body of `/v1/chat/completions`, and its translation into a `ChatRequest`."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from gateway.api.common.params import fields
from gateway.api.openai.messages import read_message
from gateway.api.openai.params import OpenAiParams
from gateway.chat.request import ChatRequest, NamedTool, ToolChoice
from gateway.errors import InvalidRequest
from gateway.model.limits import INT32_MAX


class ChatParams(OpenAiParams):
    """A conversation to reply to, and how to generate the reply."""

    default_max_tokens = INT32_MAX  # By default, only the context size limits a reply's length.

    messages: list[Any] = Field(
        min_length=1, description="The conversation. Each message has a role and content."
    )
    tools: list[Any] = Field(
        [], max_length=fields.MAX_TOOLS, description="Functions that the model may call."
    )
    tool_choice: str | dict[str, Any] = Field(
        "auto", description="auto, none, required, or an object that names the function to call."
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
        None, description="Passed to the template, such as low or high. none turns reasoning off."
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

    def conversation(self) -> ChatRequest:
        """The fields of a chat request that decide its prompt, which are all `/tokenize` needs."""
        return ChatRequest(
            messages=[read_message(m, f"messages[{n}]") for n, m in enumerate(self.messages)],
            tools=self.tools,
            tool_choice="none" if self.tool_choice == "none" else "auto",
            documents=self.documents,
            reasoning_effort=self.reasoning_effort or _effort_in(self.reasoning),
            verbosity=self.verbosity,
            add_generation_prompt=self.add_generation_prompt and not self.continue_final_message,
            continue_final_message=self.continue_final_message,
            include_reasoning=self.include_reasoning,
            template_kwargs=self.chat_template_kwargs,
        )

    def to_chat_request(self) -> ChatRequest:
        for position, tool in enumerate(self.tools):
            _check_tool(tool, f"tools[{position}]")
        budget = self.thinking_token_budget
        return replace(
            self.conversation(),
            tool_choice=_read_tool_choice(self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=self.grammar(),
            thinking_budget=None if budget == -1 else budget,
        )


def _effort_in(reasoning: Any) -> str | None:
    match reasoning:
        case {"effort": str(effort)}:
            return effort
    return None


def _check_tool(tool: Any, where: str) -> None:
    match tool:
        case {"function": {"name": str(name)} as function} if name:
            if isinstance(function.get("parameters") or {}, dict):
                return
    raise InvalidRequest(
        f'{where} must be {{"type": "function", "function": {{"name": …, "parameters": SCHEMA}}}}.'
    )


def _read_tool_choice(choice: Any) -> ToolChoice:
    match choice:
        case "none" | "auto" | "required":
            mode: ToolChoice = choice
            return mode
        case {"function": {"name": str(name)}}:
            return NamedTool(name)
    raise InvalidRequest(
        'tool_choice must be "none", "auto", "required" or '
        '{"type": "function", "function": {"name": …}}.'
    )
