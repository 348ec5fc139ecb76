"""Chat replies that take several requests. Each script is filed under the exact prompt expected."""

import asyncio
import json
from contextlib import asynccontextmanager

import openai
import pytest

from gateway.cpu.server import running_triton
from tests.chat.families import (
    ARGUMENTS,
    BOTH,
    CALLS,
    SPECIAL_TOKENS,
    TOOLS,
    WEATHER,
    agent_folder,
    written,
)
from tests.support.gateway import running_gateway
from tests.support.triton import eventually

pytestmark = pytest.mark.slow

ASK = [{"role": "user", "content": "How is Zürich?"}]
FORMAT = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": WEATHER}}
}
STRICT = [{"type": "function", "function": tool["function"] | {"strict": True}} for tool in TOOLS]
THOUGHT, GAP = "<think>A city. END</think>", "\n\n"


class Chat:
    """One request to a gateway, and the scripts of its stages."""

    def __init__(self, gateway, script, put, fields):
        self.gateway, self._script, self._put, self.fields = gateway, script, put, fields
        self.vocab = gateway.model.tokenizer

    def count(self, *texts):
        return sum(len(self.vocab.encode(text)) for text in texts)

    def says(self, text, after=(), guided=None, **behaviour):
        """Files what the model writes once its prompt has been extended by the texts `after`."""
        vocab, put = self.vocab, self._put
        tokens = vocab.encode(text)
        behaviour |= {"pieces": [vocab.piece(i).hex() for i in tokens]}
        behaviour |= {"special_ids": sorted(vocab.special_ids)}
        if guided:
            behaviour["guided_tokens"] = vocab.encode(guided)
        if self.gateway.model.settings.model != "tensorrt_llm":
            return self._script(tokens, prompt=put["prompt"] + "".join(after), **behaviour)
        ids = put["ids"] + [i for part in after for i in vocab.encode(part)]
        return self._script(tokens, prompt=ids, **behaviour)

    def create(self, **options):
        completions = self.gateway.sdk.chat.completions
        return completions.create(model=None, messages=ASK, extra_body=self.fields, **options)

    async def reply(self):
        """As (reasoning, content, calls, finish reason, tokens), the same streamed and not."""
        whole = await self.create()
        [choice] = whole.choices
        message = choice.message
        calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or []]
        reasoning = getattr(message, "reasoning_content", "")
        stream = await self.create(stream=True, stream_options={"include_usage": True})
        *chunks, last = [chunk async for chunk in stream]
        deltas = [chunk.choices[0].delta for chunk in chunks]
        assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas).startswith(
            reasoning
        )
        assert "".join(delta.content or "" for delta in deltas) == (message.content or "")
        assert [
            (c.function.name, c.function.arguments) for d in deltas for c in d.tool_calls or []
        ] == calls
        reasons = [chunk.choices[0].finish_reason for chunk in chunks]
        assert reasons == [None] * (len(chunks) - 1) + [choice.finish_reason]
        assert last.usage == whole.usage
        self.usage = whole.usage
        return (
            reasoning,
            message.content,
            calls,
            choice.finish_reason,
            whole.usage.completion_tokens,
        )


@pytest.fixture
def chat_with(triton, script):
    @asynccontextmanager
    async def chat_with(fields, address=None, script=script, **flags):
        flags = {
            "tokenizer": agent_folder(),
            "tool_parser": "hermes",
        } | flags
        async with running_gateway(address or triton.address, **flags) as gateway:
            put = (await gateway.post("/tokenize", json={"messages": ASK} | fields)).json()
            yield Chat(gateway, script, put, fields)

    return chat_with


@pytest.mark.parametrize("model", ["tensorrt_llm", "vllm", "bls"])
@pytest.mark.parametrize("opened", [False, True])
async def test_the_model_thinks_freely_and_then_answers_under_the_guide(chat_with, model, opened):
    fields = FORMAT | {"stop": "END", "max_tokens": 50, "chat_template_kwargs": {"opened": opened}}
    thought, answer = THOUGHT.removeprefix("<think>" * opened), '{"city": "Bern"}'
    async with chat_with(fields, model=model) as chat:
        first = chat.says(f"{thought} Free prose", burst=3)
        second = chat.says(answer, after=[thought, GAP])
        tokens = chat.count(thought, answer)
        assert await chat.reply() == ("A city. END", answer, [], "stop", tokens)
        assert chat.usage.completion_tokens_details.reasoning_tokens == chat.count(thought)
        assert await chat.gateway.metric("streams_in_flight") == 0
    assert "city" not in json.dumps(await first.received()).replace("A city", "")
    assert "maxLength" in json.dumps(sent := await second.received())
    if model == "tensorrt_llm":
        assert sent["request_output_len"] == [50 - chat.count(thought)]
        assert chat.usage.prompt_tokens == len((await first.received())["input_ids"])


async def test_a_forced_call_comes_after_the_thinking(chat_with):
    fields = {"tools": TOOLS, "tool_choice": {"function": {"name": "weather"}}} | FORMAT
    async with chat_with(fields) as chat:
        chat.says(THOUGHT)
        chat.says(ARGUMENTS, after=[THOUGHT, GAP])
        tokens = chat.count(THOUGHT, ARGUMENTS)
        assert await chat.reply() == ("A city. END", None, CALLS[:1], "tool_calls", tokens)


@pytest.mark.parametrize(("fields", "requests"), [({}, 2), ({"reasoning_effort": "none"}, 1)])
async def test_an_answer_with_no_thinking_is_guided_from_its_start(chat_with, fields, requests):
    async with chat_with(FORMAT | fields) as chat:
        script = chat.says("Free prose", guided=ARGUMENTS)
        reply = await chat.create()
    assert reply.choices[0].message.content == ARGUMENTS
    assert reply.usage.completion_tokens == chat.count(ARGUMENTS)
    assert len({entry["id"] for entry in script.journal()}) == requests


async def test_thinking_that_the_model_never_closes_is_closed_for_it(chat_with):
    async with chat_with(FORMAT) as chat:
        chat.says("<think>Hm")
        chat.says(ARGUMENTS, after=["<think>Hm", f"\n</think>{GAP}"])
        assert await chat.reply() == (
            "Hm",
            ARGUMENTS,
            [],
            "stop",
            chat.count("<think>Hm", ARGUMENTS),
        )


@pytest.mark.parametrize("limit", [5, 10])
async def test_the_limit_can_end_the_thinking(chat_with, limit):
    async with chat_with(FORMAT | {"max_tokens": limit}) as chat:
        assert chat.count(THOUGHT) == 10
        chat.says(THOUGHT)
        assert (await chat.reply())[1:] == ("", [], "length", limit)


@pytest.mark.parametrize("model", ["tensorrt_llm", "vllm", "llmapi"])
@pytest.mark.parametrize("kept", ["", " one two"])
async def test_a_budget_ends_the_thinking(chat_with, model, kept):
    fields = {"thinking_token_budget": len(kept.split()), "chat_template_kwargs": {"opened": True}}
    async with chat_with(fields | {"stop": "!"}, model=model) as chat:
        chat.says(" one two three four")
        chat.says("Yes! No", after=[kept, f"\n</think>{GAP}"])
        assert await chat.reply() == (kept, "Yes", [], "stop", chat.count(kept, "Yes!"))


async def test_what_cannot_be_served_is_refused_before_any_thinking(chat_with):
    async with chat_with(FORMAT, model="llmapi") as chat:
        script = chat.says(THOUGHT)
        with pytest.raises(openai.BadRequestError, match="response_format is not supported"):
            await chat.create()
        assert script.journal() == []
    async with chat_with({"thinking_token_budget": 9}, reasoning_parser="none") as chat:
        with pytest.raises(openai.BadRequestError, match="--reasoning-parser none"):
            await chat.create()


async def test_a_later_stage_can_fail_or_be_left(chat_with):
    async with chat_with(FORMAT) as chat:
        chat.says(THOUGHT)
        chat.says('{"town": 1}', after=[THOUGHT, GAP])
        with pytest.raises(openai.InternalServerError, match="does not fit response_format"):
            await chat.create()
        script = chat.says('{"ci', after=[THOUGHT, GAP], then="hang")
        async with await chat.create(stream=True):
            await script.received()
        assert await script.ended() == "stopped"
        assert await chat.gateway.metric("streams_in_flight") == 0


async def test_every_stage_runs_on_the_same_replica(chat_with, own_repository):
    with running_triton(own_repository.models) as one, running_triton(own_repository.models) as two:
        replicas, script = [one.address, two.address], own_repository.script
        async with chat_with(FORMAT, replicas, script, routing="least-busy") as chat:
            await eventually(lambda: len(chat.gateway.model.fleet.usable) == 2)
            scripts = chat.says(THOUGHT), chat.says(ARGUMENTS, after=[THOUGHT, GAP])
            for _ in range(3):
                await chat.create()
    first, second = ([e["pid"] for e in s.journal() if "ended" not in e] for s in scripts)
    assert first == second
    assert len(set(first)) == 2


@pytest.mark.parametrize("parser", ["hermes", "llama3_json", "qwen3_xml"])
async def test_under_a_response_format_the_model_may_call_instead(chat_with, parser):
    async with chat_with(FORMAT | {"tools": TOOLS}, tool_parser=parser) as chat:
        chat.says(THOUGHT)
        chat.says(answer := f"Let me look.\n{BOTH[parser]}", after=[THOUGHT, GAP])
        tokens = chat.count(THOUGHT, answer)
        assert await chat.reply() == ("A city. END", None, CALLS, "tool_calls", tokens)


@pytest.mark.parametrize(
    ("free", "then"), [("It is fine.", "end"), ('{"town": 1} ', "hang"), ("Well " * 300, "hang")]
)
@pytest.mark.parametrize("parser", ["hermes", "llama3_json"])
async def test_an_answer_that_calls_no_tool_is_guided(chat_with, parser, free, then):
    answer = '{"city": "<tool_call>", "name": "time", "arguments": {}}'
    async with chat_with(
        FORMAT | {"tools": TOOLS}, tool_parser=parser, reasoning_parser="none"
    ) as chat:
        chat.says(free, guided=answer, then=then, guided_then="end")
        assert await chat.reply() == ("", answer, [], "stop", chat.count(answer))


async def test_strict_calls_that_fit_take_one_request(chat_with):
    async with chat_with({"tools": STRICT}) as chat:
        script = chat.says(text := f"{THOUGHT}So.{BOTH['hermes']}")
        assert await chat.reply() == ("A city. END", "So.", CALLS, "tool_calls", chat.count(text))
    assert len({entry["id"] for entry in script.journal()}) == 2  # One streamed, and one not.


@pytest.mark.parametrize(
    ("parser", "arguments_start"), [("hermes", ' {"town"'), ("qwen3_xml", "\n<parameter=town")]
)
@pytest.mark.parametrize("closed", [True, False])
async def test_strict_arguments_that_do_not_fit_are_generated_again(
    chat_with, parser, arguments_start, closed
):
    calls = written(parser, [("weather", {"town": "Bern"}), ("time", {})])
    lead = calls.partition(arguments_start)[0]
    text = (THOUGHT if closed else "<think>") + calls
    async with chat_with({"tools": STRICT}, tool_parser=parser) as chat:
        chat.says(text)
        again = chat.says(ARGUMENTS, after=[THOUGHT + GAP, lead] if closed else ["<think>" + lead])
        assert (await chat.reply())[2:] == (CALLS, "tool_calls", chat.count(text, ARGUMENTS))
        assert "maxLength" in (await again.received())["guided_decoding_guide"][0]
        chat.fields["max_tokens"] = chat.count(text) + 2
        assert (await chat.reply())[2:] == ([], "length", chat.count(text) + 2)


async def test_a_backend_with_no_guides_returns_a_strict_call_only_if_it_fits(chat_with):
    async with chat_with({"tools": STRICT}, model="llmapi") as chat:
        chat.says(written("hermes", [("weather", {})]))
        with pytest.raises(openai.APIError, match="do not fit the strict tool 'weather'"):
            await chat.reply()
        chat.says(written("hermes", [("weather", json.loads(ARGUMENTS))]))
        assert (await chat.reply())[2] == CALLS[:1]


@pytest.mark.parametrize("model", ["tensorrt_llm", "vllm"])
async def test_gpt_oss_is_guided_on_its_final_channel(chat_with, model):
    thought = "<|channel|>analysis<|message|>Hm<|end|>"
    flags = {"tool_parser": "gpt_oss", "reasoning_parser": "none", "model": model}
    tokenizer = agent_folder(*SPECIAL_TOKENS["gpt_oss"])
    async with chat_with(FORMAT | {"tools": TOOLS}, tokenizer=tokenizer, **flags) as chat:
        so_far, header = [thought, "<|start|>assistant"], "<|channel|>final<|message|>"
        chat.says(thought + so_far[1])
        chat.says(f"{header}Prose", after=so_far)
        chat.says(ARGUMENTS, after=[*so_far, header])
        assert await chat.reply() == ("Hm", ARGUMENTS, [], "stop", chat.count(thought, ARGUMENTS))


async def test_arguments_are_streamed_as_they_come_if_the_flag_is_set(chat_with):
    async with chat_with({"tools": TOOLS}, stream_tool_arguments=True) as chat:
        script = chat.says(BOTH["hermes"], gate_at=chat.count(BOTH["hermes"].partition("ich")[0]))
        completions = chat.gateway.sdk.chat.completions
        async with (
            completions.stream(model=None, messages=ASK, tools=TOOLS) as stream,
            asyncio.timeout(60),
        ):
            async for event in stream:
                if event.type == "tool_calls.function.arguments.delta" and "Z" in event.arguments:
                    script.open_gate()
            [choice] = (await stream.get_final_completion()).choices
    assert [(c.function.name, c.function.arguments) for c in choice.message.tool_calls] == CALLS
    assert choice.finish_reason == "tool_calls"


@pytest.mark.parametrize("reference", ["#/properties/from", "#port", "urn:moor#/properties/from"])
async def test_a_required_tool_may_refer_to_any_place_in_its_own_schema(chat_with, reference):
    ports = {"from": {"$anchor": "port", "type": "integer"}, "to": {"$ref": reference}}
    moor = {"name": "moor", "parameters": {"$id": "urn:moor", "properties": ports}}
    fields = {"tools": [{"type": "function", "function": moor}], "tool_choice": "required"}
    async with chat_with(fields, reasoning_parser="none") as chat:
        chat.says('[{"name": "moor", "arguments": {"to": 4}}]')
        assert (await chat.reply())[2] == [("moor", '{"to": 4}')]
        chat.says('[{"name": "moor", "arguments": {"to": "x"}}]')
        with pytest.raises(openai.InternalServerError, match="does not fit tool_choice"):
            await chat.create()


async def test_a_streamed_call_that_breaks_off_is_not_offered_to_be_run(chat_with):
    async with chat_with({"tools": TOOLS, "stop": "rich"}, stream_tool_arguments=True) as chat:
        chat.says(BOTH["hermes"])
        *_, last = [chunk async for chunk in await chat.create(stream=True)]
    assert (last.choices[0].finish_reason, last.choices[0].stop_reason) == ("stop", "rich")


async def test_long_reasoning_can_end_in_a_call_with_no_reasoning_parser(chat_with):
    async with chat_with(FORMAT | {"tools": TOOLS}, reasoning_parser="none") as chat:
        thought = f"<think>{'So. ' * 400}</think>"
        chat.says(thought + GAP + BOTH["hermes"])
        chat.says(BOTH["hermes"], after=[thought, GAP])
        assert (await chat.reply())[:3] == ("So. " * 400, None, CALLS)


async def test_reasoning_can_be_left_out_of_the_reply(chat_with):
    async with chat_with({"include_reasoning": False}) as chat:
        chat.says(THOUGHT + GAP + "Fine")
        assert (await chat.reply())[:2] == ("", "Fine")
        assert "reasoning_content" not in str([c async for c in await chat.create(stream=True)])
