import asyncio

import jsonschema
import pytest
from huggingface_hub import AsyncInferenceClient, InferenceClient
from huggingface_hub.errors import GenerationError, ValidationError

from gateway import __version__
from tests.support.gateway import events_of

COUNT = " one two three four"


async def test_hugging_faces_client_works_unchanged(gateway, script):
    script(COUNT, prompt="Count:")
    client = InferenceClient(gateway.url)

    def generate(**options):
        result = client.text_generation("Count:", stop=[" three"], **options)
        return list(result) if options.get("stream") else result

    assert await asyncio.to_thread(generate) == " one two"
    assert await asyncio.to_thread(generate, stream=True) == [" one", " two", ""]
    result = await asyncio.to_thread(generate, details=True, do_sample=True, seed=0)
    assert (result.details.finish_reason, result.details.seed) == ("stop_sequence", 0)
    assert [token.logprob for token in result.details.tokens] == [-0.125, -0.25, -0.375]
    with pytest.raises(ValidationError, match="best_of"):
        await asyncio.to_thread(generate, best_of=2)


async def test_hugging_faces_async_client_raises_on_an_overrun(gateway, script):
    script(COUNT, prompt="Count on:", honours_stops=False)
    async with AsyncInferenceClient(gateway.url) as client:
        stream = await client.text_generation("Count on:", stop=[" two"], stream=True)
        assert [await anext(stream), await anext(stream)] == [" one", ""]
        with pytest.raises(GenerationError, match="after the stop"):
            await anext(stream)


async def test_info_describes_the_model(gateway):
    info = (await gateway.get("/info")).json()
    [model] = info["models"]
    assert (info["version"], model["dialect"], model["replicas_ready"]) == (
        __version__,
        "engine",
        1,
    )
    assert model["limits"] == {"max_total_tokens": 8192, "max_input_tokens": 8191}
    assert {"streaming", "logprobs"} < set(model["abilities"])


async def test_the_openapi_page_is_true_of_real_calls(gateway, script):
    assert "://" not in (await gateway.get("/docs")).text
    document = (await gateway.get("/openapi.json")).json()
    good = {"prompt": script(COUNT).prompt, "stop": " two", "parameters": {"details": True}}
    failing = {"inputs": script(" one", then="fail").prompt}
    batch = {"requests": [good, failing]}
    bodies = [good, failing, batch, batch | {"stream": True}, {"inputs": "a", "model": "b"}]
    chat = {"messages": [{"role": "user", "content": "Describe"}], "logprobs": True}
    script(COUNT, prompt=(await gateway.post("/tokenize", json=chat)).json()["ids"])
    script(COUNT, prompt="Describe")
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    others = {
        "/v2": [{"text_input": "Describe", "id": "a"}, {"text_input": ""}],
        "/tokenize": [{"inputs": "a"}, chat],
        "/v1/completions": [
            good,
            good | streamed | {"logprobs": 1},
            good | {"echo": True, "logprobs": 0},
        ],
        "/v1/chat/completions": [chat, chat | streamed],
    }
    for path, operations in document["paths"].items():
        [(method, operation)] = operations.items()
        for body in (
            [None] if method == "get" else others.get(path[:3] if "/v2" in path else path, bodies)
        ):
            if body:
                content = operation["requestBody"]["content"]["application/json"]
                jsonschema.validate(body, content["schema"])
            reply = await gateway.request(
                method, path.format(name="tensorrt_llm", version=1), json=body
            )
            kind = reply.headers["content-type"].partition(";")[0]
            schema = operation["responses"][str(reply.status_code)]["content"][kind]["schema"]
            assert schema
            read = {"text/event-stream": events_of, "text/plain": lambda reply: [reply.text]}
            for content in read.get(kind, lambda reply: [reply.json()])(reply):
                jsonschema.validate(content, schema | {"components": document["components"]})
