import asyncio

import pytest
from huggingface_hub import AsyncInferenceClient, InferenceClient
from huggingface_hub.errors import GenerationError, ValidationError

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
