import asyncio
import json
import re
import shutil

import openai
import pytest
from hypothesis import given

from tests.stream.test_properties import cases
from tests.support.gateway import events_of, running_gateway, texts
from tests.support.properties import examples
from tests.support.tokenizers import folder, ids

COUNT = " one two three four five six"
MODEL = "tensorrt_llm"


async def complete(gateway, played, extra=None, **fields):
    fields = {"model": MODEL, "prompt": played.prompt} | fields
    return await gateway.sdk.completions.create(**fields, extra_body=extra)


@pytest.mark.parametrize(
    ("fields", "text", "ending", "tokens"),
    [
        ({}, COUNT, ("stop", None), 6),
        ({"max_tokens": 2}, " one two", ("length", None), 2),
        ({"stop": "two thr"}, " one ", ("stop", "two thr"), 3),
        ({"extra": {"stop_token_ids": ids(" two")}}, " one", ("stop", *ids(" two")), 2),
        ({"extra": {"stop_token_sequences": [ids(" one two")]}}, "", ("stop", ids(" one two")), 2),
        (
            {"stop": "t", "extra": {"min_tokens": 2, "include_stop_str_in_output": True}},
            " one two t",
            ("stop", "t"),
            3,
        ),
    ],
)
async def test_streamed_or_not_a_completion_ends_truly(
    gateway, script, fields, text, ending, tokens
):
    whole = await complete(gateway, script(COUNT), **fields)
    [choice] = whole.choices
    assert (choice.text, (choice.finish_reason, choice.stop_reason)) == (text, ending)
    assert whole.usage.to_dict() == {
        "prompt_tokens": 2,
        "completion_tokens": tokens,
        "total_tokens": tokens + 2,
    }

    stream = await complete(
        gateway, script(COUNT), stream=True, stream_options={"include_usage": True}, **fields
    )
    *chunks, last = [chunk async for chunk in stream]
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.text for choice in choices) == text
    assert [(c.finish_reason, c.stop_reason) for c in choices if c.finish_reason] == [ending]
    assert (last.choices, last.usage) == ([], whole.usage)


@examples(150)
@given(case=cases(names=["smollm2"], further_end_ids=False))
@pytest.mark.slow
async def test_completions_and_generate_give_the_same_text_and_ending(gateway, repository, case):
    vocab, prompt, rules, tokens = case
    played = repository.script(tokens, prompt, burst=2, honours_stops=len(tokens) % 2 == 0)
    sequences = [s for s in rules.stop_token_sequences if max(s) < vocab.vocab_size]
    body = {
        "prompt": prompt,
        "max_tokens": rules.max_new_tokens,
        "stop": rules.stop,
        "stop_token_sequences": sequences,
    }
    body |= {
        "skip_special_tokens": rules.skip_special_tokens,
        "ignore_eos": rules.ignore_eos,
        "stream": True,
    }
    ours = await gateway.events(played, **body, min_new_tokens=rules.min_new_tokens)
    reply = await gateway.post("/v1/completions", json=body | {"min_tokens": rules.min_new_tokens})
    theirs = events_of(reply)
    assert "".join(e["choices"][0]["text"] for e in theirs if "choices" in e) == "".join(
        texts(ours)
    )
    if "error" in ours[-1]:
        assert theirs[-1]["error"]["code"] == ours[-1]["code"]
    else:
        is_cut = ours[-1]["details"]["finish_reason"] == "length"
        assert theirs[-1]["choices"][0]["finish_reason"] == ("length" if is_cut else "stop")
    assert reply.text.endswith("data: [DONE]\n\n") == ("error" not in ours[-1])


async def test_prompts_times_n_each_have_the_whole_limit_and_their_own_seed(gateway, script):
    first, second = script(COUNT, prompt="Up:"), script(" a b c d", prompt="Down we go:")
    whole = await complete(
        gateway, first, prompt=["Up:", second.prompt], n=2, seed=-2, max_tokens=3, echo=True
    )
    assert [(c.index, c.text) for c in whole.choices] == list(
        enumerate(["Up: one two three"] * 2 + ["Down we go: a b c"] * 2)
    )
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (6, 12)
    seeds = {entry["inputs"]["seed"][0] for entry in first.journal() + second.journal()}
    assert seeds == {2**64 - 2, 2**64 - 1, 0, 1}


async def test_a_seed_of_minus_one_is_no_seed(gateway, script):
    played = script(COUNT)
    for _ in range(3):
        await complete(gateway, played, seed=-1)
    assert len({entry["inputs"]["seed"][0] for entry in played.journal()}) == 3


@pytest.mark.parametrize(
    ("length", "fields", "kept", "limit"),
    [(9000, {"max_tokens": 100}, 8092, 100), (9000, {}, 8176, 16), (50, {}, 50, 16)],
)
async def test_truncating_to_minus_one_keeps_what_fits_beside_the_output(
    gateway, script, length, fields, kept, limit
):
    prompt = list(range(100, 100 + length))
    played = script(COUNT, prompt=prompt[-kept:])
    whole = await complete(gateway, played, {"truncate_prompt_tokens": -1}, prompt=prompt, **fields)
    assert whole.usage.prompt_tokens == kept
    assert (await played.received())["request_output_len"] == [limit]


@pytest.mark.slow
async def test_the_defaults_are_16_tokens_and_the_models_own_sampling(
    triton, gateway, script, tmp_path
):
    played = script(COUNT)
    await complete(gateway, played, user="me", extra={"top_k": -1, "new_field": 1, "tools": []})
    inputs = await played.received()
    assert (inputs["request_output_len"], inputs["temperature"], inputs["runtime_top_p"]) == (
        [16],
        [1],
        [1],
    )

    shutil.copytree(
        folder("smollm2"), tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model*")
    )
    (tmp_path / "generation_config.json").write_text(
        json.dumps({"temperature": 0.5, "top_k": 20, "top_p": 0.75})
    )
    async with running_gateway(triton.address, tokenizer=str(tmp_path)) as advised:
        await complete(advised, played, top_p=0.25)
        inputs = await played.received()
        assert [inputs[n] for n in ("temperature", "runtime_top_k", "runtime_top_p")] == [
            [0.5],
            [20],
            [0.25],
        ]
        await complete(advised, played, temperature=0)
        assert (await played.received())["runtime_top_k"] == [1]


async def test_logprobs_are_those_of_the_chosen_tokens_held_back_or_not(gateway, script):
    fields = {"logprobs": 0, "stop": " two four"}
    [whole] = (await complete(gateway, script(" one two three"), **fields)).choices
    assert whole.logprobs.tokens == [" one", " two", " three"]
    assert (whole.logprobs.token_logprobs, whole.logprobs.text_offset) == (
        [-0.125, -0.25, -0.375],
        [0, 4, 8],
    )
    stream = await complete(gateway, script(" one two three"), stream=True, **fields)
    assert [n async for chunk in stream for n in chunk.choices[0].logprobs.text_offset] == [0, 4, 8]
    [split] = (await complete(gateway, script("🦜a"), logprobs=0)).choices
    assert split.logprobs.text_offset == [0, 0, 0, 1]
    assert split.logprobs.top_logprobs[-1] == {"a": split.logprobs.token_logprobs[-1]}


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"logit_bias": {"5": 10}}, "logit_bias"),
        ({"echo": True, "logprobs": 0}, "echo with logprobs) is not supported"),
        ({"logprobs": 5}, "logprobs above 1 is not supported"),
        ({"best_of": 3}, "best_of"),
        ({"suffix": "}"}, "suffix"),
        ({"prompt": ["a"] * 129, "n": 2}, "at most 256"),
        ({"prompt": ["a", ""]}, "empty"),
        ({"prompt": [["a"]]}, "whole numbers"),
        ({"prompt": [1, None, 3], "truncate_prompt_tokens": 1, "echo": True}, "whole numbers"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens: must be at least 1, or -1"),
        ({"truncate_prompt_tokens": -1, "max_tokens": 8192}, "no room for the prompt"),
        ({"stream_options": {"include_usage": "x"}}, "stream_options.include_usage: input"),
        ({"guided_choice": []}, "guided_choice needs a list of strings"),
        ({"truncate_prompt_tokens": -2}, "truncate_prompt_tokens"),
        ({"guided_regex": "a", "min_tokens": 1}, "guided_regex cannot be combined with min_tokens"),
        ({"prompt": 5}, "must be text"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"min_tokens": 17}, "min_tokens (17)"),
        ({"response_format": {"type": "json_schema"}}, "json_schema.schema"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_regex and guided_choice"),
        ({"structured_outputs": {"choices": ["a"]}}, "not support 'choices'"),
        ({"grammar": {"type": "json"}}, "grammar"),
        ({"guided_regex": "("}, "guided_regex cannot be enforced: the regex has"),
    ],
)
async def test_what_cannot_be_honoured_is_refused_by_name(gateway, script, extra, cause):
    with pytest.raises(openai.BadRequestError) as refusal:
        await complete(gateway, script(COUNT), extra=extra)
    assert (refusal.value.code, refusal.value.type) == ("invalid_request", "invalid_request_error")
    assert cause in refusal.value.body["message"]


@pytest.mark.parametrize(
    ("extra", "kind"),
    [
        ({"response_format": {"type": "json_object"}}, "json"),
        ({"guided_json": {"type": "array"}}, "json_schema"),
        ({"structured_outputs": {"json": '{"type": "array"}'}}, "json_schema"),
        ({"structured_outputs": {"regex": r"\[\]", "choice": None}}, "regex"),
        ({"guided_choice": ["[]"], "response_format": {"type": "text"}}, "ebnf_grammar"),
        ({"guided_grammar": 'root ::= "[]"'}, "ebnf_grammar"),
    ],
)
async def test_each_way_to_ask_for_a_guide_reaches_the_backend(gateway, script, extra, kind):
    played = script("[]")
    assert (await complete(gateway, played, extra=extra)).choices[0].text == "[]"
    assert (await played.received())["guided_decoding_guide_type"] == [kind]


async def test_an_error_in_mid_stream_raises_and_ends_the_other_choices(gateway, script):
    overrunning, other = script(COUNT, honours_stops=False), script([], then="hang")
    stream = await complete(
        gateway, other, prompt=[overrunning.prompt, other.prompt], stop=" two", stream=True
    )
    assert (await anext(stream)).choices[0].text == " one"
    with pytest.raises(openai.APIError, match="after the stop") as error:
        await anext(stream)
    assert (error.value.code, await other.ended()) == ("stop_overrun", "stopped")

    with pytest.raises(openai.InternalServerError) as error:
        await complete(gateway, overrunning, stop=" two")
    assert error.value.body["generated_text"] == " one"
    assert error.value.response.headers["x-should-retry"] == "false"


async def test_models_are_listed_by_their_served_names(triton, script):
    async with running_gateway(triton.address, served_name=["org/big", "small"]) as gateway:
        assert [model.id async for model in gateway.sdk.models.list()] == ["org/big", "small"]
        assert (await gateway.sdk.models.retrieve("org/big")).max_model_len == 8192
        assert (await complete(gateway, script(COUNT), model="small")).model == "small"
        with pytest.raises(openai.NotFoundError, match="org/big"):
            await complete(gateway, script(COUNT), model="gpt-4")
        assert (await gateway.get("/v1/embeddings")).json()["error"]["code"] == "invalid_request"


async def test_continuous_usage_counts_each_choices_tokens_so_far(gateway, script):
    played = script(" one two three")
    options = {"include_usage": True, "continuous_usage_stats": True}
    stream = await gateway.sdk.completions.create(
        model="tensorrt_llm", prompt=played.prompt, n=2, stream=True, stream_options=options
    )
    *chunks, last = [chunk async for chunk in stream]
    second = [c.usage.completion_tokens for c in chunks if c.choices[0].index == 1]
    assert (second[:3], last.usage.completion_tokens) == ([1, 2, 3], 2 * second[-1])
    assert {chunk.usage.prompt_tokens for chunk in chunks} == {len(played.prompt)}


async def test_a_stream_over_http_1_0_is_not_chunked_and_ends_with_the_connection(gateway, script):
    body = json.dumps({"prompt": script(" one two").prompt, "stream": True}).encode()
    reader, writer = await asyncio.open_connection(gateway.base_url.host, gateway.base_url.port)
    writer.write(
        b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    )
    head, _, events = (await reader.read()).partition(b"\r\n\r\n")
    writer.close()
    assert b"chunked" not in head
    assert re.fullmatch(rb"(data: \{.*\}\n\n)+data: \[DONE\]\n\n", events)


async def test_a_schema_in_tgis_form_is_enforced(gateway, script):
    wanted = {"type": "json_object", "value": {"required": ["port"]}}
    body = {"prompt": script('{"town": 1}').prompt, "response_format": wanted}
    assert "guide_violation" in (await gateway.post("/v1/completions", json=body)).text


async def test_a_prompt_that_leaves_too_little_room_has_the_words_that_clients_know(gateway):
    reply = await gateway.post("/v1/completions", json={"prompt": "a b", "max_tokens": 8191})
    assert "prompt is too long" in reply.json()["error"]["message"]


@pytest.mark.parametrize(("side", "kept"), [("left", " three four"), ("right", "one two")])
async def test_echo_repeats_only_what_truncation_kept(gateway, script, side, kept):
    script(" five", prompt=kept)
    body = {"prompt": "one two three four", "truncate_prompt_tokens": 2, "truncation_side": side}
    reply = await gateway.post("/v1/completions", json=body | {"echo": True})
    assert reply.json()["choices"][0]["text"] == f"{kept} five"
