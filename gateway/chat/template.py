"""Chat templates, rendered as transformers does, without the seconds and memory of importing it."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn, Self

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gateway.errors import InvalidRequest, SetupError
from gateway.tokenizer.files import first_line, read_json_if_present, tokenizer_config


class ChatTemplate:
    @classmethod
    def load(cls, folder: Path, file: Path | None) -> Self:
        """`file` replaces the template that the model's folder has, if any."""
        config = tokenizer_config(folder)
        tokens = {name: text for name, text in config.items() if name.endswith("_token")}
        own = folder / "chat_template.jinja"
        if chosen := file or (own if own.exists() else None):
            return cls({"default": _read(chosen)}, tokens)
        source = (read_json_if_present(folder / "chat_template.json") | config).get("chat_template")
        if isinstance(source, list):
            return cls({named["name"]: named["template"] for named in source}, tokens)
        return cls({"default": source} if source else {}, tokens)

    def __init__(self, sources: dict[str, str], special_tokens: dict[str, Any]) -> None:
        self._sources, self._special_tokens = sources, special_tokens
        self._templates: dict[str, jinja2.Template] = {}
        self.fault: str | None = None
        try:
            self._templates = {name: JINJA.from_string(text) for name, text in sources.items()}
        except jinja2.TemplateSyntaxError as error:
            self.fault = f"The chat template has an error on line {error.lineno}: {error.message}"

    def knows_role(self, role: str) -> bool:
        return any(f"{q}{role}{q}" in source for source in self._sources.values() for q in "'\"")

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        template = self._templates.get("tool_use") if variables.get("tools") else None
        if not (template := template or self._templates.get("default")):
            raise InvalidRequest(
                self.fault
                or "This model has no chat template. Use /v1/completions, or start the gateway "
                "with --chat-template."
            )
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return template.render(
                defaults | self._special_tokens | {**variables, "messages": messages}
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise InvalidRequest(
                f"The chat template refused these messages: {first_line(error)[:300]}."
            ) from error


def _read(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot read the chat template {file}: {first_line(error)}.") from error


class _GenerationTag(Extension):
    """It marks the assistant's turns for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own sorts keys and escapes HTML, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


JINJA = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
)
JINJA.filters["tojson"] = _to_json
JINJA.globals["raise_exception"] = _raise_exception
JINJA.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
