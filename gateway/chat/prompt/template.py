"""A model's chat template, which gives a prompt that has the whole conversation.

The rule: each text, call, argument, result and current thought is in the prompt, each result is
with its own call, and the prompt ends in an open turn of the model's. To keep it:

1. At load, `probing` learns the template's `Traits`.
2. For a request, `history` puts the conversation in order, and `fitting` gives it that form.
3. What a template drops can depend on the whole conversation, so `losses` checks each prompt. If
   it lacks something, or the template raises, plainer forms are tried before giving up.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from datetime import datetime
from functools import cached_property, partial
from os.path import commonprefix
from typing import Any, NamedTuple

import jinja2

from gateway.chat.learning.reasoning import THOUGHT, learn_tags
from gateway.chat.learning.response_template import ResponseTemplate
from gateway.chat.prompt import images, losses, probing, sandbox
from gateway.chat.prompt.fitting import fit
from gateway.chat.prompt.history import in_order
from gateway.chat.prompt.message_dicts import as_dict
from gateway.chat.prompt.sandbox import RenderingBudget, TemplateRefusal
from gateway.chat.prompt.thinking import ThinkingControls, Variables
from gateway.chat.prompt.tools import ToolForm
from gateway.chat.prompt.traits import Traits
from gateway.chat.prompt.user_text import BREAK_IN_TEMPLATE, JOINT, UserText, exempted
from gateway.chat.request import Message, Tool, function_tool
from gateway.errors import InvalidRequest
from gateway.request import THINK_TAGS, ReasoningTags
from gateway.tokenizer.escaping import BREAK

PROBE_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A"}}}
PROBE_TOOL = function_tool(probing.TOOL_NAME, "A tool.", PROBE_PARAMETERS, strict=False)
PROBE_SECONDS = 1
PROBE_TIME = datetime(2025, 1, 1)
TRUSTED_TEXT = UserText((), None)
WOULD_LOSE = (
    "This model's chat template would leave a {} out of the prompt, even as text. Start the "
    "gateway with a --chat-template that shows it."
)
NO_TEMPLATE = (
    "This model has no chat template. Use /v1/completions, or start the gateway with "
    "--chat-template."
)


class Prompt(NamedTuple):
    """A rendered conversation, and its images in base64, in the order of their placeholders."""

    text: str
    images: tuple[str, ...]


class _Form(NamedTuple):
    """One way to give a template a request."""

    traits: Traits
    checks_tools: (
        bool  # Whether each tool is tried alone first, in case it makes the template raise.
    )

    def after(self, lost: str | None) -> "_Form | None":
        """The plainer form to try if this one lost a kind of thing, or if the template raised."""
        if not (lost or self.checks_tools):
            return self._replace(checks_tools=True)
        if not self.traits.takes_history:
            return None
        plain = self.traits.plain()
        plainer = (self.traits.without(lost), plain, replace(plain, takes_history=False))
        return self._replace(traits=next(each for each in plainer if each != self.traits))


class ChatTemplate:
    """A model's chat template, with its separate `tool_use` variant if it has one."""

    def __init__(
        self, sources: Mapping[str, str], variables: Variables, response_template: Any = None
    ) -> None:
        """`sources` maps template names to Jinja.

        `variables` are those of every request: `bos_token` and the like, and the operator's own.
        """
        self._variables = {"add_generation_prompt": True, "documents": None, **variables}
        self.response_template = own = ResponseTemplate(response_template)
        # What writes the model's calls if the chat template cannot.
        self.call_template = ResponseTemplate.for_calls(own, "".join(sources.values()))
        default = sources.get("default")
        # Templates branch on whether there are tools, so all that is learnt is kept for both cases.
        by_use = {False: default, True: sources.get("tool_use", default)}
        self._sources = {has_tools: text for has_tools, text in by_use.items() if text is not None}
        self._templates: dict[bool, jinja2.Template] = {}
        # A template's syntax error is stored, not raised, since plain completions still work.
        self.error: str | None = None
        try:
            compiled = {text: sandbox.compile_template(text) for text in {*self._sources.values()}}
            self._templates = {key: compiled[text] for key, text in self._sources.items()}
        except jinja2.TemplateSyntaxError as error:
            self.error = f"The chat template has an error on line {error.lineno}: {error.message}"
        self._no_tools: list[Tool] | None = None
        if not self._probe("user"):  # Hermes 3's template loops over `tools` without checking it.
            self._no_tools = []

    @cached_property
    def thinking(self) -> ThinkingControls:
        def render(**variables: Any) -> str:
            return "".join(self._probe("user", tools=t, **variables) for t in (None, [PROBE_TOOL]))

        return ThinkingControls.learn("".join(self._sources.values()), render)

    @cached_property
    def reasoning_tags(self) -> ReasoningTags | None:
        """The tags around the model's reasoning, if its files show any."""

        def render(messages: list[Message], is_on: bool, **variables: Any) -> str:
            tools = [PROBE_TOOL] if any(message.tool_calls for message in messages) else None
            variables |= {"tools": tools, **self.thinking.set_to(is_on)}
            forms = (Traits(), Traits(thoughts="part"), Traits(content="parts"))
            prompts = [self._try(messages, traits, **variables) for traits in forms]
            fitting = [text for text in prompts if text and not probing.MANGLED.search(text)]
            return max(fitting, key=lambda text: THOUGHT in text, default=prompts[0])

        source = "".join(self._sources.values())
        return self.response_template.reasoning_tags or learn_tags(source, render)

    @cached_property
    def image_placeholder(self) -> str:
        """The text that the chat template writes for an image. Empty if it has no image support."""
        without, with_image = (
            self._try([Message(role="user", content=text)], Traits(content="parts"))
            for text in ("Probe", images.mark("") + "Probe")
        )
        if not without or "'type'" in with_image or '"image"' in with_image:
            return ""
        start = len(commonprefix([without, with_image]))  # noqa: RUF071
        end = len(commonprefix([without[start:][::-1], with_image[start:][::-1]]))  # noqa: RUF071
        return with_image[start : len(with_image) - end].strip()

    @cached_property
    def traits(self) -> dict[bool, Traits]:
        """The template's traits in a request without tools, and in one with them."""
        return {has_tools: self._learn(has_tools) for has_tools in self._templates}

    def render(
        self, messages: Sequence[Message], variables: Variables, user_text: UserText = TRUSTED_TEXT
    ) -> Prompt:
        tools = variables.get("tools")
        if (learnt := self.traits.get(bool(tools))) is None:
            raise InvalidRequest(self.error or NO_TEMPLATE)
        wants_reply = bool(variables.get("add_generation_prompt", True))
        ordered, budget = in_order(messages, wants_reply=wants_reply), RenderingBudget()
        form: _Form | None = _Form(learnt, checks_tools=not tools)
        refusals = []
        while form:
            traits, given, lost = form.traits, dict(variables), None
            if tools and isinstance(tools, list):
                given["tools"] = self._tool_form.fit(tools, budget, checks_each=form.checks_tools)
            try:
                fitted = fit(ordered, traits, wants_reply=wants_reply)
                text = self._run(fitted, traits, given, user_text, budget)
                if not losses.seems_whole(fitted, text.replace(BREAK_IN_TEMPLATE, "")):
                    with_labels = losses.labelled(ordered, traits.reasoning_tags)
                    with_labels = fit(with_labels, traits, wants_reply=wants_reply)
                    check = self._run(with_labels, traits, given, user_text, budget)
                    lost = losses.first_loss(with_labels, check)
                if not lost:
                    found = (image for m in fitted for image in images.found_in(m.content))
                    text = text.replace(BREAK_IN_TEMPLATE, BREAK).replace(JOINT, "")
                    return Prompt(text, tuple(found))
                refusals.append(WOULD_LOSE.format(lost))
            except TemplateRefusal as refusal:
                reason = str(refusal).replace(BREAK_IN_TEMPLATE, "")[:300]
                refusals.append(f"The chat template refused these messages: {reason}.")
            form = form.after(lost)
        raise InvalidRequest(refusals[0])

    def try_render(self, messages: Sequence[Message], **variables: Any) -> str:
        """A made-up chat's prompt, with calls as the template writes them, or "" if it raises."""
        wants_reply = variables.get("add_generation_prompt", True)
        traits = replace(self.traits.get(bool(variables.get("tools")), Traits()), calls="field")
        fitted = fit(in_order(messages, wants_reply=wants_reply), traits, wants_reply=wants_reply)
        return self._try(fitted, traits, **variables)

    @cached_property
    def _tool_form(self) -> ToolForm:
        return ToolForm(lambda tools: self.try_render(probing.conversation("user"), tools=tools))

    def _learn(self, has_tools: bool) -> Traits:
        def render(fitted: Sequence[Message], traits: Traits) -> str:
            tools = [PROBE_TOOL] if has_tools else None
            return self._try(fitted, traits, tools=tools, **self.thinking.set_to(True))

        source, own = self._sources[has_tools], self.call_template
        # A template may strip the usual tags from answers, though it never writes them.
        tags = self.reasoning_tags or (THINK_TAGS if THINK_TAGS.close in source else None)
        write_calls = partial(own.write_calls, own=exempted) if own else None
        known = Traits(reasoning_tags=tags, write_calls=write_calls)
        return probing.learn_traits(source, render, known)

    def _probe(self, words: str, traits: Traits | None = None, **variables: Any) -> str:
        """The prompt of a made-up chat, before the template's traits are known."""
        traits = traits or Traits()
        fitted = fit(probing.conversation(words), traits, wants_reply=False)
        as_parts = replace(traits, content="parts")
        return self._try(fitted, traits, **variables) or self._try(fitted, as_parts, **variables)

    def _try(self, fitted: Sequence[Message], traits: Traits, **variables: Any) -> str:
        # Stop the clock, so that two prompts differ only if the template's input does.
        variables["strftime_now"] = PROBE_TIME.strftime
        with suppress(TemplateRefusal, InvalidRequest):
            if bool(variables.get("tools")) in self._templates:
                return self._run(
                    fitted, traits, variables, TRUSTED_TEXT, RenderingBudget(PROBE_SECONDS)
                )
        return ""

    def _run(
        self,
        fitted: Sequence[Message],
        traits: Traits,
        variables: Variables,
        user_text: UserText,
        budget: RenderingBudget,
    ) -> str:
        has_images = any(images.END in m.content for m in fitted if m.role != "user")
        image = self.image_placeholder if has_images else ""
        # Copy each variable, since a template may change it. The operator's are not escaped.
        own = {
            name: deepcopy(value) if value is self._variables.get(name) else user_text.escape(value)
            for name, value in {**self._variables, **variables}.items()
        }
        own["tools"] = own.get("tools") or self._no_tools
        own["messages"] = [as_dict(message, traits, user_text, image) for message in fitted]
        return sandbox.run(self._templates[bool(own["tools"])], own, budget)
