"""The gateway behind a proxy that puts it under a path prefix, and tells it nothing."""

import asyncio
from contextlib import closing, suppress

import httpx
import pytest

from tests.api.playground.test_playground import browser  # noqa: F401


@pytest.fixture
async def prefixed(gateway):
    """The gateway's URL behind such a proxy, which drops a request outside the prefix."""

    async def pipe(reader, writer):
        with closing(writer), suppress(ConnectionError):
            while data := await reader.read(2**16):
                writer.write(data)

    async def forward(reader, writer):
        with closing(writer), suppress(asyncio.IncompleteReadError):
            head = await reader.readuntil(b"\r\n\r\n")
            if head.split()[1].startswith(b"/llm/"):
                url = gateway.base_url
                answers, requests = await asyncio.open_connection(url.host, url.port)
                requests.write(head.replace(b"/llm", b"", 1)[:-2] + b"connection: close\r\n\r\n")
                await asyncio.gather(pipe(reader, requests), pipe(answers, writer))

    async with await asyncio.start_server(forward, "127.0.0.1", 0) as proxy:
        yield f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}/llm"


@pytest.mark.parametrize("path", ["/generate/", "/v1/completions/?a=b%20c"])
async def test_a_trailing_slash_redirects_by_a_relative_link(prefixed, script, path):
    async with httpx.AsyncClient(follow_redirects=True, trust_env=False) as client:
        reply = await client.post(prefixed + path, json={"prompt": script(" hi").prompt})
        assert (await client.get(f"{prefixed}/nothing/")).status_code == 404
    assert " hi" in reply.text
    assert reply.history[0].headers["location"].startswith("../")
    assert reply.url == prefixed + path.replace("/?", "?").rstrip("/")


@pytest.mark.parametrize("path", ["/docs", "/docs/"])
async def test_the_api_reference_loads_and_its_calls_work(prefixed, browser, path):  # noqa: F811
    page = await browser.new_page()
    await page.goto(prefixed + path)
    await page.locator('[data-path="/live"]').click()
    await page.get_by_role("button", name="Try it out").click()
    async with page.expect_response(f"{prefixed}/live") as answered:
        await page.get_by_role("button", name="Execute").click()
    assert (await answered.value).ok
    await page.close()
