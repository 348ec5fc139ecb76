"""No chat template can run away with the gateway's time or memory."""

import asyncio
import threading

import httpx
import pytest

from gateway.chat.prompt import sandbox
from gateway.errors import InvalidRequest
from tests.support.gateway import running_gateway

FOR_AGES = "{% for a in range(n) %}{% for b in range(n) %}{% endfor %}{% endfor %}"


def run(source, seconds=sandbox.MAX_SECONDS, **variables):
    return sandbox.run(
        sandbox.compile_template(source), variables, sandbox.RenderingBudget(seconds)
    )


@pytest.mark.parametrize(
    "source",
    [
        FOR_AGES,
        "{% macro f(n) %}{% if n %}{{ f(n - 1) ~ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    ],
)
def test_a_rendering_ends_when_its_time_is_up(source):
    with pytest.raises(InvalidRequest, match="takes more than 10 seconds"):
        run(source, seconds=0.01, n=100_000)


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(9999) %}{{ text }}{% endfor %}",
        "{% set kept %}{% for a in range(9999) %}{{ text }}{% endfor %}{% endset %}",
        "{% set ns = namespace(s=text) %}{% for a in range(9) %}"
        "{% set ns.s = ns.s ~ ns.s %}{% endfor %}",
        "{{ (text * 9999) | length }}",
        "{{ [[[0] * 9999]] | tojson(indent=9999) | length }}",
    ],
)
def test_a_rendering_ends_when_it_has_made_too_much_text(source):
    with pytest.raises(InvalidRequest, match="more than 32,000,000 characters"):
        run(source, text="a" * 100_000)


@pytest.mark.parametrize("value", ["''", "[]", "{}", "namespace()", "range"])
def test_a_template_cannot_reach_pythons_internals(value):
    with pytest.raises(sandbox.TemplateRefusal, match="unsafe"):
        run("{{ " + value + ".__class__.__mro__ }}")


@pytest.mark.slow
async def test_a_slow_template_holds_up_no_one_and_stops_when_its_client_leaves(
    triton, tmp_path, monkeypatch
):
    outcomes, is_on_thread, real_run = asyncio.Queue(), threading.Event(), sandbox.run
    loop = asyncio.get_running_loop()

    def watched(*arguments):
        if threading.current_thread() is threading.main_thread():
            return real_run(*arguments)
        is_on_thread.set()
        try:
            return real_run(*arguments)
        except Exception as error:
            loop.call_soon_threadsafe(outcomes.put_nowait, type(error).__name__)
            raise

    (tmp_path / "t.jinja").write_text("{% set n = n or 0 %}{{ messages[0].content }}" + FOR_AGES)
    body = {"messages": [{"role": "user", "content": "Hi"}], "chat_template_kwargs": {"n": 100_000}}
    async with running_gateway(triton.address, chat_template=tmp_path / "t.jinja") as gateway:
        monkeypatch.setattr(sandbox, "run", watched)
        async with httpx.AsyncClient(base_url=gateway.base_url) as client:
            slow = asyncio.create_task(client.post("/v1/chat/completions", json=body))
            assert await asyncio.to_thread(is_on_thread.wait, 30)
            assert ((await gateway.get("/live")).status_code, slow.done()) == (200, False)
            slow.cancel()
        assert await outcomes.get() == "ClientLeft"
