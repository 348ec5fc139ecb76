"""Reading an adapter's folder as TensorRT-LLM's two tensors."""

import json

import numpy as np
import pytest

from gateway.config.loader import load
from gateway.config.settings import Settings
from gateway.config.value_types import Lora
from gateway.errors import SetupError
from gateway.lora.loading import load_adapter
from gateway.lora.weights import PLAIN_INITIALIZATIONS, read_weights
from gateway.triton.engine_build import EngineBuild
from tests.support.adapters import matrices, tensor_of, write_adapter
from tests.support.tokenizers import folder

# As NVIDIA's hf_lora_convert.py numbers them.
IDS = {"qkv_proj": 0, "q_proj": 1, "k_proj": 2, "v_proj": 3, "o_proj": 4}
IDS = {f"self_attn.{name}": number for name, number in IDS.items()}
IDS |= {"mlp.gate_proj": 5, "mlp.down_proj": 6, "mlp.up_proj": 7}


@pytest.mark.parametrize(("config", "scale"), [({}, 2), ({"use_rslora": True}, 4)])
@pytest.mark.parametrize(("module", "module_id"), IDS.items())
def test_a_row_is_a_then_the_scaled_b_then_padding(tmp_path, module, module_id, config, scale):
    own, wider = matrices(module, 1, 4, (3, 5)), matrices(layer=2, rank=1, sizes=(3, 40))
    weights = read_weights(write_adapter(tmp_path, own | wider, **config))
    a, b = own.values()
    assert weights.config_tensor().tolist() == [[module_id, 1, 4], [1, 2, 1]]
    expected = [*a.ravel(), *(scale * b).ravel(), *[0] * 11]
    assert tensor_of(weights)[0].tolist() == expected


def test_the_halves_of_a_fused_gate_and_up_projection_are_swapped(tmp_path):
    fused = matrices("mlp.gate_up_proj", rank=8, sizes=(1, 4))
    [row] = read_weights(write_adapter(tmp_path, fused)).rows
    _, b = fused.values()
    assert (row.module, row.values()[8:].tolist()) == (5, b[[2, 3, 0, 1]].ravel().tolist())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_any_float_type_is_read_from_peft_and_from_nvidias_files(tmp_path, dtype):
    tensors = {name: values.astype(dtype) for name, values in matrices().items()}
    peft = read_weights(write_adapter(tmp_path / "peft", tensors))
    np.save(tmp_path / "model.lora_weights.npy", tensor_of(peft, dtype)[None])
    np.save(tmp_path / "model.lora_config.npy", peft.config_tensor()[None])
    converted = read_weights(tmp_path)
    assert converted.config_tensor().tolist() == [[1, 0, 2]]
    assert np.array_equal(tensor_of(converted), tensor_of(peft))


def test_the_fourth_column_of_nvidias_config_is_left_out_unless_it_marks_dora(tmp_path):
    np.save(tmp_path / "model.lora_weights.npy", np.ones((1, 2, 8), np.float16))
    np.save(tmp_path / "model.lora_config.npy", np.array([[[1, 0, 2, 0], [2, 0, 2, 0]]]))
    assert read_weights(tmp_path).config_tensor().tolist() == [[1, 0, 2], [2, 0, 2]]
    np.save(tmp_path / "model.lora_config.npy", np.array([[[1, 0, 2, 0], [2, 0, 2, 1]]]))
    with pytest.raises(SetupError, match="DoRA"):
        read_weights(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("initialization", sorted(PLAIN_INITIALIZATIONS))
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_accepted_initialization_leaves_the_base_weights_alone_in_peft(tmp_path, initialization):
    import peft
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 8}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes))
    layer = model.model.layers[0].self_attn.q_proj
    before = layer.weight.clone()
    value = {"true": True, "false": False}.get(initialization, initialization)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=value)
    peft.get_peft_model(model, config).save_pretrained(tmp_path)
    assert torch.equal(layer.weight, before)
    assert read_weights(tmp_path).config_tensor().tolist() == [[1, 0, 2]]


def test_the_id_depends_on_the_weights_and_their_scale_alone(tmp_path):
    def task_id(name, tensors, **config):
        return read_weights(write_adapter(tmp_path / name, tensors, **config)).task_id()

    first = task_id("a", matrices())
    assert task_id("b", matrices()) == first
    others = {task_id("a", matrices(seed=1)), task_id("a", matrices(layer=1))}
    assert len({first, *others, task_id("a", matrices(), lora_alpha=9)}) == 4


ONE = np.ones((2, 2), np.float32)
BUILD = {"max_seq_len": 9, "lora_config": {"max_lora_rank": 4, "lora_target_modules": ["attn_q"]}}


@pytest.mark.parametrize(
    ("tensors", "config", "sentence"),
    [
        (matrices(), {"use_dora": True}, "use_dora"),
        (matrices(), {"modules_to_save": ["lm_head"]}, "modules_to_save"),
        (matrices(), {"alpha_pattern": {"q_proj": 1}}, "alpha_pattern"),
        (matrices(), {"kasa_config": {"beta": 1}}, "sets kasa_config"),
        (matrices(), {"use_next_years_variant": True}, "sets use_next_years_variant"),
        *(
            (matrices(), {"init_lora_weights": name}, "changed the base model")
            for name in ("pissa_niter_4", "OLoRA", "astra", "lora_ga", "next_years")
        ),
        (matrices(), {"peft_type": "IA3"}, "peft_type LORA"),
        (matrices() | {"model.embed_tokens.lora_embedding_A": ONE}, {}, "embed_tokens"),
        (matrices() | {"model.layers.0.self_attn.q_proj.lora_B.bias": ONE}, {}, "cannot adapt"),
        (matrices("mlp.experts.1.up_proj"), {}, "experts"),
        ({name: values * np.nan for name, values in matrices().items()}, {}, "not a number"),
        ({}, {}, "no weights"),
        (matrices(sizes=(64, 64)), {}, "attn_q has a size of 64, and this model's has 576"),
        (matrices("self_attn.v_proj"), {}, "attn_v has a size of 576, and this model's has 192"),
        (matrices("mlp.gate_proj") | matrices("mlp.c_fc"), {}, "a module twice"),
        (matrices(layer=30), {}, "only 30 layers"),
        (matrices(rank=8), {}, "--max_lora_rank 4"),
        (
            matrices("mlp.up_proj", sizes=(576, 1536)),
            {},
            "without mlp_gate in --lora_target_modules",
        ),
    ],
)
def test_what_the_engine_could_not_apply_exactly_is_refused(tmp_path, tensors, config, sentence):
    (tmp_path / "config.json").write_text(json.dumps({"build_config": BUILD}))
    lora = Lora("sql", str(write_adapter(tmp_path / "sql", tensors, **config)))
    with pytest.raises(SetupError, match=f"The adapter sql in .*{sentence}"):
        load_adapter(lora, folder("smollm2"), EngineBuild.read(tmp_path))


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "model.lora_weights.npy", "a.bin"])
def test_a_damaged_folder_is_refused(tmp_path, name):
    (tmp_path / "adapter_config.json").write_text("{}")
    (tmp_path / name).write_text("not weights")
    with pytest.raises(SetupError, match=r"cannot be read|has neither"):
        read_weights(tmp_path)


@pytest.mark.parametrize(
    "text", ["lora = {a = 'here', b = '/there'}", "lora = ['a=here', 'b = /there']"]
)
def test_a_config_files_folder_starts_at_the_file_if_it_is_there(tmp_path, text):
    (tmp_path / "here").mkdir()
    (tmp_path / "gateway.toml").write_text(f"tokenizer = 't'\n[[models]]\n{text}")
    [settings] = load(Settings, {"config": tmp_path / "gateway.toml"})
    assert settings.lora == [("a", str(tmp_path / "here")), ("b", "/there")]
