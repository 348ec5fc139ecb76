import pytest
from hypothesis import settings

from gateway.cpu.server import running_triton
from tests.support.gateway import Client, command, running_gateway
from tests.support.triton import ENGINE_RELEASES, Repository

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    repository = Repository(tmp_path_factory.mktemp("triton"))
    repository.add("tensorrt_llm")
    for release in ENGINE_RELEASES:
        repository.add(release, release)
    repository.add("burst", decoupled=False)
    repository.add("burst_echoing", "v0.9.0", decoupled=False)
    repository.add("burst_excluding", "v0.9.0", decoupled=False, exclude_input_in_output="true")
    repository.add("trimmed", without=("stop", "bad_words_list", "presence_penalty"))
    repository.add("unguided", guided_decoding_backend="${guided_decoding_backend}")
    repository.add("text", "vllm")
    return repository


@pytest.fixture(scope="session")
def triton(repository):
    with running_triton(repository.models) as triton:
        yield triton


@pytest.fixture(scope="session")
async def gateway(triton):
    async with running_gateway(triton.address) as gateway:
        yield gateway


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
