"""Every setting, declared once. Each is a flag, a `GATEWAY_*` variable and a `--config` key."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from gateway.config.value_types import (
    Addresses,
    Count,
    JsonObject,
    KeyName,
    KeySecret,
    Limit,
    Loras,
    Names,
    OneOrMore,
    Port,
    RedisUrl,
    ResponseStore,
    Seconds,
    Secrets,
    Sha256,
    TokenIds,
)

DEFAULT_HF_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_TRITON_MODEL = "tensorrt_llm"
# The settings that exist only in the config file, with no flag or environment variable.
# `max_model_streams` is written `max_streams` inside a [[models]] table.
ONLY_IN_FILE = {"keys", "max_model_streams"}

Grace = Annotated[
    float,
    Field(
        ge=0, allow_inf_nan=False, description="seconds that open streams get to finish at shutdown"
    ),
]
LogitsMib = Annotated[
    int,
    Field(
        ge=0,
        le=2000,  # The logits come in one gRPC message, which must be under 2 GiB.
        description="the MiB of logits that one generation may fetch from TensorRT-LLM's engine, "
        "for top and prompt log probabilities; 0 turns those off",
    ),
]
HfModel = Annotated[
    str, Field(min_length=1, description="the model's name on Hugging Face, or its local folder")
]


class KeySettings(BaseModel, frozen=True):
    """A named API key and its limits, from a `[[keys]]` table. Several secrets allow rotation."""

    name: KeyName
    key: Annotated[list[KeySecret], OneOrMore] = []
    key_sha256: Annotated[list[Sha256], OneOrMore] = []
    models: Annotated[list[str], Field(min_length=1), OneOrMore] | None = None
    max_streams: Count | None = None
    reserved_streams: Limit = 0
    requests_per_minute: Count | None = None
    tokens_per_minute: Count | None = None
    priority: int = 0

    @model_validator(mode="after")
    def _has_a_secret(self) -> Self:
        if not (self.key or self.key_sha256):
            raise ValueError("give it a key or a key_sha256")
        return self

    @model_validator(mode="after")
    def _may_use_its_reserve(self) -> Self:
        if self.max_streams and self.reserved_streams > self.max_streams:
            raise ValueError("its reserved_streams are more than its max_streams")
        return self


class CommandSettings(BaseSettings):
    """The base class of the settings of each command, such as `serve` or `check`."""

    model_config = SettingsConfigDict(env_prefix="GATEWAY_", env_ignore_empty=True, frozen=True)

    @classmethod
    def settings_customise_sources(cls, *_: Any, **sources: Any) -> tuple[Any, ...]:
        """Keep pydantic from reading environment variables.

        `loader.py` reads them instead, so that an error can name the variable that was wrong.
        """
        return (sources["init_settings"],)


class BackendSettings(CommandSettings):
    """The settings that locate one model's tokenizer and Triton servers."""

    tokenizer: str = Field(
        "",
        description="the model's name on Hugging Face, or its local folder (default: the one that "
        "Triton's config names)",
    )
    triton: Addresses = Field(
        ["localhost:8001"],
        min_length=1,
        description="HOST:PORT of Triton's gRPC endpoint; repeat the flag for several replicas",
    )
    model: str = Field(
        DEFAULT_TRITON_MODEL,
        min_length=1,
        description="the model's name in Triton; without this flag, a Triton that has no "
        "tensorrt_llm must have just one language model, which is used",
    )
    triton_tls: bool = Field(
        False, description="connect to Triton over TLS, trusting the default CA certificates"
    )
    triton_ca: Path | None = Field(
        None, description="connect to Triton over TLS, trusting the CA certificate in this PEM file"
    )
    triton_cert: Path | None = Field(
        None, description="the gateway's client certificate (PEM), for mutual TLS with Triton"
    )
    triton_key: Path | None = Field(None, description="the private key (PEM) of --triton-cert")
    llmapi_streaming_fixed: bool = Field(
        False,
        description="declare that an LLM API model of TensorRT-LLM 1.2.1 or older has been patched "
        "to stream",
    )


class ModelSettings(CommandSettings):
    """The settings for serving one model: its names, token limits, chat format and routing."""

    served_name: Names = Field(
        [],
        description="a model name for clients to use; repeatable (default: the tokenizer's name)",
    )
    engine_config: Path | None = Field(
        None,
        description="the TensorRT-LLM engine's config.json, for its token limits and KV block size",
    )
    max_total_tokens: Count | None = Field(
        None,
        description="the maximum number of prompt and output tokens together "
        "(default: from --engine-config, or else the model's context size)",
    )
    max_input_tokens: Count | None = Field(None, description="the maximum number of prompt tokens")
    eos_token_ids: TokenIds = Field(
        [],
        description="a token id that ends the output, in addition to the tokenizer's EOS; "
        "repeatable (default: the ids in generation_config.json)",
    )
    chat_template: Path | None = Field(
        None, description="a Jinja chat template file (default: the tokenizer's own template)"
    )
    chat_template_kwargs: JsonObject = Field(
        {}, description="default variables for the chat template, as a JSON object"
    )
    allow_special_tokens_in_messages: bool = Field(
        False,
        description="encode text such as <|im_end|> in a chat message as the special token; this "
        "lets a message forge other turns of the chat",
    )
    tool_parser: str = Field(
        "auto",
        description="the format in which the model writes tool calls; auto learns it from the "
        "chat template",
    )
    stream_tool_arguments: bool = Field(
        False,
        description="stream a tool call's arguments as they are generated; a faulty call can "
        "then no longer be repaired, or returned as text",
    )
    reasoning_parser: str = Field(
        "auto",
        description="the tags in which the model writes its reasoning; auto learns them from the "
        "chat template, and none leaves reasoning in the text",
    )
    lora: Loras = Field(
        [],
        description="NAME=FOLDER of a LoRA adapter, which clients choose as the model NAME; "
        "repeatable. For vLLM, give only the NAME",
    )
    max_logits_mib: LogitsMib = 0
    max_images: Limit = Field(
        0,
        description="the most images in one chat, for a vision model on vLLM; 0 refuses images "
        "(default: what vllm_tokens takes, up to 16, and otherwise 0)",
    )
    on_overrun: Literal["error", "truncate"] = Field(
        "error",
        description="what to do if Triton keeps generating after a stop: error, or truncate to "
        "cut at the stop and finish normally",
    )
    token_timeout: Seconds = Field(
        300, description="seconds to wait for Triton's next response before a stream fails"
    )
    routing: Literal["prefix", "least-busy"] = Field(
        "prefix",
        description="how to choose a replica: prefix, to keep each conversation where its KV cache "
        "is, or least-busy",
    )
    resume: bool = Field(
        True, description="if a replica dies in mid-stream, continue the stream on another one"
    )


class ServerSettings(CommandSettings):
    """The settings of the HTTP server, which all of a gateway's models share."""

    host: str = Field("127.0.0.1", description="the address to listen on")
    port: Port = Field(8080, description="the port to listen on; 0 picks a free one")
    tls_cert: Path | None = Field(
        None, description="serve HTTPS, with the certificate chain in this PEM file"
    )
    tls_key: Path | None = Field(None, description="the private key (PEM) of --tls-cert")
    metrics_port: Port | None = Field(
        None, description="a second port, which serves only /metrics and needs no API key"
    )
    workers: Count = Field(1, description="the number of worker processes")
    max_streams: Count = Field(
        1024, description="the maximum number of concurrent generations in each worker"
    )
    max_queue: Limit = Field(
        0, description="the maximum number of requests that each worker queues when it is full"
    )
    queue_timeout: Seconds = Field(
        30, description="seconds that a request may wait for a stream, or for anything else scarce"
    )
    limits_store: RedisUrl | None = Field(
        None,
        description="the redis:// URL of a Redis or Valkey in which several gateways share the "
        "keys' per-minute limits (default: only this gateway's workers share them)",
    )
    response_store: ResponseStore = Field(
        "embedded",
        description="where /v1/responses keeps responses: embedded, in this gateway's memory; off; "
        "or the redis:// URL of a Redis or Valkey, for several gateways",
    )
    response_ttl: Seconds = Field(3600, description="seconds for which a response is kept")
    response_store_mib: Count = Field(256, description="the MiB of responses that are kept")
    body_budget_mib: Annotated[int, Field(ge=32)] = Field(
        128,
        description="the MiB of request bodies and long unstreamed replies that each worker "
        "holds at once; at least 32",
    )
    api_key: Secrets = Field(
        [],
        description="a key that clients must send as a Bearer token or in x-api-key; repeatable",
    )
    cors_origin: Names = Field(
        [], description="a web origin that may call the gateway from a browser (CORS); repeatable"
    )
    client_timeout: Seconds = Field(
        30,
        description="seconds after which a client is disconnected, if it has not finished sending "
        "its request or has stopped reading the reply",
    )
    keep_alive: Seconds = Field(
        75,
        description="seconds for which an idle connection stays open; keep it above the idle "
        "timeout of any proxy in front",
    )
    shutdown_grace: Grace = 20
    playground: bool = Field(True, description="serve the playground web page at /")
    log_format: Literal["text", "json"] = Field("text", description="the log format: text or json")

    @property
    def scheme(self) -> str:
        return "https" if self.tls_cert else "http"


class Settings(ServerSettings, ModelSettings, BackendSettings):
    """All the settings of `serve` that apply to one model: its own, and the HTTP server's."""

    config: Path | None = Field(
        None, description="a TOML file of these settings, with a [[models]] table for each model"
    )
    keys: Annotated[list[KeySettings], NoDecode] = []
    max_model_streams: Count | None = None


class DemoSettings(ServerSettings, ModelSettings):
    """The settings of `demo`, which starts its own Triton and so needs no address for one."""

    hf_model: HfModel = DEFAULT_HF_MODEL
    shutdown_grace: Grace = 3
    max_logits_mib: LogitsMib = 256

    def for_gateway(self, triton: str, model: str) -> Settings:
        common = self.model_dump(exclude={"hf_model"})
        return Settings(**common, tokenizer=self.hf_model, triton=[triton], model=model)


class CheckSettings(BackendSettings):
    token_timeout: Seconds = Field(60, description="seconds to wait for each test generation")
    as_json: bool = Field(False, description="print the findings as JSON")


class CpuTritonSettings(CommandSettings):
    # cpu-triton's variables have their own prefix, since GATEWAY_PORT is meant for the gateway.
    model_config = SettingsConfigDict(env_prefix="GATEWAY_CPU_")

    hf_model: HfModel = DEFAULT_HF_MODEL
    host: str = Field("127.0.0.1", description="the address to listen on")
    port: Port = Field(8001, description="the gRPC port to listen on; 0 picks a free one")


class InitSettings(CommandSettings):
    model_config = SettingsConfigDict(env_prefix="GATEWAY_INIT_", protected_namespaces=())

    repository: Path = Field(description="Triton's model repository, which is made if need be")
    hf_model: str = Field("", description="the model's name on Hugging Face, or its local folder")
    model_json: Path | None = Field(
        None, description="a model.json of vLLM's options, as NVIDIA's vLLM backend takes it"
    )
    name: str = Field("vllm_tokens", description="the model's name in Triton")
    force: bool = Field(
        False,
        description="overwrite the model if it exists; with no other flag, its model.json is kept",
    )
