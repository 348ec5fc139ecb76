"""Several real Tritons, some of which die."""

import asyncio
from collections import Counter
from contextlib import ExitStack

import pytest
import trustme

from gateway.cpu.server import running_triton
from tests.support.gateway import running_gateway, texts
from tests.support.tokenizers import ids
from tests.support.triton import eventually

TEXT = " the end is 🦜 not the end of 漢字" * 3


@pytest.fixture
def start(own_repository):
    own_repository.add("vllm", "vllm")
    with ExitStack() as stack:
        yield lambda *place, **options: stack.enter_context(
            running_triton(own_repository.models, *place, **options)
        )


async def ready(gateway, count):
    async def is_so():
        return (await gateway.get("/info")).json()["models"][0]["replicas_ready"] == count

    await eventually(is_so)


def starts(played):
    return [entry for entry in played.journal() if "ended" not in entry]


async def kill_holder(played, tritons, start_number=0):
    await eventually(lambda: len(starts(played)) > start_number)
    next(t for t in tritons if t.process.pid == starts(played)[start_number]["pid"]).process.kill()


async def test_50_streams_give_the_exact_text_though_a_replica_is_killed(own_repository, start):
    tritons, gates = [start(), start()], [1 + n % 30 for n in range(50)]
    played = [own_repository.script(ids(TEXT)[n % 7 :], gate_at=at) for n, at in enumerate(gates)]

    async def run_all(at_the_gates):
        streams = [gateway.follow(each, stop=" the end.", max_tokens=36) for each in played]
        for stream, gate_at in zip(streams, gates, strict=True):
            await stream.reaches(gate_at)
        at_the_gates()
        for each in played:
            each.open_gate()
        return [await stream for stream in streams]

    def kill_one():
        tritons[0].process.kill()
        tritons[0].process.wait()

    async with running_gateway([t.address for t in tritons]) as gateway:
        await ready(gateway, 2)
        undisturbed = await run_all(lambda: None)
        assert set(Counter(starts(each)[0]["pid"] for each in played).values()) == {25}
        for each in played:
            each.close_gate()
        assert await run_all(kill_one) == undisturbed
    resumed = [starts(each)[2]["inputs"] for each in played if len(starts(each)) == 3]
    assert len(resumed) == 25
    assert all(2 < len(i["input_ids"]) == 2 + 36 - i["request_output_len"][0] for i in resumed)


async def test_a_stop_astride_the_resume_is_not_told_but_still_matches(own_repository, start):
    tritons = [start(), start()]
    played = own_repository.script(" one two", then="hang")
    own_repository.script(" three four", prompt=[*played.prompt, *ids(" one two")])
    async with running_gateway([t.address for t in tritons]) as gateway:
        await ready(gateway, 2)
        stream = gateway.follow(played, stop=" two three")
        await stream.reaches(2)
        await kill_holder(played, tritons)
        events = await stream
    assert texts(events) == [" one", "", ""]
    assert events[-1]["details"]["matched_stop"] == " two three"


@pytest.mark.parametrize(
    ("settings", "fields"),
    [
        ({"resume": False}, {}),
        ({}, {"grammar": {"type": "regex", "value": ".*"}}),
        ({"model": "vllm"}, {"inputs": "Go"}),
    ],
)
async def test_what_cannot_resume_ends_as_unavailable(own_repository, start, settings, fields):
    tritons, played = [start(), start()], own_repository.script(" one", prompt="Go", then="hang")
    async with running_gateway([t.address for t in tritons], **settings) as gateway:
        await ready(gateway, 2)
        stream = gateway.follow(played, **fields)
        await stream.reaches(1)
        await kill_holder(played, tritons)
        events = await stream
    assert (texts(events), events[-1]["code"], len(starts(played))) == (
        [" one"],
        "backend_unavailable",
        1,
    )


async def test_a_request_that_kills_replicas_is_not_passed_round_the_fleet(own_repository, start):
    tritons, played = [start(), start(), start()], own_repository.script([], then="hang")
    async with running_gateway([t.address for t in tritons]) as gateway:
        await ready(gateway, 3)
        reply, *_ = await asyncio.gather(
            gateway.generate(played), *(kill_holder(played, tritons, n) for n in (0, 1))
        )
        assert (reply.status_code, len(starts(played))) == (503, 2)
        await ready(gateway, 1)


async def test_a_full_queue_is_retried_elsewhere_but_not_for_ever(own_repository, start):
    played = own_repository.script([], then="fail", error="Exceeds maximum queue size")
    async with running_gateway([start().address for _ in range(4)]) as gateway:
        await ready(gateway, 4)
        assert (await gateway.generate(played)).status_code == 429
    assert len({entry["pid"] for entry in starts(played)}) == len(starts(played)) == 3


async def test_a_replica_that_was_full_can_still_take_a_resumed_stream(own_repository, start):
    tritons = [start(), start()]
    played = own_repository.script(
        [],
        then="fail",
        error="Exceeds maximum queue size",
        afterwards={"tokens": ids(" one"), "then": "hang"},
    )
    own_repository.script(" two", prompt=[*played.prompt, *ids(" one")])
    async with running_gateway([t.address for t in tritons]) as gateway:
        await ready(gateway, 2)
        stream = gateway.follow(played)
        await stream.reaches(1)
        await kill_holder(played, tritons, 1)
        events = await stream
    assert events[-1]["generated_text"] == " one two"


async def test_a_name_is_followed_as_its_addresses_change(own_repository, start, monkeypatch):
    first = start("127.0.0.2")
    port = int(first.address.rpartition(":")[2])
    second, listed, loop = start("127.0.0.3", port), ["127.0.0.2"], asyncio.get_running_loop()
    lookup = loop.getaddrinfo

    async def dns(host, *rest, **options):
        names = list(listed) if host == "fleet" else [host]
        return [found for name in names for found in await lookup(name, *rest, **options)]

    monkeypatch.setattr(loop, "getaddrinfo", dns)
    monkeypatch.setattr("gateway.triton.fleet.RESOLVE_EVERY_S", 0.05)
    slow, quick = own_repository.script(TEXT, gate_at=1), own_repository.script(" hi")
    async with running_gateway(f"fleet:{port}") as gateway:
        running = asyncio.create_task(gateway.generate(slow))
        await slow.received()
        listed.append("127.0.0.3")
        await ready(gateway, 2)
        listed.remove("127.0.0.2")
        await ready(gateway, 1)
        await gateway.generate(quick)
        slow.open_gate()
        assert (await running).json()["generated_text"] == TEXT
    assert [entry["pid"] for entry in starts(slow) + starts(quick)] == [
        first.process.pid,
        second.process.pid,
    ]


async def test_mutual_tls_goes_by_the_name_and_needs_our_certificate(
    own_repository, start, tmp_path
):
    authority, files = (
        trustme.CA(),
        {name: tmp_path / f"{name}.pem" for name in ("ca", "cert", "key")},
    )
    leaf = authority.issue_cert("localhost")
    for name, blob in zip(
        files, (authority.cert_pem, leaf.cert_chain_pems[0], leaf.private_key_pem), strict=True
    ):
        blob.write_to_path(files[name])
    flags = [
        f"--grpc-root-cert={files['ca']}",
        f"--grpc-server-cert={files['cert']}",
        f"--grpc-server-key={files['key']}",
    ]
    address = start(flags=[*flags, "--grpc-use-ssl=1", "--grpc-use-ssl-mutual=1"]).address.replace(
        "127.0.0.1", "localhost"
    )
    mutual = {f"triton_{name}": file for name, file in files.items()}
    for settings, status in (mutual, 200), ({"triton_ca": files["ca"]}, 503), ({}, 503):
        async with running_gateway(address, **settings) as gateway:
            assert (await gateway.generate(own_repository.script(" hi"))).status_code == status
