"""Turning a request body's fields, as callers spell them, into validated parameters."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

from pydantic import BaseModel, Field, PrivateAttr, ValidationError

from gateway.errors import InvalidRequest, quoted
from gateway.model.model import Model


class Params(BaseModel):
    """The base class of request bodies. Each can choose a model and a LoRA adapter."""

    model: str | None = Field(
        None,
        description="A served name, an adapter's name, or Triton's name for the model. Default: "
        "the first model.",
    )
    lora_name: str | None = Field(None, description="The name of one of the model's adapters.")
    cache_salt: str | None = Field(
        None,
        min_length=1,
        max_length=1024,
        description="Share no cached prefix with a request that has another salt, or none.",
    )

    # The name or alias under which the caller sent each field, so that errors can use it too.
    _sent_as: dict[str, str] = PrivateAttr(default_factory=dict)

    def name_of(self, attribute: str) -> str:
        """The name or alias under which the caller sent a field, for use in an error message."""
        canonical = type(self).model_fields[attribute].alias or attribute
        return self._sent_as.get(canonical, canonical)

    def reply_name(self, model: Model) -> str:
        """The model name to report in the reply: the one that the caller sent, if any."""
        return self.lora_name or self.model or model.names[0]


P = TypeVar("P", bound=Params)


class Sent(NamedTuple):
    """A request field's value, with the name or alias under which the caller sent it."""

    name: str
    value: Any


@dataclass(frozen=True, kw_only=True)
class Normalizer(Generic[P]):
    """One API's rules for the names and special values of request fields. `null` means absent."""

    params_type: type[P]
    # Alternative field names, each mapped to the field's canonical name.
    aliases: Mapping[str, str] = field(default_factory=dict)
    # Fields that the gateway cannot honour, each with its neutral values: those that ask for
    # nothing. A neutral value is accepted, and any other is refused. A field inside an object is
    # named with a dot, such as `reasoning.mode`.
    unsupported: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    # For a request field, a special value and its replacement, such as top_k -1 for "no limit".
    sentinels: Mapping[str, tuple[Any, Any]] = field(default_factory=dict)
    ignored: Collection[str] = ()  # Fields that are accepted and dropped, as they change nothing.
    # Request fields that belong on another route or at another depth, each with its error message.
    misplaced: Mapping[str, str] = field(default_factory=dict)
    # Objects that hold other request fields, such as `parameters`. A typo's error may suggest one.
    containers: Collection[str] = ()
    ignores_unknown: bool = False
    # Whether to refuse a field that has two different values, such as under two aliases. If false,
    # the later value wins.
    refuses_conflicts: bool = False

    def normalize(self, pairs: Iterable[tuple[str, Any]]) -> dict[str, Sent]:
        """A request's fields by their canonical names, without those that are null or ignored."""
        fields: dict[str, Sent] = {}
        for name, value in pairs:
            canonical = self.aliases.get(name, name)
            if isinstance(value, dict):
                for inner in self._unsupported_within.get(name, ()):
                    self._check_is_neutral(f"{name}.{inner}", value.get(inner))
            if value is None or not self._is_used(name, canonical, value):
                continue
            if canonical in self.sentinels and value == self.sentinels[canonical][0]:
                value = self.sentinels[canonical][1]
            earlier = fields.get(canonical)
            if self.refuses_conflicts and earlier and earlier.value != value:
                names = " and ".join(dict.fromkeys([earlier.name, name]))
                raise InvalidRequest(f"There are two different values for {names}. Give one.")
            fields[canonical] = Sent(name, value)
        return fields

    def validate(self, fields: Mapping[str, Sent]) -> P:
        """Check request fields' types and ranges. An error names a field as the caller sent it."""
        values = {canonical: sent.value for canonical, sent in fields.items()}
        sent_as = {canonical: sent.name for canonical, sent in fields.items()}
        try:
            params = self.params_type.model_validate(values, strict=True)
        except ValidationError as errors:
            raise _first_problem(errors, sent_as, values) from errors
        params._sent_as = sent_as
        return params

    def json_schema_properties(self) -> dict[str, Any]:
        """The JSON schema of each field and each alias, for the OpenAPI page."""
        fields: dict[str, Any] = self.params_type.model_json_schema()["properties"]
        return fields | {
            alias: fields[canonical] | {"title": alias, "description": f"An alias of {canonical}."}
            for alias, canonical in self.aliases.items()
        }

    @cached_property
    def _field_names(self) -> set[str]:
        return {info.alias or name for name, info in self.params_type.model_fields.items()}

    @cached_property
    def _unsupported_within(self) -> dict[str, list[str]]:
        """For each request field that is an object, the keys inside it that are unsupported."""
        within = defaultdict(list)
        for outer, inner in (name.split(".") for name in self.unsupported if "." in name):
            within[outer].append(inner)
        return within

    def _check_is_neutral(self, name: str, value: Any) -> None:
        if value is not None and value not in self.unsupported[name]:
            raise InvalidRequest(f"{name} is not supported. Leave it out.")

    def _is_used(self, name: str, canonical: str, value: Any) -> bool:
        """Whether to keep a request field. Raises if it is misplaced, unsupported or unknown."""
        if canonical in self._field_names:
            return True
        if name in self.misplaced:
            raise InvalidRequest(self.misplaced[name])
        if name in self.unsupported:
            self._check_is_neutral(name, value)
        elif not (name in self.ignored or self.ignores_unknown):
            known = [*self._field_names, *self.aliases, *self.unsupported, *self.ignored]
            known += self.containers
            [nearest] = get_close_matches(name[:100].lower(), known, n=1, cutoff=0)
            raise InvalidRequest(
                f"Unknown parameter {quoted(name)}. The nearest known one is {nearest}."
            )
        return False


def _first_problem(
    errors: ValidationError, sent_as: Mapping[str, str], sent_values: Mapping[str, Any]
) -> InvalidRequest:
    error = errors.errors(include_url=False)[0]
    canonical, *path = error["loc"]
    name = sent_as.get(str(canonical), canonical)
    if error["type"] == "missing":
        return InvalidRequest(f"{name} is required.")
    index = "".join(f"[{step}]" for step in path if isinstance(step, int))
    if len(path) == 1 and isinstance(parent := sent_values.get(str(canonical)), dict):
        index = f".{path[0]}" if path[0] in parent else ""
    problem = error["msg"].removeprefix("Value error, ").replace(" after validation", "")
    # Cut pydantic's message where it names one of our classes, which means nothing to a client.
    problem = problem.partition(" or instance of ")[0]
    if not isinstance(error["input"], list | dict):
        problem += f", not {quoted(error['input'])}"
    return InvalidRequest(f"{name}{index}: {problem[0].lower()}{problem[1:]}.")
