"""Every setting, declared once: each is a flag and a `GATEWAY_*` variable."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

DEFAULT_HF_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADDRESS = re.compile(r"(?:(?:grpc|http)://)?(?P<host>[\w.-]+|\[[\w:.%]+\])(?::(?P<port>\d+))?/?")
JSON_LIST = re.compile(r'^\[(".*"|[^:]*)\]$')  # But not an IPv6 address.


def _split(value: Any) -> Any:
    """Flags repeat, and a variable has commas. Either may look like a JSON list."""
    texts = [value] if isinstance(value, str) else value
    if not all(isinstance(text, str) for text in texts):
        return value
    items = (item for text in texts for item in JSON_LIST.sub(r"\1", text).split(","))
    return [stripped for item in items if (stripped := item.strip(' "'))]


def _one_address(addresses: list[str]) -> list[str]:
    if len(addresses) != 1:
        raise ValueError("give one address; replicas are not supported yet")
    address = ADDRESS.fullmatch(addresses[0])
    if not address or address["host"].isdigit() or not 0 < int(address["port"] or 8001) < 65536:
        raise ValueError(f"{addresses[0]!r} is not HOST:PORT, such as localhost:8001")
    return [f"{address['host']}:{address['port'] or 8001}"]


Names = Annotated[list[str], NoDecode, BeforeValidator(_split)]
TokenIds = Annotated[list[int], NoDecode, BeforeValidator(_split)]
Port = Annotated[int, Field(ge=0, le=65535)]
Count = Annotated[int, Field(ge=1)]
HfModel = Annotated[str, Field(min_length=1, description="the model's hub name or folder")]


class CommonSettings(BaseSettings):
    """What `serve` and `demo` share."""

    model_config = SettingsConfigDict(env_prefix="GATEWAY_", env_ignore_empty=True, frozen=True)

    host: str = Field("127.0.0.1", description="the address to listen on")
    port: Port = Field(8080, description="the port to listen on; 0 takes a free one")
    workers: Count = Field(1, description="processes that serve HTTP")
    served_name: Names = Field(
        [], description="a name that clients use; repeatable (default: the tokenizer's)"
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
    playground: bool = Field(True, description="serve the playground page at /")
    on_overrun: Literal["error", "truncate"] = Field(
        "error", description="when Triton generates past a stop: error, or truncate and finish"
    )
    token_timeout: float = Field(
        300, gt=0, allow_inf_nan=False, description="seconds that Triton may stay silent"
    )
    max_streams: Count = Field(1024, description="generations at once, for each worker")

    @field_validator("port", mode="before")
    @classmethod
    def _ignore_service_link(cls, port: Any) -> Any:
        # Kubernetes sets GATEWAY_PORT=tcp://… for any Service named "gateway".
        return cls.model_fields["port"].default if str(port).startswith("tcp://") else port


class Settings(CommonSettings):
    tokenizer: str = Field(min_length=1, description="the model's hub name or folder")
    triton: Annotated[Names, AfterValidator(_one_address)] = Field(
        ["localhost:8001"], description="HOST:PORT of Triton's gRPC port"
    )
    model: str = Field("tensorrt_llm", min_length=1, description="Triton's name for the model")
    engine_config: Path | None = Field(
        None, description="the engine's config.json, for the limits that it was built with"
    )


class DemoSettings(CommonSettings):
    hf_model: HfModel = DEFAULT_HF_MODEL

    def for_gateway(self, triton: str, model: str) -> Settings:
        common = self.model_dump(exclude={"hf_model"})
        return Settings(
            **common, tokenizer=self.hf_model, triton=[triton], model=model, engine_config=None
        )


class CpuTritonSettings(BaseSettings):
    # Its own prefix, because GATEWAY_PORT in the same shell is the gateway's.
    model_config = SettingsConfigDict(env_prefix="GATEWAY_CPU_", env_ignore_empty=True, frozen=True)

    hf_model: HfModel = DEFAULT_HF_MODEL
    host: str = Field("127.0.0.1", description="the address to listen on")
    port: Port = Field(8001, description="the gRPC port; 0 takes a free one")
