import json

import httpx
import pytest

from tests.support.gateway import running_gateway
from tests.support.tokenizers import ids

COUNT = " one two three four"
ROUTE = "/v2/models/ensemble/generate"


def events(reply):
    assert reply.text.endswith("}\n\n")
    return [json.loads(event.removeprefix("data: ")) for event in reply.text.split("\n\n")[:-1]]


@pytest.mark.parametrize("version", ["", "/versions/1"])
@pytest.mark.parametrize(
    ("model", "route", "body"),
    [
        (
            "bls",
            "generate_stream",
            {"max_tokens": 1, "stream": True, "bad_words": "", "pad_id": 2, "end_id": 2},
        ),
        ("bls", "generate", {"max_tokens": 4, "id": "mine", "exclude_input_in_output": True}),
        ("vllm", "generate_stream", {"stream": True, "sampling_parameters": '{"max_tokens": 4}'}),
        (
            "vllm",
            "generate",
            {"parameters": {"stream": False, "sampling_parameters": '{"max_tokens": 4}'}},
        ),
    ],
)
@pytest.mark.slow
async def test_the_wire_format_is_tritons_own_plus_a_finish_reason(
    triton, script, model, version, route, body
):
    script(COUNT, prompt="Count")
    path, body = f"/v2/models/{model}{version}/{route}", {"text_input": "Count"} | body
    async with httpx.AsyncClient() as http, running_gateway(triton.address, model=model) as gateway:
        theirs, ours = (
            await http.post(triton.http_url + path, json=body),
            await gateway.post(path, json=body),
        )
    assert ours.status_code == theirs.status_code == 200
    assert theirs.headers["content-type"].startswith(ours.headers["content-type"])
    read = events if route == "generate_stream" else lambda reply: [reply.json()]
    *first, last = read(ours)
    assert last.pop("finish_reason") == "length"
    assert [*first, last] == read(theirs)


@pytest.mark.parametrize(
    ("body", "text", "sent"),
    [
        (
            {"max_tokens": 9, "stop_words": "", "bad_words": "", "top_k": 0, "top_p": 0.0},
            COUNT,
            {"runtime_top_k": [1]},
        ),
        (
            {"text_input": ["Count"], "max_tokens": [[2]], "beam_width": 1, "length_penalty": 1.0},
            " one two",
            {},
        ),
        ({"stop_words": [" three"], "exclude_input_in_output": False}, "Count one two", {}),
        (
            {"parameters": {"temperature": 0.5, "random_seed": 7, "min_length": 2}},
            COUNT,
            {"seed": [7], "min_tokens": [2]},
        ),
        (
            {"sampling_parameters": '{"temperature": "0.5", "top_k": -1, "stop": "e t"}'},
            " on",
            {"temperature": [0.5]},
        ),
        (
            {"sampling_param_max_tokens": 3, "sampling_param_stop": [" two"]}
            | {"sampling_param_top_k": 4, "sampling_param_exclude_input_from_output": False},
            "Count one",
            {"request_output_len": [3], "runtime_top_k": [4]},
        ),
        ({"sampling_param_min_tokens": 2, "sampling_param_n": 1}, COUNT, {"min_tokens": [2]}),
        ({"end_id": ids(" two")[0]}, " one", {"end_id": ids(" two")}),
        (
            {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "[ a-z]+"},
            COUNT,
            {"guided_decoding_guide": ["[ a-z]+"]},
        ),
    ],
)
async def test_the_bodies_that_people_send_today_work_before_the_engine(
    gateway, script, body, text, sent
):
    played = script(COUNT, prompt="Count")
    assert (await gateway.post(ROUTE, json={"text_input": "Count"} | body)).json()[
        "text_output"
    ] == text
    assert (await played.received()).items() >= sent.items()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"beam_width": 2}, "beam_width is not supported"),
        ({"text_input": ["a", "b"]}, "text_input"),
        ({"guided_decoding_guide": "a+"}, "needs a guided_decoding_guide_type"),
        (
            {"guided_decoding_guide_type": "json", "guided_decoding": {"regex": "a"}},
            "guided_decoding_guide and guided_decoding.regex ask for different",
        ),
        ({"max_token": 5}, "nearest known one is max_tokens"),
        ({"parameters": "[" * 99 + "]" * 99}, "nested more than 64"),
        ({"sampling_parameters": "{"}, "must be a JSON object"),
    ],
)
async def test_a_body_that_cannot_be_honoured_is_refused_by_name(gateway, body, cause):
    assert cause in (await gateway.post(ROUTE, json={"text_input": "a"} | body)).json()["error"]


@pytest.mark.parametrize("version", ["", "/versions/1"])
async def test_a_models_metadata_config_and_readiness_are_as_on_tritons_port(triton, version):
    async with httpx.AsyncClient() as http, running_gateway(triton.address, model="bls") as gateway:

        async def both(route):
            path = f"/v2/models/bls{version}{route}"
            return await gateway.get(path), await http.get(triton.http_url + path)

        ours, theirs = await both("")
        assert ours.json() == theirs.json()
        ours, theirs = await both("/ready")
        assert (
            (ours.status_code, ours.content) == (theirs.status_code, theirs.content) == (200, b"")
        )
        ours, theirs = [reply.json() for reply in await both("/config")]
        for key in "name", "max_batch_size", "input", "output", "model_transaction_policy":
            assert ours[key] == theirs[key]
        assert (ours["parameters"], bool(theirs["parameters"])) == ({}, True)
        assert (await gateway.get("/v2")).json().keys() == {"name", "version", "extensions"}
        for route, status in ("other", 404), ("other/ready", 404), ("bls/generate", 405):
            assert (await gateway.get(f"/v2/models/{route}")).status_code == status


async def test_an_overrun_is_the_last_event_and_another_name_is_unknown(gateway, script):
    script(COUNT, prompt="Count", honours_stops=False)
    body = {"text_input": "Count", "stop_words": " two"}
    assert events(await gateway.post(f"{ROUTE}_stream", json=body))[-1]["code"] == "stop_overrun"
    assert (await gateway.post("/v2/models/other/generate", json=body)).status_code == 404


async def test_an_offer_of_http2_as_from_java_does_not_lose_the_body(gateway, script):
    script(COUNT, prompt="Count")
    headers = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AA"}
    reply = await gateway.post(ROUTE, json={"text_input": "Count"}, headers=headers)
    assert reply.json()["text_output"] == COUNT


@pytest.mark.parametrize("key", ["42", "true", "[1]"])
async def test_a_text_field_that_looks_like_json_stays_text(gateway, key):
    reply = await gateway.post(ROUTE, json={"text_input": key, "id": key, "prompt_cache_key": key})
    assert reply.json()["id"] == key


async def test_a_version_that_would_not_be_the_one_to_answer_is_refused(gateway):
    reply = await gateway.post("/v2/models/ensemble/versions/2/generate", json={"text_input": "a"})
    assert (reply.status_code, "Only version 1" in reply.text) == (404, True)


@pytest.mark.parametrize("route", ["", "/ready", "/config"])
async def test_only_the_newest_version_is_described(gateway, route):
    assert (await gateway.get(f"/v2/models/ensemble/versions/2{route}")).status_code == 404
