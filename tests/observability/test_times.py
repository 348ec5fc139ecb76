"""What a log line and a span say about a request: its key, and where its time went."""

import asyncio
import json
import logging
from functools import partial

import pytest

from gateway.observability.telemetry import PHASES
from tests.support.sockets import connection_to, post
from tests.support.teams import as_team, config_text, key, serving_file, teams_of
from tests.support.triton import eventually

pytestmark = pytest.mark.slow

PAUSE_S = 0.2


async def test_each_wait_is_logged_in_its_own_phase_from_the_first_byte(triton, script, caplog):
    caplog.set_level(logging.INFO, "gateway.requests")
    async with teams_of(triton, key("a"), max_streams=1, max_queue=1) as [team]:
        holding = team.follow(script(" one", then="hang"))
        await holding.reaches(1)
        played = script("abc def", step_s=PAUSE_S)
        body = {"inputs": played.prompt, "grammar": {"type": "regex", "value": "[a-z ]+"}}
        request = post(body, headers=b"x-api-key: a-secret\r\n")
        async with connection_to(team, request[:1]) as connection:
            await team.get("/live")
            await asyncio.sleep(PAUSE_S)
            await connection.send(request[1:])
            await eventually(partial(team.metric, "queued_requests"))
            await asyncio.sleep(PAUSE_S)
            holding.task.cancel()
            assert (await connection.reply())[0] == 200
    line = [record.fields for record in caplog.records if record.message == "generated"][-1]
    times = {phase: line[f"{phase}_s"] for phase in PHASES}
    assert sum(times.values()) == pytest.approx(line["total_s"], abs=0.005)
    assert times.pop("grammar") > 0
    assert min(times.values()) > 0.9 * PAUSE_S, times
    assert line["key"] == "a"


async def test_a_refusals_line_has_its_model_key_and_reason(triton, script, tmp_path):
    models = ["served_name = 'first'", "served_name = 'second'"]
    keys = ["name = 'a'\nkey = 'a-secret'\nrequests_per_minute = 3"]
    (file := tmp_path / "gateway.toml").write_text(config_text(triton, models=models, keys=keys))
    async with (
        serving_file(file, "--log-format", "json") as (served, gateway),
        as_team(gateway, "a") as team,
    ):
        await gateway.get("/info", headers={"x-api-key": "wrong-secret"})
        await team.generate(script(""), model="second", temperature="A secret")
        schema = {"properties": {"A secret": False}, "required": ["A secret"], "type": "object"}
        await team.generate(script(""), grammar={"type": "json", "value": schema})
        await team.generate(script(""), model="third")
        await team.generate(script(""), model="second")
        await team.post("/v2/models/first/generate", json={})
        await served.says(r"/v2/models")
    lines = [json.loads(line) for line in served.output().splitlines() if '"refused"' in line]
    assert [(line["model"], line["key"], line["ending"]) for line in lines] == [
        (None, None, "unauthorized"),
        ("second", "a", "invalid_request"),
        ("first", "a", "invalid_request"),
        ("third", "a", "unknown_model"),
        ("second", "a", "rate_limited"),
        ("first", "a", "rate_limited"),
    ]
    assert "temperature" in lines[1]["reason"]
    assert "requests_per_minute" in lines[4]["reason"]
    assert "secret" not in served.output()
