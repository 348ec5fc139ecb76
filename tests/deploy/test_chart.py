"""The Helm chart, rendered by real helm. Its containers' commands run here, with no cluster."""

import base64
import json
import os
from contextlib import ExitStack

import pytest
import yaml

from gateway.config.loader import load
from gateway.config.settings import Settings
from tests.deploy.tools import DEPLOY, run
from tests.support.gateway import Client, command
from tests.support.teams import free_port
from tests.support.tokenizers import folder
from tests.support.triton import eventually

pytestmark = pytest.mark.slow

CHART = DEPLOY / "chart"
CONFIG = "# Zürich's team\n[[keys]]\nname = 'a'\nkey = 'a-secret'\nrequests_per_minute = 2\n"


def rendered(*settings, flags=()):
    """The chart's objects, by their kind and their name without the release's."""
    ran = run("helm", "template", "llm", CHART, *(f"--set={each}" for each in settings), *flags)
    assert ran.returncode == 0, ran.stderr
    objects = filter(None, yaml.safe_load_all(ran.stdout))
    return {(each["kind"], each["metadata"]["name"].removeprefix("llm-")): each for each in objects}


class Container:
    """A rendered container, with its variables resolved and its mounts made under a folder."""

    def __init__(self, objects, part, scratch, role="containers"):
        pod = objects["Deployment", part]["spec"]["template"]["spec"]
        [self.spec], volumes = pod[role], {each["name"]: each for each in pod.get("volumes", [])}
        self._objects, self._mounts = objects, {}
        for mount in self.spec.get("volumeMounts", []):
            (target := scratch / mount["name"]).mkdir(exist_ok=True)
            self._mounts[mount["mountPath"]] = target
            for name, content in self._files(volumes[mount["name"]]).items():
                (target / name).write_text(content)
        self.env = {each["name"]: self._value(each) for each in self.spec.get("env", [])}
        self.args = [self._local(argument) for argument in self.spec["args"]]

    def _secret(self, name):
        data = self._objects["Secret", name.removeprefix("llm-")]["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def _files(self, volume):
        if "configMap" in volume:
            name = volume["configMap"]["name"].removeprefix("llm-")
            return self._objects["ConfigMap", name]["data"]
        return self._secret(volume["secret"]["secretName"]) if "secret" in volume else {}

    def _value(self, variable):
        if reference := variable.get("valueFrom", {}).get("secretKeyRef"):
            return self._secret(reference["name"])[reference["key"]]
        return self._local(variable["value"])

    def _local(self, text):
        for path, target in self._mounts.items():
            if text.startswith(path):
                return text.replace(path, str(target), 1)
        return text


async def test_the_rendered_gateways_serve_vllm_and_share_redis(vllm, tmp_path):
    (config := tmp_path / "gateway.toml").write_text(CONFIG)
    objects = rendered(
        "model=org/m", "redis.password=p@ss w/+rd", flags=[f"--set-file=config={config}"]
    )
    gateway, redis = (Container(objects, part, tmp_path) for part in ("gateway", "redis"))
    port = free_port()
    addresses = {"llm-triton:8001": vllm.address, "llm-redis:6379": f"127.0.0.1:{port}"}
    env = json.dumps(gateway.env | {"GATEWAY_PORT": "0", "GATEWAY_METRICS_PORT": "0"})
    for service, address in addresses.items():
        assert service in env
        env = env.replace(service, address)
    with ExitStack() as stack:
        flags = [flag.replace("$(PASSWORD)", redis.env["PASSWORD"]) for flag in redis.args]
        flags += ["--bind", "127.0.0.1", "--port", port]
        await stack.enter_context(command(*flags, executable="redis-server")).says("Ready to")
        pods = [
            stack.enter_context(command(*gateway.args, env=os.environ | json.loads(env)))
            for _ in range(objects["Deployment", "gateway"]["spec"]["replicas"])
        ]
        async with Client(await pods[0].url()) as here, Client(await pods[1].url()) as there:
            body = {"input": "Hi", "max_output_tokens": 2}
            assert (await here.post("/v1/responses", json=body)).status_code == 401
            here.headers["x-api-key"] = there.headers["x-api-key"] = "a-secret"
            body["previous_response_id"] = (await here.post("/v1/responses", json=body)).json()[
                "id"
            ]
            replies = [await pod.post("/v1/responses", json=body) for pod in (there, here)]
    assert [reply.status_code for reply in replies] == [200, 429]


async def test_a_gateway_passes_its_probes_while_triton_is_down(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    objects = rendered(f"triton.address={address}", "redis.enabled=false", "env.GATEWAY_PORT=0")
    assert {name for _, name in objects} == {"gateway", "metrics"}
    gateway = Container(objects, "gateway", tmp_path)
    env = os.environ | gateway.env | {"GATEWAY_METRICS_PORT": "0"}
    with command(*gateway.args, env=env) as pod:
        async with Client(await pod.url()) as client:
            for probe in "startupProbe", "readinessProbe", "livenessProbe":
                assert (await client.get(gateway.spec[probe]["httpGet"]["path"])).is_success
            assert (await client.post("/generate", json={"inputs": "a"})).status_code == 503
            assert 'gateway_ready_replicas{model=""} 0' in (await client.get("/metrics")).text


async def test_a_triton_that_is_already_there_is_served_with_the_models_tokenizer(triton, tmp_path):
    objects = rendered(
        f"triton.address={triton.address}", f"model={folder('smollm2')}", "redis.enabled=false"
    )
    gateway = Container(objects, "gateway", tmp_path)
    env = os.environ | gateway.env | {"GATEWAY_PORT": "0", "GATEWAY_METRICS_PORT": "0"}
    with command(*gateway.args, env=env) as pod:
        async with Client(await pod.url()) as client:
            await eventually(client.is_healthy)


async def test_the_init_container_writes_the_model_with_its_options(tmp_path):
    objects = rendered("model=org/m", "triton.gpus=2", "triton.options.max_model_len=1048576")
    init = Container(objects, "triton", tmp_path, "initContainers")
    with command(*init.args) as writing:
        assert await writing.status() == 0
    options = json.loads((tmp_path / "models" / "vllm_tokens" / "1" / "model.json").read_text())
    assert options == {"model": "org/m", "tensor_parallel_size": 2, "max_model_len": 1048576}
    triton = Container(objects, "triton", tmp_path).spec
    assert triton["resources"]["limits"] == {"nvidia.com/gpu": 2}


def test_a_fraction_from_set_reaches_vllm_as_a_number():
    fractions = "triton.options.gpu_memory_utilization=0.8", "triton.options.revision=1.0"
    options = rendered("model=org/m", *fractions)["ConfigMap", "triton"]["data"]["model.json"]
    assert json.loads(options).items() >= {("gpu_memory_utilization", 0.8), ("revision", "1.0")}


def test_empty_values_render_and_labels_and_variables_are_strings(tmp_path):
    empty = "config", "env", "triton.options", "triton.resources", "serviceMonitor.labels"
    monitored = "model=org/m", "serviceMonitor.enabled=true"
    assert rendered(*monitored, *(f"{name}=null" for name in empty))
    objects = rendered(*monitored, "serviceMonitor.labels.a=true", "env.Y=1", "env.GONE=null")
    assert objects["ServiceMonitor", "gateway"]["metadata"]["labels"]["a"] == "true"
    env = Container(objects, "gateway", tmp_path).env
    assert (env["Y"], env.get("GONE")) == ("1", None)


@pytest.mark.parametrize(
    "text",
    [
        "port = 80\nresponse_store = 'off'\n",
        "\ufeffresponse-store='off'\r\nport = 80\r\n",
        "port = 80\n# limits_store = 'redis://old'\n\"response_store\" = 'off'\n",
    ],
)
def test_the_config_file_can_choose_a_store_but_cannot_move_the_port(tmp_path, text):
    (config := tmp_path / "gateway.toml").write_text(text)
    objects = rendered("model=org/m", flags=[f"--set-file=config={config}"])
    env = Container(objects, "gateway", tmp_path).env
    assert [name for name in env if name.endswith("_STORE")] == ["GATEWAY_LIMITS_STORE"]
    assert env["GATEWAY_PORT"] == "8080"


def test_the_charts_redis_cannot_undo_off_in_a_secret_that_the_chart_cannot_read(
    tmp_path, monkeypatch
):
    objects = rendered("model=org/m", "configSecret=mine") | {("Secret", "mine"): {"data": {}}}
    env = Container(objects, "gateway", tmp_path).env
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    [storing], [not_storing] = (load(Settings, {}, text) for text in (b"", b"response_store='off'"))
    assert storing.response_store.get_secret_value() == env["GATEWAY_RESPONSE_STORE"]
    assert not_storing.response_store == "off"


def test_a_config_that_is_not_text_is_refused_by_name():
    assert "TOML" in run("helm", "template", CHART, "--set=config.max_queue=5").stderr


def test_only_the_gateways_pods_may_call_triton_and_redis():
    objects = rendered("model=org/m")

    def pods(selector):
        deployments = {name: each for (kind, name), each in objects.items() if kind == "Deployment"}
        labels = {n: d["spec"]["template"]["metadata"]["labels"] for n, d in deployments.items()}
        return [
            name for name, own in labels.items() if selector["matchLabels"].items() <= own.items()
        ]

    for part, open_ports in ("triton", [8002]), ("redis", []):
        policy = objects["NetworkPolicy", part]["spec"]
        guarded, *others = policy["ingress"]
        assert pods(policy["podSelector"]) == [part]
        assert pods({"matchLabels": objects["Service", part]["spec"]["selector"]}) == [part]
        assert [pods(source["podSelector"]) for source in guarded["from"]] == [["gateway"]]
        assert [port["port"] for rule in others for port in rule["ports"]] == open_ports


def test_the_service_monitor_finds_both_metrics_ports_and_brings_the_alerts():
    objects = rendered("model=org/m", "serviceMonitor.enabled=true", "configSecret=mine")
    wanted = objects["ServiceMonitor", "gateway"]["spec"]["selector"]["matchLabels"]
    services = [each for (kind, _), each in objects.items() if kind == "Service"]
    selected = [s for s in services if wanted.items() <= s["metadata"]["labels"].items()]
    ports = [p["port"] for s in selected for p in s["spec"]["ports"] if p["name"] == "metrics"]
    assert sorted(ports) == [8002, 9090]
    alerts = yaml.safe_load((CHART / "alerts.yaml").read_text())
    assert objects["PrometheusRule", "gateway"]["spec"] == alerts
    assert ("Secret", "gateway") not in objects


def test_the_chart_passes_lint_and_asks_for_a_model():
    assert (lint := run("helm", "lint", "--strict", CHART, "--set=model=a/b")).returncode == 0, lint
    assert "--set model=ORG/MODEL" in run("helm", "template", CHART).stderr
