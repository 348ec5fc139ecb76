"""Every setting, declared once: each is a flag, a `GATEWAY_*` variable and a key of `--config`."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

DEFAULT_HF_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADDRESS = re.compile(r"(?:(?:grpc|http)://)?(?P<host>[\w.-]+|\[[\w:.%]+\])(?::(?P<port>\d+))?/?")
JSON_LIST = re.compile(r'^\[(".*"|[^:]*)\]$')  # But not an IPv6 address.


def _split(value: Any) -> Any:
    """Flags repeat, and a variable has commas. Either may look like a JSON list."""
    texts = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) for text in texts):
        return texts
    items = (item for text in texts for item in JSON_LIST.sub(r"\1", text).split(","))
    kept = [stripped for item in items if (stripped := item.strip().strip('"'))]
    if texts and not kept:  # An unset $KEY in --api-key "$KEY" must not open the gateway.
        raise ValueError("it is empty")
    return kept


def _address(text: str) -> str:
    address = ADDRESS.fullmatch(text)
    if not address or address["host"].isdigit() or not 0 < int(address["port"] or 8001) < 65536:
        raise ValueError(f"{text!r} is not HOST:PORT, such as localhost:8001")
    return f"{address['host']}:{address['port'] or 8001}"


Names = Annotated[list[str], NoDecode, BeforeValidator(_split)]
Addresses = Annotated[
    list[Annotated[str, AfterValidator(_address)]], NoDecode, BeforeValidator(_split)
]
Secrets = Annotated[list[SecretStr], NoDecode, BeforeValidator(_split)]
TokenIds = Annotated[list[int], NoDecode, BeforeValidator(_split)]
Port = Annotated[int, Field(ge=0, le=65535)]
Count = Annotated[int, Field(ge=1)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Grace = Annotated[
    float, Field(ge=0, allow_inf_nan=False, description="seconds for open streams at shutdown")
]
HfModel = Annotated[str, Field(min_length=1, description="the model's hub name or folder")]


class CommandSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="GATEWAY_", env_ignore_empty=True, frozen=True)

    @classmethod
    def settings_customise_sources(cls, *_: Any, **sources: Any) -> tuple[Any, ...]:
        """`sources.py` reads the variables itself, so that an error can name its source."""
        return (sources["init_settings"],)


class BackendSettings(CommandSettings):
    """Where one model is."""

    tokenizer: HfModel
    triton: Addresses = Field(
        ["localhost:8001"], min_length=1, description="HOST:PORT of Triton's gRPC; repeatable"
    )
    model: str = Field("tensorrt_llm", min_length=1, description="Triton's name for the model")
    triton_tls: bool = Field(False, description="use TLS to Triton, with the usual authorities")
    triton_ca: Path | None = Field(None, description="use TLS, and trust this PEM file")
    triton_cert: Path | None = Field(None, description="our certificate, for mutual TLS")
    triton_key: Path | None = Field(None, description="its private key")


class ModelSettings(CommandSettings):
    """How one model is served."""

    served_name: Names = Field(
        [], description="a name that clients use; repeatable (default: the tokenizer's)"
    )
    engine_config: Path | None = Field(
        None, description="the engine's config.json, for the limits that it was built with"
    )
    max_total_tokens: Count | None = Field(
        None, description="the most tokens of prompt and output together (default: the model's)"
    )
    max_input_tokens: Count | None = Field(None, description="the most tokens of a prompt")
    eos_token_ids: TokenIds = Field(
        [],
        description="an end id beside the tokenizer's; repeatable "
        "(default: those in generation_config.json)",
    )
    chat_template: Path | None = Field(
        None, description="a Jinja file for chat (default: the tokenizer's template)"
    )
    tool_parser: Literal["hermes", "llama3_json", "mistral"] | None = Field(
        None, description="how the model writes tool calls: hermes, llama3_json or mistral"
    )
    reasoning_parser: Literal["think"] | None = Field(
        None, description="think, for a model that reasons in <think> tags"
    )
    on_overrun: Literal["error", "truncate"] = Field(
        "error", description="when Triton generates past a stop: error, or truncate and finish"
    )
    token_timeout: Seconds = Field(300, description="seconds that Triton may stay silent")
    resume: bool = Field(True, description="move a stream to another replica if its own dies")


class ServerSettings(CommandSettings):
    """What all the models of one gateway share."""

    host: str = Field("127.0.0.1", description="the address to listen on")
    port: Port = Field(8080, description="the port to listen on; 0 takes a free one")
    workers: Count = Field(1, description="processes that serve HTTP")
    max_streams: Count = Field(1024, description="generations at once, for each worker")
    api_key: Secrets = Field([], description="a Bearer token that callers need; repeatable")
    cors_origin: Names = Field([], description="an origin whose pages may call; repeatable")
    client_timeout: Seconds = Field(
        30, description="seconds that a client has to send its request, or to go on reading"
    )
    shutdown_grace: Grace = 20
    playground: bool = Field(True, description="serve the playground page at /")
    log_format: Literal["text", "json"] = Field("text", description="text or json")


class Settings(ServerSettings, ModelSettings, BackendSettings):
    """One model's, with the server's."""

    config: Path | None = Field(None, description="a TOML file of these names, and [[models]]")


class DemoSettings(ServerSettings, ModelSettings):
    hf_model: HfModel = DEFAULT_HF_MODEL
    shutdown_grace: Grace = 3

    def for_gateway(self, triton: str, model: str) -> Settings:
        common = self.model_dump(exclude={"hf_model"})
        return Settings(**common, tokenizer=self.hf_model, triton=[triton], model=model)


class CheckSettings(BackendSettings):
    token_timeout: Seconds = Field(60, description="seconds to wait for each generation")
    as_json: bool = Field(False, description="print the findings as JSON")


class CpuTritonSettings(CommandSettings):
    # Its own prefix, because GATEWAY_PORT in the same shell is the gateway's.
    model_config = SettingsConfigDict(env_prefix="GATEWAY_CPU_")

    hf_model: HfModel = DEFAULT_HF_MODEL
    host: str = Field("127.0.0.1", description="the address to listen on")
    port: Port = Field(8001, description="the gRPC port; 0 takes a free one")
