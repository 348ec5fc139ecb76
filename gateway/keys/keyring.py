"""The API keys that a gateway accepts."""

from hashlib import sha256

from gateway.config.settings import KeySettings, Settings
from gateway.errors import SetupError
from gateway.model.registry import ModelRegistry
from gateway.observability.metrics import KeyMetrics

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
        names = [name for model in served for name in model.names]
        allowed = set(settings.models or names)
        # A key's model list cannot be checked until Triton has said which model to serve.
        if names and (unknown := allowed.difference(names)):
            raise SetupError(
                f"The key {self.name!r} lists the model {min(unknown)!r}, but the served names "
                f"are {', '.join(map(repr, names))}."
            )
        self.models = ModelRegistry([model for model in served if allowed & set(model.names)])
        self.metrics = {m.names[0]: KeyMetrics(self.name, m.names[0]) for m in self.models}


class Keyring:
    """Looks up API keys by their secret. An empty keyring is falsy, and means no key is needed."""

    def __init__(self, settings: Settings, served: ModelRegistry) -> None:
        tables = list(settings.keys)
        if settings.api_key:
            tables.append(KeySettings(name=UNNAMED, key=settings.api_key))
        self.names = [table.name for table in tables]
        # Secrets are looked up by digest, so that timing reveals neither a secret nor its length.
        self._by_digest: dict[str, Key] = {}
        for table in tables:
            if self.names.count(table.name) > 1:
                raise SetupError(f"Two keys are named {table.name!r}: give each its own name.")
            is_operator = table not in settings.keys
            key = Key(table, served, is_operator=is_operator, is_alone=len(tables) == 1)
            plain = (_digest(secret.get_secret_value().encode()) for secret in table.key)
            for digest in (*plain, *table.key_sha256):
                if (other := self._by_digest.setdefault(digest, key)) is not key:
                    raise SetupError(
                        f"The keys {other.name!r} and {key.name!r} have the same secret: give "
                        "each its own."
                    )

    def __bool__(self) -> bool:
        return bool(self._by_digest)

    def find(self, secret: bytes) -> Key | None:
        return self._by_digest.get(_digest(secret)) if secret else None


def _digest(secret: bytes) -> str:
    return sha256(secret).hexdigest()
