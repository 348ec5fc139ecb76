"""Jinja chat templates, rendered exactly as transformers renders them.

Importing transformers for this would cost seconds of start-up and hundreds of MB.
"""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from datetime import datetime
from decimal import Decimal
from functools import cached_property, partial
from os.path import commonprefix
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

from gateway.chat.prompt import images
from gateway.chat.prompt.history import Conversation, HistoryFormat
from gateway.chat.prompt.lost_messages import render_without_loss
from gateway.chat.prompt.user_text import BREAK_IN_TEMPLATE, UserText
from gateway.chat.request import Message, Tool
from gateway.errors import InvalidRequest, first_line
from gateway.tokenizer.escaping import BREAK

PROBE_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A"}}}
PROBE_TOOL = {
    "type": "function",
    "function": {"name": "probe", "description": "A tool.", "parameters": PROBE_PARAMETERS},
}
TRUSTED_TEXT = UserText((), None)
# `json.dumps` cannot write a Decimal, so `tojson` writes a string with this prefix and unquotes it.
DECIMAL_MARK = secrets.token_hex()
MARKED_DECIMAL = re.compile(f'"{DECIMAL_MARK}([^"]*)"')


class ChatTemplate:
    """A model's chat template, with its separate `tool_use` variant if it has one."""

    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, Any]) -> None:
        """`sources` maps template names to Jinja; `special_tokens` has `bos_token` and the like."""
        self._special_tokens = special_tokens
        self._templates: dict[str, jinja2.Template] = {}
        # A template's syntax error is stored, not raised, since plain completions still work.
        self.error: str | None = None
        try:
            self._templates = {name: JINJA.from_string(text) for name, text in sources.items()}
        except jinja2.TemplateSyntaxError as error:
            self.error = f"The chat template has an error on line {error.lineno}: {error.message}"
        # `_needs_parts` must exist, empty, while the probe prompts that fill it are rendered.
        self._needs_parts: set[str] = set()
        # Some vision models' chat templates need every message's content as a list of parts.
        self._needs_parts = {name for name in self._templates if self._shows_only_parts(name)}
        self._history_formats = {
            name: HistoryFormat.detect(sources[name], partial(self._render_probe, name))
            for name in self._templates
        }

    def render(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        user_text: UserText = TRUSTED_TEXT,
    ) -> str:
        name = self._variant_for(variables)
        if name not in self._templates:
            raise InvalidRequest(
                self.error
                or "This model has no chat template. Use /v1/completions, or start the gateway "
                "with --chat-template."
            )
        history = self._history_formats[name]
        if tools := variables.get("tools"):
            variables = {**variables, "tools": history.tools(tools)}
        conversation = list(map(user_text.escape_message, history.conversation(messages)))
        prompt = render_without_loss(conversation, partial(self._render, name, variables=variables))
        return prompt.replace(BREAK_IN_TEMPLATE, BREAK)

    def try_render(self, messages: Sequence[Message], **variables: Any) -> str:
        """The prompt, or "" if the chat template refuses these messages."""
        with suppress(InvalidRequest):
            return self.render(messages, variables)
        return ""

    def images_in(
        self, messages: Sequence[Message], variables: Mapping[str, Any]
    ) -> tuple[str, ...]:
        """The messages' images in base64, in the order in which the chat template gets them."""
        conversation = self._history_formats[self._variant_for(variables)].conversation(messages)
        return tuple(image for turn in conversation for image in images.found_in(turn["content"]))

    @cached_property
    def image_placeholder(self) -> str:
        """The text that the chat template writes for an image. Empty if it has no image support."""
        text = {"type": "text", "text": "Probe"}
        without, with_image = (
            self._render_probe("default", [{"role": "user", "content": content}])
            for content in ([text], [{"type": "image"}, text])
        )
        if not without or "'type'" in with_image or '"image"' in with_image:
            return ""
        start = len(commonprefix([without, with_image]))  # noqa: RUF071
        end = len(commonprefix([without[start:][::-1], with_image[start:][::-1]]))  # noqa: RUF071
        return with_image[start : len(with_image) - end].strip()

    def _variant_for(self, variables: Mapping[str, Any]) -> str:
        return "tool_use" if variables.get("tools") and "tool_use" in self._templates else "default"

    def _shows_only_parts(self, name: str) -> bool:
        as_text, as_parts = (
            "Probe text" in self._render_probe(name, [{"role": "user", "content": content}])
            for content in ("Probe text", images.as_parts("Probe text"))
        )
        return as_parts and not as_text

    def _with_parts(self, name: str, message: dict[str, Any]) -> dict[str, Any]:
        """The message with its content as a string or a list of parts, as the template needs."""
        content = message["content"]
        if not isinstance(content, str) or not (name in self._needs_parts or images.END in content):
            return message
        if message["role"] == "user" or name in self._needs_parts:
            return message | {"content": images.as_parts(content)}
        # Few templates take image parts outside user messages, so write the placeholder as text.
        return message | {"content": images.MARK.sub(lambda _: self.image_placeholder, content)}

    def _render(self, name: str, conversation: Conversation, variables: Mapping[str, Any]) -> str:
        conversation = [self._with_parts(name, message) for message in conversation]
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return self._templates[name].render(
                {**defaults, **self._special_tokens, **variables, "messages": conversation}
            )
        except Exception as error:  # A chat template is a program, and can raise any exception.
            reason = first_line(error).replace(BREAK_IN_TEMPLATE, "")[:300]
            raise InvalidRequest(f"The chat template refused these messages: {reason}.") from error

    def _render_probe(self, name: str, conversation: Conversation, tool: Tool = PROBE_TOOL) -> str:
        with suppress(InvalidRequest):
            return self._render(name, conversation, {"tools": [deepcopy(tool)]})
        return ""


class _GenerationTag(Extension):
    """transformers' `{% generation %}` tag, which marks turns for training and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """The `tojson` filter that models were trained with. Jinja's sorts keys and escapes HTML."""
    text = json.dumps(value, ensure_ascii=ensure_ascii, default=_marked_decimal, **options)
    return MARKED_DECIMAL.sub(r"\1", text)


def _marked_decimal(value: object) -> str:
    if not isinstance(value, Decimal):
        raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")
    return f"{DECIMAL_MARK}{value}"


# Unlike transformers' Jinja sandbox, this one allows mutation: Kimi K2's template appends to lists.
JINJA = SandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
)
JINJA.filters["tojson"] = _to_json
JINJA.globals["raise_exception"] = _raise_exception
JINJA.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
