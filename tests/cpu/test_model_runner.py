import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from gateway.cpu.model_runner import KvCache, ModelRunner

pytestmark = pytest.mark.slow

SMALL = {"vocab_size": 300, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.3}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 64}


def saved(folder, model_type, **config):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SMALL, **config))
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", HEADS),
        ("qwen3", HEADS),
        ("mistral", HEADS | {"sliding_window": 5}),
        ("gpt2", {"n_head": 4}),
    ],
)
def test_sequences_that_share_passes_get_the_logits_they_would_alone(tmp_path, model_type, config):
    alone, runner = saved(tmp_path, model_type, **config), ModelRunner(str(tmp_path))
    sequences = torch.randint(300, (3, 60)).tolist()
    caches = [KvCache() for _ in sequences]
    for sizes in [(4, 0, 0), (1, 7, 0), (1, 1, 50), (45, 1, 1), (0, 3, 1)]:
        rows = [(c, s, n) for c, s, n in zip(caches, sequences, sizes, strict=True) if n]
        logits = runner.forward([(c, s[c.length : c.length + n]) for c, s, n in rows])
        for (cache, sequence, _), got in zip(rows, logits, strict=True):
            expected = alone(torch.tensor([sequence[: cache.length]])).logits[0, -1]
            assert torch.allclose(got[0], expected, atol=1e-3)


def test_a_model_that_mixes_tokens_another_way_is_refused(tmp_path):
    saved(tmp_path, "bloom", n_head=4)
    with pytest.raises(ValueError, match="cannot run a bloom model"):
        ModelRunner(str(tmp_path))
