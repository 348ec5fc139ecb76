"""How a conversation reaches templates that each expect it in another form."""

import pytest

from gateway.api.openai.chat_params import ChatParams
from gateway.chat.prompt import ChatFormat
from gateway.chat.template import ChatTemplate
from gateway.errors import InvalidRequest
from gateway.request import THINK_TAGS
from tests.chat.families import TOOLS

HELLO = {"role": "user", "content": "Hi"}
SYSTEM, DEVELOPER = {"role": "system", "content": "A"}, {"role": "developer", "content": "B"}
TURN = "<{{ m.role }}>{{ m.content }}</>"
EFFORT = "{{ reasoning_effort }} {{ enable_thinking }} {{ mood }}"


def each_message(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def each_call(body):
    return each_message("{% for c in m.tool_calls %}" + body + "{% endfor %}") + "."


def prepared(source, messages, defaults=None, **fields):
    chat = ChatFormat(ChatTemplate({"default": source}, {}), {}, None, THINK_TAGS, defaults or {})
    return chat.prepare(ChatParams(messages=messages, **fields).to_chat_request())


def after_call(arguments, call_id="call_1"):
    call = {"id": call_id, "function": {"name": "f", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": call_id, "content": "Done"}
    return [HELLO, {"role": "assistant", "tool_calls": [call]}, result]


AS_JSON = "{{ c.function.arguments | tojson }}"
AS_PAIRS = "{% for k, v in c.function.arguments | items %}{{ k }}={{ v }}{% endfor %}"


@pytest.mark.parametrize(
    ("body", "arguments", "expected"),
    [
        (AS_JSON, '{"a":12345678901234567890123}', '{"a": 12345678901234567890123}'),
        (AS_JSON, "null", "{}"),
        (AS_JSON, " ", "{}"),
        (AS_JSON, '{"a', r'"{\"a"'),
        (AS_PAIRS, '{"a": "b"}', "a=b"),
        (AS_PAIRS, '{"a', ""),
        (AS_PAIRS, r'{"a": "\ud800"}', ""),
        ("{{ c.function.arguments }}", '{"a": true}', '{"a": true}'),
        ("{{ '>' + c.function.arguments }}", {"a": None}, '>{"a":null}'),
        ("{{ '>' + c.function.arguments }}", "null", ">{}"),
    ],
)
def test_past_arguments_come_in_the_form_that_the_template_takes(body, arguments, expected):
    assert prepared(each_call(body), after_call(arguments)).prompt == expected + "."


def test_a_call_id_is_shortened_only_for_a_template_that_refuses_it():
    messages = after_call("{}", "functions.f:0")
    assert prepared(each_call("{{ c.id }}"), messages).prompt == "functions.f:0."
    strict = "{{ c.id if c.id | length == 9 else raise_exception('nine') }}"
    assert len(prepared(each_call(strict), messages).prompt) == len("123456789.")


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("m.role in ['system', 'developer', 'user']", "<system>A</><developer>B</>"),
        ("true", "<system>A</><system>B</>"),
        ("m.role != 'developer'", "<system>A</><system>B</>"),
        ("loop.first or m.role == 'user'", "<system>A\n\nB</>"),
        ("loop.first or m.role == 'user' or raise_exception('first')", "<system>A\n\nB</>"),
    ],
)
def test_no_leading_instruction_is_lost(condition, expected):
    source = each_message("{% if " + condition + " %}" + TURN + "{% endif %}")
    assert prepared(source, [SYSTEM, DEVELOPER, HELLO]).prompt == expected + "<user>Hi</>"


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_past_reasoning_reaches_the_template_under_both_names(name):
    source = each_message("{{ m.reasoning }}{{ m.reasoning_content }}")
    assert prepared(source, [HELLO, {"role": "assistant", name: "Hm"}]).prompt == "HmHm"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, " False calm"),
        ({"reasoning_effort": "low"}, "low True calm"),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"mood": "glad"}}, "low True glad"),
        (
            {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": 1}},
            "none 1 calm",
        ),
    ],
)
def test_a_request_overrides_the_servers_template_variables(fields, expected):
    defaults = {"enable_thinking": False, "mood": "calm"}
    assert prepared(EFFORT, [HELLO], defaults, **fields).prompt == expected


def test_an_effort_of_none_closes_a_tag_that_the_template_always_opens():
    chat = prepared("<think>", [HELLO], reasoning_effort="none")
    assert (chat.prompt, chat.thinking) == ("<think>\n</think>\n\n", None)


def test_documents_are_used_or_refused():
    documents = [{"title": "Ferries", "text": "At six."}]
    source = "{% for d in documents %}{{ d.text }}{% endfor %}"
    assert prepared(source, [HELLO], documents=documents).prompt == "At six."
    with pytest.raises(InvalidRequest, match="ignores documents"):
        prepared(each_message(TURN), [HELLO], documents=documents)


def test_a_template_that_fails_without_tools_is_served_with_them():
    source = "{% for t in tools %}{{ t.function.name }} {% endfor %}"
    assert prepared(source, [HELLO], tools=TOOLS, tool_choice="required").prompt == "weather time "


@pytest.mark.parametrize(
    ("start", "thinking"),
    [("It is ", None), ("<think>Hm", "open"), ("<think>Hm</think>So", None), ("", "may_open")],
)
def test_the_final_message_can_be_continued(start, thinking):
    source = each_message("<{{ m.role }}>{{ m.content | trim }}</>")
    messages = [HELLO, {"role": "assistant", "content": start}]
    chat = prepared(source, messages, continue_final_message=True)
    assert (chat.prompt, chat.thinking) == (f"<user>Hi</><assistant>{start}", thinking)


@pytest.mark.parametrize(
    ("source", "fields", "cause"),
    [("Hi", {}, "leaves out"), (each_message(TURN), {"guided_regex": "a"}, "guided_regex")],
)
def test_a_message_that_cannot_be_continued_is_refused(source, fields, cause):
    with pytest.raises(InvalidRequest, match=cause):
        prepared(source, [HELLO], continue_final_message=True, **fields)
