"""Starting a Triton that serves a Hugging Face model on the CPU engine."""

import logging
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from gateway.errors import SetupError
from gateway.model_folders import shipped_model
from gateway.tokenizer import files

if TYPE_CHECKING:
    from gateway.cpu.server import Triton

log = logging.getLogger(__name__)

MODEL = "cpu_llm"


@contextmanager
def running_cpu_triton(hf_model: str, host: str, port: int) -> Iterator["Triton"]:
    _check_machine()
    # `cpu.server` is imported late, because it needs packages that only the `demo` extra installs.
    from gateway.cpu.server import running_triton

    log.info("Loading %s. A model from Hugging Face is downloaded only once.", hf_model)
    patterns = [*files.TOKENIZER_FILES, "model*.safetensors*"]
    weights = files.model_folder(hf_model, patterns, progress=True)
    config = files.read_json_if_present(weights / "config.json")
    vocab_size = files.count(config | files.section(config, "text_config"), "vocab_size")
    with tempfile.TemporaryDirectory(prefix="triton-gateway-models-") as repository:
        write_model(Path(repository), hf_model=str(weights), vocab_size=str(vocab_size or ""))
        with running_triton(Path(repository), host, port) as triton:
            yield triton


def write_model(repository: Path, **parameters: str) -> None:
    """Copy the `cpu_llm` model into a Triton model repository, setting its config's parameters."""
    model, source = repository / MODEL, shipped_model(MODEL)
    config = text_format.Parse((source / "config.pbtxt").read_text(), ModelConfig())
    for key, value in parameters.items():
        config.parameters[key].string_value = value
    (model / "1").mkdir(parents=True)
    shutil.copyfile(source / "1" / "model.py", model / "1" / "model.py")
    (model / "config.pbtxt").write_text(text_format.MessageToString(config), encoding="utf-8")


def _check_machine() -> None:
    library, version = platform.libc_ver()
    has_glibc = library == "glibc" and [int(n) for n in version.split(".")[:2]] >= [2, 35]
    if platform.system() != "Linux" or not has_glibc or sys.version_info >= (3, 13):
        raise SetupError(
            "NVIDIA's Triton wheel needs Linux with glibc 2.35 or later, and Python 3.11 or 3.12: "
            "on this machine, run `docker compose up` in the project's checkout instead."
        )
    if not all(map(find_spec, ["pytriton", "torch", "transformers", "psutil"])):
        raise SetupError(
            "This command needs the demo extra: in the project's checkout, run "
            "`pip install '.[demo]'`."
        )
