"""Each family's tool calls, from text to parts."""

import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.chat.families import TOOL_PARSERS
from gateway.chat.reply.parts import CallArguments, CallStart, MalformedCall, Text, ToolCall
from gateway.chat.reply.tool_parser import ToolCallParser
from gateway.chat.tool_use import ToolUse
from tests.chat.families import SYNTAX, as_json, written
from tests.support.properties import examples

TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
TYPES |= {dict: "object", type(None): "null"}


def parts_of(family, pieces, schema=None, ending="complete", **options):
    parser = ToolCallParser(ToolUse(TOOL_PARSERS[family], {"f": schema or {}, "g": {}}), **options)
    return [part for piece in pieces for part in parser.feed(piece)] + parser.flush(ending)


def read(*arguments, **options):
    """As (text, calls), with streamed arguments joined."""
    text, calls = "", []
    for part in parts_of(*arguments, **options):
        match part:
            case Text():
                text += part.text
            case ToolCall():
                calls.append((part.name, part.arguments))
            case CallStart():
                calls.append((part.name, ""))
            case CallArguments():
                calls[-1] = (calls[-1][0], calls[-1][1] + part.text)
    return text, calls


AWKWARD = ["a", " ", "\n", '"', "'", "\\", "é🦜", "{", "]", ")", ",", "<", "7", "null", "\x07"]
AWKWARD += ["</tool_call>", "<tool_call|>", "</parameter>x", "</arg_value>x", "[TOOL_CALLS]"]
strings = st.lists(st.sampled_from(AWKWARD), max_size=5).map("".join)
keys = st.sampled_from(["a", "name", "long_key"])
values = st.recursive(
    strings
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.booleans()
    | st.none(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=2),
    max_leaves=4,
)


def test_every_parser_is_tested():
    assert SYNTAX.keys() == TOOL_PARSERS.keys()


@pytest.mark.slow
@pytest.mark.parametrize("family", SYNTAX)
@examples(100)
@given(arguments=st.dictionaries(keys, values, max_size=3))
def test_calls_are_read_back_in_any_split_and_whether_or_not_they_are_streamed(family, arguments):
    schema = {"properties": {key: {"type": TYPES[type(v)]} for key, v in arguments.items()}}
    text = "So.\n" + written(family, [("f", arguments), ("g", {})])
    expected = ("So.", [("f", as_json(arguments)), ("g", "{}")])
    for pieces in ([text], text):
        assert read(family, pieces, schema) == expected
        assert read(family, pieces, schema, streams_arguments=True) == expected


@pytest.mark.slow
@pytest.mark.parametrize("family", SYNTAX)
@examples(150)
@given(data=st.data())
def test_no_split_changes_how_broken_calls_are_read_and_no_text_is_lost(family, data):
    whole = written(family, [("f", {"a": "b\n", "n": [1]}), ("g", {})])
    places = st.integers(0, len(whole))
    cuts = st.builds(lambda start, end: whole[start:end], st.just(0) | places, places)
    text = "".join(data.draw(st.lists(cuts | st.sampled_from(AWKWARD), max_size=4)))
    ending = data.draw(st.sampled_from(["complete", "stopped", "cut_short"]))
    content, calls = read(family, [text], ending=ending)
    assert read(family, text, ending=ending) == (content, calls)
    assert calls or content == text
    assert all(isinstance(json.loads(arguments), dict) for _, arguments in calls)


@pytest.mark.parametrize("ending", ["stopped", "cut_short"])
@pytest.mark.parametrize("family", SYNTAX)
def test_a_call_is_never_returned_with_only_some_of_its_arguments(family, ending):
    text = written(family, [("f", {"a": "x", "b": "y"})])
    for size in range(len(text)):
        assert read(family, [text[:size]], ending=ending)[1] in (
            [],
            [("f", '{"a": "x", "b": "y"}')],
        )


F, G = '{"name": "f", "arguments": {"a": 1}}', '{"name": "g"}'
BOTH = [("f", '{"a": 1}'), ("g", "{}")]


@pytest.mark.parametrize(
    ("family", "text", "content", "calls"),
    [
        ("hermes", f"<tool_call>{F}\n<tool_call>{G}</tool_call>", "", BOTH),
        ("hermes", f"<tool_call>{F}\n{G}</tool_call>", "", BOTH),
        ("hermes", f"<tool_call>[{F}, {G}]</tool_call>", "", BOTH),
        ("hermes", f'<tool_call>{F}{{"name": "h"}}{G}', "", [BOTH[0], ("h", "{}"), BOTH[1]]),
        ("llama3_json", f'{F}{{"name": "h"}}{G}', '{"name": "h"}', BOTH),
        ("hermes", f'<tool_call>{{"a<tool_call>{G}</tool_call>', '<tool_call>{"a', BOTH[1:]),
        ("hermes", '<tool_call>{"arguments": "{\\"a\\":1}", "name": "f"}', "", BOTH[:1]),
        ("hermes", '<tool_call>{"name": "g", "arguments": null}', "", BOTH[1:]),
        ("llama3_json", f"{F}\n{G} Done", " Done", BOTH),
        ("mistral", '[TOOL_CALLS]f[CALL_ID]abc[ARGS]{"a":1}[TOOL_CALLS]g[ARGS]{}', "", BOTH),
        ("llama4_pythonic", "[f(a = 1,), g()]", "", BOTH),
        ("llama4_pythonic", r"[f(a='\1011\12')]", "", [("f", r'{"a": "A1\n"}')]),
        (
            "mistral",
            '[TOOL_CALLS]f[ARGS]{"a":"x}[TOOL_CALLS]g[ARGS]{}[TOOL_CALLS]g[ARGS]{}',
            '[TOOL_CALLS]f[ARGS]{"a":"x}',
            BOTH[1:] * 2,
        ),
        ("llama4_pythonic", "[f](link) and [g(1)]", "[f](link) and [g(1)]", []),
        ("llama4_pythonic", r'[f(a=(.5, """\d""x"""))]', "", [("f", r'{"a": [0.5, "\\d\"\"x"]}')]),
        ("qwen3_xml", "<function=f><parameter=a>1</parameter></function><function=g>", "", BOTH),
        ("glm", "<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value><tool_call>g", "", BOTH),
        ("glm", "<tool_call>g is a tag", "<tool_call>g is a tag", []),
        ("gemma4", "<|tool_call>call:f{a: 1}<|tool_call>call:g{}", "", BOTH),
        (
            "deepseek_v31",
            '<｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{"a": 1}\n```',
            "",
            BOTH[:1],
        ),
        (
            "deepseek_v32",
            '<｜DSML｜tool_calls><｜DSML｜invoke name="g"></｜DSML｜invoke>',
            "",
            BOTH[1:],
        ),
    ],
)
def test_every_whole_call_counts_however_it_is_framed(family, text, content, calls):
    assert read(family, [text]) == read(family, text) == (content, calls)


@pytest.mark.parametrize("value", ["NaN", r'"\ud800"', r'"\q"', "01", "[1,]", "[" * 99 + "]" * 99])
def test_arguments_that_are_not_json_come_back_as_text(value):
    text = f'<tool_call>{{"name": "f", "arguments": {{"a": {value}}}}}</tool_call>'
    assert read("hermes", [text]) == (text, [])


@pytest.mark.parametrize("family", SYNTAX)
def test_a_number_keeps_its_digits(family):
    digits = "9876543210.98765432100"
    text = written(family, [("f", {"a": 1.5})]).replace("1.5", digits)
    assert read(family, [text])[1] == [("f", f'{{"a": {digits}}}')]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", '"007"'),
        ({"type": "string"}, "null", '"null"'),
        ({"type": "integer"}, " 7 ", "7"),
        ({"type": "integer"}, "00731", '"00731"'),
        ({"type": ["string", "integer"]}, "00731", '"00731"'),
        ({"type": ["string", "integer"]}, "1_000", '"1_000"'),
        ({"type": "integer"}, "seven", '"seven"'),
        ({"type": "boolean"}, "True", "true"),
        ({"type": "array"}, "['a', None]", '["a", null]'),
        ({"type": ["string", "null"]}, "None", "null"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", '"7"'),
        ({"enum": ["1", "2"]}, "1", '"1"'),
        ({"$ref": "#/properties/other"}, "7", '"7"'),
        ({"anyOf": [{"$ref": "#/properties/a"}, {"const": "7"}]}, "7", '"7"'),
        ({"$ref": "#/nowhere"}, "7", "7"),
        ({}, "007", '"007"'),
        ({}, "+4912", '"+4912"'),
        ({}, "(1)", '"(1)"'),
        ({}, "[1, True]", "[1, true]"),
        ({}, '"quoted"', r'"\"quoted\""'),
    ],
)
def test_a_raw_value_is_typed_by_the_tools_schema(schema, text, value):
    parameters = {"properties": {"a": schema, "other": {"type": "string"}}}
    for family in ("qwen3_xml", "glm"):
        call = written(family, [("f", {"a": text})])
        assert read(family, [call], parameters)[1] == [("f", f'{{"a": {value}}}')]


TAGGED = [
    ("qwen3_xml", "\n</parameter>"),
    ("glm", "</arg_value>"),
    ("deepseek_v32", "</｜DSML｜parameter>"),
]
A_AND_B = {"properties": {"a": {"type": "string"}, "b": {"type": "string"}}}


@pytest.mark.parametrize(("family", "end"), TAGGED)
def test_a_missing_end_tag_is_supplied_where_that_has_one_reading(family, end):
    before, between, after = written(family, [("f", {"a": "x", "b": "y"})]).split(end)
    for text in (before + between + end + after, before + end + between + after):
        assert read(family, text, A_AND_B) == ("", [("f", '{"a": "x", "b": "y"}')])


@pytest.mark.parametrize(("family", "end"), TAGGED)
def test_a_value_with_no_end_tag_swallows_no_later_argument_or_call(family, end):
    whole = written(family, [("f", {"b": "y"})])
    unknown_key = written(family, [("f", {"a": "x", "c": "y"})]).replace(end, "", 1)
    assert read(family, unknown_key, A_AND_B) == (unknown_key, [])
    cut = written(family, [("f", {"a": "x"})]).replace(end, "")
    for following in (whole, written(family, [("g", {})]) + whole):
        assert read(family, cut + following, A_AND_B)[1][-1:] == [("f", '{"b": "y"}')]
        assert '"a"' not in str(read(family, cut + following, A_AND_B)[1])


@pytest.mark.parametrize(("family", "end"), TAGGED)
def test_a_value_may_quote_a_whole_call(family, end):
    quoting = "Write " + written(family, [("f", {"b": "y"})]) + " so."
    text = written(family, [("f", {"a": quoting})])
    assert read(family, text, A_AND_B) == ("", [("f", as_json({"a": quoting}))])


@pytest.mark.parametrize("family", SYNTAX)
@pytest.mark.parametrize("odd", ["dc:title", "a.b c", "filter[id]", "x=(y)"])
def test_a_listed_name_or_key_may_have_any_punctuation(family, odd):
    tool_use = ToolUse(TOOL_PARSERS[family], {odd: {"properties": {odd: {"type": "string"}}}})
    parser = ToolCallParser(tool_use)
    [call] = parser.feed(written(family, [(odd, {odd: "v"})])) + parser.flush("complete")
    assert (call.name, json.loads(call.arguments)) == (odd, {odd: "v"})


@pytest.mark.parametrize("family", SYNTAX)
def test_arguments_inside_one_more_object_are_taken_out_unless_the_tool_has_that_field(family):
    text = written(family, [("f", {"arguments": {"a": "x"}})])
    assert read(family, [text], A_AND_B)[1] == [("f", '{"a": "x"}')]
    own = {"properties": {"arguments": {"type": "object"}}}
    assert read(family, [text], own)[1] == [("f", '{"arguments": {"a": "x"}}')]


DSML = "<｜DSML｜"


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("gemma4", "<|tool_call>:f{a:1}<tool_call|><|tool_call>g{}"),
        ("qwen3_xml", '<tool_call><function=f>{"a": 1}</function></tool_call><function=g/>'),
        ("hermes", '<tool_call>{"type": "function", "function": ' + F + "}" + G),
        (
            "deepseek_v32",
            f'{DSML}toolcalls>{DSML} invoke name="f">{DSML} parameter name="a" string="true">1'
            f'</｜DSML｜ parameter></｜DSML｜ invoke>{DSML}invoke name="g"/></｜DSML｜ calls>',
        ),
    ],
)
def test_a_slip_with_one_sensible_reading_is_read_so(family, text):
    assert read(family, text, {"properties": {"a": {"type": "integer"}}}) == ("", BOTH)


@pytest.mark.parametrize("family", SYNTAX)
def test_a_marked_call_to_an_unknown_tool_is_a_call_unless_the_client_withheld_it(family):
    text = written(family, [("h", {"a": "x"})])
    assert read(family, text) == ("", [("h", '{"a": "x"}')])
    parser = ToolCallParser(ToolUse(TOOL_PARSERS[family], {"f": {}}, withheld=["h"]))
    assert "".join(part.text for part in parser.feed(text) + parser.flush("complete")) == text


BAD = '<tool_call>{"name": "f", "arguments": {"a": 1,, "b": 2}}'


@pytest.mark.parametrize(
    ("text", "ending", "broken"),
    [
        (f"So {BAD}</tool_call> Done", "complete", f" {BAD}</tool_call> "),
        (f"{BAD}</tool_call> Do", "cut_short", f"{BAD}</tool_call> "),
        (f"{BAD}<tool_call>{G}", "complete", BAD),
        (BAD, "complete", BAD),
        ('<tool_call>{"name": "f" {', "complete", '<tool_call>{"name": "f" {'),
        *((BAD[:size], end, None) for size in (40, 99) for end in ("stopped", "cut_short")),
        (f"{BAD}, {G}</tool_call>", "complete", None),
        (BAD.replace('"f"', '"h"'), "complete", None),
    ],
)
def test_a_broken_call_is_offered_for_repair_only_if_it_ended_and_hides_no_other(
    text, ending, broken
):
    for pieces in ([text], text):
        parts = parts_of("hermes", pieces, ending=ending)
        assert [p.text for p in parts if isinstance(p, MalformedCall)] == [broken] * bool(broken)


def test_a_calls_id_is_never_the_models_own():
    calls = parts_of("kimi_k2", [written("kimi_k2", [("f", {})] * 2)])
    assert len({"functions.f:0", *(call.id for call in calls)}) == 3


@pytest.mark.parametrize("family", SYNTAX)
def test_a_long_argument_is_streamed_before_it_ends(family):
    text = written(family, [("f", {"a": "line " * 99 + "END"})]).partition("END")[0]
    tool_use = ToolUse(TOOL_PARSERS[family], {"f": {"properties": {"a": {"type": "string"}}}})
    start, arguments = ToolCallParser(tool_use, streams_arguments=True).feed(text)
    assert (start.name, arguments.text) == ("f", '{"a": "' + "line " * 99)


def function_calls_to_read(tool_format, text):
    """A measure of work that, unlike time, is the same in every run."""
    calls, parser = 0, ToolCallParser(ToolUse(tool_format, {"f": {}}))

    def count(*_):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        for start in range(0, len(text), 4):
            parser.feed(text[start : start + 4])
        parser.flush("complete")
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.slow
@pytest.mark.parametrize("family", SYNTAX)
def test_no_text_is_parsed_again_and_again(family):
    closer = "".join(TOOL_PARSERS[family].closers)
    for text_of in (
        lambda n: written(family, [("f", {"a": "b"})] * n),
        lambda n: written(family, [("f", {"a": f"{closer} x" * n})]),
        lambda n: written(family, [("f", {"a": "END"})]).partition("END")[0] * n,
    ):
        small, large = (function_calls_to_read(TOOL_PARSERS[family], text_of(n)) for n in (20, 200))
        assert large < 12 * small
