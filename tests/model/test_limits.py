import json

import pytest

from gateway.config.settings import Settings
from gateway.errors import SetupError
from gateway.model.limits import TokenLimits
from gateway.triton.engine_build import EngineBuild
from tests.support.tokenizers import folder

PACKED = {"plugin_config": {"context_fmha": True, "remove_input_padding": True}}


@pytest.mark.parametrize(
    ("name", "built", "flags", "limits"),
    [
        ("smollm2", None, {}, (8192, 8191)),
        ("gpt2", None, {}, (1024, 1023)),
        ("mistral", None, {}, (None, None)),
        ("smollm2", {"max_input_len": 100, "max_seq_len": 300}, {}, (300, 100)),
        ("smollm2", {"max_input_len": 100, "max_output_len": 50} | PACKED, {}, (150, 100)),
        ("smollm2", {"max_input_len": 100, "max_seq_len": 300} | PACKED, {}, (300, 299)),
        ("smollm2", {"max_input_len": 100, "max_seq_len": 300}, {"max_total_tokens": 50}, (50, 49)),
        ("mistral", None, {"max_input_tokens": 9}, (None, 9)),
    ],
)
def test_limits_come_from_flags_then_the_engine_then_the_model(
    tmp_path, name, built, flags, limits
):
    (tmp_path / "config.json").write_text(json.dumps({"build_config": built}), encoding="utf-8-sig")
    settings = Settings(tokenizer="any", engine_config=built and tmp_path, **flags)
    loaded = TokenLimits.load(settings, folder(name), EngineBuild.read(settings.engine_config))
    assert (loaded.max_total_tokens, loaded.max_input_tokens) == limits


def test_a_models_config_is_not_taken_for_an_engines():
    with pytest.raises(SetupError, match="trtllm-build"):
        EngineBuild.read(folder("gpt2"))
