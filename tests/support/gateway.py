"""The gateway on a real socket, in the tests' own event loop or as a user starts it."""

import asyncio
import json
import re
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import cache, cached_property
from pathlib import Path
from unittest.mock import patch

import httpx
import openai
import psutil
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from gateway.config.settings import Settings
from gateway.server.app import create_app
from gateway.server.served import Served
from gateway.server.serving import server_config
from gateway.server.sockets import address_of, listen
from gateway.tokenizer import Tokenizer
from tests.support.tokenizers import folder
from tests.support.triton import eventually

EXECUTABLE = Path(sys.executable).with_name("triton-gateway")


class Client(httpx.AsyncClient):
    def __init__(self, url, **options):
        super().__init__(base_url=url, timeout=60, trust_env=False, **options)
        self.url, self.metrics_url = url, f"{url}/metrics"

    @cached_property
    def sdk(self):
        return openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    async def chat_ids(self, messages, **fields):
        return (await self.post("/tokenize", json={"messages": messages} | fields)).json()["ids"]

    async def generate(self, script, **fields):
        return await self.post("/generate", json={"inputs": script.prompt} | fields)

    async def events(self, script, **fields):
        return events_of(await self.generate(script, **fields | {"stream": True}))

    def follow(self, script, **fields):
        """Start a stream, for a test that acts while it is running."""
        return LiveStream(self, {"inputs": script.prompt} | fields)

    async def metric(self, name, **labels):
        """The sum of one metric over its series that have these labels."""
        families = text_string_to_metric_families((await self.get(self.metrics_url)).text)
        named = (s for family in families for s in family.samples if s.name == f"gateway_{name}")
        return sum(sample.value for sample in named if sample.labels.items() >= labels.items())

    async def is_healthy(self):
        return (await self.get("/health")).is_success

    async def is_unhealthy(self):
        return not await self.is_healthy()


class LiveStream:
    """A stream that is read in the background. Awaiting it gives all its events."""

    def __init__(self, client, body):
        self.lines, self.events = [], []
        self.task = asyncio.create_task(self._read(client, body))

    def __await__(self):
        return self.task.__await__()

    async def reaches(self, count):
        await eventually(lambda: len(self.events) >= count or self.task.done())
        assert len(self.events) >= count, self.lines

    async def _read(self, client, body):
        async with client.stream("POST", "/generate_stream", json=body) as reply:
            async for line in reply.aiter_lines():
                self.lines.append(line)
                if line.startswith("data: "):
                    self.events.append(json.loads(line.removeprefix("data: ")))
        return self.events


def events_of(reply):
    assert reply.status_code == 200, reply.text
    assert reply.headers["content-type"] == "text/event-stream"
    return [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: {")]


def texts(events):
    return [event["token"]["text"] for event in events if "token" in event]


_load_once = cache(Tokenizer.load)


def shared_tokenizer(name, eos_token_ids):
    """Loading takes a second, and a tokenizer never changes, so gateways share them."""
    return _load_once(name, eos_token_ids=tuple(eos_token_ids))


@asynccontextmanager
async def running_gateway(triton, **settings):
    """A setting of None is left out, for the gateway to work out."""
    given = {
        "triton": triton,
        "tokenizer": str(folder("smollm2")),
        "model": "tensorrt_llm",
    } | settings
    settings = Settings(**{name: value for name, value in given.items() if value is not None})
    async with gateway_from([settings]) as client:
        yield client


@asynccontextmanager
async def gateway_from(all_settings, file=None):
    settings = all_settings[0]
    with patch.object(Tokenizer, "load", shared_tokenizer):
        loop = asyncio.get_running_loop()
        config = await asyncio.to_thread(
            Served.load,
            all_settings,
            run=lambda c: asyncio.run_coroutine_threadsafe(c, loop).result(),
        )
    with listen("127.0.0.1", 0) as listener, listen("127.0.0.1", 0) as for_metrics:
        app = create_app(config, file, metrics_port=for_metrics.getsockname()[1])
        server = uvicorn.Server(server_config(settings, lambda: app))
        url = f"http://{address_of(listener)}"
        serving = asyncio.create_task(server.serve([listener, for_metrics]))
        await eventually(lambda: server.started)
        try:
            async with Client(url) as client:
                client.model, client.context = config.models.base_models[0], app.state.context
                client.metrics_url = f"http://{address_of(for_metrics)}/metrics"
                yield client
        finally:
            server.should_exit = True
            await serving


class Command:
    def __init__(self, process, output):
        self.process, self._output, self.whole_output = process, output, None

    def output(self):
        """What it has logged so far. A line can take a moment to come, until it has ended."""
        return self.whole_output or self._output.read_text()

    def messages(self):
        """The log's messages, without the indented lines that continue one."""
        return [line for line in self.output().splitlines() if not line.startswith("  ")]

    async def says(self, pattern, seconds=60):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.output())
            assert match or not ended, self.output()
            return match

        return await eventually(found, seconds)

    async def url(self):
        return (await self.says(r"(?:Serving .*|Listening) at (https?://[\d.:]+)", 600))[1]

    async def status(self):
        return await asyncio.to_thread(self.process.wait, 60)


@contextmanager
def command(*arguments, executable=EXECUTABLE, **options):
    with tempfile.NamedTemporaryFile() as output:
        argv = [executable, *map(str, arguments)]
        process = subprocess.Popen(argv, stdout=output, stderr=output, **options)
        running = Command(process, Path(output.name))
        try:
            yield running
        finally:
            process.terminate()
            process.wait(30)
            running.whole_output = running.output()


def workers_of(gateway):
    found = set()
    for child in psutil.Process(gateway.process.pid).children():
        with suppress(psutil.Error):
            found |= {child} if "spawn_main" in str(child.cmdline()) else set()
    return found
