import hashlib
from pathlib import Path

import pytest

from gateway.config.loader import load
from gateway.config.settings import Settings
from gateway.errors import SetupError
from tests.support.gateway import Client, command
from tests.support.tokenizers import folder

V1 = (Path(__file__).parent / "files" / "v1.toml").read_text()


@pytest.fixture
def config(tmp_path):
    (tmp_path / "smollm2").symlink_to(folder("smollm2"))
    (tmp_path / "gateway.toml").write_text(V1, encoding="utf-8-sig", newline="\r\n")
    return tmp_path / "gateway.toml"


def test_a_file_of_format_1_opens_whole_even_as_windows_saves_it(config):
    small, other = load(Settings, {"config": config})
    assert (small.served_name, small.tokenizer) == (
        ["small", "tiny"],
        str(config.parent / "smollm2"),
    )
    assert (small.triton, small.max_total_tokens, small.token_timeout) == (
        ["localhost:8001", "localhost:8002"],
        100,
        120,
    )
    assert (other.served_name, other.tokenizer, other.model) == (
        ["other"],
        "openai-community/gpt2",
        "vllm",
    )
    assert (other.token_timeout, other.on_overrun, other.max_streams, other.port) == (
        60,
        "truncate",
        64,
        0,
    )
    assert [key.get_secret_value() for key in other.api_key] == ["first-key", "second-key"]


def test_a_file_of_format_2_opens_whole(config):
    config.write_text((Path(__file__).parent / "files" / "v2.toml").read_text())
    small, other = load(Settings, {"config": config})
    assert (small.max_streams, small.max_model_streams, other.max_model_streams) == (64, 48, None)
    assert (other.max_queue, other.queue_timeout) == (200, 10)
    assert other.limits_store.get_secret_value() == "redis://:password@localhost:6379/1"
    support, research = other.keys
    assert [secret.get_secret_value() for secret in support.key] == ["old-secret", "new-secret"]
    assert (support.name, support.priority, support.models) == ("support", 10, None)
    assert research.model_dump() == {
        "name": "research",
        "key": [],
        "key_sha256": [hashlib.sha256(b"secret").hexdigest()],
        "models": ["other"],
        "max_streams": 8,
        "requests_per_minute": 600,
        "tokens_per_minute": 2_000_000,
        "priority": 0,
        "reserved_streams": 0,
    }


def test_a_file_of_format_3_opens_whole(config):
    config.write_text((Path(__file__).parent / "files" / "v3.toml").read_text())
    [settings] = load(Settings, {"config": config})
    assert settings.response_store.get_secret_value() == "redis://:password@localhost:6379/2"
    assert (settings.response_ttl, settings.response_store_mib) == (600, 1024)
    assert [(key.reserved_streams, key.max_streams) for key in settings.keys] == [
        (8, 16),
        (0, None),
    ]


def test_flags_beat_variables_and_variables_beat_the_file(config, monkeypatch):
    variables = {
        "CONFIG": str(config),
        "TOKEN_TIMEOUT": "5",
        "MAX_STREAMS": "6",
        "PORT": "tcp://10.0.0.1:80",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"GATEWAY_{name}", value)
    assert [
        (s.token_timeout, s.max_streams, s.port) for s in load(Settings, {"max_streams": "7"})
    ] == [(5, 7, 0)] * 2


@pytest.mark.parametrize(
    ("in_file", "variable", "flag", "expected"),
    [
        ("'off'", "redis://a", "embedded", "off"),
        ("false", "embedded", "redis://a", "off"),
        ("'embedded'", "OFF", "redis://a", "off"),
        ("'redis://a'", "embedded", "off", "off"),
        ("'redis://a'", "redis://b", "embedded", "embedded"),
    ],
)
def test_storing_no_responses_wins_wherever_it_is_set(
    config, monkeypatch, in_file, variable, flag, expected
):
    config.write_text(f"response_store = {in_file}")
    monkeypatch.setenv("GATEWAY_RESPONSE_STORE", variable)
    [settings] = load(Settings, {"config": config, "response_store": flag})
    assert settings.response_store == expected


@pytest.mark.parametrize("misspelt", ["'none'", "'disabled'", "0", "''"])
def test_a_misspelt_off_is_refused_although_a_variable_names_a_store(config, monkeypatch, misspelt):
    config.write_text(f"response_store = {misspelt}")
    monkeypatch.setenv("GATEWAY_RESPONSE_STORE", "redis://a")
    with pytest.raises(SetupError, match=r"response_store in .*: give embedded, off"):
        load(Settings, {"config": config})


@pytest.mark.parametrize(
    ("text", "sentence"),
    [
        ("max_stream = 5", "max_stream in .* the nearest is max_streams"),
        ("[[models]]\ntokeniser = 'a'", "tokeniser in model 1 of .* the nearest is tokenizer"),
        ("[[models]]\nport = 5", "put it above"),
        ("[models]\ntokenizer = 'a'", r"\[\[models\]\] table"),
        (
            "tokenizer = 'a'\n[[models]]\n[[models]]\ntoken_timeout = -1",
            "token_timeout in model 2 of .* greater than 0",
        ),
        ("tokenizer = a", "as TOML: .* line 1"),
        ("tokenizer = 'a'\napi_key = [12345]", "valid string.$"),
        ("[keys]\nname = 'a'", r"\[\[keys\]\] table"),
        ("[[keys]]\nkey = 'a'", "Give key 1 of .* a name"),
        ("[[keys]]\nname = 'a'", "key 1 of .*: give it a key or a key_sha256"),
        ("[[keys]]\nname = 'a'\nkey = ''", "key in key 1 of .* is empty"),
        ("[[keys]]\nname = 'a'\nkey = 12345", "valid string.$"),
        ("[[keys]]\nname = 'a'\nkey_sha256 = 'a'", "64 hexadecimal digits"),
        ("[[keys]]\nname = 'a'\nkey = 'a'\nmodels = []", "models in key 1 of .* at least 1 item.$"),
        ("[[keys]]\nname = 'a'\nkey = '${KEY}'", "variables are not expanded"),
        ("[[keys]]\nname = 'a'\nkey = 'old,new'", "several secrets"),
        ("[[keys]]\napi_key = 'a'", "a key takes name, key,"),
        ("[[keys]]\nrequest_per_minute = 1", "a key takes .* requests_per_minute"),
        ("tokenizer = 'a'\n[[models]]\nmax_streams = 0", "max_streams in model 1 of"),
        ("tokenizer = 'a'\nlimits_store = 'localhost:6379'", "give a URL such as redis://"),
    ],
)
def test_a_mistake_in_the_file_is_named_with_its_place(config, text, sentence):
    config.write_text(text)
    with pytest.raises(SetupError, match=sentence):
        load(Settings, {"config": config})


@pytest.mark.slow
async def test_each_model_has_its_own_tokenizer_and_replicas(config, triton, script):
    config.write_text(
        V1.replace("localhost:8001", triton.address)
        .replace("localhost:8002", "127.0.0.1:1")
        .replace('"vllm"', '"absent"\ntriton = "127.0.0.1:1"')
    )
    with command("serve", "--config", config) as served:
        async with Client(await served.url()) as client:
            client.headers["authorization"] = "Bearer second-key"
            assert (await client.generate(script(" hi"), model="tiny")).json()[
                "generated_text"
            ] == " hi"
            tokens = [
                (await client.post("/tokenize", json={"inputs": " hi", "model": m})).json()
                for m in ("small", "other")
            ]
            assert tokens[0] != tokens[1]
            healths = [
                (await client.get(f"/health{query}")).status_code
                for query in ("", "?model=small", "?model=other")
            ]
            assert healths == [200, 200, 503]
            assert [m["replicas_ready"] for m in (await client.get("/info")).json()["models"]] == [
                1,
                0,
            ]


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("port", "tcp://10.0.0.1:80", 8080),
        ("triton", "triton", ["triton:8001"]),
        ("triton", "http://triton:9001/", ["triton:9001"]),
        ("triton", "[::1]:8001", ["[::1]:8001"]),
        ("eos_token_ids", "1, 2", [1, 2]),
        ("eos_token_ids", "[1, 2]", [1, 2]),
        ("served_name", '["a:1", "b"]', ["a:1", "b"]),
    ],
)
def test_variables_are_read_as_people_write_them(monkeypatch, name, text, value):
    monkeypatch.setenv(f"GATEWAY_{name.upper()}", text)
    assert getattr(load(Settings, {"tokenizer": "any"})[0], name) == value
