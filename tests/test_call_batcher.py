import asyncio

from gateway.call_batcher import BATCH_SIZE, CallBatcher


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
