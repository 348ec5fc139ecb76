"""From token ids to the parts of a chat reply, with no I/O."""

import re
from functools import cache
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.chat.reply.parser import ReplyParser
from gateway.chat.reply.parts import Reasoning, Text, ToolCall
from gateway.chat.reply.tool_parser import ToolCallParser
from gateway.chat.request import ChatRequest, Message
from gateway.config.settings import Settings
from gateway.stream import Rules, Stream, Tokenizer
from gateway.stream.detokenizer import Detokenizer
from gateway.stream.events import Marker
from tests.chat.families import ARGUMENTS, BOTH, CALLS, SPECIAL_TOKENS, TOOLS, agent_folder
from tests.support.gateway import shared_tokenizer
from tests.support.played_replica import model_of
from tests.support.properties import examples


@cache
def model_for(parser, special_tags=False, reasoning_parser="think"):
    tags = ("<think>", "</think>", *SPECIAL_TOKENS[parser]) if special_tags else ()
    settings = {"tool_parser": parser, "reasoning_parser": reasoning_parser}
    with patch.object(Tokenizer, "load", shared_tokenizer):
        return model_of(Settings(tokenizer=agent_folder(*tags), **settings))


def drawn_split(data, model, text):
    """The text in tokens of any size. Only special tokens stay whole."""
    special = "|".join(re.escape(piece.decode()) for piece in model.tokenizer.special_by_piece)
    split = []
    for position, part in enumerate(re.split(f"({special})", text)):
        while part:
            size = len(part) if position % 2 else data.draw(st.integers(1, 12))
            split, part = split + model.tokenizer.encode(part[:size]), part[size:]
    return split


def prepared(model, **fields):
    messages = [Message(role="user", content="Hi")]
    return model.chat.prepare(ChatRequest(messages=messages, tools=TOOLS, **fields))


def steps_of(model, chat, token_ids, stop=(), max_tokens=1000):
    rules = chat.extend_rules(Rules(max_new_tokens=max_tokens, stop=tuple(stop)))
    stream = Stream(model.tokenizer, [5], rules)
    for response in [*([i] for i in token_ids), []]:
        yield (step := stream.feed(response, final=not response))
        if step.ending:
            return


def reply(model, token_ids, parallel_tool_calls=True, streamed=True, template=None, **rules):
    """As (reasoning, text, calls, finish reason)."""
    chat = prepared(model, parallel_tool_calls=parallel_tool_calls, template_kwargs=template or {})
    parser = ReplyParser(chat.tool_use, streamed=streamed, tag_in_prompt=chat.closing_tag_in_prompt)
    steps = list(steps_of(model, chat, token_ids, **rules))
    parts = [part for step in steps for token in step.tokens for part in parser.feed(token)]
    parts += parser.flush(steps[-1].ending)
    assert all(part.text for part in parts if not isinstance(part, ToolCall))
    texts = ("".join(p.text for p in parts if isinstance(p, kind)) for kind in (Reasoning, Text))
    calls = [(part.name, part.arguments) for part in parts if isinstance(part, ToolCall)]
    assert parser.has_tool_calls == bool(calls)
    return *texts, calls, steps[-1].ending.reason


def reply_with_no_shortcuts(*arguments, **fields):
    with (
        patch.object(Detokenizer, "release_if_plain", return_value=None),
        patch.object(ToolCallParser, "feed_if_plain", return_value=None),
    ):
        return reply(*arguments, **fields)


def read(parser, text, **fields):
    return reply(model_for(parser), model_for(parser).tokenizer.encode(text), **fields)


@pytest.mark.parametrize("parser", BOTH)
@examples(40)
@given(data=st.data())
@pytest.mark.slow
def test_no_split_into_tokens_changes_the_reply(parser, data):
    model, both = model_for(parser, data.draw(st.booleans())), BOTH[parser]
    fragments = [
        both,
        both,
        both[:40],
        "<think>",
        "</think>",
        "Hm 🦜",
        "\n\n",
        " ",
        "<tool",
        "{",
        '"',
        "END",
    ]
    text = data.draw(st.sampled_from(["", "<think>a END"])) + "".join(
        data.draw(st.lists(st.sampled_from(fragments), max_size=5))
    )
    fields = {"stop": data.draw(st.sampled_from([[], ["END"], ["\n\n", " [x"]]))}
    split = drawn_split(data, model, text)
    assert reply(model, split, **fields) == reply_with_no_shortcuts(
        model, model.tokenizer.encode(text), **fields
    )


@pytest.mark.slow
@pytest.mark.parametrize("special_tags", [False, True])
@pytest.mark.parametrize("parser", BOTH)
def test_thinking_content_and_parallel_calls_are_parted(parser, special_tags):
    model = model_for(parser, special_tags)
    ids = model.tokenizer.encode(f"<think>Hm.</think>\n\nLet me look.\n{BOTH[parser]}\n")
    assert reply(model, ids) == ("Hm.", "Let me look.", CALLS, "eos_token")
    assert reply(model, ids, parallel_tool_calls=False)[2] == CALLS[:1]


@pytest.mark.parametrize("parser", BOTH)
def test_no_call_or_stop_matches_in_the_thinking(parser):
    thought = f"{BOTH[parser]}\n\nObservation"
    text = f"\n<think>{thought}</think>\n\nYes.\n\nMore"
    assert read(parser, text, stop=["\n\n"]) == (thought, "Yes.", [], "stop_sequence")


@pytest.mark.parametrize("parser", BOTH)
def test_a_malformed_or_cut_off_call_comes_back_as_text(parser):
    vocab = model_for(parser).tokenizer
    text = BOTH[parser].replace("weather", 'wea"ther').replace("time", 'ti"me')
    assert read(parser, f"Well. {text}") == ("", f"Well. {text}", [], "eos_token")
    cut = b"".join(map(vocab.piece, vocab.encode(BOTH[parser])[:10])).decode()
    assert read(parser, BOTH[parser], max_tokens=10) == ("", cut, [], "length")


@pytest.mark.parametrize(
    ("parser", "text", "fields", "content", "calls"),
    [
        ("hermes", BOTH["hermes"], {"stop": ["</tool_call>"]}, "", CALLS[:1]),
        (
            "hermes",
            '<tool_call>{"name": "time", "arguments": {"a": "</tool_call>"}}</tool_call> Done',
            {},
            " Done",
            [("time", '{"a": "</tool_call>"}')],
        ),
        ("llama3_json", f' {{"name": "weather", "parameters": {ARGUMENTS}}}', {}, "", CALLS[:1]),
        ("llama3_json", '{"name": "Ada"}', {}, '{"name": "Ada"}', []),
        (
            "mistral",
            f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS]time[ARGS]{{}}",
            {},
            "",
            CALLS,
        ),
        (
            "hermes",
            'A <tool_call> tag. <tool_call>{"name": "time"}</tool_call>',
            {},
            "A <tool_call> tag.",
            CALLS[1:],
        ),
        (
            "mistral",
            '[TOOL_CALLS]time[ARGS]{}[TOOL_CALLS]weather[ARGS]{"ci',
            {},
            '[TOOL_CALLS]weather[ARGS]{"ci',
            CALLS[1:],
        ),
        (
            "llama3_json",
            '{"name": "time", "kind": "noun"}',
            {},
            '{"name": "time", "kind": "noun"}',
            [],
        ),
        ("mistral", "Plain <think> text \n", {}, "Plain <think> text \n", []),
    ],
)
def test_each_format_is_read_as_models_write_it(parser, text, fields, content, calls):
    assert read(parser, text, **fields)[1:3] == (content, calls)


def test_a_special_marker_is_seen_by_id_and_not_by_its_spelling():
    model = model_for("mistral")
    spelled = model.tokenizer.encode("[TOOL") + model.tokenizer.encode(BOTH["mistral"][5:])
    assert reply(model, spelled) == ("", BOTH["mistral"], [], "eos_token")


def test_on_a_text_backend_a_marker_can_be_a_stop_and_other_special_tokens_stay_silent():
    vocab = model_for("mistral").tokenizer
    rules = Rules(
        max_new_tokens=50, stop=("[TOOL_CALLS]",), marked_ids=tuple(vocab.encode("[TOOL_CALLS]"))
    )
    finish = Stream(vocab, [5], rules).feed_text(b"Hi<|im_start|> there[TOOL_CALLS] []").ending
    assert (finish.text, finish.matched_stop) == ("Hi there", "[TOOL_CALLS]")


@pytest.mark.parametrize("parser", BOTH)
def test_no_character_can_pass_for_a_marker(parser):
    """Unicode's noncharacters are ordinary text, like every other character."""
    for character in map(chr, range(0xFDD0, 0xFDD4)):
        text = f'a{character}[{{"name": "time"}}] {character}{{"name": "time"}}'
        assert read(parser, text) == ("", text, [], "eos_token")


def test_markers_travel_beside_the_text():
    model = model_for("mistral")
    ids = model.tokenizer.encode("Hi[TOOL_CALLS]time[ARGS]{}")
    *_, last = steps = list(steps_of(model, prepared(model), ids, stop=["Hi[TOOL_CALLS]time!"]))
    segments = [s for step in steps for token in step.tokens for s in token.segments()]
    spelled = [s.spelling if isinstance(s, Marker) else s.upper() for s in segments]
    assert "".join(spelled) == "HI[TOOL_CALLS]TIME[ARGS]{}"
    assert last.ending.text == "Hitime{}"


@pytest.mark.parametrize(
    ("stop", "text", "calls"),
    [("TOOL", "Hi", CALLS[1:]), ("it", "Hi", CALLS[1:]), ("i[TOOL_CALLS]t", "H", [])],
)
def test_a_stop_matches_a_whole_marker_or_none_of_it(stop, text, calls):
    assert read("mistral", "Hi[TOOL_CALLS]time[ARGS]{}", stop=[stop])[1:3] == (text, calls)


@pytest.mark.parametrize("parser", BOTH)
def test_a_call_that_ends_unclosed_reasoning_is_a_call(parser):
    text = f"<think>I need both.\n{BOTH[parser]}\n"
    assert read(parser, text, streamed=False) == ("I need both.", "", CALLS, "eos_token")
    assert read(parser, text) == (text.removeprefix("<think>"), "", CALLS, "eos_token")


@pytest.mark.parametrize(
    ("ending", "fields"), [(" Or not.", {}), ("</think>", {}), (" " * 99, {"max_tokens": 60})]
)
def test_a_call_that_was_only_thought_of_is_no_call(ending, fields):
    assert read("glm", f"<think><tool_call>time</tool_call>{ending * 60}", **fields)[2] == []


@pytest.mark.parametrize(
    ("template", "text", "reasoning", "content"),
    [
        ({"opened": True}, "\n<think>Hm</think>No", "Hm", "No"),
        ({}, "<think> <think>Hm</think>\n</think>\n\nNo", "Hm", "No"),
        ({}, "</think>No", "", "No"),
        ({}, "<think>A</think><think>B</think>No", "AB", "No"),
        ({}, "<think>A <think> tag</think>A </think> tag", "A <think> tag", "A </think> tag"),
        ({"enable_thinking": False}, "\n</think>\n\n</think>No", "", "No"),
        ({"enable_thinking": False}, " </thing>", "", " </thing>"),
        ({"enable_thinking": False}, " </thi", "", " </thi"),
    ],
)
def test_a_repeated_reasoning_tag_is_dropped(template, text, reasoning, content):
    assert read("hermes", text, template=template)[:2] == (reasoning, content)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parser", "text"),
    [("gemma4", "<|channel>thought\nHm.<channel|>Yes"), ("mistral", "[THINK]Hm.[/THINK]Yes")],
)
def test_other_families_reason_in_their_own_tags(parser, text):
    model = model_for(parser, True, parser)
    assert reply(model, model.tokenizer.encode(text + BOTH[parser]))[:3] == ("Hm.", "Yes", CALLS)


@pytest.mark.slow
@pytest.mark.parametrize("template", [{}, {"enable_thinking": False}])
@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        ("<|channel>thought<channel|>Yes", "", "Yes"),
        ("<|channel><|channel>thought\nHm<channel|>Yes", "Hm", "Yes"),
        ("So<|channel>thought\nHm<channel|> yes<|channel>thought\n<channel|>", "Hm", "So yes"),
    ],
)
def test_a_tag_that_starts_with_a_special_token_opens_reasoning_anywhere(
    template, text, reasoning, content
):
    model = model_for("gemma4", True, "gemma4")
    assert reply(model, model.tokenizer.encode(text), template=template)[:2] == (reasoning, content)
