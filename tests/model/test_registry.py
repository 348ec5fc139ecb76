from unittest.mock import patch

from gateway.config.settings import Settings
from gateway.model.registry import ModelRegistry
from gateway.model.source import ModelSource
from gateway.tokenizer import Tokenizer
from tests.support.gateway import shared_tokenizer
from tests.support.tokenizers import folder


def test_models_with_one_tokenizer_load_it_once_and_keep_their_own_end_ids():
    sources = [
        ModelSource(
            Settings(tokenizer=str(folder("smollm2")), served_name=str(n), eos_token_ids=[n])
        )
        for n in (5, 6, 7)
    ]
    with patch.object(Tokenizer, "load", side_effect=shared_tokenizer) as load:
        first = ModelRegistry.load(sources[:2])
        models = ModelRegistry.load(sources, list(first))
    assert load.call_count == 1
    assert [model.tokenizer.end_ids for model in models] == [(2, 5), (2, 6), (2, 7)]
