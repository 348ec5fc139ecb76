"""The gateway as a process: its log pipe, its open files and its workers."""

import asyncio
import os
import re
import resource
import subprocess

import psutil
import pytest

from gateway.server.log_queue import MAX_LINES
from tests.support.gateway import EXECUTABLE, Client, command, workers_of
from tests.support.sockets import connection_to, post
from tests.support.tokenizers import folder
from tests.support.triton import eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def serve(triton):
    tokenizer = str(folder("smollm2"))
    return ["serve", "--triton", triton.address, "--tokenizer", tokenizer, "--port", "0"]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_a_log_that_nobody_reads_loses_lines_and_blocks_nothing(serve, script):
    with subprocess.Popen([EXECUTABLE, *serve], stderr=subprocess.PIPE) as process:  # noqa: ASYNC220
        try:
            first_line = await asyncio.to_thread(process.stderr.readline)
            async with Client(re.search(r"http://[\d.:]+", first_line.decode())[0]) as client:
                await client.get("/live")
                async with connection_to(client) as connection:
                    for _ in range((MAX_LINES + 2000) // 50):
                        await connection.send(post({}) * 50)
                        assert {(await connection.reply())[0] for _ in range(50)} == {422}
                assert 0 < await client.metric("dropped_log_lines_total") < 2000
                assert (await client.generate(script(" hi"))).is_success
            process.terminate()
            assert await asyncio.to_thread(process.wait, 30) == 0
        finally:
            process.kill()


@pytest.mark.parametrize(("hard", "raised_to"), [(4096, 3200), (1024, 1024)])
async def test_the_open_file_limit_is_raised_or_warned_of(serve, hard, raised_to):
    with command(f"--nofile=512:{hard}", EXECUTABLE, *serve, executable="prlimit") as gateway:
        async with Client(await gateway.url()) as client:
            await client.get("/live")
        assert resource.prlimit(gateway.process.pid, resource.RLIMIT_NOFILE) == (raised_to, hard)
    warning = "1024 open files allows a worker 896 connections, but --max-streams"
    assert (warning in gateway.output()) == (hard == 1024)


async def test_a_worker_that_stalls_and_then_dies_is_replaced_and_none_outlives_its_parent(
    serve, tmp_path
):
    with command(*serve, "--workers", 2, env=os.environ | {"TMPDIR": str(tmp_path)}) as gateway:
        async with Client(await gateway.url()) as client:
            await eventually(client.is_healthy)
        stalled, other = await eventually(lambda: len(all := workers_of(gateway)) == 2 and all)
        stalled.suspend()
        # The supervisor goes on watching the other worker, and does not give up on this one.
        other.kill()
        [other] = await eventually(lambda: workers_of(gateway) - {stalled, other}, 30)
        assert stalled in workers_of(gateway)
        stalled.kill()
        # uvicorn's own supervisor would still be waiting, for a minute in all.
        [new] = await eventually(lambda: workers_of(gateway) - {stalled, other}, 30)
        await gateway.says(f"Worker {stalled.pid} ended with status -9")
        gateway.process.kill()
        await eventually(lambda: has_ended(other) and has_ended(new))
