import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tests.support.tokenizers import transformers_tokenizer


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Random weights are enough for the engine's rules, and far quicker than real ones."""
    torch.manual_seed(1)
    config = LlamaConfig(
        vocab_size=300,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=100_000,
        initializer_range=0.3,
    )
    folder = tmp_path_factory.mktemp("tiny")
    LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def tiny_text_model(tmp_path_factory, tiny_model):
    """The same, with a real tokenizer."""
    folder = tmp_path_factory.mktemp("tiny-text")
    tokenizer = transformers_tokenizer("smollm2")
    tokenizer.save_pretrained(folder)
    config = LlamaConfig.from_pretrained(tiny_model, vocab_size=len(tokenizer) + 64)
    torch.manual_seed(1)
    LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)
