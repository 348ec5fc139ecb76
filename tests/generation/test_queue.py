"""The queue: who goes next, who gives way, and how a wait ends."""

import asyncio
import signal

import pytest

from tests.support.gateway import running_gateway
from tests.support.teams import as_team, config_text, key, serving_file, teams_of
from tests.support.triton import eventually

pytestmark = pytest.mark.slow


async def queue_is(client, length):
    async def has_length():
        return await client.metric("queued_requests") == length

    await eventually(has_length)


async def holding_a_stream(client, script, **fields):
    """Start a stream that lasts until its task is cancelled."""
    stream = client.follow(script(" one", then="hang"), **fields)
    await stream.reaches(1)
    return stream.task


async def queued(client, played, **fields):
    length = await client.metric("queued_requests")
    calling = asyncio.create_task(client.generate(played, **fields))
    await queue_is(client, length + 1)
    return calling


async def served_in_order(waiting):
    """Let gated requests run, one at a time. `waiting` has each script's label and call."""
    order = []
    while waiting:
        [played] = await eventually(lambda: [each for each in waiting if each.journal()])
        label, calling = waiting.pop(played)
        order.append(label)
        played.open_gate()
        assert (await calling).is_success
    return order


async def test_a_higher_priority_goes_first_and_equal_keys_take_turns(triton, script):
    keys = [key("a"), key("b"), key("urgent", priority=1), key("idle", priority=-1)]
    async with teams_of(triton, *keys, max_streams=1, max_queue=20) as clients:
        teams = {each["name"]: client for each, client in zip(keys, clients, strict=True)}
        holding, waiting = await holding_a_stream(teams["a"], script), {}
        for name in ["idle", *"aaaaabb", "urgent", "urgent"]:
            played = script(" one", gate_at=0)
            waiting[played] = name, await queued(teams[name], played)
        holding.cancel()
        order = await served_in_order(waiting)
    assert order == ["urgent", "urgent", *"ababaaa", "idle"]


async def test_a_burst_that_fills_the_queue_gives_way_to_another_key(triton, script):
    async with teams_of(triton, key("a"), key("b"), max_streams=1, max_queue=4) as (a, b):
        holding = await holding_a_stream(a, script)
        burst = [await queued(a, script(" one")) for _ in range(4)]
        refused = await a.generate(script(" one"))
        assert (refused.status_code, refused.json()["code"]) == (429, "overloaded")
        assert "--max-queue" in refused.text
        others = []
        for _ in range(2):
            others.append(asyncio.create_task(b.generate(script(" one"))))
            assert (await burst.pop()).status_code == 429
        assert (await b.generate(script(" one"))).status_code == 429
        holding.cancel()
        assert [(await calling).status_code for calling in burst + others] == [200] * 4


async def test_free_streams_are_used_while_a_batch_waits_but_it_is_not_starved(triton, script):
    async with teams_of(triton, key("a"), key("b"), max_streams=2, max_queue=4) as (a, b):
        holding, pair = await holding_a_stream(a, script), script(" one", gate_at=0)
        batch = await queued(a, pair, requests=[{}, {}])
        passing = await holding_a_stream(b, script)
        single = await queued(b, later := script(" one"))
        holding.cancel()
        await eventually(lambda: has_in_flight(a, 1))
        passing.cancel()
        await pair.received()
        assert not later.journal()
        pair.open_gate()
        assert [(await calling).status_code for calling in (batch, single)] == [200, 200]


async def has_in_flight(client, count):
    return await client.metric("streams_in_flight") == count


@pytest.mark.parametrize("of_model", [False, True])
async def test_reserved_streams_are_kept_from_every_other_key(triton, script, of_model):
    keys = key("hog", priority=5), key("safe", reserved_streams=2)
    limit = {"max_model_streams" if of_model else "max_streams": 3}
    async with teams_of(triton, *keys, max_queue=1, **limit) as (hog, safe):
        holding = [await holding_a_stream(hog, script)]
        too_many = await hog.generate(script(" one"), requests=[{}, {}])
        assert (too_many.status_code, "reserved_streams" in too_many.text) == (422, True)
        waiting = await queued(hog, script(" one"))
        holding += [await holding_a_stream(safe, script) for _ in range(2)]
        assert (await safe.generate(script(" one"))).status_code == 429
        for task in holding:
            task.cancel()
        assert (await waiting).is_success


async def test_a_queued_body_gives_its_memory_to_a_key_that_goes_first(triton, script):
    padding = {"padding": " " * 9 * 2**20}
    limits = {"max_streams": 1, "max_queue": 9, "body_budget_mib": 32}
    async with teams_of(triton, key("a"), key("urgent", priority=1), **limits) as (a, urgent):

        def send(team):
            body = {"prompt": script(" one").prompt} | padding
            return asyncio.create_task(team.post("/v1/completions", json=body))

        holding, bodies = await holding_a_stream(a, script), []
        for length in (1, 2):
            bodies.append(send(a))
            await queue_is(a, length)
        first = send(urgent)
        assert "--body-budget-mib" in (await bodies.pop()).text
        await queue_is(a, 2)
        bodies.append(send(a))  # This one waits for memory, since nothing gives way to it.
        holding.cancel()
        assert [(await calling).status_code for calling in (first, *bodies)] == [200] * 3


async def test_queued_requests_keep_a_renamed_models_limit_and_go_with_their_key(
    triton, script, tmp_path
):
    def write(model, teams):
        keys = [f"name = '{name}'\nkey = '{name}-secret'" for name in teams]
        models = [f"served_name = '{model}'\nmax_streams = 1"]
        file.write_text(config_text(triton, "max_queue = 9", models=models, keys=keys))

    file = tmp_path / "gateway.toml"
    write("old", "ab")
    async with (
        serving_file(file) as (served, gateway),
        as_team(gateway, "a") as a,
        as_team(gateway, "b") as b,
    ):
        holding, waiting = await holding_a_stream(a, script), {}
        removed = await queued(b, never := script(" one"))
        for _ in range(3):
            played = script(" one", gate_at=0)
            waiting[played] = "a", await queued(a, played)
        write("new", "a")
        assert ((await removed).status_code, never.journal()) == (401, [])
        await served.says("Reloaded")
        await queue_is(a, 3)
        holding.cancel()
        assert await served_in_order(waiting) == ["a"] * 3


async def test_a_key_gains_no_turns_or_places_by_using_more_models(triton, script, tmp_path):
    models = [f"served_name = '{name}'" for name in "xyz"]
    keys = [f"name = '{name}'\nkey = '{name}-secret'" for name in "ab"]
    text = config_text(triton, "max_streams = 1\nmax_queue = 6", models=models, keys=keys)
    (file := tmp_path / "gateway.toml").write_text(text)
    async with (
        serving_file(file) as (_, gateway),
        as_team(gateway, "a") as a,
        as_team(gateway, "b") as b,
    ):
        holding, waiting = await holding_a_stream(a, script), {}
        for team, model in [(a, "x"), (a, "y"), (a, "z"), (b, "x"), (b, "x")]:
            played = script(" one", gate_at=0)
            waiting[played] = team, await queued(team, played, model=model)
        dropped, played = await queued(a, script(" one"), model="x"), script(" one", gate_at=0)
        waiting[played] = b, asyncio.create_task(b.generate(played, model="x"))
        assert (await dropped).status_code == 429
        holding.cancel()
        order = await served_in_order(waiting)
    assert order == [a, b] * 3


async def test_a_reload_refuses_a_waiting_batch_that_can_no_longer_fit(triton, script, tmp_path):
    (file := tmp_path / "gateway.toml").write_text(config_text(triton, "max_streams = 3"))
    async with serving_file(file, "--max-queue", 5) as (_, gateway):
        holding = await holding_a_stream(gateway, script)
        batch = await queued(gateway, script(" one"), requests=[{}] * 3)
        file.write_text(config_text(triton, "max_streams = 2"))
        assert "at most 2 at once" in (await batch).text
        assert (await gateway.generate(script(" one"))).is_success
        holding.cancel()


async def test_a_wait_ends_at_the_timeout(triton, script):
    settings = {"max_streams": 1, "max_queue": 1, "queue_timeout": 0.2}
    async with running_gateway(triton.address, **settings) as gateway:
        holding = await holding_a_stream(gateway, script)
        before = await gateway.metric("queue_seconds_sum")
        late = await gateway.generate(played := script(" one"), stream=True)
        assert (late.status_code, late.headers["retry-after"]) == (429, "1")
        assert "--queue-timeout" in late.text
        holding.cancel()
        await queue_is(gateway, 0)
        assert await gateway.metric("queue_seconds_sum") >= before + 0.2
    assert not played.journal()


async def test_a_client_that_leaves_is_dropped_and_frees_its_keys_share(triton, script):
    async with teams_of(triton, key("a", max_streams=2), max_streams=1, max_queue=1) as [team]:
        holding = await holding_a_stream(team, script)
        (await queued(team, dropped := script(" one"))).cancel()
        await queue_is(team, 0)
        staying = await queued(team, script(" one"))
        holding.cancel()
        assert (await staying).is_success
    assert not dropped.journal()


@pytest.mark.parametrize("max_queue", [0, 5])
async def test_a_full_model_holds_up_no_other(triton, script, tmp_path, max_queue):
    models = ["served_name = 'busy'\nmax_streams = 1", "served_name = 'idle'"]
    keys = ["name = 'a'\nkey = 'a-secret'"]
    (file := tmp_path / "gateway.toml").write_text(config_text(triton, models=models, keys=keys))
    async with (
        serving_file(file, "--max-queue", max_queue) as (_, gateway),
        as_team(gateway, "a") as team,
    ):
        holding = await holding_a_stream(team, script, model="busy")
        second = asyncio.create_task(team.generate(script(" one"), model="busy"))
        if max_queue:
            await queue_is(team, 1)
        else:
            assert "The model busy is at its max_streams" in (await second).text
        assert (await team.generate(script(" one"), model="idle")).is_success
        holding.cancel()
        assert (await second).status_code == (200 if max_queue else 429)


async def test_shutdown_answers_those_waiting_and_lets_a_stream_finish(triton, script, tmp_path):
    (file := tmp_path / "gateway.toml").write_text(config_text(triton, "max_streams = 1"))
    async with serving_file(file, "--max-queue", 5) as (served, gateway):
        running = gateway.follow(played := script(" one two", gate_at=1))
        await running.reaches(1)
        waiting = await queued(gateway, script(" one"))
        served.process.send_signal(signal.SIGTERM)
        assert (await waiting).status_code == 503
        assert "shutting down" in (await waiting).text
        played.open_gate()
        assert (await running)[-1]["generated_text"] == " one two"
