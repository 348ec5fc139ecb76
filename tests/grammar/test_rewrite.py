"""What the gateway sends for a grammar, tried on the real xgrammar."""

import datetime
import decimal
import enum
import json
import os
import pathlib
import re
import subprocess
import sys
import uuid
from contextlib import suppress
from typing import Annotated, Literal

import llguidance
import pydantic
import pytest
import xgrammar
from hypothesis import given
from hypothesis import strategies as st

from gateway.grammar.validation import output_error
from gateway.grammar.worker import answer, prepare
from gateway.guides import GuideError
from gateway.request import Grammar, GrammarEngine
from tests.grammar.strategies import BY_KIND
from tests.support.properties import examples

pytestmark = pytest.mark.slow

AWKWARD = json.loads(pathlib.Path(__file__).with_name("awkward_grammars.json").read_text())
BYTES = xgrammar.TokenizerInfo([bytes([n]) for n in range(256)] + [b""], stop_token_ids=[256])
COMPILER = xgrammar.GrammarCompiler(BYTES, max_threads=1, cache_enabled=False)
COMPILE = {
    "regex": COMPILER.compile_regex,
    "ebnf": COMPILER.compile_grammar,
    "json_schema": COMPILER.compile_json_schema,
}


# An xgrammar as old as TensorRT-LLM v0.19's. TensorRT-LLM moved to 0.1.18 only after that release.
OLD_VERSION = "0.1.17"
# Prints xgrammar's version, and then each grammar before compiling it, so a crash names its cause.
COMPILE_EACH = """
import importlib.metadata, json, sys, xgrammar

print(importlib.metadata.version("xgrammar"), flush=True)
vocab = xgrammar.TokenizerInfo([bytes([n]) for n in range(256)] + [b""], stop_token_ids=[256])
compiler = xgrammar.GrammarCompiler(vocab, max_threads=1, cache_enabled=False)
for kind, text in json.load(sys.stdin):
    print(kind, ascii(text), flush=True)
    getattr(compiler, "compile_" + kind.replace("ebnf", "grammar"))(text)
"""


@pytest.fixture(scope="module")
def with_old_xgrammar(tmp_path_factory):
    """An environment in which an old release of xgrammar hides the installed one."""
    target = tmp_path_factory.mktemp("old-xgrammar")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", target]
    subprocess.run([*install, f"xgrammar=={OLD_VERSION}"], check=True)
    return os.environ | {"PYTHONPATH": str(target)}


def compile_in(environment, grammars):
    """Compile (kind, text) pairs in a subprocess, because old xgrammar can crash or hang."""
    argv, texts = [sys.executable, "-c", COMPILE_EACH], json.dumps(grammars)
    result = subprocess.run(
        argv, input=texts, env=environment, capture_output=True, text=True, timeout=100
    )
    lines = result.stdout.splitlines()
    assert result.returncode == 0, f"xgrammar failed on {lines[-1:]}: {result.stderr[-1000:]}"
    assert (lines[0], len(lines[1:])) == (OLD_VERSION, len(grammars))


def sent(kind, text, engine=GrammarEngine.XGRAMMAR):
    return prepare(Grammar(kind, text if isinstance(text, str) else json.dumps(text)), engine)


def accepts(compiled, text):
    matcher = xgrammar.GrammarMatcher(compiled)
    return all(map(matcher.accept_token, [*text.encode(), 256]))


@pytest.mark.parametrize("kind", BY_KIND)
@pytest.mark.property
def test_whatever_would_be_sent_to_old_xgrammar_compiles_in_old_and_new(with_old_xgrammar, kind):
    texts = []

    @examples(150)
    @given(BY_KIND[kind])
    def collect(grammar):
        with suppress(GuideError):
            texts.append(prepare(grammar, GrammarEngine.OLD_XGRAMMAR))

    collect()
    assert len(texts) > 50
    for grammar in AWKWARD:
        if grammar["kind"] == kind:
            with suppress(GuideError):
                texts.append(sent(**grammar, engine=GrammarEngine.OLD_XGRAMMAR))
    compile_in(with_old_xgrammar, [(kind, text) for text in texts])
    for text in texts:  # vLLM before Triton 25.11 gets these too, and may have a newer xgrammar.
        COMPILE[kind](text)


@pytest.mark.parametrize("kind", BY_KIND)
@pytest.mark.property
def test_whatever_would_be_sent_compiles_in_xgrammar_and_in_llguidance(kind):
    outcomes = []

    @examples(400)
    @given(BY_KIND[kind])
    def check(grammar):
        outcomes.append("refused")
        with suppress(GuideError):
            COMPILE[kind](text := prepare(grammar, GrammarEngine.XGRAMMAR))
            # vLLM may be set to use llguidance, and then gives it the text in this way.
            as_in_vllm = llguidance.grammar_from({"ebnf": "grammar"}.get(kind, kind), text)
            assert not llguidance.LLMatcher.validate_grammar(as_in_vllm)
            outcomes[-1] = "sent"

    check()
    assert outcomes.count("sent") > 200


KEYWORDS = """type enum const properties required additionalProperties patternProperties items
    propertyNames prefixItems minItems maxItems pattern format minLength minimum exclusiveMaximum
    anyOf allOf $ref $id $anchor $defs $schema"""
malformed_schemas = st.recursive(
    st.sampled_from(
        [None, True, 1, -1, 0.5, 10**400, "", "#", "integer", "array", "//[", "\ud800"]
    ),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(KEYWORDS.split()), inner, max_size=3)
    ),
)


@examples(1000)
@given(malformed_schemas)
def test_a_malformed_schema_is_refused_with_a_message_or_made_safe(schema):
    result = answer({"kind": "json_schema", "text": json.dumps(schema), "engine": 2})
    if "text" in result:
        COMPILE["json_schema"](result["text"])
    else:
        assert result["error"].encode()


def test_all_but_a_few_awkward_grammars_are_served():
    refused = []
    for grammar in AWKWARD:
        try:
            COMPILE[grammar["kind"]](sent(**grammar))
        except GuideError:
            refused.append(grammar["text"])
    *regexes, schema = refused
    assert regexes == ["a**", "a?{2}", r"\p{L}"]
    assert json.loads(schema)["required"] == ["a\nb"]


@examples(300)
@given(BY_KIND["regex"], st.data())
def test_a_rewritten_regex_matches_the_same_texts_as_in_python(grammar, data):
    try:
        compiled = COMPILE["regex"](sent("regex", grammar.text))
        original = re.compile(re.sub(r"\{1, 2\}", "{1,2}", grammar.text), re.ASCII)
    except (GuideError, re.error):
        return
    # No newline, which xgrammar's `.` matches, and no accents, which (?i) folds but re.ASCII not.
    alphabet = "abAB1 -/\\.["
    texts = data.draw(st.lists(st.text(alphabet, max_size=3), min_size=20, max_size=20))
    assert [accepts(compiled, t) for t in texts] == [bool(original.fullmatch(t)) for t in texts]


@pytest.mark.parametrize(
    ("kind", "text", "good", "bad"),
    [
        ("regex", "(?i)yes", ["yes", "YeS"], ["ye"]),
        ("regex", "(?P<n>a|)(?<m>b)", ["ab", "b"], ["a"]),
        ("regex", r"^[\w-.]{1, 2}$", ["a-", "."], ["abc", "é"]),
        ("regex", r"\x41B[ж-я]", ["ABж"], ["Л"]),
        ("ebnf", 'root ::= true | \ntrue ::= "\\x41B" .', ["", "AB\n", "ABé"], ["AB"]),
        ("ebnf", 'root ::= root "+" [^\\]+] | "\\-"', ["-", "-+a+b"], ["-+]"]),
        ("regex", r"[{1, 2}]+\{1, 2}", ["{ {1, 2}"], ["{1,2}"]),
        ("ebnf", "root ::= [+--] [|||] [:a:]", [",|a", "-|:"], ["a|a"]),
        ("json_schema", {"pattern": "^[a-z]+$", "maxLength": 3}, ['"abc"'], ['"abcd"', '""']),
        ("json_schema", {"allOf": [{"minimum": 0}, {"minimum": 10}]}, ["10"], ["9"]),
        ("json_schema", {"enum": [1, 2, 3], "oneOf": [{"const": 1}, {"enum": [2]}]}, ["2"], ["3"]),
        (
            "json_schema",
            {"allOf": [{"items": {"type": "string"}}, {"items": {"maxLength": 1}}]},
            ['["a"]'],
            ['["ab"]', "[1]"],
        ),
        ("json_schema", {"type": "object", "required": ["a"]}, ['{"a": [1]}'], ["{}"]),
        (
            "json_schema",
            {"items": [{"type": "string"}, {"type": "integer"}]},
            ['["a", 1]'],
            ["[1]"],
        ),
        ("json_schema", {"enum": ['5"', "a\nb"]}, [r'"5\""', r'"a\nb"'], ['"c"']),
        ("json_schema", {"type": "string", "pattern": "@."}, ['"a@b c"'], ['"a"', '"@""']),
        ("json_schema", {"type": "integer", "minimum": 0, "exclusiveMinimum": True}, ["1"], ["0"]),
        (
            "json_schema",
            {"properties": {"a": {"$ref": "#"}, "b": {"enum": []}}},
            ['{"a": {"a": {}}}'],
            ['{"b": 1}'],
        ),
        (
            "json_schema",
            {
                "allOf": [{"properties": {"a": {"type": "null"}}}, {"properties": {"b": {}}}],
                "oneOf": [{"required": ["a"]}, {"required": ["b"]}],
            },
            ['{"a": null}', '{"b": 2}'],
            ["{}", '{"a": 1}'],
        ),
    ],
)
def test_a_construct_with_a_safe_equivalent_keeps_its_meaning(kind, text, good, bad):
    compiled = COMPILE[kind](sent(kind, text))
    assert [t for t in good + bad if accepts(compiled, t)] == good


@pytest.mark.parametrize(
    ("kind", "text", "reason"),
    [
        ("regex", "ab(?!c)", "a look-around at position 2"),
        ("regex", r"(a)\1", "a back-reference at position 3"),
        ("regex", r"a\b", "a word boundary at position 1"),
        ("regex", "a$b", "an anchor that is not at its start or end at position 1"),
        ("regex", r"a\p{L}", r"Unicode property \p{L} at position 1"),
        ("regex", "[[:alpha:]]", "POSIX class [:alpha:] at position 1"),
        ("regex", ".{0,5000}", "smaller counts"),
        ("ebnf", 'root ::= "a" | b\nb ::= "b" b', "the rule b, because it never ends"),
        ("regex", "[a-t]{1,1900}", "smaller counts"),
        ("ebnf", 'root ::= b{0,5000}\nb ::= c\nc ::= [^"]', "smaller counts"),
        ("json_schema", {"required": ['a"b']}, "at /, the required property"),
        ("ebnf", 'root ::= "a"{3,2}', "in the rule root, the repetition {3,2}"),
        ("json_schema", {"properties": {"a": {"type": "str"}}}, "at /a, 'str' is not a JSON type"),
        ("json_schema", {"properties": {"a": False}, "required": ["a"]}, "fit the schema at /a"),
        ("json_schema", {"items": {"$ref": "#/$defs/b"}}, "at /*, $ref '#/$defs/b' points to"),
        ("json_schema", {"properties": {"a": {"pattern": "("}}}, "at /properties/a/pattern"),
    ],
)
def test_the_rest_is_refused_with_the_construct_and_its_place(kind, text, reason):
    with pytest.raises(GuideError, match=re.escape(reason)):
        sent(kind, text)


@pytest.mark.parametrize(
    ("kind", "text", "reason"),
    [
        ("ebnf", 'root ::= a "x" | "y"\na ::= root', "left recursion"),
        ("regex", "(a*)*", "empty"),
        ("regex", "a{1,9000}", "smaller counts"),
    ],
)
def test_old_xgrammar_is_spared_what_only_it_cannot_take(kind, text, reason):
    COMPILE[kind](sent(kind, text))
    with pytest.raises(GuideError, match=reason):
        sent(kind, text, GrammarEngine.OLD_XGRAMMAR)


def test_old_xgrammar_takes_ordinary_sizes_and_gets_no_multibyte_class():
    old = GrammarEngine.OLD_XGRAMMAR
    assert sent("regex", "[A-Z]{1,255}", old) == "[A-Z]{1,255}"
    assert sent("regex", "(?i)é[aю-я]", old) == "(É|é)([Aa]|Ю|Я|ю|я)"
    assert sent("ebnf", "root ::= .", old) == r"root ::= [^\x00]"
    emails = {"properties": {f"p{n}": {"type": "string", "format": "email"} for n in range(100)}}
    assert 0 < sent("json_schema", emails, old).count("email") < 10


def test_a_backend_that_compiles_with_llguidance_gets_just_what_was_compiled_here():
    schema = {"type": "string", "pattern": "^(?!a)"}
    assert sent("json_schema", schema, GrammarEngine.LLGUIDANCE) == '{"type":"string"}'
    assert sent("regex", r"\p{L}", GrammarEngine.LLGUIDANCE) == r"\p{L}"


class Colour(enum.Enum):
    RED = "red"


class Order(pydantic.BaseModel):
    price: decimal.Decimal
    tags: set[str]
    file: pathlib.Path
    point: tuple[int, float]
    note: Annotated[str, pydantic.Field(max_length=5000)]
    code: Annotated[str, pydantic.Field(max_length=3)]
    stock: dict[Colour, pydantic.PositiveInt]
    when: datetime.date
    key: uuid.UUID | None
    default: Literal["a", 'b"']
    parts: list["Order"]


ORDER = {
    "price": "1.50",
    "tags": ["a", "b"],
    "file": "/a",
    "point": [1, 2.5],
    "note": "Hi",
    "code": "abc",
    "stock": {"red": 1},
    "when": "2020-02-29",
    "key": None,
    "default": 'b"',
    "parts": [],
}
# As zod writes its schemas: in draft 7, with references to any place in the document.
ZOD = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {
        "$id": {"type": "string", "pattern": r"^(?!\.)[\w-.]+@[a-z]+$"},
        "default": {"type": "string", "pattern": r"^(.)\1$"},
        "pair": {"type": "array", "items": [{"type": "number", "multipleOf": 5}, {"type": "null"}]},
        "same": {"$ref": "#/properties/pair/items/0"},
    },
    "required": ["$id", "default", "pair", "same"],
    "additionalProperties": False,
}
ZOD_VALUE = {"$id": "a-b@c", "default": "aa", "pair": [5, None], "same": 10}


@pytest.mark.parametrize(
    ("schema", "value", "mistakes"),
    [
        (
            Order.model_json_schema(),
            ORDER | {"parts": [ORDER]},
            {"tags": ["a", "a"], "note": "a" * 5001, "price": [1]},
        ),
        (ZOD, ZOD_VALUE, {"$id": ".a@c", "default": "ab", "same": 11}),
    ],
    ids=["pydantic", "zod"],
)
def test_what_is_left_out_of_an_ordinary_schema_is_enforced_afterwards(schema, value, mistakes):
    grammar = Grammar("json_schema", json.dumps(schema))
    compiled = COMPILE["json_schema"](sent("json_schema", schema))
    assert accepts(compiled, json.dumps(value))
    assert not accepts(compiled, "{}")
    assert output_error(grammar, json.dumps(value)) is None
    for name, wrong in mistakes.items():
        assert output_error(grammar, json.dumps(value | {name: wrong})).startswith(f"at /{name},")


def test_many_bounded_strings_cost_their_bounds_and_not_the_request():
    fields = {f"field{n}": {"type": "string", "maxLength": 100} for n in range(40)}
    properties = json.loads(sent("json_schema", {"properties": fields}))["properties"]
    assert properties.keys() == fields.keys()
    assert 0 < sum("maxLength" in field for field in properties.values()) < 10
