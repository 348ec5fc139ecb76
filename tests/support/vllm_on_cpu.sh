#!/usr/bin/env bash
# usage: vllm_on_cpu.sh NEW_VENV BASE_VENV
# Makes an environment in which vLLM 0.24.0 runs on the CPU, for the tests. PyPI's wheel is built for
# CUDA, so only its Python is used, with plain torch in place of five kernels. BASE_VENV lends
# its torch: give one that has the project's `demo` extra. real_vllm.py shows how to start it.
set -euo pipefail
venv=$(realpath -m "$1") base=$(realpath "$2")
"$base/bin/python" -m venv --clear "$venv"
site=$(echo "$venv"/lib/python3*/site-packages)
echo "$base"/lib/python3*/site-packages >"$site/zz-base.pth"

"$venv/bin/pip" download -q --no-deps -d "$venv/wheel" vllm==0.24.0
"$venv/bin/python" - "$venv"/wheel/*.whl "$site" <<'PYTHON'
import re, sys, zipfile
wheel, unneeded = zipfile.ZipFile(sys.argv[1]), r"\.so$|third_party/deep_gemm/|/vllm-rs$|/configs/.*\.json$"
wheel.extractall(sys.argv[2], [name for name in wheel.namelist() if not re.search(unneeded, name)])
PYTHON
rm -r "$venv/wheel"
"$venv/bin/pip" install -q --no-compile --no-deps 'transformers==5.12.*' 'tokenizers<0.23' 'huggingface_hub<2' \
  httpx httpcore cachetools sentencepiece requests charset-normalizer blake3 py-cpuinfo openai distro jiter \
  sniffio pillow tiktoken 'llguidance<1.8' diskcache lark==1.2.2 xgrammar==0.2.3 apache-tvm-ffi==0.1.9 \
  partial-json-parser jsonschema jsonschema-specifications referencing rpds-py msgspec mistral_common \
  pydantic-extra-types pycountry einops compressed-tensors==0.17.0 loguru cloudpickle python-json-logger \
  pybase64 cbor2 ijson setproctitle openai-harmony lm-format-enforcer==0.11.3 interegular outlines_core==0.2.14 \
  prometheus-fastapi-instrumentator model-hosting-container-standards jmespath supervisor watchfiles anthropic \
  docstring-parser aiohttp aiohappyeyeballs aiosignal attrs frozenlist multidict propcache yarl python-multipart

# vLLM picks its platform by this suffix.
sed -i 's/^Version: 0.24.0$/&+cpu/' "$site/vllm-0.24.0.dist-info/METADATA"
# The base's `kernels` is too new for this transformers, and Triton's Python stub has no UTF-8 locale.
echo "import sys, locale; sys.modules['kernels'] = None; locale.setlocale(locale.LC_CTYPE, 'C.UTF-8')" >"$site/start.pth"

cat >>"$site/vllm/utils/network_utils.py" <<PYTHON

def get_distributed_init_method(ip, port):  # torch's TCP store would listen on every interface.
    return f"file://$venv/store{port}"
PYTHON
cat >>"$site/vllm/_custom_ops.py" <<'PYTHON'

def cpu_attn_get_scheduler_metadata(*args, **options):
    return None

def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *args, **options):
    count, size = min(len(slots), len(key)), key_cache.shape[2]
    blocks, offsets = slots[:count] // size, slots[:count] % size
    key_cache[blocks, :, offsets], value_cache[blocks, :, offsets] = key[:count], value[:count]

def cpu_attention_with_kv_cache(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, causal, block_table, **options):
    starts = query_start_loc.tolist()
    for row, length in enumerate(seq_lens.tolist()):
        a, b = starts[row], starts[row + 1]
        blocks = block_table[row, : -(-length // key_cache.shape[2])].long()
        keys, values = (c[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for c in (key_cache, value_cache))
        mask = torch.ones(b - a, length, dtype=torch.bool).tril(length - (b - a)) if causal else None
        output[a:b] = torch.nn.functional.scaled_dot_product_attention(
            query[a:b].transpose(0, 1), keys, values, mask, scale=scale, enable_gqa=True
        ).transpose(0, 1)

def _slots(query_start_loc, positions, block_table, slot_mapping, size):
    starts = query_start_loc.tolist()
    for row, (a, b) in enumerate(zip(starts, starts[1:])):
        slot_mapping[a:b] = block_table[row, positions[a:b] // size] * size + positions[a:b] % size

torch.ops._C.compute_slot_mapping_kernel_impl = _slots
torch.ops._C.init_cpu_memory_env = lambda nodes: None
PYTHON
