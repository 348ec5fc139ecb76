import asyncio
import shutil

import pytest
from playwright.async_api import async_playwright, expect

from tests.support.gateway import running_gateway


@pytest.fixture(scope="module")
async def browser():
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser
        await browser.close()


@pytest.fixture
async def page(browser, gateway):
    page, errors, urls = await browser.new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: urls.append(request.url))
    await page.goto(gateway.url)
    yield page
    await page.close()
    assert errors == []
    assert all(url.startswith(gateway.url) for url in urls)


async def run(page, prompt, stops=""):
    await page.get_by_label("Prompt").fill(prompt)
    await page.get_by_label("Stops").fill(stops)
    await page.keyboard.press("Control+Enter")


async def chips(page):
    return await page.eval_on_selector_all(
        "#tokens li", "all => all.map(c => [c.className, c.textContent])"
    )


async def test_it_shows_what_was_held_released_and_cut(page, script):
    script(" one two three\nUser: four", prompt="Draw")
    await run(page, "Draw", " two four\n\\nUser:")
    await expect(page.get_by_role("status")).to_have_text('stop_sequence "\\nUser:"')
    assert await chips(page) == [
        ["sent", "␣one1"],
        ["released", "␣two2→3"],
        ["sent", "␣three3"],
        ["cut", "↵4"],
        ["cut", "User5"],
        ["cut", ":6"],
    ]
    assert await page.text_content("#text") == " one two three"
    await expect(page.locator("#first")).to_contain_text("ms")


async def test_escape_cancels_the_generation(page, script):
    played = script(" one two", prompt="Hang", then="hang")
    await run(page, "Hang", " two four")
    await expect(page.locator("#tokens .held")).to_contain_text("␣two")
    await page.keyboard.press("Escape")
    await expect(page.get_by_role("status")).to_have_text("cancelled")
    assert await played.ended() == "stopped"


async def test_text_is_never_html_in_the_output_or_in_an_error(page, script):
    markup = "<img src=x onerror=alert(1)><b>bold</b>"
    script(f"{markup}\n<i> more", prompt="Markup", honours_stops=False)
    await run(page, "Markup", "\\n<i>")
    await expect(page.get_by_role("status")).to_have_text("stop_overrun")
    await expect(page.get_by_role("alert")).to_contain_text("<i>")
    assert await page.text_content("#text") == markup
    assert await page.locator("main img, main b, #error i").count() == 0


async def test_the_copied_curl_command_runs(page, script):
    script(" one two", prompt="It's $HOME")
    await page.get_by_label("Prompt").fill("It's $HOME")
    await page.get_by_label("API key").fill("secret")
    await page.get_by_role("button", name="Copy as curl").click()
    await expect(page.locator("#curl")).to_be_visible()
    command = await page.text_content("#curl")
    assert "secret" not in command
    curl = await asyncio.create_subprocess_shell(command, stdout=asyncio.subprocess.PIPE)
    assert b'"generated_text":" one two"' in (await curl.communicate())[0]


async def test_it_fits_a_narrow_screen_and_follows_the_colour_scheme(page):
    await page.set_viewport_size({"width": 320, "height": 640})
    assert await page.evaluate("document.documentElement.scrollWidth") == 320
    colours = set()
    for scheme in ("light", "dark"):
        await page.emulate_media(color_scheme=scheme)
        colours.add(await page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(colours) == 2


async def test_each_example_runs_on_the_real_model(browser, demo):
    page = await browser.new_page()
    await page.goto(demo.url)
    examples = await page.get_by_role("group", name="Examples").get_by_role("button").all()
    assert len(examples) == 5
    for example in examples:
        await example.click()
        await expect(page.get_by_role("status")).not_to_have_text("running…", timeout=120_000)
        await expect(page.get_by_role("alert")).to_be_hidden()
        assert await page.text_content("#text")
    await page.close()


async def test_a_flag_turns_it_off(triton):
    async with running_gateway(triton.address, playground=False) as gateway:
        assert not (await gateway.get("/")).is_success
        assert (await gateway.post("/playground/stream", json={})).status_code == 404
