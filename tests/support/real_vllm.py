"""Real vLLM on the CPU, in a real Triton. `make test` installs it, by vllm_on_cpu.sh."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families
from safetensors.numpy import save_file

from gateway.config.settings import DEFAULT_HF_MODEL
from gateway.cpu.server import running_triton
from gateway.tokenizer.files import TOKENIZER_FILES, model_folder
from tests.support.gateway import EXECUTABLE, running_gateway
from tests.support.teams import free_port
from tests.support.tokenizers import folder

# Set VLLM_ENV to run the tests on another release of vLLM.
PYTHON = Path(os.environ.get("VLLM_ENV", Path(sys.prefix) / "vllm")) / "bin" / "python3"
VARIABLES = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CACHE_ROOT": str(PYTHON.parents[1] / "cache"),
}
ENGINE_OPTIONS = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 1024,
    "max_num_seqs": 128,
    # No prefill may be cut into chunks: on the CPU, a seeded one then kills vLLM 0.24.
    "max_num_batched_tokens": 4096,
    "kv_cache_memory_bytes": 2**29,
    "gpu_memory_utilization": 0.1,
    "distributed_executor_backend": "uni",
    "compilation_config": {"custom_ops": ["none"]},
}


def with_weights(name=DEFAULT_HF_MODEL):
    return model_folder(
        name, [*TOKENIZER_FILES, "model.safetensors", "modules.json", "1_Pooling/*"]
    )


def one_layer_model(target):
    """A model with SmolLM2's tokenizer and random weights, fast enough for hundreds of streams."""
    shutil.copytree(folder("smollm2"), target, ignore=shutil.ignore_patterns("*.safetensors"))
    config, width = json.loads((target / "config.json").read_text()), 64
    config |= dict.fromkeys(("hidden_size", "intermediate_size"), width)
    config |= dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 1)
    (target / "config.json").write_text(json.dumps(config))
    linear = [f"self_attn.{x}" for x in "qkvo"] + [f"mlp.{x}" for x in ("gate", "up", "down")]
    norms = ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]
    shapes = {f"layers.0.{name}_proj": (width, width) for name in linear}
    shapes |= dict.fromkeys(norms, width) | {"embed_tokens": (config["vocab_size"], width)}
    random = np.random.default_rng(0)
    weights = {
        f"model.{n}.weight": random.standard_normal(s, np.float32) for n, s in shapes.items()
    }
    save_file(weights, target / "model.safetensors")
    return target


@contextmanager
def running_vllm(scratch, model, scripts="", **options):
    """Triton with the model that `triton-gateway init` writes. `options` go into model.json."""
    if scripts:
        options["logits_processors"] = ["vllm_scripts:PlayScripts"]
    (scratch / "model.json").write_text(
        json.dumps(ENGINE_OPTIONS | {"model": str(model)} | options)
    )
    init = [EXECUTABLE, "init", scratch / "models", "--model-json", scratch / "model.json"]
    subprocess.run(init, check=True, capture_output=True)
    version = scratch / "models" / "vllm_tokens" / "1"
    shutil.copy(Path(__file__).with_name("vllm_scripts.py"), version)
    port = free_port()
    flags = ["--allow-metrics=true", "--metrics-address=127.0.0.1", f"--metrics-port={port}"]
    with ExitStack() as stack:
        # Triton's Python backend takes its packages from beside `sys.executable`.
        environment = patch.dict(os.environ, VARIABLES, SCRIPTS=str(scripts))
        with environment, patch("sys.executable", str(PYTHON)):
            triton = stack.enter_context(running_triton(scratch / "models", flags=flags))
        triton.metric = partial(metric_at, port)
        yield triton


def metric_at(port, name):
    text = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
    samples = (
        sample for family in text_string_to_metric_families(text) for sample in family.samples
    )
    [value] = [sample.value for sample in samples if sample.name.removesuffix("_total") == name]
    return value


def gateway_of(triton, **settings):
    """A gateway that is given nothing but Triton's address."""
    return running_gateway(triton.address, model=None, tokenizer=None, **settings)
