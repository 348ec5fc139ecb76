"""The form in which a conversation reaches templates that each expect another."""

import pytest

from gateway.api.openai.chat_params import ChatParams
from gateway.chat.prompt.format import ChatFormat
from gateway.chat.prompt.sandbox import JINJA
from gateway.chat.prompt.template import ChatTemplate
from gateway.errors import InvalidRequest
from gateway.request import THINK_TAGS
from tests.chat.families import TOOLS
from tests.chat.quirks import chat_with

HELLO, MORE = {"role": "user", "content": "Hi"}, {"role": "user", "content": "More"}
SYSTEM, DEVELOPER = {"role": "system", "content": "A"}, {"role": "developer", "content": "B"}
REPLY = {"role": "assistant", "content": "Yes"}
TURN = "<{{ m.role }}>{{ m.content }}</>"


def each_message(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def prepared(source, messages=(HELLO,), defaults=None, **fields):
    template = ChatTemplate({"default": source}, defaults or {})
    chat = ChatFormat(
        template=template, reasoning_tags=THINK_TAGS, default_template_kwargs=defaults or {}
    )
    return chat.prepare(ChatParams(messages=list(messages), **fields).to_chat_request())


def shown(quirks, *messages):
    """The prompt of a template with these quirks, without line breaks or its ends of turn."""
    prompt = chat_with(*quirks).prompt(ChatParams(messages=list(messages)).to_chat_request())
    return prompt.replace("\n\n", "+").replace("\n", "").replace("</turn>", "")


def calls(*ids, arguments="{}", **fields):
    listed = [{"id": id, "function": {"name": "f", "arguments": arguments}} for id in ids]
    return {"role": "assistant", "tool_calls": listed} | fields


def result(call_id, content="Done", **fields):
    return {"role": "tool", "tool_call_id": call_id, "content": content} | fields


LOOP = [HELLO, calls("a", reasoning="Hm", content="Wait"), result("a")]
START = "<user>Hi<assistant>"
NOTE = "[End of the result. A system message follows.]A"


@pytest.mark.parametrize(
    ("quirks", "messages", "expected"),
    [
        ([], LOOP, START + "<think>Hm</think>Wait<call>f{}<result>Done"),
        (["thought as part"], LOOP, START + "<think>Hm</think>Wait<call>f{}<result>Done"),
        (["no thoughts"], LOOP, START + "<think>Hm</think>+Wait<call>f{}<result>Done"),
        (["no thoughts"], [*LOOP, MORE], START + "Wait<call>f{}<result>Done<user>More"),
        (["text or calls"], LOOP, START + "Wait<assistant><think>Hm</think><call>f{}<result>Done"),
        (
            ["text or thought", "an answer ends thinking"],
            LOOP,
            START + "<think>Hm+Wait</think>+<call>f{}<result>Done",
        ),
        (
            ["text or calls", "one turn for replies"],
            [*LOOP, REPLY, MORE],
            START + "<call>f{}<result>Done<assistant>Wait+Yes<user>More",
        ),
        (["id for name"], [HELLO, calls("a"), result("a")], START + "<call>functions.f:0{}"),
        (["no results"], LOOP, START + "<think>Hm</think>+Wait<call>f{}<user>Result of f:Done"),
        (
            ["no calls"],
            [HELLO, calls("a"), result("a")],
            START + '<tool_call>{"name": "f", "arguments": {}, "id": "a"}</tool_call><result>Done',
        ),
        (
            ["one call"],
            [HELLO, calls("a", "b"), result("b", "B"), result("a", "A")],
            START + "<call>f{}<result>A<assistant><call>f{}<result>B",
        ),
        ([], [SYSTEM, DEVELOPER, HELLO], "<system>A<system>B<user>Hi"),
        (["one system"], [SYSTEM, DEVELOPER, HELLO], "<system>A+B<user>Hi"),
        (["no system", "alternates"], [SYSTEM, DEVELOPER, HELLO], "<user>A+B+Hi"),
        ([], [*LOOP, SYSTEM], START + "<think>Hm</think>Wait<call>f{}<result>Done<system>A"),
        (
            ["one system"],
            [*LOOP, SYSTEM],
            START + "<think>Hm</think>Wait<call>f{}<result>Done+" + NOTE,
        ),
        (["one system"], [HELLO, REPLY, SYSTEM, MORE], START + "Yes<user>A<user>More"),
        (["system only before a question"], [SYSTEM, HELLO], "<system>A<user>Hi"),
        (["system only before a question"], [SYSTEM, *LOOP], "<user>A<user>Hi"),
        (["user first"], [REPLY, HELLO], "<user>[No message.]<assistant>Yes<user>Hi"),
        (["no empty reply"], [HELLO, {"role": "assistant"}, MORE], "<user>Hi<user>More"),
        (["only the last message"], [HELLO, REPLY, MORE], "<user>user: Hi+assistant: Yes+user: M"),
    ],
)
def test_a_conversation_changes_only_as_far_as_the_template_needs(quirks, messages, expected):
    assert shown(quirks, *messages).startswith(expected)


@pytest.mark.parametrize(
    ("messages", "results"),
    [
        ([calls("a", "b"), result("b", "B"), SYSTEM, result("a", "A")], "A|B<system>A"),
        ([calls("a", "b"), result("b", "B")], "[This call has no result.]|B"),
        ([calls("a", "a"), result("a", "A"), result("a", "B")], "A|B"),
        ([calls(None, None), result(None, "A"), result("x", "B")], "A|B"),
        ([calls("a", "b"), result(None, "A"), result(None, "B", name="f")], "A|B"),
        ([calls("a"), result("a", "A"), result("a", "B")], "A<user>Result of f:B"),
        ([calls("a"), result(None, "B", name="g"), result("a", "A")], "A<user>Result of g:B"),
    ],
)
def test_a_result_finds_its_call_or_is_shown_as_text(messages, results):
    after_calls = shown([], HELLO, *messages).partition("<result>")[2]
    assert after_calls.replace("<result>", "|") == results + "<assistant>"


@pytest.mark.parametrize(
    ("quirks", "arguments", "expected"),
    [
        ([], '{"a":12345678901234567890123}', '{"a": 12345678901234567890123}'),
        ([], '{"a":[9876543210.987654321,0.10]}', '{"a": [9876543210.987654321, 0.1]}'),
        *(([], empty, "{}") for empty in ("null", " ", "[]", [])),
        ([], '{"a', r'{"arguments": "{\"a"}'),
        ([], [1], '{"arguments": "[1]"}'),
        ([], r'{"a": "\ud800"}', r'{"arguments": "{\"a\": \"\\ud800\"}"}'),
        (["string values"], '{"a": 1e999, "b": [true]}', "a=1E+999b=[true]"),
        (["joins arguments"], {"a": None}, ' {"a":null}'),
        (["joins arguments"], '{"a', ' {"a'),
    ],
)
def test_past_arguments_come_in_the_form_that_the_template_takes(quirks, arguments, expected):
    prompt = shown(quirks, HELLO, calls("a", arguments=arguments), result("a"))
    assert prompt.partition("<call>f")[2].partition("<result>")[0] == expected


def test_arguments_that_a_template_would_print_as_python_does_are_json():
    call = "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments }}{% endfor %}"
    messages = [HELLO, calls("a", arguments='{"a": true}'), result("a")]
    assert 'f{"a": true}' in prepared(each_message(TURN + call), messages).prompt


def test_past_calls_are_written_as_the_template_asks_if_it_writes_none():
    source = "Call in <tool_call>." + each_message("{{ m.content }}|")
    messages = [HELLO, calls("a", arguments='{"a": 1}'), result("a")]
    call = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
    assert prepared(source, messages).prompt.endswith(f"Hi|{call}|Done|")


def test_a_developers_message_is_a_system_message_unless_the_template_names_that_role():
    source = each_message(TURN)
    assert prepared(source, [DEVELOPER, HELLO]).prompt.startswith("<system>B")
    assert prepared("{{ '' if 'developer' }}" + source, [DEVELOPER]).prompt == "<developer>B</>"


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("read", ["reasoning", "reasoning_content", "thinking"])
def test_earlier_reasoning_is_the_templates_to_keep(name, read):
    source = each_message(TURN + "{{ m." + read + " }}")
    assert "Yes</>Hm" in prepared(source, [HELLO, REPLY | {name: "Hm"}, MORE]).prompt


@pytest.mark.parametrize(
    ("content", "expected"),
    [("Use </think>.", "Use </think>."), ("<think>Hm</think>Use </think>.", "Use </think>.")],
)
def test_a_template_strips_reasoning_from_an_answer_but_not_a_mention_of_its_tag(content, expected):
    prompt = shown(["strips thinking"], HELLO, REPLY | {"content": content}, MORE)
    assert prompt.replace("\udfff", "") == f"{START}{expected}<user>More<assistant>"


def test_a_dropped_message_is_noticed_even_if_another_has_its_words():
    system = {"role": "system", "content": "Hi"}
    assert shown(["system only before a question"], system, *LOOP).count("Hi") == 2


def test_a_template_that_edits_a_message_is_not_taken_to_drop_it():
    source = each_message("<{{ m.role }}>{{ m.content | replace('ul', '') }}")
    assert prepared(source, [SYSTEM | {"content": "Rule"}, HELLO]).prompt == "<system>Re<user>Hi"


def test_a_conversation_is_refused_if_no_form_of_it_is_shown():
    with pytest.raises(InvalidRequest, match="would leave a message out"):
        prepared("{{ messages[0].content[:3] }}", [HELLO, REPLY, MORE])


def test_documents_are_used_or_refused():
    documents = [{"title": "Ferries", "text": "At six."}]
    source = "{% for d in documents or [] %}{{ d.text }}{% endfor %}" + each_message(TURN)
    assert prepared(source, documents=documents).prompt.startswith("At six.")
    with pytest.raises(InvalidRequest, match="ignores documents"):
        prepared(each_message(TURN), documents=documents)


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
    ("last", "fields", "cause"),
    [(calls("a", content="So"), {}, "tool calls"), (REPLY, {"guided_regex": "a"}, "guided_regex")],
)
def test_a_message_that_cannot_be_continued_is_refused(last, fields, cause):
    with pytest.raises(InvalidRequest, match=cause):
        prepared(each_message(TURN), [HELLO, last], continue_final_message=True, **fields)


def test_a_template_may_change_a_list_but_not_for_the_next_request():
    defaults = {"seen": []}
    source = "{{ seen.append(1) or seen }}" + each_message(TURN)
    assert prepared(source, defaults=defaults).prompt.startswith("[1]<")
    assert defaults == {"seen": []}


@pytest.mark.parametrize("fields", [{"tools": TOOLS}, {"reasoning_effort": "none"}])
def test_a_conversation_is_rendered_once(fields, monkeypatch):
    rendered = []
    monkeypatch.setitem(JINJA.globals, "note", rendered.append)
    turn = "{{ note(m.content) or m.content | tojson }}{{ m.tool_calls | default('') | tojson }}"
    source = "{{ tools }}<think></think>" + each_message(turn)
    chat = ChatFormat(template=ChatTemplate({"default": source}, {}), template_tags=THINK_TAGS)
    messages = [HELLO, calls("a"), result("a", 'Two\n"lines"')]
    chat.prompt(ChatParams(messages=messages, **fields).to_chat_request())
    assert rendered.count("Hi") == 1
