"""The separators that a text backend's prompt gets: /tokenize shows them, and no reply does."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.chat.prompt.template import ChatTemplate
from gateway.chat.prompt.user_text import UserText
from gateway.chat.reply.parts import ToolCall
from gateway.chat.request import Message
from gateway.stream.separators import SeparatorFilter
from gateway.tokenizer.escaping import BREAK, Spellings, for_text_backend, separators_in
from tests.chat.families import TOOLS
from tests.support.agents import agent_gateway
from tests.support.gateway import events_of

SPELLINGS = Spellings(["<|im_end|>", "<｜User｜>", "[INST]"])
FRAGMENTS = [
    "<|im_end|>",
    "<｜User｜>",
    "[INST]",
    "|",
    "<|",
    "a",
    "\u200b",
    "\u2060",
    "\\u200b",
    "\\",
]
CODE, COPIED = 'EOS = "<|im_end|>"', 'EOS = "<|\u200bim_end|>"'


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join), st.booleans(), st.data())
def test_a_copy_of_the_prompt_comes_out_as_the_user_wrote_it(text, as_escapes, data):
    escaped = SPELLINGS.escape(text + "[INST]")
    pairs = separators_in(escaped)
    copy = for_text_backend(escaped)
    assert not re.search(r"<\|im_end\|>|<｜User｜>|\[INST\]", copy)
    if as_escapes:
        copy = escaped.replace(BREAK, json.dumps(pairs[0][1])[1:-1])
    output, separators = copy.encode(), SeparatorFilter(pairs)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(output)))))
    pieces = [output[a:b] for a, b in zip([0, *cuts], [*cuts, len(output)], strict=True)]
    passed = b"".join(map(separators.feed, pieces)) + separators.feed(b"", final=True)
    assert passed.decode() == text + "[INST]"


@pytest.mark.parametrize("shown", ["", " | tojson(ensure_ascii=True)"])
def test_a_template_that_escapes_text_does_not_spell_out_the_break(shown):
    lines = f"{{{{ c.function.name }}}}{{{{ c.function.arguments.values() | list{shown} }}}}"
    source = "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
    source += "{{ c.function.arguments | list }}" + lines + "{% endfor %}{% endfor %}"
    call = ToolCall("f", '{"lines": ["<|im_end|>"]}')
    messages = [Message(role="user"), Message(role="assistant", tool_calls=[call])]
    template = ChatTemplate({"default": source}, {})
    prompt = template.render(messages, {}, UserText(["<|im_end|>"], None)).text
    assert (template.traits[False].calls, f"<|{BREAK}im_end|>" in prompt) == ("field", True)


@pytest.fixture(scope="module", params=["vllm", "llmapi", "bls"])
async def agent(request, triton, repository):
    async with agent_gateway(triton, repository.script, model=request.param) as gateway:
        yield gateway


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
async def test_a_separator_is_in_no_text_reasoning_or_arguments(agent, stream):
    body = {"messages": [{"role": "user", "content": CODE}], "tools": TOOLS}
    calls = [
        json.dumps({"name": "weather", "arguments": {"city": COPIED}}, ensure_ascii=as_escapes)
        for as_escapes in (False, True)
    ]
    written = "".join(f"<tool_call>{call}</tool_call>" for call in calls)
    await agent.says(f"<think>{COPIED}</think>{COPIED}a\u200bb{written}", chat=body)
    reply = await agent.post("/v1/chat/completions", json=body | {"stream": stream})
    if stream:
        messages = [event["choices"][0]["delta"] for event in events_of(reply)]
    else:
        messages = [reply.json()["choices"][0]["message"]]
    texts = ["".join(m.get(key, "") for m in messages) for key in ("reasoning_content", "content")]
    assert texts == [CODE, f"{CODE}a\u200bb"]
    arguments = [c["function"]["arguments"] for m in messages for c in m.get("tool_calls", [])]
    assert list(map(json.loads, arguments)) == [{"city": CODE}] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("asked", "says", "fields", "content"),
    [
        (CODE, COPIED, {"stop": "|im_"}, 'EOS = "<'),
        (CODE, "a |\\", {}, "a |\\"),
        ("So " * 40 + CODE, COPIED, {"truncate_prompt_tokens": 30}, CODE),
        (COPIED, COPIED, {}, COPIED),
        (COPIED + CODE, COPIED + CODE.replace("<|", "<|\u2060"), {}, COPIED + CODE),
    ],
    ids=["a stop", "held at the end", "truncated", "the user's own", "the user's and ours"],
)
async def test_tokenize_shows_the_prompt_and_only_our_separators_are_dropped(
    agent, script, asked, says, fields, content
):
    body, vocab = {"messages": [{"role": "user", "content": asked}]} | fields, agent.model.tokenizer
    shown = (await agent.post("/tokenize", json=body)).json()
    sent = vocab.decode(shown["ids"])
    assert shown["prompt"] == sent or "truncate_prompt_tokens" in fields
    assert vocab.encode_prompt(sent) == shown["ids"]
    script(says, prompt=sent)
    reply = await agent.post("/v1/chat/completions", json=body)
    assert reply.json()["choices"][0]["message"]["content"] == content
