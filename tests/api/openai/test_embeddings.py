"""`/v1/embeddings`. The scripted model's embedding of an input is its token ids, halved."""

import pytest

from tests.support.gateway import running_gateway
from tests.support.teams import key, teams_of
from tests.support.tokenizers import ids

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
async def embedder(triton):
    async with running_gateway(triton.address, model="vllm", served_name="e", lora="a") as gateway:
        yield gateway


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 1}])
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("Hello there", [ids("Hello there")]),
        (["One", "Two, three"], [ids("One"), ids("Two, three")]),
        ([5, 6], [[5, 6]]),
        ([[n, 7] for n in range(300)], [[n, 7] for n in range(300)]),
    ],
    ids=["text", "texts", "ids", "many"],
)
async def test_the_sdk_gets_each_inputs_embedding_in_order(embedder, given, expected, options):
    reply = await embedder.sdk.embeddings.create(model="e", input=given, **options)
    vectors = [[i / 2 for i in each[: options.get("dimensions")]] for each in expected]
    assert [(item.index, item.embedding) for item in reply.data] == list(enumerate(vectors))
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, expected))


@pytest.mark.parametrize(
    ("body", "sentence"),
    [
        ({}, "input is required"),
        ({"input": ""}, "empty"),
        ({"input": []}, "empty"),
        ({"input": [10**6]}, "outside the vocabulary"),
        ({"input": ["a"] * 2049}, "at most 2048"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ({"input": "a", "truncate_prompt_tokens": 5}, "truncate_prompt_tokens is not supported"),
        ({"input": "a", "dimensions": 999}, "Leave dimensions out"),
        ({"input": "a", "model": "a"}, "ignores adapters"),
    ],
)
async def test_a_bad_request_names_its_cause(embedder, body, sentence):
    reply = await embedder.post("/v1/embeddings", json=body)
    assert (reply.status_code, sentence in reply.text) == (400, True), reply.text


async def test_another_backend_refuses_by_name(gateway):
    reply = await gateway.post("/v1/embeddings", json={"input": "a"})
    assert "/v1/embeddings is not supported by this model" in reply.text


async def test_a_key_is_charged_the_input_alone(triton):
    async with teams_of(triton, key("embedder"), model="vllm") as [team]:
        await team.post("/v1/embeddings", json={"input": [[1, 2, 3], [4]]})
        names = ("key_requests_total", "key_input_tokens_total", "key_output_tokens_total")
        assert [await team.metric(name, key="embedder") for name in names] == [1, 4, 0]


@pytest.mark.parametrize(
    ("settings", "limits"),
    [({"max_streams": 1}, {}), ({"max_model_streams": 6}, {}), ({}, {"max_streams": 3})],
)
async def test_a_list_longer_than_the_free_streams_runs_in_turns(triton, settings, limits):
    async with teams_of(triton, key("a", **limits), model="vllm", **settings) as [team]:
        for _ in range(2):
            reply = await team.post("/v1/embeddings", json={"input": [[n] for n in range(40)]})
            assert [item["embedding"] for item in reply.json()["data"]] == [
                [n / 2] for n in range(40)
            ]
