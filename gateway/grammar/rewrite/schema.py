"""Rebuilding a JSON schema from the keywords that xgrammar compiles safely.

A keyword that is not known to be safe is left out. The backend then guides the output less
strictly, and the validator enforces that keyword on the finished output.
"""

import json
from contextlib import suppress
from typing import Any, NamedTuple

from gateway.errors import quoted
from gateway.grammar.compiling import GuideError
from gateway.grammar.references import SchemaDocument
from gateway.grammar.rewrite import cost, scalars
from gateway.grammar.schemas import Schema
from gateway.request import GrammarEngine

# Each JSON type, with the keywords that suggest it when a schema has no `type`.
TYPES = {
    "object": {"properties", "required", "additionalProperties", "patternProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "string": {"pattern", "minLength", "maxLength"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"},
    "integer": set(),
    "boolean": set(),
    "null": set(),
}
TYPE_OF_VALUE = {dict: "object", list: "array", str: "string", int: "integer", float: "number"}
TYPE_OF_VALUE |= {bool: "boolean", type(None): "null"}
TIGHTEST = dict.fromkeys(("minimum", "exclusiveMinimum", "minLength", "minItems"), max)
TIGHTEST |= dict.fromkeys(("maximum", "exclusiveMaximum", "maxLength", "maxItems"), min)
UNIONS = ("anyOf", "oneOf")
USED_KEYWORDS = {"type", "enum", "const", "format", "propertyNames"}.union(*TYPES.values())
# Subschemas nested deeper than this move to `$defs`, as xgrammar's JSON parser has a depth limit.
MAX_INLINE_DEPTH = 12
TOO_LARGE_ADVICE = "use fewer properties, enum values or alternatives"


class UnsatisfiableError(GuideError):
    """No value fits a subschema. The whole schema is refused only if it requires that value."""

    def __init__(self, path: str) -> None:
        super().__init__(f"no value can fit the schema at {path or '/'}, as its keywords conflict")


class Place(NamedTuple):
    """Where a subschema applies: the path of the value in the output, such as `/address/city`."""

    path: str = ""
    depth: int = 0
    # The `anyOf` and `oneOf` keywords that were already split into branches for this JSON value.
    split_unions: frozenset[tuple[int, str]] = frozenset()

    def child(self, name: object) -> "Place":
        return Place(f"{self.path}/{name}", self.depth + 1)


class SchemaRewriter:
    """Rewrites a JSON schema for xgrammar. Raises `GuideError` if it is invalid or too large."""

    def __init__(self, schema: Any, engine: GrammarEngine) -> None:
        self._document, self._budget = SchemaDocument(schema), cost.Budget(engine)
        self._names: dict[object, str] = {}
        self._definitions: dict[str, Schema] = {}
        self._unsatisfiable: set[str] = set()
        root = self._rewrite([self._document.root], Place())
        self.result = root | {"$defs": self._definitions} if self._definitions else root

    def _rewrite(self, schemas: list[Any], place: Place) -> Schema:
        """Build one schema, safe for xgrammar, for a value that must fit all of `schemas`."""
        try:
            expanded = self._document.expand(schemas)
        except GuideError as error:
            raise GuideError(f"at {place.path or '/'}, {error}") from error
        if any(schema is False for schema in expanded):
            raise UnsatisfiableError(place.path)
        dicts = [schema for schema in expanded if isinstance(schema, dict)]
        parts = [s for s in dicts if s.keys() & USED_KEYWORDS or self._unions(s, place)]
        if not any("$ref" in schema for schema in dicts) and place.depth < MAX_INLINE_DEPTH:
            return self._combine(parts, place)
        # A `$ref` target is written to `$defs` only once, so rewriting a recursive schema ends.
        key = tuple((id(part), *self._unions(part, place)) for part in parts)
        if key not in self._names:
            name = self._names[key] = f"d{len(self._names)}"
            self._definitions[name] = {}
            try:
                self._definitions[name] = self._combine(parts, place._replace(depth=0))
            except UnsatisfiableError:
                self._unsatisfiable.add(name)
        if self._names[key] in self._unsatisfiable:
            raise UnsatisfiableError(place.path)
        return {"$ref": f"#/$defs/{self._names[key]}"}

    def _if_satisfiable(self, schemas: list[Any], place: Place) -> Schema | None:
        with suppress(UnsatisfiableError):
            return self._rewrite(schemas, place)
        return None

    def _unions(self, schema: Schema, place: Place) -> list[str]:
        unions = (key for key in UNIONS if isinstance(schema.get(key), list))
        return [key for key in unions if (id(schema), key) not in place.split_unions]

    def _combine(self, parts: list[Schema], place: Place) -> Schema:
        for part in parts:
            for union in self._unions(part, place):
                # xgrammar ignores keywords beside `anyOf` or `oneOf`, so each branch gets a copy.
                split = place.split_unions | {(id(part), union)}
                inner = Place(place.path, place.depth + 1, split)
                branches = [self._if_satisfiable([*parts, b], inner) for b in part[union]]
                self._budget.charge(len(branches) * cost.BRANCH, TOO_LARGE_ADVICE)
                return _any_of(branches, place)
        keywords, types = _merged(parts), _types(parts, place)
        if (listed := _listed_values(parts)) is not None:
            values = [value for value in listed if types is None or _has_type(value, types)]
            if not values:
                raise UnsatisfiableError(place.path)
            if all(map(scalars.is_safe_value, values)):
                self._budget.charge(len(json.dumps(values)), TOO_LARGE_ADVICE)
                return {"enum": values}
            types = list(dict.fromkeys(TYPE_OF_VALUE[type(value)] for value in values))
        if types is None and not (types := [t for t in TYPES if keywords.keys() & TYPES[t]]):
            return {}
        # For a single type, let UnsatisfiableError propagate, so that its message names the
        # innermost value at fault.
        if len(types) == 1:
            return _any_of([self._of_type(types[0], parts, keywords, place)], place)
        options = []
        for kind in types:
            with suppress(UnsatisfiableError):
                options.append(self._of_type(kind, parts, keywords, place))
        return _any_of(options, place)

    def _of_type(
        self, kind: str, parts: list[Schema], keywords: Schema, place: Place
    ) -> Schema | None:
        match kind:
            case "object":
                return self._object(parts, keywords, place)
            case "array":
                return self._array(keywords, place)
            case "string":
                return scalars.string_schema(keywords, self._budget)
            case "integer" | "number":
                return scalars.number_schema(kind, keywords, self._budget)
        return {"type": kind}

    def _object(self, parts: list[Schema], keywords: Schema, place: Place) -> Schema:
        declared: dict[str, list[Any]] = {}
        required: list[str] = []
        for part in parts:
            for name, subschema in _value(part, "properties", dict, place).items():
                declared.setdefault(name, []).append(subschema)
            required += [n for n in _value(part, "required", list, place) if isinstance(n, str)]
        others = self._other_properties(keywords, place)
        if (allowed_names := self._listed_names(keywords)) is not None:
            declared = {name: declared.get(name, others or []) for name in allowed_names}
            others = [False]
        for name in required:  # xgrammar ignores a `required` name that is not in `properties`.
            declared.setdefault(name, others or [])

        properties = {}
        for name, subschemas in declared.items():
            if not scalars.is_safe_name(name):
                if name in required:
                    raise GuideError(
                        f"at {place.path or '/'}, the required property {quoted(name)} has a "
                        "quote, backslash or control character in its name"
                    )
            elif name in required:
                properties[name] = self._rewrite(subschemas, place.child(name))
            elif (rewritten := self._if_satisfiable(subschemas, place.child(name))) is not None:
                properties[name] = rewritten
        # Compile cost is quadratic in the optional properties: any later one may follow each.
        optional = len(properties.keys() - required)
        size = sum(len(name) + cost.PROPERTY for name in properties) + optional**2 // 2
        self._budget.charge(size, TOO_LARGE_ADVICE)
        schema: Schema = {"type": "object"}
        if properties or "properties" in keywords:
            schema["properties"] = properties
        if kept := [name for name in dict.fromkeys(required) if name in properties]:
            schema["required"] = kept
        if others is not None:
            rewritten = self._if_satisfiable(others, place.child("*"))
            schema["additionalProperties"] = False if rewritten is None else rewritten or True
        return schema

    def _other_properties(self, keywords: Schema, place: Place) -> list[Any] | None:
        """The schemas for an object's keys that `properties` omits, or None if none is given."""
        additional = keywords.get("additionalProperties", keywords.get("unevaluatedProperties"))
        if by_pattern := list(_value(keywords, "patternProperties", dict, place).values()):
            return by_pattern if len(by_pattern) == 1 and not additional else []
        if additional is None:
            return [] if "minProperties" in keywords else None
        return [additional]

    def _listed_names(self, keywords: Schema) -> list[str] | None:
        """An object's allowed keys, if its `propertyNames` is an enum, as for `dict[Enum, …]`."""
        for schema in self._document.expand([keywords.get("propertyNames", True)]):
            if isinstance(schema, dict) and isinstance(schema.get("enum"), list):
                return [name for name in schema["enum"] if isinstance(name, str)]
        return None

    def _array(self, keywords: Schema, place: Place) -> Schema | None:
        prefix, rest = _value(keywords, "prefixItems", list, place), keywords.get("items")
        if isinstance(rest, list):  # JSON Schema draft 7 writes a tuple as a list under `items`.
            prefix, rest = rest, keywords.get("additionalItems")
        least, most = (scalars.count(keywords, key) for key in ("minItems", "maxItems"))
        least = least or 0
        first = []
        for position, subschema in enumerate(prefix[:most]):
            if (item := self._if_satisfiable([subschema], place.child(position))) is None:
                rest = False
                break
            first.append(item)
        # A tuple schema without `items` is sent as allowing no more, unless `minItems` needs more.
        if rest is None:
            rest = not prefix or least > len(prefix)
        items = self._if_satisfiable([rest], place.child("*"))
        if items is None or most == len(first):
            items, most = None, len(first)
        if most is not None and least > most:
            return None
        if most == 0:
            return {"enum": [[]]}
        # xgrammar requires all of `prefixItems`, and fails if minItems or maxItems is below that.
        counts = {"minItems": max(least, len(first)), "maxItems": most}
        counts = {
            k: n for k, n in counts.items() if n and self._budget.affords(n * cost.ARRAY_ITEM)
        }
        schema: Schema = {"type": "array", "prefixItems": first} if first else {"type": "array"}
        return schema | {"items": False if items is None else items} | counts


def _any_of(options: list[Schema | None], place: Place) -> Schema:
    possible = list({repr(option): option for option in options if option is not None}.values())
    if not possible:
        raise UnsatisfiableError(place.path)
    return possible[0] if len(possible) == 1 else {"anyOf": possible}


def _merged(parts: list[Schema]) -> Schema:
    """Merge the keywords of several schemas for one value, keeping the tightest of each bound.

    Where they disagree on another keyword, the first is sent and the validator enforces the rest.
    """
    keywords = {key: value for part in reversed(parts) for key, value in part.items()}
    for key in keywords.keys() & TIGHTEST:
        if bounds := [part[key] for part in parts if type(part.get(key)) in (int, float)]:
            keywords[key] = TIGHTEST[key](bounds)
    if len(items := [part["items"] for part in parts if isinstance(part.get("items"), dict)]) > 1:
        keywords["items"] = {"allOf": items}
    return keywords


def _listed_values(parts: list[Schema]) -> list[Any] | None:
    """The values that every `enum` and `const` of these schemas allows, or None if none has one."""
    lists = [[part["const"]] for part in parts if "const" in part]
    lists += [part["enum"] for part in parts if isinstance(part.get("enum"), list)]
    if not lists:
        return None
    return [value for value in lists[0] if all(value in others for others in lists[1:])]


def _types(parts: list[Schema], place: Place) -> list[str] | None:
    """The JSON types that all of these schemas allow, or None if none of them has a `type`."""
    types = None
    for given in (part["type"] for part in parts if "type" in part):
        listed = given if isinstance(given, list) else [given]
        if unknown := [kind for kind in listed if not (isinstance(kind, str) and kind in TYPES)]:
            raise GuideError(f"at {place.path or '/'}, {quoted(unknown[0])} is not a JSON type")
        types = [
            kind
            for kind in dict.fromkeys([*(types or []), *listed])
            if _allows(listed, kind) and (types is None or _allows(types, kind))
        ]
    return types


def _allows(types: list[str], kind: str) -> bool:
    return kind in types or (kind == "integer" and "number" in types)


def _has_type(value: Any, types: list[str]) -> bool:
    is_whole = isinstance(value, float) and value.is_integer()
    return _allows(types, "integer" if is_whole else TYPE_OF_VALUE[type(value)])


def _value(schema: Schema, keyword: str, kind: type, place: Place) -> Any:
    """Read a schema keyword that must hold an object or an array. If absent, it counts as empty."""
    value = schema.get(keyword)
    # In JSON Schema draft 3, `required` is a boolean on the property itself, and is ignored here.
    if value is None or (keyword == "required" and isinstance(value, bool)):
        return kind()
    if not isinstance(value, kind):
        expected = "an object" if kind is dict else "an array"
        raise GuideError(f"at {place.path or '/'}, {keyword} must be {expected}")
    return value
