"""`triton-gateway init`."""

import ast
import json
import subprocess
import sys

import pytest

from gateway.commands import VLLM_IMAGE
from gateway.model_folders import shipped_model
from tests.support.gateway import EXECUTABLE
from tests.test_packaging import ROOT


def init(*arguments, cwd):
    ran = subprocess.run([EXECUTABLE, "init", *arguments], cwd=cwd, capture_output=True, text=True)
    return ran.returncode, ran.stdout + ran.stderr


def test_it_writes_the_model_says_what_to_run_and_overwrites_only_when_asked(tmp_path):
    status, said = init("my models", "--hf-model", "org/model", cwd=tmp_path)
    assert (status, "tritonserver --model-repository" in said, "serve --triton" in said) == (
        0,
        True,
        True,
    )
    version = tmp_path / "my models" / "vllm_tokens" / "1"
    assert json.loads((version / "model.json").read_text()) == {"model": "org/model"}
    (version / "model.py").write_text("an older release")

    status, said = init("my models", "--hf-model", "org/other", cwd=tmp_path)
    assert (status, "--force" in said) == (1, True)
    assert (version / "model.py").read_text() == "an older release"
    assert init("my models", "--force", cwd=tmp_path)[0] == 0
    assert "TritonPythonModel" in (version / "model.py").read_text()
    assert json.loads((version / "model.json").read_text()) == {"model": "org/model"}


def test_the_command_that_it_prints_mounts_a_local_model(tmp_path):
    (weights := tmp_path / "weights").mkdir()
    assert f"-v {weights}:{weights}:ro" in init("models", "--hf-model", "weights", cwd=tmp_path)[1]


def test_it_takes_the_files_of_nvidias_backend_as_an_editor_saved_them(tmp_path):
    (old := tmp_path / "models" / "vllm_model" / "1").mkdir(parents=True)
    options = {"model": "org/model", "enable_lora": "true"}
    (old / "model.json").write_text(json.dumps(options), encoding="utf-8-sig")
    (old / "multi_lora.json").write_text('{"sql": "/adapters/sql"}')
    status, said = init("models", "--model-json", old / "model.json", cwd=tmp_path)
    assert (status, "vllm_model too" in said) == (0, True)
    new = tmp_path / "models" / "vllm_tokens" / "1"
    assert json.loads((new / "model.json").read_text()) == options
    assert json.loads((new / "multi_lora.json").read_text()) == {"sql": "/adapters/sql"}


@pytest.mark.parametrize(
    ("content", "flags", "words"),
    [
        ("", [], "--hf-model NAME or --model-json FILE"),
        ("{}", ["--model-json", "a.json"], 'has no "model"'),
        ("{model}", ["--model-json", "a.json"], "Cannot read a.json as JSON"),
        ('{"model": "m", "enable_lora": true}', ["--model-json", "a.json"], "multi_lora.json"),
        ("{}", ["--model-json", "a.json", "--hf-model", "m"], "not both"),
        ("", ["--hf-model", "./absent"], "does not exist"),
        ("", ["--hf-model", "m", "--name", "../up"], "--name"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(tmp_path, content, flags, words):
    (tmp_path / "a.json").write_text(content)
    status, said = init("models", *flags, cwd=tmp_path)
    assert (status, words in said, (tmp_path / "models").exists()) == (1, True, False), said


def test_the_model_imports_only_what_nvidias_image_has():
    nodes = (
        node
        for file in shipped_model("vllm_tokens").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
    )
    imported = {
        (getattr(node, "module", None) or node.names[0].name).split(".")[0] for node in nodes
    }
    needed_by_vllm = {"vllm", "numpy", "PIL", "huggingface_hub"}
    assert imported - sys.stdlib_module_names == needed_by_vllm | {
        "triton_python_backend_utils",
        "vllm_tokens",
    }


@pytest.mark.parametrize("file", ["deploy/compose.vllm.yaml", "docs/quick-start.md"])
def test_one_image_is_named_everywhere(file):
    assert VLLM_IMAGE in (ROOT / file).read_text()
