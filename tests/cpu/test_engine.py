"""`cpu_llm` behaves as TensorRT-LLM's engine does, seen through Triton's own protocol."""

import asyncio
from types import SimpleNamespace

import grpc
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from gateway.cpu.launch import MODEL, write_model
from gateway.cpu.server import running_triton
from gateway.triton.responses import Response
from gateway.triton.tensors import Signature
from tests.support.triton import eventually

PROMPT = [15, 26, 37]


class Engine:
    def __init__(self, stub, config):
        self.stub, self.signature = stub, Signature(config)

    def request(self, request_id="a", input_ids=PROMPT, **inputs):
        defaults = {"input_ids": input_ids, "input_lengths": len(input_ids), "streaming": True}
        request = self.signature.request(defaults | {"request_output_len": 8} | inputs, [])
        request.id = request_id
        return request

    async def responses(self, **inputs):
        return [read(m) async for m in self.stub.ModelStreamInfer(iter([self.request(**inputs)]))]

    async def ids(self, **inputs):
        return [i for response in await self.responses(**inputs) for i in response.ids]


def read(message):
    def values(name, datatype):
        output = Response(message.SerializeToString()).numbers(name, datatype)
        return None if output is None else list(output)

    return SimpleNamespace(
        error=message.error_message,
        final=message.infer_response.parameters["triton_final_response"].bool_param,
        ids=values("output_ids", "INT32"),
        length=values("sequence_length", "INT32"),
        reused=values("kv_cache_reused_blocks", "INT32"),
        log_probs=values("output_log_probs", "FP32"),
    )


@pytest.fixture(scope="module")
def triton(tmp_path_factory, tiny_model):
    models = tmp_path_factory.mktemp("models")

    def variant(name, decoupled, **parameters):
        write_model(models, hf_model=tiny_model, **parameters)
        config = (models / MODEL).rename(models / name) / "config.pbtxt"
        text = config.read_text().replace(MODEL, name, 1)
        config.write_text(text.replace("decoupled: true", f"decoupled: {decoupled}"))

    variant(
        "limited", "true", max_sequence_length="10", max_input_length="4", tokens_per_response="3"
    )
    variant("burst", "false")
    variant("forgetful", "true", prefix_cache_mb="0")
    write_model(models, hf_model=tiny_model)
    with running_triton(models) as triton:
        yield triton


@pytest.fixture(scope="module")
async def engines(triton):
    async with grpc.aio.insecure_channel(triton.address) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        yield {
            name: Engine(
                stub, (await stub.ModelConfig(service_pb2.ModelConfigRequest(name=name))).config
            )
            for name in (MODEL, "limited", "burst", "forgetful")
        }


@pytest.fixture(scope="module")
def engine(engines):
    return engines[MODEL]


@pytest.fixture(scope="module")
async def greedy(engine):
    ids = await engine.ids()
    assert len(set(ids[:3])) == 3, "the tests need a prompt that is followed by different ids"
    return ids


async def test_each_response_has_one_new_id_and_the_last_is_final(engine, greedy):
    responses = await engine.responses()
    assert [(r.ids, r.length, r.log_probs) for r in responses] == [([i], [1], None) for i in greedy]
    assert [r.final for r in responses] == [False] * 7 + [True]


@pytest.mark.parametrize("at", [0, 2])
async def test_the_end_id_is_not_sent_and_an_empty_response_closes(engine, greedy, at):
    responses = await engine.responses(end_id=greedy[at])
    assert [(r.ids, r.final) for r in responses] == [
        *(([i], False) for i in greedy[:at]),
        ([], True),
    ]


async def test_the_minimum_holds_off_the_end_id_but_no_stop_word(engine, greedy):
    assert len(await engine.ids(end_id=greedy[0], min_tokens=3)) >= 3
    assert await engine.ids(stop_words_list=[greedy[1:3], [2, -1]], min_tokens=6) == greedy[:3]


async def test_a_stop_word_can_start_in_the_prompt(engine, greedy):
    assert await engine.ids(stop_words_list=[[PROMPT[-1], greedy[0]], [2, -1]]) == greedy[:1]


async def test_a_bad_word_is_never_completed(engine, greedy):
    assert greedy[0] not in await engine.ids(bad_words_list=[greedy[:1], [1]])
    first, second, *_ = await engine.ids(bad_words_list=[greedy[:2], [2, -1]])
    assert first == greedy[0]
    assert second != greedy[1]


@pytest.mark.parametrize(
    ("inputs", "is_greedy"),
    [
        ({"temperature": 5.0}, True),
        ({"runtime_top_k": 0, "runtime_top_p": 0.0}, True),
        ({"temperature": 0.0, "runtime_top_k": 50}, True),
        ({"runtime_top_p": 1e-6}, True),
        ({"temperature": 0.0, "runtime_top_p": 1e-6}, False),
        ({"runtime_top_k": 50}, False),
        ({"runtime_top_p": 0.9}, False),
    ],
)
async def test_top_k_and_top_p_decide_whether_it_samples(engine, greedy, inputs, is_greedy):
    assert (await engine.ids(**inputs) == greedy) == is_greedy


async def test_a_seed_repeats_whatever_else_is_running(engine):
    alone = await engine.ids(runtime_top_p=1.0)
    seeds = [0, 2**63, 0]
    first, other, again = await asyncio.gather(
        *(engine.ids(runtime_top_p=1.0, seed=s) for s in seeds)
    )
    assert alone == first == again != other


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
async def test_penalties_count_the_prompt(engine, penalty):
    ids = await engine.ids(input_ids=list(range(292)), **{penalty: 1000.0})
    assert sorted(ids) == list(range(292, 300))


async def test_log_probs_are_cumulative(engine):
    *earlier, last = await engine.responses(return_log_probs=True)
    assert [r.log_probs for r in earlier] == [last.log_probs[:n] for n in range(1, 8)]
    assert all(value < 0 for value in last.log_probs)


@pytest.mark.parametrize("model", [MODEL, "burst"])
async def test_without_streaming_it_answers_once_with_the_prompt_first(engines, greedy, model):
    [whole] = await engines[model].responses(streaming=False)
    [new] = await engines[model].responses(streaming=False, exclude_input_in_output=True)
    assert (whole.ids, new.ids) == (PROMPT + greedy, greedy)


async def test_the_sequence_limit_shortens_silently_and_ids_can_come_in_groups(engines, greedy):
    responses = await engines["limited"].responses()
    assert [r.ids for r in responses] == [greedy[:3], greedy[3:6], greedy[6:7]]


@pytest.mark.parametrize(
    ("model", "inputs", "text"),
    [
        (MODEL, {"input_lengths": 0}, "empty"),
        (MODEL, {"input_ids": [300]}, "vocabulary"),
        (MODEL, {"request_output_len": 0}, "request_output_len"),
        (MODEL, {"temperature": -1.0}, "temperature"),
        (MODEL, {"runtime_top_p": 1.5}, "runtime_top_p"),
        (MODEL, {"repetition_penalty": 0.0}, "repetition_penalty"),
        (MODEL, {"stop_words_list": [[1, 2], [2, 1]]}, "offsets"),
        (MODEL, {"stop_words_list": [[1, 2], [-1, 2]]}, "offsets"),
        (MODEL, {"bad_words_list": [[1, 2], [3, -1]]}, "offsets"),
        (MODEL, {"stop": True, "request_id": ""}, "needs the id"),
        (
            MODEL,
            {"bad_words_list": [list(range(300)), list(range(1, 301))], "runtime_top_p": 1.0},
            "cannot continue",
        ),
        ("limited", {"input_ids": [1] * 5}, "exceeds maximum input length (4)"),
        ("burst", {}, "Streaming is only supported"),
    ],
)
async def test_a_bad_request_gets_one_error(engines, model, inputs, text):
    [response] = await engines[model].responses(**inputs)
    assert text in response.error


async def test_requests_join_and_leave_while_another_runs_until_it_is_stopped(engine, greedy):
    call = engine.stub.ModelStreamInfer()
    await call.write(engine.request("long", request_output_len=90_000))
    assert read(await call.read()).ids == greedy[:1]
    assert await engine.ids() == greedy
    [unknown] = await engine.responses(request_id="unknown", stop=True)
    assert (unknown.error, unknown.final) == ("", True)

    await call.write(engine.request("long", stop=True))
    await call.done_writing()
    rest = []
    while (message := await call.read()) is not grpc.aio.EOF:
        rest.append(read(message))
    assert [r.ids for r in rest[:7]] == [[i] for i in greedy[1:]]
    assert {str(r.ids) for r in rest if r.final} == {"None", "[]"}


async def test_a_cancelled_rpc_is_noticed(triton, engine):
    call = engine.stub.ModelStreamInfer(iter([engine.request("gone", request_output_len=90_000)]))
    await call.read()
    call.cancel()
    assert await eventually(lambda: "Request 'gone' was cancelled" in triton.log())


async def test_a_known_prefix_is_reused_and_greedy_output_stays_the_same(engines):
    first = [n * 7 % 300 for n in range(100)]
    second, branch = [*first, *range(60)], [*first[:70], 5]
    for prompt, blocks in (first, 0), (second, 3), (branch, 2), (first[:64], 1), ([1, *first], 0):
        cached, fresh = [
            await engines[name].responses(input_ids=prompt, return_perf_metrics=True)
            for name in (MODEL, "forgetful")
        ]
        assert (cached[0].reused, fresh[0].reused) == ([blocks], [0])
        assert [response.ids for response in cached] == [response.ids for response in fresh]
