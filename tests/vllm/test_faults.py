"""The gateway's side of the token protocol, against a stand-in that misbehaves in a real Triton."""

import asyncio
import json
import shutil
from itertools import count
from pathlib import Path
from unittest.mock import Mock

import pytest

from gateway.cpu.server import running_triton
from gateway.model_folders import shipped_model
from gateway.triton import token_protocol
from gateway.triton.dialects.base import EncodedRequest
from gateway.triton.shared_rpc import SharedRpc
from tests.support.gateway import LiveStream, command, events_of, running_gateway, texts
from tests.support.tokenizers import ids
from tests.support.triton import eventually

pytestmark = [pytest.mark.triton, pytest.mark.slow]

DESCRIPTION = {
    "version": 1,
    "engine": "a stand-in",
    "name": "m",
    "context_size": 100,
    "vocabulary_size": 49152,
    "end_ids": [2],
    "sample": {"text": "the fox", "ids": ids("the fox")},
    "adapters": [],
    "guide_library": "llguidance",
    "max_top_logprobs": 3,
    "max_images": 0,
    "generates": True,
    "embeds": False,
    "caches_prefixes": True,
}
PROMPTS = count(1000)


class StandIn:
    def __init__(self, repository, name, **changes):
        self.folder = repository / name / "1"
        self.folder.mkdir(parents=True)
        shutil.copy(shipped_model("vllm_tokens") / "config.pbtxt", self.folder.parent)
        shutil.copy(Path(__file__).with_name("stand_in.py"), self.folder / "model.py")
        (self.folder / "description.json").write_text(json.dumps(DESCRIPTION | changes))

    def play(self, updates, resumed=None):
        """The body of a request that gets these updates, each in a response of its own."""
        prompt = next(PROMPTS)
        (self.folder / f"{prompt}.json").write_text(json.dumps(updates))
        if resumed:
            (self.folder / f"{prompt}-resumed.json").write_text(json.dumps(resumed))
        return {"inputs": [prompt], "stream": True}

    def journal(self, body):
        lines = (self.folder / f"{body['inputs'][0]}.journal").read_text().splitlines()
        return list(map(json.loads, lines))


def says(*words, finish=None):
    updates = [{"index": index, "ids": ids(word)} for index, word in enumerate(words)]
    return [*updates, {"index": len(words), "ids": [2], "finish": finish}] if finish else updates


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    stand_in = StandIn(repository, "m")
    StandIn(repository, "older", version=0)
    StandIn(repository, "newer", version=2)
    with running_triton(repository) as stand_in.triton:
        yield stand_in


@pytest.fixture(scope="module")
async def gateway(stand_in):
    async with running_gateway(stand_in.triton.address, model="m") as gateway:
        yield gateway


async def test_an_ending_that_overtakes_its_tokens_waits_for_them(gateway, stand_in):
    one, two, three, end = says(" one", " two", " three", finish="stop")
    events = events_of(await gateway.post("/generate", json=stand_in.play([end, two, one, three])))
    assert (texts(events), events[-1]["details"]["finish_reason"]) == (
        [" one", " two", " three", ""],
        "eos_token",
    )


async def test_a_token_after_a_stop_sequence_is_an_overrun(gateway, stand_in):
    body = stand_in.play(says(" one", " two", " three")) | {"stop": " two"}
    *_, last = events = events_of(await gateway.post("/generate", json=body))
    assert ("".join(texts(events)), last["code"]) == (" one", "stop_overrun")
    assert stand_in.journal(body)[0]["stop_sequences"] == [ids(" two")]
    await eventually(lambda: not gateway.model.fleet.replicas[0].in_flight, 4)


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ({"error": {"code": "internal_error", "message": "/opt/run.py"}}, "backend_error"),
        ({"error": {"code": "a later code", "message": "/opt/run.py"}}, "backend_error"),
        ({"error": {"code": "prompt_too_long", "message": ""}}, "invalid_request"),
        ({"error": {"code": "unknown_adapter", "message": ""}}, "backend_unavailable"),
        ({"finish": "aborted"}, "backend_unavailable"),
        ({"finish": "no reason", "ids": []}, "internal_error"),
    ],
)
async def test_a_failure_is_the_last_event_after_the_held_text(gateway, stand_in, ending, code):
    other = LiveStream(gateway, stand_in.play(says(" other")))
    body = stand_in.play([*says(" one"), {"index": 1, "finish": "error"} | ending])
    reply = await gateway.post("/generate", json=body | {"stop": " one two"})
    *_, last = events = events_of(reply)
    assert ("".join(texts(events)), last["code"], "/opt" in reply.text) == (" one", code, False)
    await other.reaches(1)
    assert not other.task.done()
    other.task.cancel()


async def test_tritons_own_refusal_reaches_only_its_request(gateway, stand_in):
    other = LiveStream(gateway, stand_in.play(says(" other")))
    await other.reaches(1)
    reply = await gateway.post("/generate", json=stand_in.play("Exceeds maximum queue size"))
    assert (reply.status_code, other.task.done()) == (429, False)
    other.task.cancel()


async def test_a_generation_that_ends_before_it_is_sent_never_reaches_triton():
    taken = []

    async def infer(requests):
        taken.extend([request.id async for [request] in requests])
        yield b""

    def start(request_id):
        request = token_protocol.message("m", {"operation": "generate"})
        request.id = request_id
        return rpc.start(EncodedRequest(request, None, Mock()), Mock(), ())

    rpc = SharedRpc(infer, "m", Mock())
    dropped, _ = start("dropped"), start("kept")
    dropped.stop()
    rpc.close()
    await asyncio.gather(rpc.task, dropped.task)
    assert taken == ["kept"]


async def test_a_limit_that_the_model_describes_is_named(gateway):
    reply = await gateway.post(
        "/generate", json={"inputs": "Go", "top_n_tokens": 4, "max_tokens": 1}
    )
    assert "top_n_tokens can list at most 3" in reply.text


async def test_an_old_call_takes_no_new_generations_and_an_idle_one_is_closed(
    gateway, stand_in, monkeypatch
):
    [replica] = gateway.model.fleet.replicas
    await eventually(lambda: all(rpc.task.done() for rpc in replica._shared_rpcs))
    monkeypatch.setattr("gateway.triton.shared_rpc.ACCEPT_FOR_S", 0)
    streams = [LiveStream(gateway, stand_in.play(says(" one"))) for _ in range(2)]
    for stream in streams:
        await stream.reaches(1)
    assert [rpc.task.done() for rpc in replica._shared_rpcs] == [False, False]
    for stream in streams:
        stream.task.cancel()
    await eventually(lambda: all(rpc.task.done() for rpc in replica._shared_rpcs))


@pytest.mark.parametrize(
    ("model", "cure"), [("older", "init DIR --force"), ("newer", "upgrade the gateway")]
)
async def test_another_version_of_the_protocol_is_named_with_its_cure(stand_in, model, cure):
    async with running_gateway(stand_in.triton.address, model=model) as gateway:
        reply = await gateway.post("/generate", json={"inputs": "Go"})
    assert (reply.status_code, "of the token protocol" in reply.text, cure in reply.text) == (
        503,
        True,
        True,
    )
    with command(
        "serve", "--triton", stand_in.triton.address, "--model", model, "--port", 0
    ) as served:
        assert (await served.status(), cure in served.output()) == (1, True)


@pytest.mark.parametrize(
    ("fields", "is_resumed"),
    [({}, True), ({"presence_penalty": 1}, False), ({"temperature": 1, "seed": 1}, False)],
)
async def test_a_stream_outlives_its_replica_if_the_result_would_be_the_same(
    tmp_path, fields, is_resumed
):
    stand_in = StandIn(tmp_path, "m")
    first, *_ = resumed = says(" three", finish="stop")
    first["prompt_tokens"] = 3
    body = stand_in.play(says(" one", " two"), resumed) | {"max_tokens": 9} | fields
    with running_triton(tmp_path) as a, running_triton(tmp_path) as b:
        async with running_gateway([a.address, b.address], model="m") as gateway:
            await eventually(lambda: all(r.is_ready for r in gateway.model.fleet.replicas))
            await (stream := LiveStream(gateway, body)).reaches(2)
            [request] = stand_in.journal(body)
            (a if a.process.pid == request["triton"] else b).process.kill()
            *_, last = events = await stream
    if is_resumed:
        assert ("".join(texts(events)), last["details"]["input_length"]) == (" one two three", 1)
        again = stand_in.journal(body)[1]
        assert (again["prompt"], again["max_tokens"]) == (body["inputs"] + ids(" one two"), 7)
    else:
        assert ("".join(texts(events)), last["code"]) == (" one two", "backend_unavailable")
