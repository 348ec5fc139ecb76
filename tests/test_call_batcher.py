import asyncio

from gateway.call_batcher import SIZE, CallBatcher


async def test_a_full_round_runs_at_once_and_the_rest_at_the_next_turn():
    rounds, done = CallBatcher(), []
    for number in range(SIZE + 2):
        rounds.add(done.append, number)
    assert done == list(range(SIZE))
    await asyncio.sleep(0)
    assert done == list(range(SIZE + 2))


async def test_a_call_that_fails_costs_the_others_nothing(caplog):
    rounds, done = CallBatcher(), []
    rounds.add(int, "no number")
    rounds.add(done.append, "later")
    rounds.run()
    assert done == ["later"]
    assert "no number" in caplog.text
