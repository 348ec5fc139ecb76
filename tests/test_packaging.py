import re
import subprocess
import sys
import zipfile
from collections import Counter
from pathlib import Path

import pytest
import yaml
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from gateway.config.settings import Settings
from gateway.triton.dialects import dialect_for
from gateway.triton.tensors import Signature
from tests.support.tokenizers import tokenizer
from tests.support.triton import RELEASES, data_type

ROOT = Path(__file__).parents[1]


def config_of(model):
    text = (ROOT / "model_repository" / model / "config.pbtxt").read_text()
    return text_format.Parse(text, model_config_pb2.ModelConfig())


@pytest.mark.parametrize("side", ["input", "output"])
def test_the_shipped_configs_have_the_real_engines_tensors(side):
    def declared(model):
        tensors = getattr(config_of(model), side)
        return {(t.name, model_config_pb2.DataType.Name(t.data_type), *t.dims) for t in tensors}

    real = {(t["name"], data_type(t), *t["dims"]) for t in RELEASES["1.x"][f"{side}s"]}
    assert declared("tensorrt_llm") == real
    assert declared("cpu_llm") - {("lora_weights", "TYPE_FP32", -1, -1)} < real


def test_the_gpu_config_streams_and_has_the_keys_without_which_it_does_not_load():
    config = config_of("tensorrt_llm")
    dialect = dialect_for(Signature(config), tokenizer(), Settings(tokenizer="any"))
    assert (config.backend, dialect.streams) == ("tensorrtllm", True)
    guides = {"tokenizer_dir", "guided_decoding_backend", "xgrammar_tokenizer_info_path"}
    assert set(config.parameters) > {"gpt_model_type", "gpt_model_path"} | guides


@pytest.mark.slow
def test_the_wheel_has_the_model_repository(tmp_path):
    build = [
        sys.executable,
        "-m",
        "hatchling",
        "build",
        "--target",
        "wheel",
        "--directory",
        tmp_path,
    ]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    code = (
        "from gateway.cpu import launch; launch.write_model(launch.Path()); print(launch.__file__)"
    )
    ran = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path / "site", text=True)
    assert ran.startswith(str(tmp_path))
    assert (tmp_path / "site" / "cpu_llm" / "1" / "model.py").exists()


@pytest.mark.parametrize("file", [ROOT / "docker-compose.yml", *ROOT.glob("deploy/compose.*.yaml")])
def test_compose_sets_only_variables_that_the_gateway_reads(file):
    compose = yaml.load(file.read_text(), yaml.BaseLoader)
    ours = {name for name in compose["services"]["gateway"]["environment"] if "GATEWAY" in name}
    assert set() < ours <= {f"GATEWAY_{name.upper()}" for name in Settings.model_fields}


def test_no_two_classes_have_the_same_name():
    sources = "\n".join(file.read_text() for file in (ROOT / "gateway").rglob("*.py"))
    names = Counter(re.findall(r"^class (\w+)", sources, re.MULTILINE))
    assert [name for name, count in names.items() if count > 1] == []
