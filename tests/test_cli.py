import asyncio
import os
import subprocess
import sys
from signal import SIGINT, SIGTERM

import pytest

from gateway.chat.families import REASONING_PARSERS, TOOL_PARSERS
from tests.support.gateway import Client, command, events_of
from tests.support.tokenizers import folder

pytestmark = pytest.mark.slow

PARSER_NAMES = {
    "tool-parser": ", ".join(["auto", *TOOL_PARSERS]),
    "reasoning-parser": ", ".join(["auto", "none", *REASONING_PARSERS]),
}


def serve(*flags, **variables):
    defaults = {"GATEWAY_TOKENIZER": str(folder("smollm2")), "GATEWAY_PORT": "0"}
    return command("serve", *flags, env=os.environ | defaults | variables)


@pytest.mark.parametrize("workers", [1, 2])
async def test_serve_says_one_line_and_flags_beat_variables(triton, script, workers):
    variables = {"GATEWAY_TRITON": triton.address, "GATEWAY_SERVED_NAME": "loser"}
    with serve("--served-name", "winner", "--workers", workers, **variables) as gateway:
        async with Client(url := await gateway.url()) as client:
            reply = await client.generate(script(" hi"), model="winner")
        assert reply.json()["generated_text"] == " hi"
    line, _ = gateway.messages()
    assert line.endswith(
        f"Serving winner at {url}, from model 'tensorrt_llm' on Triton at {triton.address}."
    )


@pytest.mark.parametrize("signals", [[SIGTERM], [SIGINT, SIGINT]])
async def test_a_stream_that_is_open_at_shutdown_gets_its_ending(triton, script, signals):
    played = script(" one", then="hang")
    with serve("--triton", triton.address, "--shutdown-grace", 2) as gateway:
        async with Client(await gateway.url()) as client:
            body, headers = {"inputs": played.prompt}, {"x-request-id": "mine"}
            calling = asyncio.create_task(
                client.post("/generate_stream", json=body, headers=headers)
            )
            await played.received()
            for signum in signals:
                gateway.process.send_signal(signum)
                await gateway.says("for 1 open streams")
            assert "shutting down" in events_of(await calling)[-1]["error"]
        assert await gateway.status() == 0
        assert len(gateway.messages()) == 3
    assert await played.ended() == "stopped"


async def test_a_log_line_has_its_requests_id_and_stays_one_line(triton, script):
    with serve("--triton", triton.address) as gateway:
        async with Client(await gateway.url()) as client:
            reply = await client.generate(script([], then="fail"))
    _, line, _ = gateway.messages()
    assert f"[{reply.headers['x-request-id']}] Triton reported an error" in line


@pytest.mark.parametrize(
    ("flags", "variables", "sentence"),
    [
        (["--chat-template", os.devnull], {}, "is empty"),
        (["--tokenizer", "./no/such"], {}, "There is no folder './no/such'"),
        (["--tokenizer", "no/such"], {"HF_HUB_OFFLINE": "1"}, "set HF_TOKEN if the model is gated"),
        (["--tritn", "a:1"], {}, "the nearest is --triton"),
        (["--tokenizer", "/"], {}, "has no tokenizer.json"),
        (["--triton", "host:port"], {}, "--triton: 'host:port' is not HOST:PORT"),
        (["--api-key", ""], {}, "--api-key: the value is empty"),
        (["--triton-cert", "a.pem"], {}, "needs both"),
        (["--triton-ca", "nowhere.pem"], {}, "Cannot use nowhere.pem"),
        ([], {"GATEWAY_WORKERS": "many"}, "GATEWAY_WORKERS: input should be a valid integer"),
        (["--eos-token-ids", "99999"], {}, "End id 99999 is outside the vocabulary"),
        (["--engine-config", "nowhere.json"], {}, "Cannot read nowhere.json"),
    ],
)
async def test_a_mistake_gets_one_sentence(flags, variables, sentence):
    with serve(*flags, **variables) as gateway:
        assert await gateway.status() == 1
        [line] = gateway.messages()
    assert sentence in line


@pytest.mark.parametrize("setting", PARSER_NAMES)
@pytest.mark.parametrize("in_file", [False, True], ids=["flag", "file"])
async def test_a_wrong_parser_is_refused_with_its_source_and_the_names(setting, in_file, tmp_path):
    flags, source = [f"--{setting}", "nope"], f"--{setting}"
    if in_file:
        (file := tmp_path / "gateway.toml").write_text(f"[[models]]\n{setting} = 'nope'")
        flags, source = ["--config", file], f"{setting} in model 1 of {file}"
    with serve(*flags) as gateway:
        assert await gateway.status() == 1
        [line] = gateway.messages()
    assert line == f"triton-gateway: {source}: 'nope' is not one of {PARSER_NAMES[setting]}."


async def test_help_lists_the_names_of_the_parsers():
    with serve("--help", COLUMNS="1000") as gateway:
        assert await gateway.status() == 0
        options = gateway.output().split("\n  --")
    for setting, names in PARSER_NAMES.items():
        [option] = [text for text in options if text.startswith(f"{setting} ")]
        assert f"(one of {names})" in option


async def test_a_port_in_use_gets_one_sentence(triton):
    with serve("--port", triton.address.rpartition(":")[2]) as gateway:
        assert await gateway.status() == 1
        assert "Address already in use" in gateway.output()


def test_a_plain_start_imports_neither_torch_nor_transformers():
    code = f"""
import sys, gateway.cli, gateway.server.serving, gateway.tokenizer
gateway.tokenizer.Tokenizer.load({str(folder("smollm2"))!r})
print({{"torch", "transformers"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
