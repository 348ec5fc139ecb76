"""The state machines of a leg and of admission, under any order of events and with no Triton."""

import asyncio
from contextlib import closing, suppress

from hypothesis import example, given
from hypothesis import strategies as st

from gateway.config.settings import KeySettings, Settings
from gateway.errors import BackendError, GatewayError, Overloaded, ReplicaLost
from gateway.generation.admission import Admission
from gateway.generation.batch import STARTED_AT_ONCE, Batch
from gateway.generation.generation import Generation
from gateway.generation.leg import State
from gateway.keys.keyring import Keyring
from gateway.keys.streams import KeyStreams
from gateway.model.registry import ModelRegistry
from gateway.observability.metrics import REGISTRY
from gateway.request import GenerateRequest, Rules
from gateway.request_context import CURRENT, RequestContext, current
from gateway.store.embedded import EmbeddedStore
from gateway.stream import Finish
from gateway.triton.chunks import IdChunk
from tests.support.played_replica import load_model, settle, with_played_replicas
from tests.support.properties import examples
from tests.support.tokenizers import ids

REQUEST = GenerateRequest(
    prompt_ids=[5], prompt_text=None, rules=Rules(max_new_tokens=6, stop=(" one two",))
)
WORDS = st.lists(st.sampled_from([" one", " two", " three"]), max_size=2).map("".join)
LEG_EVENTS = st.one_of(
    st.tuples(st.sampled_from(["chunk", "chunk", "last chunk"]), WORDS),
    st.tuples(st.just("failure"), st.sampled_from([BackendError, Overloaded, ReplicaLost])),
    st.tuples(st.sampled_from(["timeout", "frozen", "cancel", "fail", "wait"]), st.none()),
)


def gauge(name, model):
    return REGISTRY.get_sample_value(f"gateway_{name}", {"model": model})


async def play_to_leg(events):
    rpcs, updates, generated, is_cancelled = [], [], "", False
    generation = Generation(with_played_replicas(load_model("a"), rpcs), REQUEST)
    running = asyncio.create_task(generation.run(updates.append))
    await asyncio.sleep(0)
    for kind, value in [*events, ("wait", None), ("fail", None)]:
        open_rpcs = [rpc for rpc in rpcs if rpc.is_open]
        assert len(open_rpcs) == (rpcs[0].listener.state is not State.ENDED)
        if kind == "wait":
            await settle()
        elif kind == "cancel":
            is_cancelled |= running.cancel()
        elif kind == "fail":
            generation.fail(Overloaded("stopping"))
        for rpc in open_rpcs:
            if kind in ("chunk", "last chunk"):
                generated += value
                rpc.respond(IdChunk(ids(value), final=kind == "last chunk"))
            elif kind == "failure":
                rpc.fail(value("failed"))
            elif kind == "timeout":
                rpc.listener.on_timeout()
            elif kind == "frozen":
                rpc.listener.on_replica_frozen()
    await settle()

    assert running.done()
    assert not any(rpc.is_open for rpc in rpcs)
    assert gauge("streams_in_flight", "a") == 0
    assert [update.ending for update in updates] == [None] * len(updates)
    if running.cancelled():
        assert is_cancelled
        return
    last = running.result()
    assert isinstance(last.ending, Finish | GatewayError)
    assert getattr(last.ending, "code", None) != "internal_error"
    # Whatever the ending, the client has all the text up to the stop or the limit.
    within_limit = "".join(f" {word}" for word in generated.split()[:6])
    sent = "".join(update.token.text for update in [*updates, last] if update.token)
    assert sent == within_limit.partition(" one two")[0]


@examples(400)
@given(st.lists(LEG_EVENTS, max_size=10))
def test_a_leg_has_exactly_one_ending_in_any_order_of_events(events):
    asyncio.run(play_to_leg(events))


KEYS = [
    KeySettings(name="small", key="a", max_streams=3),
    KeySettings(name="first", key="b", priority=1),
    KeySettings(name="safe", key="c", reserved_streams=1),
]
ADMISSION_EVENTS = st.one_of(
    st.tuples(
        st.just("arrive"),
        st.tuples(
            st.sampled_from("abc"),
            st.lists(st.sampled_from("ab"), min_size=1, max_size=3),
            st.booleans(),
        ),
    ),
    st.tuples(
        st.sampled_from(["finish", "leave", "end all and leave", "reload"]), st.integers(0, 5)
    ),
    st.tuples(st.sampled_from(["wait", "wait", "drain", "end all"]), st.none()),
)


def configure(admission, max_streams, max_queue, keys=()):
    limits = Settings.model_construct(max_streams=max_streams, max_queue=max_queue, keys=keys)
    models = ModelRegistry([load_model(name) for name in "ab"], {"a": 2})
    admission.configure(limits, models, keyring := Keyring(limits, models))
    return keyring


async def call(admission, streams, generations, in_turns=False, on_update=lambda *_: None):
    """Admit and run a batch, as a reply does."""
    CURRENT.set(RequestContext())
    if streams:
        current().key_name, current().key_priority = streams.key.name, streams.key.settings.priority
    with closing(batch := Batch(generations, may_run_in_turns=in_turns)), suppress(GatewayError):
        await admission.admit(batch, streams)
        batch.start(on_update)
        while not batch.is_done:  # noqa: ASYNC110
            await asyncio.sleep(0)


async def play_to_admission(events, max_queue):
    rpcs, calls, errors, admission = [], [], [], Admission()
    asyncio.get_running_loop().set_exception_handler(lambda _, error: errors.append(error))
    models = {name: with_played_replicas(load_model(name), rpcs) for name in "ab"}
    keyring, store = configure(admission, 4, max_queue, KEYS), EmbeddedStore(Settings())
    for kind, value in events:
        if kind == "arrive":
            generations = [Generation(models[name], REQUEST) for name in value[1]]
            streams = KeyStreams(keyring.find(value[0].encode()), store)
            calls.append(asyncio.create_task(call(admission, streams, generations, value[2])))
        elif kind == "finish" and (open_rpcs := [rpc for rpc in rpcs if rpc.is_open]):
            open_rpcs[value % len(open_rpcs)].respond(IdChunk([], final=True))
        elif kind == "leave" and calls:
            calls[value % len(calls)].cancel()
        elif kind == "end all and leave" and calls:
            calls[value % len(calls)].cancel()
            admission.end_all()
        elif kind == "reload":
            configure(admission, value % 4 + 1, max_queue, KEYS[value % 2 :])
        elif kind == "drain":
            admission.drain()
        elif kind == "end all":
            admission.end_all()
        await (settle() if kind == "wait" else asyncio.sleep(0))
        assert len(admission.running) <= 4
        assert sum(generation.model is models["a"] for generation in admission.running) <= 2
    # Every call must end once the backend answers: none may be stuck in the queue.
    for _ in range(3 * len(calls) + 1):
        await settle()
        for rpc in [rpc for rpc in rpcs if rpc.is_open]:
            rpc.respond(IdChunk([], final=True))
    await settle()

    assert not errors
    assert all(task.cancelled() or task.result() is None for task in calls)
    assert not admission.running
    assert not any(p.held_by for p in [admission._all_streams, *admission._model_streams.values()])
    assert not +store._own._streams
    gauges = [gauge(name, m) for name in ("streams_in_flight", "queued_requests") for m in "ab"]
    assert gauges == [0, 0, 0, 0]


@example([("arrive", ("a", ["a"], False)), ("wait", None), ("end all and leave", 0)], 0)
@examples(300)
@given(st.lists(ADMISSION_EVENTS, max_size=16), st.sampled_from([0, 1, 4]))
def test_admission_keeps_its_limits_and_its_counts_return_to_zero(events, max_queue):
    asyncio.run(play_to_admission(events, max_queue))


async def start_large_batch(on_update):
    rpcs, admission = [], Admission()
    model = with_played_replicas(load_model("b"), rpcs)
    configure(admission, 100, 0)
    generations = [Generation(model, REQUEST) for _ in range(3 * STARTED_AT_ONCE)]
    calling = asyncio.create_task(call(admission, None, generations, False, on_update))
    await settle()
    assert len(rpcs) == STARTED_AT_ONCE
    return rpcs, admission, calling


async def test_a_batch_starts_more_when_grpc_has_taken_some_but_not_once_its_client_has_left():
    rpcs, admission, calling = await start_large_batch(lambda *_: None)
    rpcs[-1].sending.set_result(None)
    await settle()
    assert len(rpcs) == 2 * STARTED_AT_ONCE
    calling.cancel()
    await settle()
    assert (len(rpcs), admission.running) == (2 * STARTED_AT_ONCE, {})
    assert not any(rpc.is_open for rpc in rpcs)


async def test_a_batch_that_is_failed_gives_the_rest_the_error_without_starting_them():
    failed = []
    rpcs, admission, calling = await start_large_batch(
        lambda n, u: failed.append((n, u.ending.code))
    )
    admission.end_all()
    await calling
    assert sorted(failed) == [(n, "backend_unavailable") for n in range(3 * STARTED_AT_ONCE)]
    assert len(rpcs) == STARTED_AT_ONCE
