"""`demo` and `cpu-triton`, as a user runs them, with the real model."""

import json
import re
import shlex
import signal
from pathlib import Path

import psutil
import pytest

from gateway.config.settings import DEFAULT_HF_MODEL
from gateway.cpu import launch
from gateway.errors import SetupError
from tests.support.gateway import Client, command, events_of, texts
from tests.support.triton import eventually

pytestmark = pytest.mark.slow


def shared_memory(processes):
    paths = {region.path for process in processes for region in process.memory_maps()}
    return [Path(path) for path in paths if path.startswith("/dev/shm/")]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_the_printed_curl_line_streams_up_to_its_stop(demo):
    *_, url, _, body = shlex.split(re.search(r"curl .*", demo.output)[0])
    assert json.loads(body) == {"prompt": "1, 2, 3, 4,", "stop": " 8", "stream": True}
    events = events_of(await demo.post(url, content=body))
    assert "".join(texts(events)) == " 5, 6, 7,"
    assert events[-1]["details"]["matched_stop"] == " 8"


async def test_the_real_model_ends_its_own_turn_beside_one_that_is_cut(demo):
    chat = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
    body = {"requests": [{"inputs": chat}, {"inputs": "1, 2, 3,", "max_tokens": 3}]}
    answer, count = (await demo.post("/generate", json=body)).json()["results"]
    assert "Paris" in answer["generated_text"]
    assert answer["details"]["finish_reason"] == "eos_token"
    assert (count["generated_text"], count["details"]["finish_reason"]) == (" 4,", "length")


@pytest.mark.parametrize(
    ("victim", "signum", "status", "last_words"),
    [
        ("demo", signal.SIGINT, 0, "Serving"),
        ("demo", signal.SIGTERM, 0, "Serving"),
        ("tritonserver", signal.SIGKILL, 1, "Triton was killed by SIGKILL"),
        ("triton_python", signal.SIGKILL, 1, "runs Triton's model died"),
    ],
)
async def test_however_the_demo_ends_nothing_is_left(victim, signum, status, last_words):
    with command("demo", "--port", 0) as demo:
        async with Client(await demo.url()) as client:
            assert await client.is_healthy()
        parent = psutil.Process(demo.process.pid)
        family = parent.children(recursive=True)
        regions = shared_memory(family)
        assert any(region.exists() for region in regions)
        next((p for p in family if p.name().startswith(victim)), parent).send_signal(signum)
        assert await demo.status() == status
        assert last_words in demo.messages()[-1]
        assert "Traceback" not in demo.output()
    assert await eventually(lambda: all(map(is_gone, family)))
    assert not any(region.exists() for region in regions)


async def test_cpu_triton_prints_a_serve_line_that_works():
    with command("cpu-triton", "--port", 0) as triton:
        line = await triton.says(r"triton-gateway (serve .*)\n", 600)
        with command(*shlex.split(line[1]), "--port", 0) as gateway:
            async with Client(await gateway.url()) as client:
                body = {"inputs": "1, 2,", "max_tokens": 2, "model": DEFAULT_HF_MODEL}
                reply = await client.post("/generate", json=body)
    assert reply.json()["generated_text"] == " 3"


async def test_a_model_that_does_not_load_is_explained(tmp_path):
    with command("cpu-triton", "--port", 0, "--hf-model", tmp_path) as triton:
        assert await triton.status() == 1
        assert "config.json" in triton.output().splitlines()[-1]


def test_where_the_wheel_cannot_run_the_demo_points_to_compose(monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    with (
        pytest.raises(SetupError, match="docker compose up"),
        launch.running_cpu_triton("a", "::1", 0),
    ):
        pass


async def test_a_second_turn_finds_the_first_in_the_cache(demo):
    async def turn(messages):
        reply = await demo.sdk.chat.completions.create(model=None, messages=messages, max_tokens=2)
        return reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens

    messages = [{"role": "user", "content": "Remember this. " * 30}]
    first_tokens, _ = await turn(messages)
    messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "What?"}]
    _, cached = await turn(messages)
    assert first_tokens - 32 < cached <= first_tokens + 2
