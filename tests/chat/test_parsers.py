"""From token ids to a chat message, with no I/O."""

import re
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.api.openai.chat import ChatParameters
from gateway.api.openai.chat_choice import ChatChoice
from gateway.api.openai.tool_use import read_tool_use
from gateway.model.model import Model
from gateway.settings import Settings
from gateway.stream import Rules, Stream
from tests.chat.families import ARGUMENTS, BOTH, CALLS, TOOLS, agent_folder

TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
SPECIAL = re.compile(r"(\[TOOL_CALLS\]|\[ARGS\]|<\|python_tag\|>|</?think>|</?tool_call>)")


@cache
def model_for(parser, special_tags=False):
    folder = agent_folder(*TAGS * special_tags)
    return Model(Settings(tokenizer=folder, tool_parser=parser, reasoning_parser="think"))


def reply(model, token_ids, **fields):
    """As (reasoning, content, calls, finish reason), after checking that the stream agrees."""
    parameters = ChatParameters(messages=[{"role": "user", "content": "Hi"}], tools=TOOLS, **fields)
    tool_use = read_tool_use(model, TOOLS, "auto", parallel=parameters.parallel_tool_calls)
    request = parameters.to_request(model, tool_use)
    stream, streaming = (
        Stream(model.tokenizer, [5], request.rules),
        ChatChoice(model, 0, request, tool_use),
    )
    tokens, chunks = [], []
    for response in [*([i] for i in token_ids), []]:
        step = stream.feed(response, final=not response)
        tokens += step.tokens
        chunks += streaming.chunks(step.tokens, step.ending)
        if step.ending:
            break

    def joined(messages, last):
        calls = [c["function"] for m in messages for c in m.get("tool_calls", [])]
        texts = (
            "".join(m.get(key) or "" for m in messages) for key in ("reasoning_content", "content")
        )
        return *texts, [(c["name"], c["arguments"]) for c in calls], last["finish_reason"]

    whole = ChatChoice(model, 0, request, tool_use).whole(tokens, step.ending)
    result = joined([whole["message"]], whole)
    assert joined([chunk["delta"] for chunk in chunks], chunks[-1]) == result
    return result


def read(parser, text, **fields):
    return reply(model_for(parser), model_for(parser).tokenizer.encode(text), **fields)


@pytest.mark.parametrize("parser", BOTH)
@settings(max_examples=100)
@given(data=st.data())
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
    split = []
    for part in SPECIAL.split(text):
        is_one_token = len(model.tokenizer.encode(part)) == 1 and SPECIAL.fullmatch(part)
        while part:
            size = len(part) if is_one_token else data.draw(st.integers(1, 12))
            split, part = split + model.tokenizer.encode(part[:size]), part[size:]
    assert reply(model, split, **fields) == reply(model, model.tokenizer.encode(text), **fields)


@pytest.mark.parametrize("special_tags", [False, True])
@pytest.mark.parametrize("parser", BOTH)
def test_thinking_content_and_parallel_calls_are_parted(parser, special_tags):
    model = model_for(parser, special_tags)
    ids = model.tokenizer.encode(f"<think>Hm.</think>\n\nLet me look.\n{BOTH[parser]}\n")
    assert reply(model, ids) == ("Hm.", "Let me look.", CALLS, "tool_calls")
    assert reply(model, ids, parallel_tool_calls=False)[2] == CALLS[:1]


@pytest.mark.parametrize("parser", BOTH)
def test_no_call_or_stop_matches_in_the_thinking(parser):
    thought = f"{BOTH[parser]}\n\nObservation"
    text = f"\n<think>{thought}</think>\n\nYes.\n\nMore"
    assert read(parser, text, stop=["\n\n"]) == (thought, "Yes.", [], "stop")


@pytest.mark.parametrize("parser", BOTH)
def test_a_malformed_or_cut_off_call_comes_back_as_text(parser):
    vocab = model_for(parser).tokenizer
    for text in (
        BOTH[parser].replace('"name":', "name:"),
        BOTH[parser].replace("weather", "x").replace("time", "y"),
    ):
        assert read(parser, f"Well. {text}") == ("", f"Well. {text}", [], "stop")
    cut = b"".join(map(vocab.piece, vocab.encode(BOTH[parser])[:10])).decode()
    assert read(parser, BOTH[parser], max_tokens=10) == ("", cut, [], "length")


@pytest.mark.parametrize(
    ("parser", "text", "fields", "content", "calls"),
    [
        ("hermes", BOTH["hermes"], {"stop": "</tool_call>"}, "", CALLS[:1]),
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
    assert reply(model, spelled) == ("", BOTH["mistral"], [], "stop")


def test_on_a_text_backend_a_marker_can_be_a_stop_and_other_special_tokens_stay_silent():
    vocab = model_for("mistral").tokenizer
    rules = Rules(
        max_new_tokens=50, stop=("[TOOL_CALLS]",), marked_ids=tuple(vocab.encode("[TOOL_CALLS]"))
    )
    finish = Stream(vocab, [5], rules).feed_text(b"Hi<|im_start|> there[TOOL_CALLS] []").ending
    assert (finish.text, finish.matched_stop) == ("Hi there", "[TOOL_CALLS]")
