import asyncio
import re
import shlex
from pathlib import Path

import pytest

from gateway import cli
from gateway.api.common.errors import ERROR_KINDS
from gateway.api.tgi.params import NORMALIZER, GenerateParams
from gateway.config.loader import load
from gateway.config.settings import ONLY_IN_FILE, Settings
from tests.chat.families import agent_folder
from tests.support.gateway import running_gateway

DOCS = Path(__file__).parents[1] / "docs"
PAGES = [
    DOCS.parent / "README.md",
    DOCS.parent / "CHANGELOG.md",
    DOCS.parent / "benchmarks/README.md",
    *sorted(DOCS.glob("*.md")),
]


@pytest.mark.parametrize("page", ["stops.md", "guides.md"])
@pytest.mark.slow
def test_the_python_examples_hold(page):
    examples = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert examples
    exec("".join(examples), {})


def code_in(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


async def run_against(gateway, program):
    """Run a page's program, with this gateway in place of the one on port 8080."""
    assert "http://localhost:8080" in program
    await asyncio.to_thread(exec, program.replace("http://localhost:8080", gateway.url), {})


@pytest.mark.parametrize(
    ("page", "printed"),
    [("../README.md", "Paris"), ("api.md", " 5, 6, 7,\n"), ("responses-and-messages.md", "Paris")],
)
async def test_the_clients_examples_run_on_the_demo(demo, page, printed, capsys):
    [program] = code_in(DOCS / page, "python")
    await run_against(demo, program.replace("create(", 'create(extra_body={"temperature": 0}, '))
    assert printed in capsys.readouterr().out


@pytest.mark.parametrize(
    ("page", "printed"), [("../README.md", '" 5, 6, 7,"'), ("dialects.md", '" 5, 6, 7,"')]
)
async def test_the_curl_examples_run_on_the_demo(demo, page, printed):
    [line] = [code for code in code_in(DOCS / page, "sh") if code.startswith("curl")]
    line = line.replace("localhost:8080", demo.url)
    curl = await asyncio.create_subprocess_shell(line, stdout=asyncio.subprocess.PIPE)
    assert printed in (await curl.communicate())[0].decode()


@pytest.mark.slow
async def test_the_agent_example_calls_its_tool(triton, script, capsys):
    [program] = code_in(DOCS / "agents.md", "python")
    exec(program.partition("while True")[0], names := {})
    async with running_gateway(
        triton.address, tokenizer=agent_folder(), tool_parser="hermes"
    ) as gateway:
        prompt = await gateway.chat_ids(
            names["messages"], tools=names["tools"], reasoning_effort="none"
        )
        call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'
        script(call, prompt=prompt)
        await run_against(gateway, program + "print(messages[-2]['content'])")
    assert "sunny in Paris" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_and_config_files_shown_are_valid(page, tmp_path):
    for line in re.findall(r"^triton-gateway ((?:serve|check) .*)", page.read_text(), re.MULTILINE):
        flags = vars(cli._parser().parse_args(shlex.split(line)))
        assert load(cli.COMMANDS[flags.pop("command")][0], flags)
    for text in code_in(page, "toml"):
        if "[[models]]" in text:
            assert len(load(Settings, {"config": tmp_path}, text.encode())) == 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_settings_page_has_just_the_flags_of_serve():
    listed = re.findall(r"^\| `--([\w-]+)`", (DOCS / "settings.md").read_text(), re.MULTILINE)
    assert {
        flag.replace("-", "_") for flag in listed
    } == Settings.model_fields.keys() - ONLY_IN_FILE


def test_the_api_page_has_every_field_and_error():
    page = (DOCS / "api.md").read_text()
    expected = [f"`{name}`" for name in (*GenerateParams.model_fields, *NORMALIZER.aliases)]
    expected += [
        f"`{code}` | {kind.status} | `{kind.error_type}`" for code, kind in ERROR_KINDS.items()
    ]
    assert [text for text in expected if text not in page] == []


def test_the_architecture_page_names_only_files_and_methods_that_exist():
    page, package = (DOCS / "architecture.md").read_text(), DOCS.parent / "gateway"
    sources = "".join(file.read_text() for file in package.rglob("*.py"))
    classes = {re.match(r"\w+", body)[0]: body for body in sources.split("\nclass ")[1:]}
    calls = re.findall(r"`([A-Z]\w+)\.(\w+)`", page)
    assert len(calls) > 9
    assert [(owner, name) for owner, name in calls if f"def {name}(" not in classes[owner]] == []
    paths = re.findall(r"`([\w/]+(?:/|\.py))`", page)
    found = [path.as_posix() for top in (package, DOCS.parent / "tests") for path in top.rglob("*")]
    found.append("/model_repository")
    assert [p for p in paths if not any(f"/{p.rstrip('/')}" in each for each in found)] == []
