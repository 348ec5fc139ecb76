import asyncio

from gateway import call_batcher
from gateway.call_batcher import BATCH_SIZE, CallBatcher
from tests.support.triton import eventually


async def test_a_full_batch_runs_at_once_and_the_rest_at_the_next_turn():
    batcher, done = CallBatcher(), []
    for number in range(BATCH_SIZE + 2):
        batcher.add(done.append, number)
    assert done == list(range(BATCH_SIZE))
    await asyncio.sleep(0)
    assert done == list(range(BATCH_SIZE + 2))


async def test_a_call_that_fails_costs_the_others_nothing(caplog):
    batcher, done = CallBatcher(), []
    batcher.add(int, "no number")
    batcher.add(done.append, "later")
    batcher.flush()
    assert done == ["later"]
    assert "no number" in caplog.text


async def test_calls_wait_only_while_the_worker_has_used_a_full_core(monkeypatch):
    clock = {"wall": 0, "cpu": 0}
    monkeypatch.setattr(call_batcher, "monotonic", lambda: clock["wall"])
    monkeypatch.setattr(call_batcher, "process_time", lambda: clock["cpu"])
    batcher = CallBatcher(waits_if_overloaded=True)
    for wall, cpu, waits in [(0.5, 0.5, False), (2, 2, True), (2.5, 2, True), (4, 3.5, False)]:
        clock |= {"wall": wall, "cpu": cpu}
        done = []
        for number in range(2 * BATCH_SIZE):
            batcher.add(done.append, number)
        assert (done == []) == waits
        await eventually(lambda done=done: done == list(range(2 * BATCH_SIZE)))
