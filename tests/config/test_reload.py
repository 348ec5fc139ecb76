"""Reloading the config file of a real process, with one worker and with two."""

import asyncio
import os
import shutil
import signal
import threading
from collections import Counter
from functools import partial

import psutil
import pytest

from gateway.config.settings import Settings
from gateway.server.reload import Change, Reloader
from gateway.server.served import Served
from gateway.server.sockets import address_of, listen
from tests.support.adapters import matrices, write_adapter
from tests.support.gateway import Client, command, workers_of
from tests.support.teams import as_team, config_text, on_worker, serving_file
from tests.support.tokenizers import folder
from tests.support.triton import eventually

pytestmark = pytest.mark.slow

COUNT = " one two three"
FIRST, SECOND = "served_name = 'first'", "served_name = 'second'\nmodel = 'v0.9.0'"
WEIGHTS = shutil.ignore_patterns("*.safetensors")


@pytest.fixture(params=[1, 2])
def workers(request):
    return request.param


@pytest.fixture
def file(tmp_path):
    return tmp_path / "gateway.toml"


def team_with(*secrets):
    return [f"name = 'team'\nkey = {[f'{secret}-secret' for secret in secrets]}"]


async def reloaded(served, workers, change):
    """Make a change, and wait until every worker has applied it."""
    before = served.output().count("Reloaded the config")
    change()
    await eventually(lambda: served.output().count("Reloaded the config") == before + workers)


async def all_workers_answer(served, client, workers):
    """Only a worker that is running reloads. One that is starting reads the new file."""
    while workers > 1 and len(workers_of(served)) < workers:  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    for worker in workers_of(served):
        async with on_worker(served, worker):
            await client.get("/live")


async def test_a_key_is_rotated_and_models_change_under_load(triton, script, file, workers):
    def write(**tables):
        return partial(file.write_text, config_text(triton, **tables))

    write(models=[FIRST], keys=team_with("old"))()
    async with serving_file(file, "--workers", workers) as (served, team):
        await all_workers_answer(served, team, workers)
        team.headers["x-api-key"], model, outcomes = "old-secret", "first", Counter()
        long = team.follow(gated := script(COUNT, gate_at=1))
        await long.reaches(1)
        played, stop = script(COUNT, step_s=0.01), asyncio.Event()

        async def load():
            while not stop.is_set():
                reply = await team.generate(played, model=model)
                outcomes[reply.json().get("generated_text") or reply.text] += 1

        loading = asyncio.gather(*(load() for _ in range(4)))
        await reloaded(served, workers, write(models=[FIRST, SECOND], keys=team_with("old", "new")))
        team.headers["x-api-key"], model = "new-secret", "second"
        await reloaded(served, workers, write(models=[SECOND], keys=team_with("new")))
        stop.set()
        await loading
        assert list(outcomes) == [COUNT]
        assert (await team.get("/info", headers={"x-api-key": "old-secret"})).status_code == 401
        assert (await team.generate(played, model="first")).status_code == 404
        gated.open_gate()
        assert (await long)[-1]["generated_text"] == COUNT
        assert "secret" not in served.output()


async def test_a_reload_turns_stored_responses_off_until_a_restart(triton, file, workers):
    def write(top):
        return partial(file.write_text, config_text(triton, top))

    write("")()
    async with serving_file(file, "--workers", workers) as (served, gateway):

        async def respond():
            return (await gateway.post("/v1/responses", json={"input": "a"})).json()

        await all_workers_answer(served, gateway, workers)
        earlier = f"/v1/responses/{(await respond())['id']}"
        assert (await gateway.get(earlier)).is_success
        await reloaded(served, workers, write("response_store = 'off'"))
        assert (await respond())["store"] is False
        assert (await gateway.get(earlier)).status_code == 404
        assert "needs a restart" not in served.output()
        await reloaded(served, workers, write(""))
        assert "response_store needs a restart" in served.output()
        for worker in workers_of(served):  # Their replacements must not start storing again.
            worker.kill()
        assert (await respond())["store"] is False


async def test_a_broken_file_changes_nothing_even_for_a_new_worker(triton, script, file, workers):
    file.write_text(good := config_text(triton, models=[FIRST], keys=team_with("a")))
    async with (
        serving_file(file, "--workers", workers) as (served, gateway),
        as_team(gateway, "a") as team,
    ):
        for text, sentence in [
            (good + "\n[[", "as TOML"),
            (good + "\nmodels = 'second'", "lists the model 'second'"),
            (good.replace(FIRST, f"{FIRST}\nchat_template = 'absent.jinja'"), "absent.jinja"),
            (config_text(triton, models=[FIRST]), "would let anyone in"),
        ]:
            file.write_text(text)
            await served.says(f"not reloaded, and nothing has changed.*{sentence}")
        file.unlink()
        await served.says("nothing has changed. Cannot read .*toml.\n")
        for worker in workers_of(served):
            worker.kill()
        assert (await team.generate(script(COUNT), model="first")).is_success
        assert (await gateway.get("/info")).status_code == 401
        assert served.output().count("not reloaded") == 5


async def test_a_new_worker_serves_the_last_good_files_whatever_is_on_disk(triton, script, file):
    (template := file.with_name("chat.jinja")).write_text("one {{ messages[0].content }}")
    tokenizer = shutil.copytree(folder("smollm2"), file.with_name("own"), ignore=WEIGHTS)
    adapter = write_adapter(file.with_name("adapter"), matrices())
    model = "tokenizer = 'own'\nchat_template = 'chat.jinja'\nlora = 'sql=adapter'"
    file.write_text(config_text(triton, models=[model]))
    async with serving_file(file, "--workers", 2) as (served, gateway):
        before = await gateway.chat_ids(messages := [{"role": "user", "content": "Hi"}])
        template.write_text("{% if")
        shutil.rmtree(tokenizer)
        (adapter / "adapter_model.safetensors").write_text("broken")
        for worker in await eventually(lambda: len(w := workers_of(served)) == 2 and w):
            worker.kill()
        assert await gateway.chat_ids(messages) == before
        assert [m["id"] for m in (await gateway.get("/v1/models")).json()["data"]] == ["own", "sql"]
        assert served.output().count("is being replaced") <= 2


async def test_keys_change_while_a_new_model_waits_for_a_frozen_triton(triton, file, workers):
    file.write_text(config_text(triton, models=[FIRST], keys=team_with("old")))
    async with serving_file(file, "--workers", workers) as (served, gateway):
        await all_workers_answer(served, gateway, workers)
        with listen("127.0.0.1", 0) as frozen:
            silent = [f"served_name = '{n}'\ntriton = '{address_of(frozen)}'" for n in "xyz"]
            file.write_text(config_text(triton, models=[FIRST, *silent], keys=team_with("new")))

            async def models_seen_by(name):
                reply = await gateway.get("/v1/models", headers={"x-api-key": f"{name}-secret"})
                return len(reply.json().get("data", []))

            assert await eventually(partial(models_seen_by, "new")) == 1
            assert "Reloaded" not in served.output()
        await eventually(lambda: served.output().count("Reloaded") == workers)
        assert [await models_seen_by(name) for name in ("old", "new")] == [0, 4]


async def test_new_reserves_wait_for_the_max_streams_that_they_need(triton, script, file):
    file.write_text(config_text(triton, "max_streams = 2", models=[FIRST], keys=team_with("old")))
    async with serving_file(file) as (served, gateway), as_team(gateway, "new") as team:
        with listen("127.0.0.1", 0) as frozen:
            models = [FIRST, f"served_name = 'silent'\ntriton = '{address_of(frozen)}'"]
            keys = [*team_with("new"), "name = 'safe'\nkey = 'safe-secret'\nreserved_streams = 4"]
            file.write_text(config_text(triton, "max_streams = 8", models=models, keys=keys))

            async def status_unless_unknown():
                status = (await team.generate(script(COUNT))).status_code
                return status != 401 and status

            assert await eventually(status_unless_unknown) == 200
            assert "Reloaded" not in served.output()


async def test_a_reload_hands_on_a_tokenizer_as_it_was_loaded(triton, script, file):
    tokenizer = shutil.copytree(folder("smollm2"), file.with_name("own"), ignore=WEIGHTS)
    file.write_text(config_text(triton, models=["tokenizer = 'own'"]))
    async with serving_file(file, "--workers", 2) as (served, gateway):
        await all_workers_answer(served, gateway, 2)
        (tokenizer / "tokenizer.json").write_text("broken")
        text = config_text(triton, models=["tokenizer = 'own'\ntoken_timeout = 11"])
        await reloaded(served, 2, partial(file.write_text, text))
        assert (await gateway.generate(script(COUNT))).is_success


async def test_a_change_that_is_replaced_while_it_waits_is_never_loaded():
    config, loaded, applied = Served(Settings(), None, None), [], []
    may_finish = threading.Event()

    def load(name, _):
        loaded.append(name)
        may_finish.wait(30)
        return config

    changes = [Change(config.settings, partial(load, name), is_reload=True) for name in "abc"]

    def poll():
        return changes.pop(0) if changes else may_finish.set()

    with Reloader(config, poll, None, id, lambda *_: applied.append(1)).running():
        await eventually(lambda: applied)
    assert loaded == ["a", "c"]


async def test_a_reload_that_shutdown_cuts_off_is_no_failure(caplog):
    watchers, has_shut_down = [], threading.Event()

    def poll():
        watchers.append(threading.current_thread())
        has_shut_down.wait(30)
        raise RuntimeError("Event loop is closed")

    with Reloader(Served(Settings(), None, None), poll, None, id, id).running():
        [watcher] = await eventually(lambda: watchers)
    has_shut_down.set()
    watcher.join(30)
    assert "not reloaded" not in caplog.text


async def test_sighup_reads_a_models_files_again(triton, file, workers):
    (template := file.with_name("chat.jinja")).write_text("one {{ messages[0].content }}")
    file.write_text(config_text(triton, "chat_template = 'chat.jinja'"))
    async with serving_file(file, "--workers", workers) as (served, gateway):
        await all_workers_answer(served, gateway, workers)
        messages, started = [{"role": "user", "content": "Hi"}], workers_of(served)
        before = await gateway.chat_ids(messages)
        template.write_text("one two {{ messages[0].content }}")
        await reloaded(served, workers, partial(served.process.send_signal, signal.SIGHUP))
        assert len(await gateway.chat_ids(messages)) == len(before) + 1
        assert workers_of(served) == started


async def test_a_config_map_is_followed_and_a_fixed_setting_says_so(triton, script, file):
    def publish(version, top, **tables):
        """As the kubelet does: the file is a link through `..data`, which is swapped."""
        (file.parent / version).mkdir()
        (file.parent / version / file.name).write_text(config_text(triton, top, **tables))
        file.with_name("..data_tmp").symlink_to(version)
        file.with_name("..data_tmp").replace(file.with_name("..data"))

    publish("v1", "max_streams = 1\nmax_queue = 1")
    file.symlink_to(f"..data/{file.name}")
    async with serving_file(file) as (served, gateway):
        running = gateway.follow(script(" one", then="hang"))
        await running.reaches(1)
        waiting = asyncio.create_task(gateway.generate(script(COUNT)))
        await eventually(partial(gateway.metric, "queued_requests"))
        top = "max_streams = 2\nplayground = false"
        await reloaded(served, 1, partial(publish, "v2", top, keys=team_with("first")))
        assert (await waiting).is_success
        assert "The new value of playground needs a restart." in served.output()
        assert (await gateway.get("/")).is_success
        assert (await gateway.get("/info")).status_code == 401
        running.task.cancel()


async def test_a_replaced_model_keeps_its_connection_only_for_its_own_requests(
    triton, script, file
):
    file.write_text(config_text(triton))
    async with serving_file(file) as (served, gateway):
        process, port = psutil.Process(served.process.pid), int(triton.address.split(":")[1])
        subprocesses, stream = [], gateway.follow(script(" one", then="hang"))
        await stream.reaches(1)
        for timeout in range(10, 13):
            text = config_text(triton, f"token_timeout = {timeout}")
            await reloaded(served, 1, partial(file.write_text, text))
            guided = await gateway.generate(script("a"), grammar={"type": "regex", "value": "a"})
            assert guided.is_success
            subprocesses.append(set(process.children()))
        await reloaded(served, 1, partial(file.write_text, config_text(triton)))

        def connections():
            return [c for c in process.net_connections() if c.raddr and c.raddr.port == port]

        await eventually(lambda: len(connections()) == 2)
        stream.task.cancel()
        await eventually(lambda: len(connections()) == 1)
        # The grammar subprocesses belong to the worker, so a reload neither adds nor replaces any.
        assert subprocesses == [set(process.children())] * 3


@pytest.mark.parametrize("source", ["flags", "a pipe"])
async def test_sighup_with_nothing_to_reload_does_not_stop_the_gateway(triton, source):
    reading, writing = os.pipe()
    os.write(writing, config_text(triton).encode())
    os.close(writing)
    flags = ["--config", "/dev/stdin"]
    if source == "flags":
        flags = ["--triton", triton.address, "--tokenizer", folder("smollm2"), "--port", 0]
    with command("serve", *flags, stdin=reading) as served:
        async with Client(await served.url()) as gateway:
            served.process.send_signal(signal.SIGHUP)
            await served.says("no config file to reload")
            assert await gateway.is_healthy()
    os.close(reading)
