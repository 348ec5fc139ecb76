"""The API keys that a gateway accepts."""

from collections.abc import Iterable
from copy import copy
from functools import cache, partial
from hashlib import sha256

from gateway.config.settings import KeySettings, Settings
from gateway.errors import SetupError, Unauthorized
from gateway.model.model import Model
from gateway.model.registry import ModelRegistry
from gateway.observability.metrics import KeyMetrics
from gateway.scheduler import Caller

UNNAMED = "api-key"  # The key name, in logs and metrics, that all values of --api-key share.


class Key:
    """A named API key, with the models that it may use."""

    def __init__(
        self, settings: KeySettings, served: ModelRegistry, *, is_operator: bool, is_alone: bool
    ) -> None:
        self.settings, self.name = settings, settings.name
        # Whether this is the operator's --api-key, which may see the whole gateway.
        self.is_operator = is_operator
        self.is_alone = is_alone  # Whether the gateway has no other key.
        self.digest = ""  # The SHA-256 of a secret. The keyring has a copy of the key for each.
        listed = set(settings.models or ())
        self.models = served
        if listed:
            self.models = ModelRegistry([model for model in served if listed & set(model.names)])
        # A model's series are made on first use, since keys times models can be very many.
        self.metrics = cache(partial(KeyMetrics, self.name))


class Keyring:
    """Looks up API keys by their secret. An empty keyring is falsy, and means no key is needed."""

    def __init__(self, settings: Settings, served: ModelRegistry) -> None:
        tables = list(settings.keys)
        if settings.api_key:
            tables.append(KeySettings(name=UNNAMED, key=settings.api_key))
        self.names = [table.name for table in tables]
        self._keys: list[Key] = []
        # Secrets are looked up by digest, so that timing reveals neither a secret nor its length.
        self._by_digest: dict[str, Key] = {}
        for table in tables:
            if self.names.count(table.name) > 1:
                raise SetupError(f"Two keys are named {table.name!r}: give each its own name.")
            is_operator = table not in settings.keys
            key = Key(table, served, is_operator=is_operator, is_alone=len(tables) == 1)
            self._keys.append(key)
            plain = (_digest(secret.get_secret_value().encode()) for secret in table.key)
            for digest in (*plain, *table.key_sha256):
                by_secret = copy(key)
                by_secret.digest = digest
                if (other := self._by_digest.setdefault(digest, by_secret)).name != key.name:
                    raise SetupError(
                        f"The keys {other.name!r} and {key.name!r} have the same secret: give "
                        "each its own."
                    )

    def __bool__(self) -> bool:
        return bool(self._by_digest)

    def find(self, secret: bytes) -> Key | None:
        return self._by_digest.get(_digest(secret)) if secret else None

    def check_still_allows(self, key: Key, models: Iterable[Model]) -> None:
        """Raise if a reload has taken away a request's secret, or its key's right to a model."""
        if (now := self._by_digest.get(key.digest)) is key:
            return
        listed = now and now.settings.models
        if not now or (listed and any(set(listed).isdisjoint(model.names) for model in models)):
            raise Unauthorized("The key, or its right to this model, has just been removed.")

    def reserved_streams(self, base_name: str | None = None) -> dict[Caller, int]:
        """The `reserved_streams` by key name, of all keys or of those that may use a base model."""
        return {
            key.name: key.settings.reserved_streams
            for key in self._keys
            if key.settings.reserved_streams and _may_use(key, base_name)
        }

    def check_fits(self, settings: Settings, served: ModelRegistry) -> None:
        """Raise if a key names a model that is not served, or reserved streams leave a key none."""
        names = [name for model in served for name in model.names]
        for key in self._keys:
            # A key's model list cannot be checked until Triton has said which model to serve.
            if names and (unknown := set(key.settings.models or ()).difference(names)):
                raise SetupError(
                    f"The key {key.name!r} lists the model {min(unknown)!r}, but the served names "
                    f"are {', '.join(map(repr, names))}."
                )
        for base_name, limit in [(None, settings.max_streams), *served.max_streams.items()]:
            reserved = self.reserved_streams(base_name)
            has_others = any(k.name not in reserved and _may_use(k, base_name) for k in self._keys)
            if sum(reserved.values()) + has_others > limit:
                owner = f"the model {base_name!r}" if base_name else "the gateway"
                raise SetupError(
                    f"The keys' reserved_streams come to {sum(reserved.values())}, and the "
                    f"max_streams of {owner} is {limit}: leave each key at least one stream."
                )


def _may_use(key: Key, base_name: str | None) -> bool:
    return base_name is None or any(model.base_name == base_name for model in key.models)


def _digest(secret: bytes) -> str:
    return sha256(secret).hexdigest()
