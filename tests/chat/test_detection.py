"""The chat template chooses the parsers."""

import logging

import pytest

from gateway.chat.families import REASONING_PARSERS, TOOL_PARSERS
from gateway.chat.prompt.sandbox import JINJA
from gateway.config.settings import Settings
from gateway.model.chat_format import load_chat_format
from tests.chat.families import SYNTAX, written
from tests.support.tokenizers import tokenizer


def template(call="", reasoning="", prompt=""):
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}<turn>{{ m.role }}:"
        "{% if m.reasoning_content %}" + reasoning + "{% endif %}{{ m.content }}"
        "{% for c in m.tool_calls %}" + call + "{% endfor %}{% endfor %}"
        "{% if add_generation_prompt %}<turn>assistant:" + prompt + "{% endif %}"
    )


def call_of(family):
    """Jinja that writes a message's calls as this family does."""
    return "{{ written('" + family + "', m.tool_calls) if loop.first }}"


@pytest.fixture(autouse=True)
def _writer(monkeypatch):
    def write(family, calls):
        return written(family, [(c["function"]["name"], c["function"]["arguments"]) for c in calls])

    monkeypatch.setitem(JINJA.globals, "written", write)


@pytest.fixture
def load(tmp_path, caplog):
    def load(source, **flags):
        (tmp_path / "chat.jinja").write_text(source)
        settings = Settings(tokenizer="unused", chat_template=tmp_path / "chat.jinja", **flags)
        chat = load_chat_format(settings, tokenizer())
        return chat, " ".join(r.message for r in caplog.records if r.levelno == logging.WARNING)

    return load


@pytest.mark.parametrize("family", SYNTAX)
def test_the_parser_that_reads_back_the_templates_call_is_the_default(load, family):
    chat, warnings = load(template(call_of(family)))
    assert (chat.tool_format, warnings) == (TOOL_PARSERS[family], "")


@pytest.mark.parametrize(
    ("family", "opener"),
    [("llama3_json", "<|python_tag|>"), ("llama4_pythonic", "<|python_start|>")],
)
def test_a_format_with_no_opener_is_found(load, family, opener):
    call = call_of(family).replace(" if loop", f".replace('{opener}', '') if loop")
    assert load(template(call))[0].tool_format == TOOL_PARSERS[family]


@pytest.mark.parametrize(
    ("call", "flags", "warning"),
    [
        ("Run {{ c.function.name }}", {}, "no parser fits"),
        ("", {}, "does not show how calls are written"),
        (call_of("glm"), {"tool_parser": "hermes"}, "the default can"),
    ],
)
def test_the_operator_is_told_if_calls_cannot_be_read(load, call, flags, warning):
    chat, warnings = load(template(call), **flags)
    assert chat.tool_format == TOOL_PARSERS.get(flags.get("tool_parser"))
    assert warning in warnings


@pytest.mark.parametrize("family", REASONING_PARSERS)
@pytest.mark.parametrize("place", ["reasoning", "prompt"])
def test_auto_finds_the_reasoning_tags(load, family, place):
    tags = REASONING_PARSERS[family]
    source = template(call_of("hermes"), **{place: "{{ " + repr(tags.open) + " }}"})
    chat, warnings = load(source, reasoning_parser="auto")
    assert (chat.reasoning_tags, warnings) == (tags, "")


@pytest.mark.parametrize(
    ("prompt", "flags", "parser", "is_warned"),
    [
        ("<think>", {}, "think", False),
        ("", {}, None, False),
        ("<think>", {"reasoning_parser": "none"}, None, False),
        ("<think>", {"reasoning_parser": "mistral"}, "mistral", True),
    ],
)
def test_the_reasoning_parser_is_the_templates_unless_named(load, prompt, flags, parser, is_warned):
    chat, warnings = load(template(call_of("hermes"), prompt=prompt), **flags)
    assert chat.reasoning_tags == REASONING_PARSERS.get(parser)
    assert ("does not fit the chat template" in warnings) == is_warned
