"""How a conversation reaches templates that each expect it in another form."""

import pytest

from gateway.api.openai.chat_params import ChatParams
from gateway.chat.prompt.format import ChatFormat
from gateway.chat.prompt.template import JINJA, ChatTemplate
from gateway.errors import InvalidRequest
from gateway.request import THINK_TAGS
from tests.chat.families import TOOLS

HELLO = {"role": "user", "content": "Hi"}
SYSTEM, DEVELOPER = {"role": "system", "content": "A"}, {"role": "developer", "content": "B"}
TURN = "<{{ m.role }}>{{ m.content }}</>"
CONTENTS = "{{ messages | map(attribute='content') | join }}|"
EFFORT = "{{ reasoning_effort }} {{ enable_thinking }} {{ mood }}"


def each_message(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def each_call(body):
    return each_message("{% for c in m.tool_calls %}" + body + "{% endfor %}") + "."


def prepared(source, messages, defaults=None, **fields):
    template = ChatTemplate({"default": source}, {})
    chat = ChatFormat(
        template=template, reasoning_tags=THINK_TAGS, default_template_kwargs=defaults or {}
    )
    return chat.prepare(ChatParams(messages=messages, **fields).to_chat_request())


def written(source, messages=(HELLO,), defaults=None, **fields):
    """What `source` writes, in a template that has written each message's text first."""
    prompt = prepared(CONTENTS + source, list(messages), defaults, **fields).prompt
    return prompt.partition("|")[2]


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
        (AS_JSON, '{"a":[9876543210.987654321,0.10]}', '{"a": [9876543210.987654321, 0.1]}'),
        (AS_PAIRS, '{"a": 1e999}', "a=1E+999"),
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
    assert written(each_call(body), after_call(arguments)) == expected + "."


def test_past_calls_go_in_the_content_if_the_template_asks_for_tags_and_writes_none():
    source = "Call in <tool_call>." + each_message("{{ m.content }}|")
    call = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
    assert prepared(source, after_call('{"a": 1}')).prompt.endswith(f"Hi|{call}|Done|")


def test_a_call_id_is_shortened_only_for_a_template_that_refuses_it():
    messages = after_call("{}", "functions.f:0")
    assert written(each_call("{{ c.id }}"), messages) == "functions.f:0."
    strict = "{{ c.id if c.id | length == 9 else raise_exception('nine') }}"
    assert len(written(each_call(strict), messages)) == len("123456789.")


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
def test_past_reasoning_reaches_the_template_under_each_name(name):
    source = each_message("{{ m.reasoning }}{{ m.reasoning_content }}{{ m.thinking }}")
    assert written(source, [HELLO, {"role": "assistant", name: "Hm"}]) == "HmHmHm"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, " False calm"),
        ({"reasoning_effort": "low"}, "low True calm"),
        ({"reasoning": {"effort": "low"}}, "low True calm"),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"mood": "glad"}}, "low True glad"),
        (
            {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": 1}},
            "none 1 calm",
        ),
    ],
)
def test_a_request_overrides_the_servers_template_variables(fields, expected):
    defaults = {"enable_thinking": False, "mood": "calm"}
    assert written(EFFORT, [HELLO], defaults, **fields) == expected


def test_an_effort_of_none_closes_a_tag_that_the_template_always_opens():
    chat = prepared(CONTENTS + "<think>", [HELLO], reasoning_effort="none")
    assert (chat.prompt, chat.thinking) == ("Hi|<think>\n</think>\n\n", None)


def test_documents_are_used_or_refused():
    documents = [{"title": "Ferries", "text": "At six."}]
    source = "{% for d in documents %}{{ d.text }}{% endfor %}"
    assert written(source, documents=documents) == "At six."
    with pytest.raises(InvalidRequest, match="ignores documents"):
        prepared(each_message(TURN), [HELLO], documents=documents)


def test_a_template_that_fails_without_tools_is_served_with_them():
    source = "{% for t in tools %}{{ t.function.name }} {% endfor %}"
    assert written(source, tools=TOOLS, tool_choice="required") == "weather time "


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
    [
        ("{{ messages[0].content }}", {}, "leaves out"),
        (each_message(TURN), {"guided_regex": "a"}, "guided_regex"),
    ],
)
def test_a_message_that_cannot_be_continued_is_refused(source, fields, cause):
    with pytest.raises(InvalidRequest, match=cause):
        prepared(
            source,
            [HELLO, {"role": "assistant", "content": "So"}],
            continue_final_message=True,
            **fields,
        )


USER_TWO, REPLY = {"role": "user", "content": "More"}, {"role": "assistant", "content": "Yes"}
RULE = {"role": "system", "content": "Rule"}


@pytest.mark.parametrize(
    ("condition", "messages", "expected"),
    [
        ("m.role != 'system'", [RULE, HELLO], "<user>Rule\n\nHi</>"),
        (
            "m.role != 'system' or loop.first",
            [SYSTEM, HELLO, REPLY, RULE, USER_TWO],
            "<system>A</><user>Hi</><assistant>Yes</><user>Rule\n\nMore</>",
        ),
        ("m.role != 'system' or loop.first", [HELLO, RULE], "<user>Hi\n\nRule</>"),
        (
            "m.role != 'system' or messages[-1].role == 'user'",
            [RULE, HELLO, REPLY],
            "<user>Rule\n\nHi</><assistant>Yes</>",
        ),
        ("m.role != 'tool'", after_call("{}"), "<user>Hi</><assistant></><user>Done</>"),
        # The dropped text is also part of a message that is kept.
        ("m.role != 'system'", [{"role": "system", "content": "Hi"}, HELLO], "<user>Hi\n\nHi</>"),
    ],
)
def test_a_message_that_would_be_dropped_becomes_the_users(condition, messages, expected):
    source = each_message("{% if " + condition + " %}" + TURN + "{% endif %}")
    assert prepared(source, messages).prompt == expected


def test_a_dropped_message_is_noticed_even_if_a_reply_quotes_it():
    source = each_message("{% if m.role != 'system' %}" + TURN + "{% endif %}")
    messages = [HELLO, {"role": "assistant", "content": "Is it A?"}, SYSTEM, HELLO]
    assert prepared(source, messages).prompt.endswith("<user>A\n\nHi</>")


def test_a_template_that_edits_a_message_is_not_taken_to_drop_it():
    source = each_message("<{{ m.role }}>{{ m.content | replace('ul', '') }}")
    assert prepared(source, [RULE, HELLO]).prompt == "<system>Re<user>Hi"


def test_a_conversation_is_refused_if_a_users_message_would_be_dropped():
    with pytest.raises(InvalidRequest, match="would leave out a user message"):
        prepared("{{ messages[-1].content }}", [HELLO, REPLY, USER_TWO])


@pytest.mark.parametrize(
    "calls",
    ["m.tool_calls[:1]", "m.tool_calls if m.tool_calls | length < 2 else raise_exception('')"],
)
def test_parallel_calls_become_turns_for_a_template_that_takes_one(calls):
    names = "{% for c in (" + calls + ") %}{{ c.function.name }}{% endfor %}"
    source = each_message(TURN + "{% if m.tool_calls %}" + names + "{% endif %}")
    turn = REPLY | {"tool_calls": [{"id": name, "function": {"name": name}} for name in "fg"]}
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in "gf"]
    assert prepared(source, [HELLO, turn, *results]).prompt == (
        "<user>Hi</><assistant>Yes</>f<tool>F</><assistant></>g<tool>G</>"
    )


@pytest.mark.parametrize(
    "fields", [{}, {"description": None, "parameters": None}, {"parameters": {}}]
)
def test_a_tool_needs_no_description_or_parameters(fields):
    tools = [{"type": "function", "function": {"name": "f"} | fields}]
    needs_both = (
        "{{ t.function.name + t.function.description }}{{ t.function.parameters.properties }}"
    )
    source = "{% for t in tools %}" + needs_both + "{% endfor %}"
    assert written(source, tools=tools, tool_choice="required") == "f{}"


def test_a_template_may_change_a_list_but_not_for_the_next_request():
    defaults = {"seen": []}
    assert written("{{ seen.append(1) or seen }}", defaults=defaults) == "[1]"
    assert defaults == {"seen": []}


@pytest.mark.parametrize("fields", [{"tools": TOOLS}, {"reasoning_effort": "none"}])
def test_a_conversation_is_rendered_once(fields, monkeypatch):
    rendered = []
    monkeypatch.setitem(JINJA.globals, "note", rendered.append)
    source = "{{ tools }}<think></think>" + each_message("{{ note(m.content) or m.content }}")
    chat = ChatFormat(template=ChatTemplate({"default": source}, {}), template_tags=THINK_TAGS)
    chat.prompt(ChatParams(messages=[{"role": "user", "content": "Ours"}], **fields).conversation())
    assert rendered.count("Ours") == 1
