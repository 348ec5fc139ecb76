import pytest

from tests.support.gateway import running_gateway, texts
from tests.support.tokenizers import ids
from tests.support.triton import ENGINE_RELEASES

COUNT = " one two three four"
SAMPLING = {"temperature", "runtime_top_k", "runtime_top_p", "seed"}


@pytest.mark.parametrize("release", ENGINE_RELEASES)
@pytest.mark.slow
async def test_every_release_takes_every_parameter(triton, script, release):
    seed, minimum = ("seed", "min_tokens") if release == "1.x" else ("random_seed", "min_length")
    async with running_gateway(triton.address, model=release) as gateway:
        played = script(COUNT, burst=3, then="hang")
        parameters = {"temperature": 0.5, "top_k": 7, "top_p": 0.25, "seed": 2**63, "max_tokens": 9}
        parameters |= {"repetition_penalty": 1.5, "presence_penalty": -1, "frequency_penalty": 2}
        parameters |= {"bad_words": ["one"], "min_new_tokens": 1, "logprobs": True}
        events = await gateway.events(played, stop=" four", **parameters)

        assert texts(events) == [" one", " two", " three", ""]
        assert [event["token"]["logprob"] for event in events] == [-0.125, -0.25, -0.375, -0.5]
        assert await played.ended() == "stopped"
        assert await played.received() == {
            "input_ids": played.prompt,
            "input_lengths": [2],
            "request_output_len": [9],
            "streaming": [True],
            "end_id": [2],
            "bad_words_list": [*ids("one"), *ids(" one"), 1, 2],
            "temperature": [0.5],
            "runtime_top_k": [7],
            "runtime_top_p": [0.25],
            "repetition_penalty": [1.5],
            "presence_penalty": [-1],
            "frequency_penalty": [2],
            "return_log_probs": [True],
            seed: [2**63],
            minimum: [1],
        }


async def test_stop_words_are_joined_with_their_ends(gateway, script):
    played = script(COUNT)
    await gateway.generate(played, stop_token_sequences=[[13, 13], [2659], [835, 4007, 22137]])
    assert (await played.received())["stop_words_list"] == [
        *(13, 13, 2659, 835, 4007, 22137),
        *(2, 3, 6, -1, -1, -1),
    ]


@pytest.mark.parametrize(
    "parameters",
    [{}, {"seed": 4}, {"temperature": 0, "top_p": 0.5, "do_sample": True}, {"temperature": 1e-50}],
)
async def test_greedy_is_top_k_1_and_reports_no_seed(gateway, script, parameters):
    played = script(COUNT)
    assert (await gateway.generate(played, **parameters)).json()["details"]["seed"] is None
    assert {k: v for k, v in (await played.received()).items() if k in SAMPLING} == {
        "runtime_top_k": [1]
    }


@pytest.mark.parametrize(
    "parameters", [{"do_sample": True}, {"temperature": 2}, {"top_k": 5}, {"top_p": 1}]
)
async def test_sampling_always_sends_top_p_and_a_fresh_seed(gateway, script, parameters):
    played, seeds = script(COUNT), set()
    for _ in range(2):
        seed = (await gateway.generate(played, **parameters)).json()["details"]["seed"]
        inputs = await played.received()
        assert (inputs["runtime_top_p"], inputs["seed"]) == ([1], [seed])
        seeds.add(seed)
    assert len(seeds) == 2


@pytest.mark.parametrize("model", ["burst", "burst_echoing", "burst_excluding"])
@pytest.mark.slow
async def test_a_model_that_is_not_decoupled_answers_in_one_burst(triton, script, caplog, model):
    async with running_gateway(triton.address, model=model) as gateway:
        assert "not decoupled" in caplog.text
        for tokens, limit, text, reason in [
            (COUNT, 9, " one two", "stop_sequence"),
            (COUNT, 2, " one two", "length"),
            (" one", 9, " one", "eos_token"),
            ("", 9, "", "eos_token"),
        ]:
            events = await gateway.events(
                script(tokens), stop=" three", max_tokens=limit, logprobs=True
            )
            assert ("".join(texts(events)), events[-1]["details"]["finish_reason"]) == (
                text,
                reason,
            )


async def test_a_request_that_needs_a_missing_input_is_refused_by_name(triton, script):
    async with running_gateway(triton.address, model="trimmed") as gateway:
        reply = await gateway.generate(script(COUNT), bad_words="one")
        assert reply.status_code == 422
        assert "bad_words_list" in reply.json()["error"]
        assert "bad_words" not in (await gateway.get("/info")).json()["models"][0]["abilities"]
        assert (await gateway.generate(script(COUNT), presence_penalty=0)).status_code == 200


@pytest.mark.parametrize(
    ("model", "hint"),
    [
        ("useless", "sequence_length"),
        ("absent", "tensorrt_llm, trimmed"),
        ("unknown", "fit none of the dialects that the gateway knows: tokens ("),
    ],
)
@pytest.mark.slow
async def test_a_model_that_cannot_be_served_is_explained(triton, caplog, model, hint):
    async with running_gateway(triton.address, model=model) as gateway:
        reply = await gateway.get("/health")
    assert reply.status_code == 503
    assert hint in reply.json()["error"]
    assert caplog.text.count(hint) == 1


@pytest.mark.parametrize("model", ["normalizing", "normalizing_by_default"])
async def test_normalized_log_probabilities_are_refused_with_the_cure(triton, script, model):
    async with running_gateway(triton.address, model=model) as gateway:
        refusal = await gateway.generate(script(" one"), logprobs=True)
        details = (await gateway.generate(script(" one"), details=True)).json()["details"]
    assert "normalize_log_probs is set to false" in refusal.json()["error"]
    assert {token["logprob"] for token in details["tokens"]} == {None}


@pytest.mark.parametrize(("model", "name"), [("1.x", "seed"), ("llmapi", "sampling_param_seed")])
async def test_tensorrt_llm_gets_a_fresh_seed_for_each_choice(triton, script, model, name):
    played = script(" one", prompt="Go")
    async with running_gateway(triton.address, model=model) as gateway:
        await gateway.post("/v1/completions", json={"prompt": "Go", "n": 3})
    assert len({entry["inputs"][name][0] for entry in played.journal()}) == 3
