import re
from pathlib import Path

import pytest

from gateway.api.http.errors import KINDS
from gateway.api.tgi.params import ALIASES, Parameters
from gateway.settings import Settings

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize("page", ["stops.md", "guides.md"])
def test_the_python_examples_hold(page):
    examples = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert examples
    exec("".join(examples), {})


def test_the_settings_page_has_just_the_flags_of_serve():
    listed = re.findall(r"^\| `--([\w-]+)`", (DOCS / "settings.md").read_text(), re.MULTILINE)
    assert {flag.replace("-", "_") for flag in listed} == set(Settings.model_fields)


def test_the_api_page_has_every_field_and_error():
    page = (DOCS / "api.md").read_text()
    expected = [f"`{name}`" for name in (*Parameters.model_fields, *ALIASES)]
    expected += [f"`{code}` | {kind.status} | `{kind.error_type}`" for code, kind in KINDS.items()]
    assert [text for text in expected if text not in page] == []
