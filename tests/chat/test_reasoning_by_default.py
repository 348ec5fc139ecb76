"""With no --reasoning-parser, reasoning is kept apart from the answer on every backend."""

import pytest

from tests.chat.families import SPECIAL_TOKENS, agent_folder
from tests.support.gateway import events_of, running_gateway, shared_tokenizer

pytestmark = pytest.mark.slow

HELLO = [{"role": "user", "content": "Hello"}]
# Each writes an earlier reply's reasoning in its tags, and ends the prompt in a way of its own.
TURNS = "{% for m in messages %}{{ m.content }}{% if m.reasoning %}OPENCLOSE{% endif %}{% endfor %}"
OPTIONAL = TURNS.replace("OPENCLOSE", "<think></think>") + "[reply]"
SWITCHED_OFF = "{% if enable_thinking %}[think first]{% endif %}" + OPTIONAL
OPENED = OPTIONAL + "<think>"
CHANNELS = TURNS.replace("OPENCLOSE", "<|channel|>analysis<|message|>") + "<|start|>assistant"
SPECIAL = ("<think>", "</think>", *SPECIAL_TOKENS["gpt_oss"])


@pytest.fixture
def chat(triton, script, tmp_path):
    """Sends a chat to a gateway with a template. Returns the prompt and the reply."""

    async def chat(template, says, fields=None, special=SPECIAL, **flags):
        (tmp_path / "chat.jinja").write_text(template)
        flags |= {"chat_template": tmp_path / "chat.jinja", "tokenizer": agent_folder(*special)}
        async with running_gateway(triton.address, **flags) as gateway:
            vocab, body = gateway.model.tokenizer, {"messages": HELLO} | (fields or {})
            shown, tokens = (await gateway.post("/tokenize", json=body)).json(), vocab.encode(says)
            script(
                tokens,
                prompt=shown["prompt" if "model" in flags else "ids"],
                pieces=[vocab.piece(token).hex() for token in tokens],
                special_ids=sorted(vocab.special_ids),
            )
            return shown["prompt"], await gateway.post("/v1/chat/completions", json=body)

    return chat


def texts_in(reply):
    message = reply.json()["choices"][0]["message"]
    return message.get("reasoning_content"), message["content"]


@pytest.mark.parametrize("flags", [{}, {"model": "vllm"}], ids=["engine", "vllm"])
@pytest.mark.parametrize(
    ("template", "says"),
    [
        (OPTIONAL, "<think>Hm, END</think>Yes.END"),
        (OPENED, "Hm, END</think>Yes.END"),
        (
            CHANNELS,
            "<|channel|>analysis<|message|>Hm, END<|end|><|start|>assistant<|channel|>final"
            "<|message|>Yes.END",
        ),
    ],
    ids=["optional", "opened", "channels"],
)
async def test_reasoning_is_split_off_and_no_stop_matches_in_it(chat, flags, template, says):
    _, reply = await chat(template, says, {"stop": "END"}, **flags)
    assert texts_in(reply) == ("Hm, END", "Yes.")


async def test_the_parser_none_gives_the_raw_text(chat):
    _, reply = await chat(OPTIONAL, "<think>Hm</think>Yes.", special=(), reasoning_parser="none")
    assert texts_in(reply) == (None, "<think>Hm</think>Yes.")


async def test_the_parser_none_cannot_leave_reasoning_out(chat):
    _, reply = await chat(OPTIONAL, "Yes.", {"include_reasoning": False}, reasoning_parser="none")
    assert (reply.status_code, "include_reasoning" in reply.text) == (400, True)


@pytest.mark.parametrize(("cut", "texts"), [(0, ("Hm", "Yes.")), (1, (None, "HmYes."))])
async def test_reasoning_stays_open_unless_truncation_cuts_its_tag_off(chat, cut, texts):
    prompt, _ = await chat(OPENED, "")
    size = len(shared_tokenizer(agent_folder(*SPECIAL), ()).encode_prompt(prompt)) - cut
    fields = {"truncate_prompt_tokens": size, "truncation_side": "right"}
    _, reply = await chat(OPENED, "Hm</think>Yes.", fields)
    assert texts_in(reply) == texts


@pytest.mark.parametrize("model", ["llmapi", "bls"])
@pytest.mark.parametrize(
    ("template", "fields", "end_of_prompt"),
    [
        (SWITCHED_OFF, {}, "Hello[reply]"),
        (OPTIONAL, {}, "[reply]<think>\n</think>\n\n"),
        (OPENED, {"reasoning_effort": "none"}, "<think>\n</think>\n\n"),
        (CHANNELS, {"reasoning_effort": "none"}, "<|channel|>final<|message|>"),
        (SWITCHED_OFF, {"reasoning_effort": "low"}, None),
        (OPTIONAL, {"thinking_token_budget": 5}, None),
        (OPENED, {}, None),
        (CHANNELS, {}, None),
    ],
    ids=range(8),
)
async def test_where_the_tags_are_dropped_only_a_reply_that_must_reason_is_refused(
    chat, model, template, fields, end_of_prompt
):
    prompt, reply = await chat(template, "Yes.", fields, model=model)
    if end_of_prompt:
        assert (prompt.endswith(end_of_prompt), texts_in(reply)) == (True, (None, "Yes."))
    else:
        assert (reply.status_code, "reasoning_effort" in reply.text) == (400, True)


@pytest.mark.parametrize("special", [(), SPECIAL], ids=["tags of text", "special tags"])
@pytest.mark.parametrize("stream", [False, True])
async def test_reasoning_that_is_left_out_is_in_no_list_of_tokens(chat, special, stream):
    fields = {"include_reasoning": False, "logprobs": True, "return_token_ids": True}
    says = "<think>The secret 🦜 </th</think>\n\nYes 🦜"
    _, reply = await chat(OPTIONAL, says, fields | {"stream": stream}, special=special)
    choices = [body["choices"][0] for body in (events_of(reply) if stream else [reply.json()])]
    listed = [entry for c in choices if c["logprobs"] for entry in c["logprobs"]["content"]]
    assert bytes(byte for entry in listed for byte in entry["bytes"]).decode() == "Yes 🦜"
    assert sum(len(choice.get("token_ids", [])) for choice in choices) == len(listed) + 1
