"""One contract for every dialect. A new dialect is one more row."""

import json
import re
from pathlib import Path

import pytest

from gateway.triton.dialects import DIALECTS
from gateway.triton.dialects.abilities import ABILITIES
from tests.support.gateway import events_of, running_gateway, texts
from tests.support.tokenizers import folder, ids
from tests.support.triton import eventually

pytestmark = pytest.mark.slow

# Triton's model, its dialect, and how a generation that nobody wants is ended. None is for a
# model that is asked for its whole reply.
ROWS = [
    ("tensorrt_llm", "engine", "stopped"),
    ("llmapi", "llmapi", "stopped"),
    ("bls", "ensemble", None),
    ("bls_accumulating", "ensemble", "cancelled"),
    ("ensemble", "ensemble", None),
    ("vllm", "vllm", "cancelled"),
    ("vllm_old", "vllm", "cancelled"),
]
# Real vLLM plays a script's tokens, but cannot be made to fail or to wait in mid-stream. Those
# parts of the contract are in tests/vllm/.
REAL_VLLM = ("vllm_tokens", "tokens", "aborted")
ASKS = {
    "token_id_prompts": {"inputs": ids("Go")},
    "stop_token_ids": {"stop_token_ids": [5]},
    "min_new_tokens": {"min_new_tokens": 1},
    "ignore_eos": {"ignore_eos": True, "max_tokens": 6},
    "special_tokens": {"skip_special_tokens": False},
    "sampling": {"temperature": 0.5, "top_k": 3, "seed": 1},
    "min_p": {"min_p": 0.1},
    "logit_bias": {"logit_bias": {"5": 1}},
    "allowed_token_ids": {"allowed_token_ids": [*ids(" one"), 2], "max_tokens": 2},
    "repetition_penalty": {"repetition_penalty": 1.5},
    "presence_penalty": {"presence_penalty": 1},
    "frequency_penalty": {"frequency_penalty": 1},
    "bad_words": {"bad_words": ["the"]},
    "logprobs": {"logprobs": True},
    "top_logprobs": {"prompt": "Go", "logprobs": 2},
    "prompt_logprobs": {"prompt": "Go", "prompt_logprobs": 1},
    "grammar": {"grammar": {"type": "regex", "value": ".*"}},
    "cache_salt": {"cache_salt": "mine"},
}
COUNT = " one two three four"


@pytest.fixture(
    scope="module",
    params=[*ROWS, pytest.param(REAL_VLLM, marks=pytest.mark.vllm)],
    ids=lambda row: row[0],
)
def backend(request, triton):
    is_real = request.param == REAL_VLLM
    return request.param, request.getfixturevalue("vllm") if is_real else triton


@pytest.fixture(scope="module")
async def served(backend):
    row, triton = backend
    async with running_gateway(triton.address, model=row[0]) as gateway:
        gateway.row = row
        yield gateway


async def stream_of(gateway, **fields):
    return events_of(await gateway.post("/generate_stream", json={"inputs": "Go"} | fields))


def test_every_dialect_has_a_row_and_every_ability_a_request():
    assert {row[1] for row in [*ROWS, REAL_VLLM]} == {dialect.name for dialect in DIALECTS}
    # The others need a setting or a route of their own, and have their own tests.
    assert ABILITIES.keys() - ASKS.keys() == {"lora", "images", "embeddings"}


@pytest.mark.parametrize(
    ("tokens", "behaviour", "fields", "text", "reason", "count"),
    [
        (COUNT, {}, {}, COUNT, "eos_token", 4),
        ("", {}, {}, "", "eos_token", 0),
        (COUNT, {}, {"max_tokens": 2}, " one two", "length", 2),
        (COUNT, {"honours_limit": False, "burst": 3}, {"max_tokens": 2}, " one two", "length", 2),
        (COUNT, {}, {"stop": " two three"}, " one", "stop_sequence", 3),
        (
            COUNT,
            {"burst": 2},
            {"stop": "e tw", "include_stop": True},
            " one tw",
            "stop_sequence",
            2,
        ),
        (COUNT, {}, {"stop": " four five"}, COUNT, "eos_token", 4),
        (COUNT, {}, {"stop": " two", "max_tokens": 2}, " one", "stop_sequence", 2),
        ("a🦜b", {"burst": 4}, {}, "a🦜b", "eos_token", 5),
    ],
)
async def test_text_ending_and_usage_are_the_same_on_every_route(
    served, script, tokens, behaviour, fields, text, reason, count
):
    script(tokens, prompt="Go", **behaviour)
    events = await stream_of(served, **fields)
    details = events[-1]["details"]
    assert ("".join(texts(events)), details["finish_reason"], details["generated_tokens"]) == (
        text,
        reason,
        count,
    )

    same = {
        "include_stop_str_in_output" if k == "include_stop" else k: v for k, v in fields.items()
    }
    openai = (
        await served.post("/v1/completions", json={"prompt": "Go", "temperature": 0} | same)
    ).json()
    assert (openai["choices"][0]["text"], openai["usage"]["completion_tokens"]) == (text, count)
    triton = (
        await served.post("/v2/models/ensemble/generate", json={"text_input": "Go"} | same)
    ).json()
    assert (triton["text_output"], triton["finish_reason"]) == (text, reason)


async def test_only_a_partial_stop_is_held(served, script):
    script(COUNT, prompt="Go")
    expected = [" one", "", " two three"] if served.row[2] else [COUNT, ""]
    assert texts(await stream_of(served, stop=" two four"))[:3] == expected


async def test_details_lists_the_tokens_with_or_without_log_probabilities(served, script):
    script(COUNT, prompt="Go")
    reply = await served.post("/generate", json={"inputs": "Go", "details": True})
    assert "".join(token["text"] for token in reply.json()["details"]["tokens"]) == COUNT


@pytest.mark.parametrize("backend", ROWS, ids=lambda row: row[0], indirect=True)
async def test_text_after_a_stop_is_an_overrun_only_where_there_are_ids(served, script):
    script(COUNT, prompt="Go", honours_stops=False)
    *_, last = events = await stream_of(served, stop=" two")
    has_ids = served.row[1] == "engine"
    assert "".join(texts(events)) == " one"
    assert last.get("code") == ("stop_overrun" if has_ids else None)
    assert (events[0]["token"]["id"] == -1) != has_ids


@pytest.mark.parametrize("backend", ROWS, ids=lambda row: row[0], indirect=True)
async def test_a_failure_is_the_last_event_and_leaks_no_trace(served, script):
    script(" one", prompt="Go", then="fail")
    *_, last = await stream_of(served)
    assert last["code"] == "backend_error"
    assert "Traceback" not in last["error"]


@pytest.mark.parametrize("backend", [row for row in ROWS if row[2]], ids=str, indirect=True)
async def test_a_generation_that_nobody_wants_is_ended(served, script):
    played = script(COUNT, prompt="Go", honours_stops=False, gate_at=2)
    assert (await stream_of(served, stop="wo"))[-1]["generated_text"] == " one t"
    await eventually(lambda: not any(r.in_flight for r in served.model.fleet.replicas))
    assert await played.ended() == served.row[2]


async def test_it_does_what_info_lists_and_refuses_the_rest_by_name(served, script):
    script(COUNT, prompt="Go")
    [model] = (await served.get("/info")).json()["models"]
    assert model["dialect"] == served.row[1]
    for ability, fields in ASKS.items():
        if "prompt" in fields:
            reply = await served.post("/v1/completions", json=fields)
        else:
            reply = await served.post("/generate", json={"inputs": "Go"} | fields)
        assert reply.is_success == (ability in model["abilities"]), ability
        if not reply.is_success:
            name = "token ids" if "inputs" in fields else next(k for k in fields if k != "prompt")
            assert (reply.status_code in (400, 422), name in reply.text) == (True, True)


async def test_a_refusal_names_the_field_that_the_caller_sent(triton):
    chat = {"messages": [{"role": "user", "content": "Go"}]}
    requests = [
        ("/v1/chat/completions", chat, {"response_format": {"type": "json_object"}}),
        ("/v1/completions", {"prompt": "Go"}, {"guided_regex": "a"}),
        ("/v1/completions", {"prompt": "Go"}, {"min_tokens": 1}),
        ("/v2/models/llmapi/generate", {"text_input": "Go"}, {"min_length": 1}),
        ("/generate", {"inputs": "Go"}, {"stop_token_sequences": [[5, 6]]}),
    ]
    async with running_gateway(triton.address, model="llmapi") as gateway:
        for route, body, field in requests:
            reply = await gateway.post(route, json=body | field)
            [name] = field
            assert f"\"{name} is not supported by this model: Triton's LLM API" in reply.text


@pytest.mark.parametrize(
    ("column", "model"), list(enumerate(["tensorrt_llm", "llmapi", "bls", "vllm"], 1))
)
async def test_the_docs_table_of_abilities_is_true(triton, column, model, tmp_path):
    engine = {"pretrained_config": {"vocab_size": 49152}, "build_config": {"max_seq_len": 99}}
    (tmp_path / "config.json").write_text(json.dumps(engine))
    (tmp_path / "chat.jinja").write_text("{{ messages[0].content | map(attribute='type') | join }}")
    settings = {"engine_config": tmp_path, "chat_template": tmp_path / "chat.jinja"}
    settings |= {"max_logits_mib": 1, "max_images": 1}
    page = (Path(__file__).parents[2] / "docs" / "dialects.md").read_text()
    rows = re.findall(r"^\| `(\w+)`[^|]*\|((?: (?:yes|no) \|){5})$", page, re.MULTILINE)
    assert [name for name, _ in rows] == ["streaming", *ABILITIES]
    assert all(cells.startswith(" yes") for _, cells in rows)  # The dialect `tokens` has them all.
    async with running_gateway(triton.address, model=model, **settings) as gateway:
        abilities = (await gateway.get("/info")).json()["models"][0]["abilities"]
    assert [name for name, cells in rows if "yes" in cells.split("|")[column]] == abilities


async def test_vllm_gets_its_own_options_and_its_counts_are_used(triton, script):
    played = script(COUNT, prompt="Go")
    async with running_gateway(triton.address, model="vllm") as gateway:
        *_, last = await stream_of(
            gateway, stop=" four", grammar={"type": "regex", "value": ".*"}, max_tokens=9
        )
    assert last["details"]["input_length"] == 77
    assert json.loads((await played.received())["sampling_parameters"][0]) == {
        "max_tokens": 9,
        "temperature": 0,
        "stop": [" four"],
        "include_stop_str_in_output": True,
        "structured_outputs": '{"regex": ".*"}',
    }


async def test_the_llm_api_as_it_ships_answers_in_one_burst_and_is_told_no_stops(triton, script):
    played = script(COUNT, prompt="Go")
    async with running_gateway(triton.address, model="llmapi_burst") as gateway:
        [only] = await stream_of(gateway, stop=" three")
    assert (only["generated_text"], only["details"]["generated_tokens"]) == (" one two", 3)
    assert "sampling_param_stop" not in await played.received()


async def test_a_text_backend_adds_the_only_bos_and_needs_no_provable_tokenizer(triton, script):
    played = script(" one", prompt="Go")
    async with running_gateway(
        triton.address, model="vllm", tokenizer=str(folder("mistral"))
    ) as gateway:
        await stream_of(gateway, inputs="<s>Go")
        assert (await played.received())["text_input"] == ["Go"]
        reply = await gateway.post("/generate", json={"inputs": "Go", "add_special_tokens": False})
        assert "add_special_tokens" in reply.json()["error"]
    for model, status in ("vllm", 200), ("tensorrt_llm", 503):
        async with running_gateway(
            triton.address, model=model, tokenizer="distilbert/distilbert-base-uncased"
        ) as gateway:
            assert (
                await gateway.post("/generate", json={"inputs": "Go", "max_tokens": 5})
            ).status_code == status
