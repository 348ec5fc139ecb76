import asyncio
import json
import re
import shutil

import pytest
from playwright.async_api import async_playwright, expect

from tests.chat.families import BOTH, TOOLS, agent_folder, written
from tests.support.agents import ASK, agent_gateway
from tests.support.gateway import events_of, running_gateway, texts

# Playwright's timeout is generous, since its only job is to keep a failing test from hanging.
expect.set_options(timeout=60_000)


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
    await expect(page.get_by_role("status")).to_have_text('Stopped at "\\nUser:"')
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
    await page.set_viewport_size({"width": 390, "height": 700})
    played = script(" one two", prompt="Hang", then="hang")
    await run(page, "Hang", " two four")
    await expect(page.locator("#tokens .held")).to_contain_text("␣two")
    await expect(page.get_by_role("button", name="Cancel")).to_be_in_viewport()
    await page.keyboard.press("Escape")
    await expect(page.get_by_role("status")).to_have_text("You cancelled it")
    assert await played.ended() == "stopped"


async def test_text_is_never_html_in_the_output_or_in_an_error(page, script):
    markup = "<img src=x onerror=alert(1)><b>bold</b>"
    script(f"{markup}\n<i> more", prompt="Markup", honours_stops=False)
    await run(page, "Markup", "\\n<i>")
    await expect(page.get_by_role("status")).to_have_text("It failed")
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


async def ended(page, words):
    await expect(page.get_by_role("status")).to_have_text(words)


async def test_a_chat_shows_thinking_and_calls_and_goes_on_with_their_results(
    browser, triton, script
):
    settings = {"tokenizer": agent_folder(), "tool_parser": "hermes", "reasoning_parser": "think"}
    async with running_gateway(triton.address, **settings) as gateway:
        page, sent = await browser.new_page(), []
        page.on("request", lambda request: sent.append(request.post_data_json))
        await page.goto(gateway.url)
        await page.get_by_label("Chat, with").check()
        await page.get_by_label("Limit").fill("")
        await page.get_by_label("Tools").fill(json.dumps(TOOLS))
        prompt = await gateway.chat_ids([{"role": "user", "content": "Go"}], tools=TOOLS)
        script(f"<think>I <b>need</b> tools.</think>{BOTH['hermes']}", prompt=prompt)
        await run(page, "Go")
        await ended(page, "Called a tool")
        await expect(page.locator(".thinking")).to_have_text("I <b>need</b> tools.")
        await expect(page.locator(".call")).to_have_count(2)
        await page.set_viewport_size({"width": 390, "height": 700})
        await page.get_by_role("button", name="Enter the result of weather").click()
        await expect(page.get_by_label("The result of weather")).to_be_focused()
        await expect(page.get_by_label("The result of weather")).to_be_in_viewport()
        assert not {"held", "cut"} & {kind for kind, _ in await chips(page)}
        for tool, result in zip(TOOLS, ["Sunny", "Done"], strict=False):
            await page.get_by_label(f"The result of {tool['function']['name']}").fill(result)
            await page.keyboard.press("Control+Enter")
        await ended(page, "The model finished")
        _, reply, *results = sent[-1]["messages"]
        assert reply["reasoning_content"] == "I <b>need</b> tools."
        answered = [(result["tool_call_id"], result["content"]) for result in results]
        assert answered == [
            (c["id"], t) for c, t in zip(reply["tool_calls"], ["Sunny", "Done"], strict=True)
        ]
        await page.get_by_label("Your next message").fill("Thanks")
        await page.keyboard.press("Control+Enter")
        await expect(page.locator(".turn")).to_have_count(7)
        await ended(page, "The model finished")
        await page.get_by_label("Chat, with").uncheck()
        await expect(page.locator(".turn")).to_have_count(0)
        await page.get_by_label("Chat, with").check()
        await page.get_by_role("link", name="API docs").click()
        await page.go_back()
        await expect(page.locator(".turn")).to_have_count(7)
        await page.get_by_label("Tools").fill("[")
        await page.get_by_role("button", name="Copy as curl").click()
        await expect(page.get_by_role("alert")).to_be_visible()
        await page.get_by_role("button", name="New chat").click()
        await expect(page.locator(".turn")).to_have_count(0)
        await expect(page.get_by_role("alert")).to_be_hidden()
        await page.close()


async def test_a_seed_keeps_every_digit_and_can_be_copied(page, script):
    await page.get_by_label("Temperature").fill("1")
    for typed in "", str(2**64 - 1):
        played = script(" one", prompt="Seeded")
        await page.get_by_label("Seed").fill(typed)
        await run(page, "Seeded")
        [seed] = (await played.received())["seed"]
        await expect(page.locator("#seed")).to_have_text(typed or str(seed))
        await page.locator("#seed").click()
        assert await page.evaluate("getSelection().toString().trim()") == str(seed)
        await page.get_by_role("button", name="Copy as curl").click()
        await expect(page.locator("#curl")).to_contain_text(f'"seed":{seed},')


async def test_on_a_phone_the_result_and_errors_come_into_view_and_follow(page, script):
    await page.set_viewport_size({"width": 390, "height": 700})
    script(" word" * 400 + " last", prompt="Long")
    await page.get_by_label("Limit").fill("500")
    await run(page, "Long")
    await ended(page, "The model finished")
    await expect(page.locator("#text")).to_be_in_viewport(ratio=0.9)
    for box in "#text", "#tokens":
        below = "e => e.scrollHeight - e.scrollTop - e.clientHeight"
        assert await page.eval_on_selector(box, below) < 2
    await page.get_by_label("Seed").fill("x")
    await page.get_by_role("button", name="Copy as curl").click()
    await expect(page.get_by_role("alert")).to_be_in_viewport()
    await page.get_by_label("Seed").fill("")
    await page.get_by_role("button", name="Copy as curl").click()
    await expect(page.get_by_role("alert")).to_be_hidden()


async def test_the_part_of_a_token_before_a_stop_is_drawn_as_sent(page, script):
    script(" Thursday", prompt="Day")
    await run(page, "Day", "urs")
    await ended(page, 'Stopped at "urs"')
    await expect(page.locator("#tokens .cut .sent")).to_have_text("␣Th")
    await expect(page.locator("#tokens .cut s")).to_have_text("ursday")
    colour = "e => getComputedStyle(e).color"
    colours = {await page.eval_on_selector(f"#tokens {part}", colour) for part in (".sent", "s")}
    assert len(colours) == 2


async def drawn(page):
    """Each run of bytes that fared alike, as its token's number, its fate and its text."""
    runs = await page.eval_on_selector_all(
        "#tokens code > *",
        """all => all.map(run => [parseInt(run.parentNode.nextSibling.textContent),
            run.className || run.closest("li").className, run.textContent])""",
    )
    return [(n, fate, text.replace("␣", " ").replace("↵", "\n")) for n, fate, text in runs]


def joined(runs, *fates):
    return "".join(text for _, fate, text in runs if fate in fates)


@pytest.mark.parametrize(
    ("output", "stops"),
    [(" Thursday, Friday, Saturday", ["year"]), (" banana bandana", ["anas", "a band"])],
)
async def test_each_byte_is_drawn_as_the_api_sends_it(page, gateway, script, output, stops):
    script(output, prompt="Days")
    await run(page, "Days", "\n".join(stops))
    await expect(page.get_by_role("status")).to_have_text(re.compile("finished|Stopped"))
    body = {"prompt": "Days", "stop": stops, "stream": True}
    sent, runs = texts(events_of(await gateway.post("/generate", json=body))), await drawn(page)
    assert joined(runs, "sent", "released") == "".join(sent)
    for number in range(1, len(sent) + 1):
        at_once = joined([run for run in runs if run[0] == number], "sent")
        waited = len(joined([run for run in runs if run[0] < number], "sent", "released"))
        assert at_once == "".join(sent[:number])[waited:]
    if stops == ["year"]:
        assert runs[:2] == [(1, "sent", " Thursda"), (1, "released", "y")]


@pytest.mark.parametrize(
    ("parser", "reply", "stop", "got"),
    [
        (
            "hermes",
            "<think>think</think>\n\nSo\n"
            + written("hermes", [("weather", {"city": "A"}), ("time", {})]),
            "",
            'thinkSoweather{"city": "A"}time{}',
        ),
        ("qwen3_xml", written("qwen3_xml", [("weather", {"city": "a\nb"})]), "", "weathercitya\nb"),
        (
            "hermes",
            '<tool_call>\n{"arguments": {"city": "A"}, "name": "weather"}\n</tool_call>',
            "",
            '{"city": "A"}weather',
        ),
        ("hermes", "<think>Hm</think>\n\nEND", "END", "Hm"),
    ],
)
async def test_a_chat_is_drawn_without_its_markup_and_with_no_token_made_up(
    browser, triton, script, parser, reply, stop, got
):
    async with agent_gateway(triton, script, tool_parser=parser) as gateway:
        await gateway.says(reply, chat={"tools": TOOLS})
        await (page := await browser.new_page()).goto(gateway.url)
        await page.get_by_label("Chat, with").check()
        await page.get_by_label("Limit").fill("")
        await page.get_by_label("Tools").fill(json.dumps(TOOLS))
        await run(page, ASK[0]["content"], stop)
        await expect(page.get_by_role("status")).to_have_text(re.compile("Called|Stopped"))
        runs, count = await drawn(page), await page.text_content("#count")
        await page.close()
    assert (joined(runs, "sent", "released"), joined(runs, "cut")) == (got, stop)
    assert "weather" not in joined(runs, "sent")
    assert "".join(text for *_, text in runs).removesuffix("<|im_end|>") == reply
    assert runs[-1][0] == int(count)


async def test_an_argument_is_not_drawn_inside_a_longer_word_of_the_call(browser, triton, script):
    reply = '<tool_call>\n{"name": "other", "arguments": {"a":1}}\n</tool_call>'
    async with agent_gateway(triton, script, tool_parser="hermes") as gateway:
        await gateway.says(reply, chat={"tools": TOOLS})
        await (page := await browser.new_page()).goto(gateway.url)
        await page.get_by_label("Chat, with").check()
        await page.get_by_label("Tools").fill(json.dumps(TOOLS))
        await run(page, ASK[0]["content"])
        await ended(page, "Called a tool")
        runs = await drawn(page)
        await page.close()
    assert '"arguments": {"":}' in joined(runs, "silent")


@pytest.mark.parametrize("is_chat", [False, True])
async def test_an_error_in_the_grammar_or_a_stop_names_the_forms_field(page, is_chat):
    await page.get_by_label("Chat, with").set_checked(is_chat)
    await page.get_by_role("combobox", name="Grammar").select_option("regex")
    await page.get_by_label("The grammar's text").fill("(")
    await run(page, "Hi")
    await expect(page.get_by_role("alert")).to_contain_text("The grammar cannot be enforced")
    await page.get_by_role("combobox", name="Grammar").select_option("")
    await page.get_by_label("Stops").fill("a\n" + "b" * 2000)
    await page.keyboard.press("Control+Enter")
    await expect(page.get_by_role("alert")).to_contain_text("Stop 2 must have at most")


async def test_the_legend_has_every_kind_of_chip_and_a_limit_is_said_in_words(page, script):
    script("🦜 one two", prompt="Kinds")
    await run(page, "Kinds")
    await ended(page, "The model finished")
    (_, first), *_, (last, _) = await chips(page)
    await expect(page.locator(f".legend .{last}")).to_be_visible()
    await expect(page.locator(".legend code")).to_contain_text(first[0])
    await page.get_by_label("Limit").fill("4")
    await run(page, "Kinds")
    await ended(page, "Reached the token limit")


async def test_a_grammar_is_shown_whenever_it_applies_even_after_back(page):
    await page.get_by_role("combobox", name="Grammar").select_option("regex")
    await page.get_by_label("The grammar's text").fill("a+")
    await page.get_by_role("link", name="API docs").click()
    await page.go_back()
    await expect(page.get_by_role("combobox", name="Grammar")).to_have_value("regex")
    await expect(page.get_by_label("The grammar's text")).to_be_visible()


async def test_a_bare_line_break_is_a_stop_and_a_blank_line_is_explained(page, script):
    script(" one\n two", prompt="Lines")
    await run(page, "Lines", "\n")
    await ended(page, 'Stopped at "\\n"')
    await page.get_by_label("Stops").fill("a\n\nb")
    await expect(page.get_by_text("A blank line is no stop")).to_be_visible()


async def test_a_missing_key_and_a_gateway_that_is_down_are_said_in_the_pages_terms(
    browser, triton
):
    page = await browser.new_page()
    async with running_gateway(triton.address, api_key="right") as gateway:
        await page.goto(gateway.url)
        for typed, words in ("", "Enter it under API key"), ("wrong", "does not know that API key"):
            await page.get_by_label("API key").fill(typed)
            await run(page, "Hi")
            await expect(page.get_by_role("alert")).to_contain_text(words)
        await page.get_by_label("Prompt").fill("Hi")
        await page.get_by_label("API key").fill("right")
        await page.keyboard.press("Control+Enter")
        await expect(page.locator("#about")).to_contain_text(gateway.model.names[0])
    await run(page, "Hi")
    await expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    await page.close()


async def test_each_example_runs_on_the_real_model(browser, demo):
    page = await browser.new_page()
    await page.goto(demo.url)
    examples = await page.get_by_role("group", name="Examples").get_by_role("button").all()
    assert len(examples) == 5
    for example in examples:
        await example.click()
        await expect(page.get_by_role("status")).not_to_have_text("Running…", timeout=120_000)
        await expect(page.get_by_role("alert")).to_be_hidden()
        assert await page.text_content("#text")
    await page.close()


async def test_a_flag_turns_it_off(triton):
    async with running_gateway(triton.address, playground=False) as gateway:
        assert not (await gateway.get("/")).is_success
        assert (await gateway.post("/playground/stream", json={})).status_code == 404
