"""An effort reaches each template as one that it takes, with the switch that it reads."""

import pytest

from gateway.chat.prompt.template import ChatTemplate
from gateway.chat.prompt.thinking import EFFORTS
from gateway.errors import InvalidRequest
from gateway.request import THINK_TAGS
from tests.chat.test_history import prepared

CONTENTS = "{{ messages | map(attribute='content') | join }}|"


def written(source, defaults=None, **fields):
    return prepared(CONTENTS + source, defaults=defaults, **fields).prompt.partition("|")[2]


def only(*efforts):
    check = f"reasoning_effort is undefined or reasoning_effort in {list(efforts)}"
    return "{{ reasoning_effort if " + check + " else raise_exception('no such effort') }}"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ reasoning_effort }}", "low low low medium high high high"),
        (only("low", "medium", "xhigh"), "low low low medium xhigh xhigh xhigh"),
        (only("no_think", "low", "high"), "no_think low low high high high high"),
        (only("none", "high"), "none high high high high high high"),
        (
            "{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}",
            "low low low high high max max",
        ),
        ("{{ 'short' if reasoning_effort == 'low' else 'long' }}", "short " * 3 + "long " * 4),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(source, expected):
    assert [written(source, reasoning_effort=effort) for effort in EFFORTS] == expected.split()


def test_an_effort_of_the_templates_own_is_passed_on_and_an_unknown_one_gets_its_refusal():
    assert written(only("low", "deep"), reasoning_effort="deep") == "deep"
    assert written(only("low", "deep"), reasoning_effort="HIGH") == "low"
    with pytest.raises(InvalidRequest, match="no such effort"):
        written(only("low"), reasoning_effort="deep")


@pytest.mark.parametrize(
    "is_on",
    [
        "enable_thinking",
        "thinking",
        "thinking_mode == 'enabled'",
        "thinking_mode == 'thinking'",
        "thinking_budget != 0",
        "reasoning_effort | default('none') != 'none'",
    ],
)
@pytest.mark.parametrize(
    ("on", "off"),
    [
        ({"reasoning_effort": "high"}, {"reasoning": {"effort": "none"}}),
        tuple({"chat_template_kwargs": {"enable_thinking": value}} for value in (True, False)),
        tuple({"defaults": {"enable_thinking": value}} for value in (True, False)),
    ],
)
def test_the_switch_that_the_template_reads_is_set(is_on, on, off):
    source = "{{ '<think>' if " + is_on + " else '</think>' }}"
    assert (written(source, **on), written(source, **off)) == ("<think>", "</think>")
    assert ChatTemplate({"default": CONTENTS + source}, {}).reasoning_tags == THINK_TAGS


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, " False calm"),
        ({"reasoning_effort": "low"}, "low True calm"),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"mood": "glad"}}, "low True glad"),
        ({"reasoning_effort": "none", "chat_template_kwargs": {"thinking": 1}}, " 1 calm"),
        ({"chat_template_kwargs": {"reasoning_effort": "max"}}, "max False calm"),
    ],
)
def test_a_request_overrides_the_servers_template_variables(fields, expected):
    source = "{{ reasoning_effort }} {{ thinking }} {{ mood }}"
    assert written(source, {"thinking": False, "mood": "calm"}, **fields) == expected


def test_an_effort_of_none_closes_a_tag_that_the_template_always_opens():
    chat = prepared(CONTENTS + "<think>", reasoning_effort="none")
    assert (chat.prompt, chat.thinking) == ("Hi|<think>\n</think>\n\n", None)
