import json

import pytest

from gateway.cpu.server import running_triton
from gateway.server.event_loop import EventLoop
from gateway.server.sockets import listen
from tests.support.adapters import matrices, write_adapter
from tests.support.gateway import Client, command, running_gateway
from tests.support.properties import IS_FRESH, SEED
from tests.support.real_vllm import running_vllm, with_weights
from tests.support.triton import ENGINE_RELEASES, Repository, eventually

SHARED_GATEWAYS = []

# A test gets a marker from each of these fixtures that it uses. pyproject.toml describes them.
MARKERS = {
    "triton": ["triton"],
    "own_repository": ["triton", "slow"],
    "vllm": ["triton", "vllm", "slow"],
    "demo": ["triton", "slow"],
    "tiny_model": ["slow"],
    "browser": ["browser", "slow"],
}


def pytest_report_header():
    return f"property tests: {f'fresh seeds, and SEED={SEED}' if IS_FRESH else 'seeded'}"


def pytest_asyncio_loop_factories():
    """Run on the event loop that production uses."""
    return {"uvloop": EventLoop}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for fixture in item.fixturenames:
            for marker in MARKERS.get(fixture, []):
                item.add_marker(marker)
        # This is not autouse, since an async fixture in a sync test replaces the session's loop.
        if "gateway" in item.fixturenames:
            item.fixturenames.append("shared_gateway_is_ready")


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    repository = Repository(tmp_path_factory.mktemp("triton"))
    repository.add("tensorrt_llm")
    for release in ENGINE_RELEASES:
        repository.add(release, release, normalize_log_probs="false")
    repository.add("normalizing", normalize_log_probs="true")
    repository.add("normalizing_by_default", "v0.19.0", normalize_log_probs="${normalize}")
    repository.add("burst", decoupled=False)
    repository.add("burst_echoing", "v0.9.0", decoupled=False, normalize_log_probs="0")
    repository.add(
        "burst_excluding",
        "v0.9.0",
        decoupled=False,
        exclude_input_in_output="true",
        normalize_log_probs="0",
    )
    repository.add("trimmed", without=("stop", "bad_words_list", "presence_penalty"))
    repository.add("unguided", guided_decoding_backend="${guided_decoding_backend}")
    repository.add("unknown", "vllm", without=("sampling_parameters",))
    repository.add("useless", without=("sequence_length",))
    repository.add("llmapi", "llmapi", also=("lora_id", "lora_name", "lora_path", "image_url"))
    repository.add("llmapi_unfixed", "llmapi")
    repository.add("llmapi_mended", "llmapi", mended="by hand")
    repository.add("llmapi_burst", "llmapi", also=("lora_id",), decoupled=False)
    repository.add("bls", "bls")
    repository.add("bls_accumulating", "bls", accumulate_tokens="true")
    for name, engine in ("bls_old", "v0.9.0"), ("bls_old_excluding", "burst_excluding"):
        repository.add(
            name, "bls", without=["exclude_input_in_output"], tensorrt_llm_model_name=engine
        )
    repository.add("bls_unguided", "bls", tensorrt_llm_model_name="unguided")
    repository.add_ensemble("ensemble", step="bls")
    repository.add("vllm", "vllm")
    repository.add("vllm_embedding", "vllm", only_embeds="true")
    reports = [
        f"return_{name}"
        for name in ("finish_reason", "num_input_tokens", "num_output_tokens", "logprobs")
    ]
    repository.add("vllm_old", "vllm", without=reports)
    return repository


@pytest.fixture(scope="session")
def triton(repository):
    with listen("127.0.0.1", 0) as probe:
        port = probe.getsockname()[1]
    flags = ["--allow-http=true", "--http-address=127.0.0.1", f"--http-port={port}"]
    with running_triton(
        repository.models, flags=[*flags, "--grpc-header-forward-pattern=traceparent"]
    ) as triton:
        triton.http_url = f"http://127.0.0.1:{port}"
        yield triton


@pytest.fixture(scope="session")
def vllm(repository, tmp_path_factory):
    """Real vLLM with SmolLM2, which plays a prompt's script if it has one."""
    scratch = tmp_path_factory.mktemp("vllm")
    adapter = write_adapter(scratch / "adapter", matrices(), r=2, target_modules=["q_proj"])
    (scratch / "multi_lora.json").write_text(json.dumps({"noise": str(adapter)}))
    options = {"enable_lora": "true", "scheduling_policy": "priority"}
    with running_vllm(scratch, with_weights(), repository.scripts, **options) as triton:
        triton.adapter = adapter
        yield triton


@pytest.fixture(scope="session")
async def gateway(triton):
    async with running_gateway(triton.address) as gateway:
        SHARED_GATEWAYS.append(gateway)
        yield gateway
        SHARED_GATEWAYS.remove(gateway)


@pytest.fixture
async def shared_gateway_is_ready():
    """A long test that never awaits blocks the gateway's loop, and its probes time out."""
    for gateway in SHARED_GATEWAYS:
        await gateway.get("/live")
        await eventually(gateway.is_healthy)


@pytest.fixture(scope="session")
async def demo():
    with command("demo", "--port", 0) as demo:
        async with Client(await demo.url()) as client:
            client.output = demo.output()
            yield client


@pytest.fixture
def script(repository):
    return repository.script


@pytest.fixture
def own_repository(tmp_path):
    """For a test that starts and kills a Triton of its own."""
    repository = Repository(tmp_path)
    repository.add("tensorrt_llm")
    return repository
