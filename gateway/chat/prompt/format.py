"""Turning a `ChatRequest` into a prompt, and into the settings with which to generate the reply."""

import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any

from gateway.chat.learning import detection
from gateway.chat.prepared import PreparedChat
from gateway.chat.prompt import images
from gateway.chat.prompt.template import ChatTemplate, Prompt
from gateway.chat.prompt.user_text import UserText
from gateway.chat.reply.syntax.json_calls import JsonCall
from gateway.chat.reply.tool_format import NO_FRAMING, Framing, ToolFormat
from gateway.chat.request import ChatRequest
from gateway.chat.tool_use import ToolUse, choose_tool_use
from gateway.errors import InvalidRequest
from gateway.request import Grammar, ReasoningTags, ThinkingMode


@dataclass(frozen=True, kw_only=True)
class ChatFormat:
    """One model's chat conventions: its template, and how it writes tool calls and reasoning."""

    template: ChatTemplate
    special_tokens: Mapping[bytes, int] = field(default_factory=dict)
    protected_tokens: Collection[str] = ()  # The special tokens to escape in a request's text.
    tool_format: ToolFormat | None = None
    framing: Framing = NO_FRAMING
    reasoning_tags: ReasoningTags | None = None  # The tags that split reasoning from the answer.
    # The reasoning tags detected in the chat template, whatever --reasoning-parser says.
    template_tags: ReasoningTags | None = None
    default_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    max_images: int = 0
    shows_special_tokens: bool = True  # Whether the backend's output can have special tokens.
    tool_parser: str | None = None  # The --tool-parser value in use, to show to the operator.
    reasoning_parser: str | None = None

    def prepare(self, request: ChatRequest) -> PreparedChat:
        """A chat's prompt and generation settings. Raises if the model cannot serve the request."""
        request = self._with_usable_images(request)
        prompt, its_images = self._checked_prompt(request)
        self._check_placeholders(prompt, its_images)
        tool_use = choose_tool_use(request, self.tool_format, self.framing)
        tool_use = tool_use and tool_use.with_markers(self.special_tokens)
        grammar = (tool_use and tool_use.grammar) or request.response_format
        may_choose_a_tool = bool(tool_use and not tool_use.grammar)
        tags = (tool_use and tool_use.format.required_tags) or self.reasoning_tags
        if grammar and may_choose_a_tool:
            # Split off reasoning even with no reasoning parser: left in the text, it would be
            # mistaken for the start of the structured answer.
            tags = tags or self.template_tags
        self._check(request, prompt, grammar, tags)
        thinking = _thinking_after(prompt, tags)
        is_closed = tags and not thinking
        is_guided_at_once = grammar and request.thinking_budget is None and not may_choose_a_tool
        if request.continue_final_message:
            thinking = _thinking_within(request.messages[-1].content, tags)
        elif is_guided_at_once and thinking == "may_open" and not self._may_reason(request):
            thinking = None
        if thinking == "may_open" and self.is_reasoning_invisible:
            thinking = None if self._is_reasoning_off(request, prompt) else thinking
        if tags and not (thinking or grammar) and self._may_reopen(tags):
            thinking, is_closed = "closed", False
        return PreparedChat(
            prompt=prompt,
            messages=request.messages,
            images=its_images,
            protected_tokens=self._user_text.protected,
            grammar=grammar,
            tool_use=tool_use,
            framed_answer=None if grammar else self._framed_answer,
            thinking=thinking,
            thinking_budget=request.thinking_budget,
            reasoning_tags=tags,
            has_special_tags=bool(thinking and tags and self._has_special_tokens(tags)),
            closing_tag_in_prompt=tags.close if tags and is_closed and not grammar else None,
        )

    def prompt(self, request: ChatRequest) -> str:
        """A chat request's prompt, with any special tokens that its messages spell escaped."""
        return self._checked_prompt(self._with_usable_images(request)).text

    def has_images(self, request: ChatRequest) -> bool:
        return bool(self.max_images) and any(images.END in m.content for m in request.messages)

    def _with_usable_images(self, request: ChatRequest) -> ChatRequest:
        return replace(request, messages=images.keep_usable(request.messages, self.max_images))

    def _check_placeholders(self, prompt: str, found: tuple[str, ...]) -> None:
        if found and (places := prompt.count(self.template.image_placeholder)) != len(found):
            raise InvalidRequest(
                f"This model's chat template wrote {places} image placeholders, but the "
                f"conversation has {len(found)} images. Put each image in a user message."
            )

    def _checked_prompt(self, request: ChatRequest) -> Prompt:
        prompt, its_images = self._render(request)
        if request.offered_tools and not self._shows_tools(request, prompt):
            raise InvalidRequest(
                "This model's chat template ignores tools, so the model would not know of them. "
                "Start the gateway with a --chat-template that lists them."
            )
        if request.documents and self._ignores(request, prompt, documents=None):
            raise InvalidRequest(
                "This model's chat template ignores documents. Put their text in a message."
            )
        if not self._is_reasoning_off(request, prompt):
            return Prompt(prompt, its_images)
        prompt += self._empty_reasoning(request, prompt)
        if self.reasoning_tags and self.is_reasoning_invisible and request.add_generation_prompt:
            # Prefill the answer's channel header. If the model wrote it, the backend would drop its
            # special tokens, and its other words would start the answer.
            prompt += self.reasoning_tags.answer_header
        return Prompt(prompt, its_images)

    def _is_reasoning_off(self, request: ChatRequest, prompt: str) -> bool:
        """Whether to turn the model's reasoning off.

        It is off if the request says so. Optional reasoning is also off by default if the backend
        drops the reasoning tags, since it could not be told from the answer.
        """
        switch, tags = self._variables(request).get("enable_thinking"), self.reasoning_tags
        if switch is not None or not (tags and self.is_reasoning_invisible):
            return switch is not None and not switch
        is_optional = not tags.has_channels and _thinking_after(prompt, tags) != "open"
        return is_optional and tags == self.template_tags and request.thinking_budget is None

    @cached_property
    def is_reasoning_invisible(self) -> bool:
        """Whether the backend drops the reasoning tags, and so joins reasoning to the answer."""
        tags = self.reasoning_tags
        return bool(tags and not self.shows_special_tokens and self._has_special_tokens(tags))

    @cached_property
    def _framed_answer(self) -> ToolUse | None:
        """What drops the markup around an answer, unless that is all special tokens anyway."""
        reading = ToolUse(ToolFormat(JsonCall()), {}, framing=self.framing)
        marked, visible = reading.with_markers(self.special_tokens), "".join(chain(*self.framing))
        for token in marked.special_markers:
            visible = visible.replace(token, "")
        return (marked if self.shows_special_tokens else reading) if visible else None

    def _may_reopen(self, tags: ReasoningTags) -> bool:
        """Whether the opening tag starts with a special token, and so is no text wherever it is."""
        opening = tags.open.encode()
        is_special = any(opening.startswith(token) for token in self.special_tokens)
        return is_special and self.shows_special_tokens and not tags.has_channels

    @cached_property
    def _lists_tools(self) -> bool:
        return detection.lists_tools(self.template)

    @cached_property
    def _user_text(self) -> UserText:
        stripped = (traits.reasoning_tags for traits in self.template.traits.values())
        tags = self.reasoning_tags or next(filter(None, stripped), None)
        is_split = bool(self.reasoning_tags or not self.template_tags)
        return UserText(self.protected_tokens, tags, splits_reasoning=is_split)

    def _check(
        self, request: ChatRequest, prompt: str, grammar: Grammar | None, tags: ReasoningTags | None
    ) -> None:
        """Refuse a prefill combined with structured output.

        Also refuse a thinking budget or `include_reasoning: false` if the reasoning parser is off.
        """
        if request.continue_final_message and grammar:
            raise InvalidRequest(
                f"A prefill (continue_final_message) cannot be combined with {grammar.field_name}: "
                "structured output cannot continue a partial message."
            )
        has_budget = request.thinking_budget is not None
        needs_parser = has_budget or not request.include_reasoning
        if needs_parser and not tags and _thinking_after(prompt, self.template_tags):
            asked = "A thinking budget" if has_budget else "include_reasoning: false"
            raise InvalidRequest(
                f"{asked} cannot be honoured, because the gateway was started with "
                "--reasoning-parser none."
            )

    def _has_special_tokens(self, tags: ReasoningTags) -> bool:
        both = (tags.open + tags.close).encode()
        return any(token in both for token in self.special_tokens)

    def _variables(self, request: ChatRequest) -> dict[str, Any]:
        """The chat template's variables: the defaults, then request fields, then request kwargs."""
        variables: dict[str, Any] = {
            "add_generation_prompt": request.add_generation_prompt,
            "tools": request.offered_tools or None,
        }
        if request.documents:
            variables["documents"] = request.documents
        if request.verbosity:
            variables["verbosity"] = request.verbosity
        given, effort = request.template_kwargs, request.reasoning_effort
        defaults = self.template.thinking.variables(self.default_template_kwargs, effort, given)
        return {**defaults, **variables, **given}

    def _render(self, request: ChatRequest, **overrides: Any) -> Prompt:
        variables = self._variables(request) | overrides
        if not request.continue_final_message:
            return self.template.render(request.messages, variables, self._user_text)
        *earlier, last = request.messages
        if last.tool_calls:
            raise InvalidRequest("A prefill (continue_final_message) cannot have tool calls.")
        # Mark the end of the prefill, to cut off whatever the chat template writes after it.
        mark = secrets.token_hex()
        marked = [*earlier, replace(last, content=last.content + mark)]
        whole = self.template.render(marked, variables, self._user_text)
        prompt, found, _ = whole.text.rpartition(mark)
        if not found:
            raise InvalidRequest(
                "A prefill (continue_final_message) needs the last message's text, which this "
                "model's chat template leaves out."
            )
        return whole._replace(text=prompt)

    def _shows_tools(self, request: ChatRequest, prompt: str) -> bool:
        """Whether the prompt lists the request's tools.

        A tool's name in the prompt nearly always shows that, and spares a rendering without tools.
        """
        match request.offered_tools[0]:
            case {"function": {"name": str(name)}} if self._lists_tools and name in prompt:
                return True
        return not self._ignores(request, prompt, tools=None)

    def _ignores(self, request: ChatRequest, prompt: str, **overrides: Any) -> bool:
        """Whether the chat template renders the same prompt when these variables are overridden."""
        try:
            return prompt == self._render(request, **overrides).text
        except InvalidRequest:  # A chat template that fails without a variable depends on it.
            return False

    def _empty_reasoning(self, request: ChatRequest, prompt: str) -> str:
        """An empty reasoning block, to turn reasoning off if the chat template has no switch."""
        tags = self.reasoning_tags or self.template_tags
        if tags is None:
            return ""
        closing, thinking = f"\n{tags.close}{tags.after_close}", _thinking_after(prompt, tags)
        if thinking == "open":
            return closing
        may_open = thinking and tags == self.template_tags and request.add_generation_prompt
        if may_open and not self.template.thinking.switches:
            return tags.open + closing
        return ""

    def _may_reason(self, request: ChatRequest) -> bool:
        """Whether the model is expected to open the reasoning tag itself."""
        if self.reasoning_tags == self.template_tags:
            return True
        controls = self.template.thinking
        is_on = self._variables(request).get("enable_thinking", controls.is_on_by_default)
        return bool(controls.switches and is_on)


def _thinking_after(prompt: str, tags: ReasoningTags | None) -> ThinkingMode | None:
    """Whether the prompt has opened the reasoning tag or leaves that to the model.

    None if the prompt has closed the tag, or the model does not reason.
    """
    end = prompt.rstrip()
    if tags is None or (end.endswith(tags.close) and not tags.has_channels):
        return None
    return "open" if end.endswith(tags.open.rstrip()) else "may_open"


def _thinking_within(text: str, tags: ReasoningTags | None) -> ThinkingMode | None:
    """Whether a reply that continues this prefill starts inside reasoning, or may yet open it."""
    if tags is None or tags.close in text:
        return None
    if text.lstrip().startswith(tags.open):
        return "open"
    return None if text.strip() else "may_open"
