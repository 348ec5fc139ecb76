"""The types of the settings' values, each with the code that reads and checks it."""

import hashlib
import json
import re
from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple, TypeVar
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, SecretStr
from pydantic_settings import NoDecode

ADDRESS = re.compile(r"(?:(?:grpc|http)://)?(?P<host>[\w.-]+|\[[\w:.%]+\])(?::(?P<port>\d+))?/?")
# Matches a JSON list, but not an IPv6 address in brackets.
JSON_LIST = re.compile(r'^\[(".*"|[^:]*)\]$')


def _split(value: Any) -> Any:
    """Read a list setting from repeated flags, comma-separated text, or a JSON list."""
    texts = _listed(value)
    if not all(isinstance(text, str) for text in texts):
        return texts
    items = (item for text in texts for item in JSON_LIST.sub(r"\1", text).split(","))
    kept = [stripped for item in items if (stripped := item.strip().strip('"'))]
    # With $KEY unset, --api-key "$KEY" must be an error and not turn authentication off.
    if texts and not kept:
        raise ValueError("the value is empty")
    return kept


def _address(text: str) -> str:
    address = ADDRESS.fullmatch(text)
    if not address or address["host"].isdigit() or not 0 < int(address["port"] or 8001) < 65536:
        raise ValueError(f"{text!r} is not HOST:PORT, such as localhost:8001")
    return f"{address['host']}:{address['port'] or 8001}"


def _json_if_text(value: Any) -> Any:
    """Parse a setting given as JSON text in a flag or variable. A TOML table passes through."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError('give a JSON object, such as {"enable_thinking": false}') from error


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _key_name(name: str) -> str:
    if not (name.strip() and name.isprintable()):
        raise ValueError("the value is empty, or has a control character")
    return name


def _secret(secret: SecretStr) -> SecretStr:
    text = secret.get_secret_value()
    if not text or text != text.strip() or not text.isprintable():
        raise ValueError(
            "the value is empty, starts or ends with a space, or has a control character"
        )
    if "," in text:
        raise ValueError('it cannot hold a comma; write several secrets as ["old", "new"]')
    if text.startswith("$"):
        raise ValueError("it cannot start with $, since variables are not expanded here")
    return secret


def _sha256(text: str) -> str:
    if not re.fullmatch("[0-9a-f]{64}", text.lower()):
        raise ValueError("give the 64 hexadecimal digits that `printf %s KEY | sha256sum` prints")
    if text.lower() == hashlib.sha256().hexdigest():
        raise ValueError("this is the digest of an empty key")
    return text.lower()


def _redis_url(secret: SecretStr) -> SecretStr:
    """Check a Redis URL, rewriting valkey:// to redis://, since both use the same protocol."""
    url = re.sub("^valkey", "redis", secret.get_secret_value())
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("redis", "rediss") and parts.hostname and parts.port != 0:
            return SecretStr(url)
    raise ValueError("give a URL such as redis://HOST:6379, or rediss://HOST:6379 for TLS")


def _response_store(value: Any) -> Any:
    if isinstance(value, SecretStr):
        return value
    word = str(value).strip().lower()
    if word in ("embedded", "off", "false"):  # TOML and YAML tempt people to write `false`.
        return "embedded" if word == "embedded" else "off"
    try:
        return _redis_url(SecretStr(str(value)))
    except ValueError:
        raise ValueError("give embedded, off, or a URL such as redis://HOST:6379") from None


def names_a_store(value: Any) -> bool:
    """Whether a value of `response_store` is valid, and is not `off`."""
    try:
        return bool(_response_store(value) != "off")
    except ValueError:
        return False


class Lora(NamedTuple):
    """A LoRA adapter's name and folder, as given to `--lora`. With vLLM the folder is optional."""

    name: str
    folder: str | None


def _loras(value: Any) -> Any:
    """Read LoRA adapters from NAME=FOLDER texts, or from a TOML table of folders by name."""
    if isinstance(value, dict):
        return list(value.items())
    items = _split(value)
    if not all(isinstance(item, str) for item in items):
        return items
    pairs = [[side.strip() for side in item.partition("=")] for item in items]
    if not all(
        name and (folder if equals else name[0] not in "./~") for name, equals, folder in pairs
    ):
        raise ValueError("give NAME=FOLDER, or for vLLM the NAME alone")
    return [(name, folder or None) for name, _, folder in pairs]


T = TypeVar("T")
ListOf = Annotated[list[T], NoDecode, BeforeValidator(_split)]
Names = ListOf[str]
Addresses = ListOf[Annotated[str, AfterValidator(_address)]]
Secrets = ListOf[SecretStr]
TokenIds = ListOf[int]
JsonObject = Annotated[dict[str, Any], NoDecode, BeforeValidator(_json_if_text)]
OneOrMore = BeforeValidator(_listed)
Port = Annotated[int, Field(ge=0, le=65535)]
Count = Annotated[int, Field(ge=1)]
Limit = Annotated[int, Field(ge=0)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Loras = Annotated[list[Lora], NoDecode, BeforeValidator(_loras)]
RedisUrl = Annotated[SecretStr, AfterValidator(_redis_url)]
ResponseStore = Annotated[Literal["embedded", "off"] | SecretStr, PlainValidator(_response_store)]
KeyName = Annotated[str, AfterValidator(_key_name)]
KeySecret = Annotated[SecretStr, AfterValidator(_secret)]
Sha256 = Annotated[str, AfterValidator(_sha256)]
