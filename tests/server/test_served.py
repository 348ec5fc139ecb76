import pytest

from gateway.config.settings import Settings
from gateway.errors import SetupError
from gateway.server.served import Served
from tests.support.teams import key
from tests.support.tokenizers import folder


@pytest.mark.slow
def test_a_refused_reload_leaves_the_live_model_as_it_was():
    model = {"tokenizer": str(folder("smollm2")), "model": "m", "served_name": "small"}
    first = Settings(**model, max_model_streams=5, keys=[key("team")])
    live = Served.load([first])
    with pytest.raises(SetupError, match="no keys"):
        Served.load([Settings(**model, max_model_streams=1)], live)
    assert (live.models.named(None).settings, live.models.max_streams) == (first, {"small": 5})
    reloaded = Served.load([Settings(**model, max_model_streams=1, keys=[key("team")])], live)
    assert reloaded.models.named(None) is live.models.named(None)
    assert reloaded.models.max_streams == {"small": 1}
