"""Random regexes, GBNF grammars and JSON schemas, rich in the constructs that break compilers."""

import json

from hypothesis import strategies as st

from gateway.request import Grammar

QUANTIFIERS = st.sampled_from(["*", "+", "?", "{2}", "{0,3}", "{2,}", "{0}", "{1, 2}", "{0,900}"])
REGEX_ATOMS = [
    *"aB1 -/\"'#é漢🦜.^$\n&~]}",
    *(r"\d", r"\D", r"\w", r"\W", r"\s", r"\S", r"\.", r"\\", r"\-", r"\/", r"\n", r"\x41", r"\b"),
    *(r"\u00e9", r"\x00", r"\p{L}", r"\1", r"\[", r"\{", "[a-c]", "[^a]", r"[^\n]", r"[\w-.]"),
    *(r"[\s\S]", "[ж-я]", "[]a]", r"[\]\\^-]", "[^é]", '["\n]', "[🦜-🦞]", "[[:alpha:]]", "()"),
]
GROUPS = ["(", "(?:", "(?i:", "(?s:", "(?P<n>", "(?<m>", "(?=", "(?>"]
regexes = st.builds(
    str.__add__,
    st.sampled_from(["", "", "", "(?i)", "^"]),
    st.recursive(
        st.sampled_from(REGEX_ATOMS),
        lambda inner: st.one_of(
            st.lists(inner, min_size=2, max_size=3).map("".join),
            st.lists(inner | st.just(""), min_size=2, max_size=3).map("|".join),
            st.builds("{}{})".format, st.sampled_from(GROUPS[:2] * 3 + GROUPS), inner),
            st.builds("({}){}{}".format, inner, QUANTIFIERS, st.sampled_from(["", "", "?"])),
            st.builds(str.__add__, st.sampled_from(REGEX_ATOMS), QUANTIFIERS),
        ),
        max_leaves=8,
    ),
)

RULES = ["root", "true", "TagDispatch", "a-1"]
GBNF_ATOMS = [
    *RULES,
    *('"a"', '""', '"é🦜"', r'"\""', r'"\\"', r'"\n\t"', r'"\x41B"', r'"\u00e9"', r'"\/\-\{\ "'),
    *('"#"', '"\x7f\u2028"', r'"\b\x01"', ".", "[a-z]", "[^a]", r"[\[\]]", r"[\.-]", "[ぁ-ゟ]"),
    *(r'[^"\\\x00-\x1f]', "[a&&b]", "[/|]", r"[ \t\n]"),
]
gbnf_bodies = st.recursive(
    st.sampled_from(GBNF_ATOMS),
    lambda inner: st.one_of(
        st.lists(inner, min_size=2, max_size=3).map(" ".join),
        st.lists(inner | st.just(""), min_size=2, max_size=3).map(" | ".join),
        st.builds("({}){}".format, inner, QUANTIFIERS | st.just("")),
    ),
    max_leaves=5,
)
gbnf_grammars = st.tuples(*[gbnf_bodies] * len(RULES)).map(
    lambda bodies: "\n".join(f'{n} ::= {b} | "z"' for n, b in zip(RULES, bodies, strict=True))
)

NAMES = st.sampled_from(["a", "b", "$id", "default", "type", "pattern", "a\nb", 'q"', "é/~", ""])
NUMBERS = st.sampled_from([0, 1, -1, 5, 100, -273.15, 0.5, 1e-9, 2**31, 2**53, 2**64, -(2**63)])
COUNTS = st.sampled_from([0, 1, 2, 3, 100, 5000, 2**31])
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | NAMES | st.just("\\ 🦜"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=3,
)
TYPES = st.sampled_from(["object", "array", "string", "number", "integer", "boolean", "null"])
REFS = ["#", "#/$defs/a~1b", "#/$defs/x", "#/$defs/x", "#/$defs/union/anyOf/0", "#/$defs/union"]
FORMATS = ["date-time", "email", "uri", "uuid", "duration", "path", "binary", "password", "int32"]


def some_of(kind, **keywords):
    return st.fixed_dictionaries({"type": st.just(kind)} if kind else {}, optional=keywords)


def _composite_schemas(inner):
    lists, maps = st.lists(inner, min_size=1, max_size=3), st.dictionaries(NAMES, inner, max_size=3)
    objects = some_of(
        "object",
        properties=maps,
        required=st.lists(NAMES, max_size=2, unique=True),
        additionalProperties=inner,
        minProperties=COUNTS,
    )
    rare = {"patternProperties": maps, "propertyNames": inner, "not": inner, "contains": inner}
    arrays = some_of(
        "array",
        items=inner | lists,
        prefixItems=lists,
        additionalItems=inner,
        minItems=COUNTS,
        maxItems=COUNTS,
        uniqueItems=st.booleans(),
    )
    combined = st.dictionaries(st.sampled_from(["anyOf", "oneOf", "allOf"]), lists, max_size=1)
    extras = combined | some_of(None, **rare) | some_of(None, type=st.lists(TYPES, unique=True))
    return objects | arrays | combined | st.builds(dict.__or__, objects | arrays, extras)


BOUNDS = dict.fromkeys(["minimum", "maximum", "exclusiveMaximum", "multipleOf"], NUMBERS)
subschemas = st.recursive(
    st.one_of(
        st.booleans(),
        TYPES.map(some_of).flatmap(lambda schemas: schemas),
        some_of("string", minLength=COUNTS, maxLength=COUNTS, format=st.sampled_from(FORMATS)),
        st.fixed_dictionaries({"type": st.just("string"), "pattern": regexes}),
        some_of("integer", **BOUNDS, exclusiveMinimum=NUMBERS | st.booleans()),
        some_of("number", **BOUNDS, exclusiveMinimum=NUMBERS),
        some_of(None, enum=st.lists(VALUES, max_size=3), const=VALUES),
        st.sampled_from(REFS).map(lambda ref: {"$ref": ref}),
    ),
    _composite_schemas,
    max_leaves=8,
)
DEFINITIONS = {"a/b": {"type": "string"}, "union": {"anyOf": [{"type": "null"}, {"$ref": "#"}]}}
schemas = st.builds(
    lambda root, x: (root if isinstance(root, dict) else {}) | {"$defs": DEFINITIONS | {"x": x}},
    subschemas,
    subschemas,
)

BY_KIND = {
    "regex": regexes.map(lambda text: Grammar("regex", text)),
    "ebnf": gbnf_grammars.map(lambda text: Grammar("ebnf", text)),
    "json_schema": schemas.map(lambda schema: Grammar("json_schema", json.dumps(schema))),
}
