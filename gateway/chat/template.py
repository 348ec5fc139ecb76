"""Jinja chat templates, rendered exactly as transformers renders them.

Importing transformers for this would cost seconds of start-up and hundreds of MB.
"""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gateway.chat import history
from gateway.chat.request import Message
from gateway.errors import InvalidRequest, first_line


class ChatTemplate:
    """A model's chat template, with its separate `tool_use` variant if it has one."""

    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, Any]) -> None:
        """`sources` has the Jinja text by variant. `special_tokens` has `bos_token` and so on."""
        self._special_tokens = special_tokens
        self._has_developer_role = any(
            "'developer'" in source or '"developer"' in source for source in sources.values()
        )
        self._templates: dict[str, jinja2.Template] = {}
        # Recorded and not raised, because a model with a broken template can still complete text.
        self.error: str | None = None
        try:
            self._templates = {name: JINJA.from_string(text) for name, text in sources.items()}
        except jinja2.TemplateSyntaxError as error:
            self.error = f"The chat template has an error on line {error.lineno}: {error.message}"

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        template = self._templates.get("tool_use") if variables.get("tools") else None
        if not (template := template or self._templates.get("default")):
            raise InvalidRequest(
                self.error
                or "This model has no chat template. Use /v1/completions, or start the gateway "
                "with --chat-template."
            )
        conversation = [
            history.for_template(message, position, has_developer_role=self._has_developer_role)
            for position, message in enumerate(messages)
        ]
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return template.render(
                {**defaults, **self._special_tokens, **variables, "messages": conversation}
            )
        except Exception as error:  # A template is a program, and can raise any exception.
            raise InvalidRequest(
                f"The chat template refused these messages: {first_line(error)[:300]}."
            ) from error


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
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


JINJA = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
)
JINJA.filters["tojson"] = _to_json
JINJA.globals["raise_exception"] = _raise_exception
JINJA.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
