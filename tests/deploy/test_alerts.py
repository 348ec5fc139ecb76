"""The alerts and the dashboard, checked by promtool and against a real gateway's metrics."""

import json
import re
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.deploy.tools import DEPLOY, run
from tests.support.teams import as_team, config_text, serving_file
from tests.support.triton import eventually

pytestmark = pytest.mark.slow

[GROUP] = yaml.safe_load((DEPLOY / "chart" / "alerts.yaml").read_text())["groups"]
PANELS = json.loads((DEPLOY / "grafana.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]
UNIT_TESTS = Path(__file__).with_name("alerts.test.yaml")


def test_each_alert_fires_when_it_should_and_not_before():
    ran = run("promtool", "test", "rules", UNIT_TESTS)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    tested = set(re.findall(r"alertname: (\w+)", UNIT_TESTS.read_text()))
    assert tested == {rule["alert"] for rule in GROUP["rules"]}


def test_the_dashboards_queries_are_valid(tmp_path):
    rules = [
        {"record": f"panel_{n}", "expr": query.replace("$__rate_interval", "1m")}
        for n, query in enumerate(QUERIES)
    ]
    (file := tmp_path / "rules.json").write_text(json.dumps({"groups": [GROUP | {"rules": rules}]}))
    assert (ran := run("promtool", "check", "rules", file)).returncode == 0, ran.stderr


@pytest.mark.parametrize("workers", [1, 2])
async def test_a_gateway_has_every_series_that_they_use(triton, script, tmp_path, workers):
    keys, top = ["name = 'a'\nkey = 'a-secret'\nrequests_per_minute = 1"], "served_name = 'm'"
    (file := tmp_path / "gateway.toml").write_text(good := config_text(triton, top, keys=keys))
    async with (
        serving_file(file, "--workers", workers) as (_, gateway),
        as_team(gateway, "a") as team,
    ):
        for _ in range(2):
            await team.generate(script(" one"))
        assert await gateway.metric("key_refusals_total", key="a", code="rate_limited") == 1
        assert await gateway.metric("ready_replicas", model="m") == 1
        for text, has_failed in (good + "\n[[", 1), (good + "\n", 0):

            async def is_shown(has_failed=has_failed):
                return await gateway.metric("reload_failed") == has_failed

            file.write_text(text)
            await eventually(is_shown)
        families = text_string_to_metric_families((await gateway.get(gateway.metrics_url)).text)
    labels = {sample.name: set(sample.labels) for family in families for sample in family.samples}
    for query in [*QUERIES, *(rule["expr"] for rule in GROUP["rules"])]:
        grouped = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))))
        for name in re.findall(r"gateway_\w+", query):
            assert grouped - {"namespace", "job"} <= labels[name], query
