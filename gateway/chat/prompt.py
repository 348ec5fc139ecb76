"""Turning a `ChatRequest` into a prompt, and into the settings with which to generate the reply."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from gateway.chat.output import OutputParser
from gateway.chat.request import ChatRequest
from gateway.chat.template import ChatTemplate
from gateway.chat.tool_format import ToolFormat
from gateway.chat.tool_use import ToolUse, choose_tool_use
from gateway.errors import InvalidRequest
from gateway.request import Grammar, ReasoningTags, Rules, ThinkingMode


@dataclass(frozen=True, slots=True)
class PreparedChat:
    """A chat that is ready to generate: its prompt, its grammar, and how to read the reply."""

    prompt: str
    grammar: Grammar | None
    thinking: ThinkingMode | None
    reasoning_tags: ReasoningTags | None
    has_special_tags: bool
    tool_use: ToolUse | None

    def extend_rules(self, rules: Rules) -> Rules:
        """Add to a stream's rules the reasoning tags and tool markers that this reply may have."""
        return replace(
            rules,
            thinking=self.thinking,
            reasoning_tags=self.reasoning_tags or rules.reasoning_tags,
            has_special_tags=self.has_special_tags,
            marked_ids=tuple(self.tool_use.special_markers.values()) if self.tool_use else (),
        )

    def output_parser(self) -> OutputParser:
        """A new parser. Each generation of this chat needs its own."""
        return OutputParser(self.tool_use)


@dataclass(frozen=True)
class ChatFormat:
    """One model's chat conventions: its template, and how it writes tool calls and reasoning."""

    template: ChatTemplate
    special_tokens: Mapping[bytes, int]
    tool_format: ToolFormat | None
    reasoning_tags: ReasoningTags | None
    default_template_kwargs: Mapping[str, Any]

    def prepare(self, request: ChatRequest) -> PreparedChat:
        """Everything needed to generate a reply. Raises if this model cannot serve the request."""
        tool_use = choose_tool_use(request, self.tool_format, self.special_tokens)
        prompt, grammar = self.prompt(request), request.response_format
        if tool_use:
            if grammar:
                raise InvalidRequest(
                    f"tools cannot be combined with {grammar.field_name}, which would leave the "
                    "model no way to call them."
                )
            grammar = tool_use.grammar
        thinking = self._thinking_after(prompt)
        if request.continue_final_message:
            if grammar:
                raise InvalidRequest(
                    f"continue_final_message cannot be combined with {grammar.field_name}, which "
                    "would start its output anew."
                )
            thinking = self._thinking_within(request.messages[-1].content)
        if grammar:
            if self._expects_reasoning(request, prompt):
                raise InvalidRequest(
                    f"{grammar.field_name} constrains the output from its first token, so the "
                    'model cannot reason first. Send "chat_template_kwargs": '
                    '{"enable_thinking": false}.'
                )
            thinking = None
        return PreparedChat(
            prompt,
            grammar,
            thinking,
            self.reasoning_tags,
            bool(thinking) and self._has_special_tags,
            tool_use,
        )

    def prompt(self, request: ChatRequest) -> str:
        """The text that the model is given for a request."""
        prompt = self._render(request)
        if request.offered_tools and self._ignores(request, prompt, "tools"):
            raise InvalidRequest(
                "This model's chat template ignores tools, so the model would not know of them. "
                "Start the gateway with a --chat-template that lists them."
            )
        if request.documents and self._ignores(request, prompt, "documents"):
            raise InvalidRequest(
                "This model's chat template ignores documents. Put their text in a message."
            )
        wants_no_reasoning = self._variables(request).get("enable_thinking") is False
        if wants_no_reasoning and self.reasoning_tags and self._thinking_after(prompt) == "open":
            # Some templates always open the reasoning tag, so only closing it turns reasoning off.
            return f"{prompt}\n{self.reasoning_tags.close}\n\n"
        return prompt

    @cached_property
    def _has_special_tags(self) -> bool:
        tags = [tag.encode() for tag in self.reasoning_tags or ()]
        return any(token in tag for token in self.special_tokens for tag in tags)

    def _variables(self, request: ChatRequest) -> dict[str, Any]:
        """The template's variables. A request's kwargs override its fields and the defaults."""
        variables = {
            **self.default_template_kwargs,
            "add_generation_prompt": request.add_generation_prompt,
            "tools": request.offered_tools or None,
        }
        if request.documents:
            variables["documents"] = request.documents
        if effort := request.reasoning_effort:
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        return variables | dict(request.template_kwargs)

    def _render(self, request: ChatRequest, **overrides: Any) -> str:
        variables = self._variables(request) | overrides
        if not request.continue_final_message:
            return self.template.render(request.messages, variables)
        # Mark the end of the last message, to cut off whatever the template writes after it.
        *earlier, last = request.messages
        mark = secrets.token_hex()
        marked = [*earlier, replace(last, content=last.content + mark)]
        prompt, found, _ = self.template.render(marked, variables).rpartition(mark)
        if not found:
            raise InvalidRequest(
                "continue_final_message needs the last message's text, which this model's chat "
                "template leaves out."
            )
        return prompt

    def _ignores(self, request: ChatRequest, prompt: str, variable: str) -> bool:
        try:
            return prompt == self._render(request, **{variable: None})
        except InvalidRequest:  # A template that fails without the variable does use it.
            return False

    def _thinking_within(self, text: str) -> ThinkingMode | None:
        """The mode in which a reply starts that continues this text of the assistant's."""
        tags = self.reasoning_tags
        if tags is None or tags.close in text:
            return None
        if text.lstrip().startswith(tags.open):
            return "open"
        return None if text.strip() else "may_open"

    def _thinking_after(self, prompt: str) -> ThinkingMode | None:
        """Whether the prompt has opened the reasoning tag or leaves that to the model.

        None if the prompt has closed the tag, or the model does not reason.
        """
        tags, end = self.reasoning_tags, prompt.rstrip()
        if tags is None or end.endswith(tags.close):
            return None
        return "open" if end.endswith(tags.open) else "may_open"

    def _expects_reasoning(self, request: ChatRequest, prompt: str) -> bool:
        thinking = self._thinking_after(prompt)
        if thinking == "may_open":
            # A template that reacts to `enable_thinking` is for a model that reasons by default.
            return self._render(request, enable_thinking=False) != prompt
        return thinking == "open"
