import re
from collections import defaultdict
from pathlib import Path

import pytest

from gateway.api.http.errors import ERROR_KINDS
from gateway.api.tgi.params import NORMALIZER, GenerateParams
from gateway.settings import ONLY_IN_FILE, Settings

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize("page", ["stops.md", "guides.md"])
@pytest.mark.slow
def test_the_python_examples_hold(page):
    examples = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert examples
    exec("".join(examples), {})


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


def test_the_path_of_a_token_names_calls_that_exist():
    section = (DOCS / "architecture.md").read_text().split("## The path of one token")[1]
    calls = re.findall(r"`([A-Z]\w+)\.(\w+)`", section.split("\n## ")[0])
    sources = "".join(file.read_text() for file in (DOCS.parent / "gateway").rglob("*.py"))
    classes = defaultdict(str)  # Several classes may have one name.
    for body in sources.split("\nclass "):
        classes[body.split(":")[0].split("(")[0]] += body
    assert len(calls) > 9
    assert [(owner, name) for owner, name in calls if f"def {name}(" not in classes[owner]] == []
