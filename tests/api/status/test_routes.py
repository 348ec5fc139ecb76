from gateway import __version__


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
