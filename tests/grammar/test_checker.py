import asyncio
import json
from contextlib import closing

import psutil
import pytest

from gateway.grammar.checker import GrammarChecker
from gateway.grammar.lane import Lane
from gateway.request import Grammar, GrammarEngine
from gateway.request_context import CURRENT, RequestContext
from tests.support.triton import eventually


def slow(number):
    return Grammar(
        "json_schema", json.dumps({"properties": {n: {} for n in range(20_000 + number)}})
    )


@pytest.fixture
def prepare():
    async def prepare(grammar, identity=None):
        CURRENT.set(RequestContext(client_address=identity))
        return await checker.prepare(grammar, GrammarEngine.XGRAMMAR)

    with closing(GrammarChecker()) as checker:
        yield lambda *arguments: asyncio.create_task(prepare(*arguments))


async def test_slow_grammars_do_not_hold_up_a_quick_one(prepare):
    slow_ones = [prepare(slow(number)) for number in range(4)]
    assert (await prepare(Grammar("regex", "a+"))).error is None
    assert not any(task.done() for task in slow_ones)
    assert all("too complex" in each.error for each in await asyncio.gather(*slow_ones))


async def test_callers_take_turns(prepare):
    many = [prepare(Grammar("regex", f"a{number}"), "busy") for number in range(500)]
    await prepare(Grammar("regex", "b"), "other")
    assert sum(task.done() for task in many) < 10
    await asyncio.gather(*many)


@pytest.mark.parametrize("generation", [1, 2], ids=["the worker", "its fork"])
async def test_a_check_whose_process_is_killed_is_tried_again(prepare, generation):
    others = set(psutil.Process().children())
    await prepare(Grammar("regex", "a"))
    [worker] = set(psutil.Process().children()) - others
    [victim] = [worker] if generation == 1 else worker.children()
    victim.suspend()
    checking = prepare(Grammar("regex", "b"))
    await asyncio.sleep(0.2)
    assert not checking.done()
    victim.kill()
    assert (await checking).error is None


async def test_the_grammars_of_clients_that_left_are_not_checked(gateway, script, monkeypatch):
    asked, ask = [], Lane._ask_process
    monkeypatch.setattr(Lane, "_ask_process", lambda *pair: asked.append(pair) or ask(*pair))
    played = script("1")
    guides = [{"type": "json", "value": slow(number).text.replace(" ", "")} for number in range(12)]
    calls = [asyncio.create_task(gateway.generate(played, grammar=guide)) for guide in guides]
    await eventually(lambda: len(asked) > 12)
    for call in calls:
        call.cancel()
    last = {"type": "json", "value": slow(99).text.replace(" ", "")}
    assert "too complex" in (await gateway.generate(played, grammar=last)).text
    assert len(asked) < 20
