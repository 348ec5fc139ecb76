"""Running Jinja chat templates as transformers does, but within limits of time and size.

Importing transformers for this would cost seconds of start-up and hundreds of MB.

A template is a program, and some published ones take quadratic time or multiply their input. So
each is compiled with calls that report its loops, assignments and output to a `RenderingBudget`.
"""

import json
import re
import secrets
from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal
from io import StringIO
from time import thread_time
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes, pass_context
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from gateway import request_context
from gateway.errors import InvalidRequest, first_line

MAX_SECONDS = 10  # The CPU time for rendering one conversation, in all the forms tried.
MAX_CHARACTERS = 32_000_000  # For one rendering. It is twice what the largest body holds.
STEPS_PER_CHECK = 1000  # Reading the clock at every step would slow down every template.
BUDGET = "gateway.budget"  # The context's key for the budget, which Jinja has no syntax to name.
# `json.dumps` cannot write a Decimal, so `tojson` writes a string with this prefix and unquotes it.
DECIMAL_MARK = secrets.token_hex()
MARKED_DECIMAL = re.compile(f'"{DECIMAL_MARK}([^"]*)"')


class TemplateRefusal(Exception):
    """A chat template raised an exception, by design or by a bug."""


class RenderingBudget:
    """The CPU time left for a conversation's renderings, and the size of the current one."""

    def __init__(self, seconds: float = MAX_SECONDS) -> None:
        self._deadline = thread_time() + seconds
        self._steps = self.written = 0

    def step(self, size: int = 0) -> None:
        """Note one step of a template, which makes a value of `size` characters or items."""
        if size > MAX_CHARACTERS:
            raise InvalidRequest(
                f"The chat template makes more than {MAX_CHARACTERS:,} characters of this request. "
                "Send shorter messages, or tools with smaller schemas."
            )
        self._steps += 1
        if not self._steps % STEPS_PER_CHECK:
            self.check()

    def check(self) -> None:
        """Raise if the time is used up, or if the client has left."""
        request_context.checkpoint()
        if thread_time() > self._deadline:
            raise InvalidRequest(
                f"The chat template takes more than {MAX_SECONDS} seconds for this request. Send "
                "fewer messages or tools."
            )

    def write(self, text: str) -> str:
        self.written += len(text)
        self.step(self.written)
        return text


def compile_template(source: str) -> jinja2.Template:
    return JINJA.from_string(_Metering().visit(JINJA.parse(source)))


def run(template: jinja2.Template, variables: Mapping[str, Any], budget: RenderingBudget) -> str:
    """Render a template. Raises `TemplateRefusal` if it fails, or `InvalidRequest` at a limit."""
    budget.written = 0
    try:
        return template.render({**variables, BUDGET: budget})
    except (InvalidRequest, request_context.Interrupted):
        raise
    except Exception as error:
        raise TemplateRefusal(first_line(error)) from error


class _Metering(NodeTransformer):
    """Adds the filters `_write` and `_step` to a template's syntax tree."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        match node := super().generic_visit(node):
            case nodes.Output():
                node.nodes = [_filtered(child, "_write") for child in node.nodes]
            case nodes.Assign():
                node.node = _filtered(node.node, "_step")
            case nodes.For() | nodes.Macro():
                step = _filtered(nodes.Const(None, lineno=node.lineno), "_step")
                node.body.insert(0, nodes.ExprStmt(step, lineno=node.lineno))
        return node


def _filtered(value: Any, name: str) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)


@pass_context
def _write(context: Context, value: Any) -> str:
    budget: RenderingBudget = context.parent[BUDGET]
    return budget.write(str(value))


@pass_context
def _step(context: Context, value: Any) -> Any:
    context.parent[BUDGET].step(len(value) if type(value) in (str, list) else 0)
    return value


@pass_context
def _to_json(context: Context, value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """The `tojson` filter that models were trained with. Jinja's sorts keys and escapes HTML."""
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, default=_marked_decimal, **options)
    budget: RenderingBudget = context.parent[BUDGET]
    if encoder.indent is None:
        text = budget.write(encoder.encode(value))
    else:  # Indentation can make a nested value a hundred times larger, so count it as it grows.
        buffer = StringIO()
        buffer.writelines(map(budget.write, encoder.iterencode(value)))
        text = buffer.getvalue()
    return MARKED_DECIMAL.sub(r"\1", text) if DECIMAL_MARK in text else text


def _marked_decimal(value: object) -> str:
    if not isinstance(value, Decimal):
        raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")
    return f"{DECIMAL_MARK}{value}"


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationTag(Extension):
    """transformers' `{% generation %}` tag, which marks turns for training and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(SandboxedEnvironment):
    """Unlike transformers' sandbox, this allows mutation: Kimi K2's template appends to lists."""

    intercepted_binops = frozenset("*")

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        match left, right:
            case (str() | list() as repeated, int(times)) | (
                int(times),
                str() | list() as repeated,
            ):
                context.parent[BUDGET].step(len(repeated) * times)
        return left * right

    def getattr(self, obj: Any, attribute: str) -> Any:
        """As Jinja's, but quick for the usual cases. Its checks take most of a template's time."""
        kind = type(obj)
        if kind is dict and not hasattr(dict, attribute):
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if kind in (Namespace, LoopContext) and not attribute.startswith("_"):
            try:
                return getattr(obj, attribute)
            except AttributeError:
                return self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)


JINJA = _Sandbox(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
)
JINJA.filters |= {"tojson": _to_json, "_write": _write, "_step": _step}
JINJA.globals["raise_exception"] = _raise_exception
JINJA.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
