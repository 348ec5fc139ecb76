import json

import psutil
import pytest

from tests.support.gateway import Client, command, running_gateway, texts
from tests.support.tokenizers import folder

pytestmark = pytest.mark.slow

POINT = {
    "type": "object",
    "properties": {"x": {"type": "integer"}, "y": {"type": "string"}},
    "required": ["x"],
}
COMPACT = json.dumps(POINT, separators=(",", ":"))
OPEN = ',"additionalProperties":true}'


def grammar(kind, value):
    return {"type": kind, "value": value}


@pytest.mark.parametrize(
    ("given", "kind", "guide"),
    [
        (grammar("json", POINT), "json_schema", COMPACT),
        (grammar("json_schema", COMPACT), "json_schema", COMPACT),
        (grammar("json_schema", {"name": "point", "schema": POINT}), "json_schema", COMPACT),
        ({"type": "json_schema", "schema": POINT}, "json_schema", COMPACT),
        ({"type": "json"}, "json", None),
        (grammar("regex", "é+"), "regex", "é+"),
        (grammar("regex", "(?i)no"), "regex", "[Nn][Oo]"),
        (grammar("json", POINT | {"minProperties": 0}), "json_schema", COMPACT[:-1] + OPEN),
        (grammar("ebnf", 'root ::= "a"'), "ebnf_grammar", 'root ::= "a"'),
        (grammar("choice", ["a", 'b"']), "ebnf_grammar", 'root ::= "a" | "b\\""'),
    ],
)
async def test_a_grammar_reaches_the_backend_in_its_own_terms(gateway, script, given, kind, guide):
    played = script("cut off")
    reply = await gateway.generate(played, grammar=given, max_tokens=1)
    assert reply.json()["details"]["finish_reason"] == "length"
    inputs = await played.received()
    assert inputs["guided_decoding_guide_type"] == [kind]
    assert inputs.get("guided_decoding_guide") == (guide and [guide])


CHAIN = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(5000)} | {"5000": {}}


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"grammar": grammar("regex", "(a")}, "unterminated subpattern at position 0"),
        ({"grammar": grammar("regex", "a" * 262_145)}, "256 KiB"),
        ({"grammar": grammar("regex", "a(?=b)")}, "look-around at position 1"),
        ({"grammar": grammar("ebnf", 'root ::= "a"\nroot ::= "b"')}, "defined twice"),
        ({"grammar": grammar("regex", 5)}, "needs a pattern"),
        ({"grammar": grammar("choice", [])}, "list of strings"),
        ({"grammar": grammar("lark", "a")}, "must be one of"),
        ({"grammar": {"type": "json", "valeu": {}}}, "unknown key 'valeu'"),
        ({"grammar": grammar("ebnf", "root ::= a")}, "no rule named a"),
        ({"grammar": grammar("json", "{nope")}, "Expecting"),
        (
            {"grammar": grammar("json", {"type": "integer", "minimum": 2, "maximum": 1})},
            "no value can fit",
        ),
        ({"grammar": grammar("json", {"$ref": "http://127.0.0.1:9/a"})}, "does not fetch"),
        ({"grammar": grammar("json", {"$ref": "#/$defs/0", "$defs": CHAIN})}, "too complex"),
        (
            {"grammar": grammar("json", {"properties": {n: {} for n in range(20_000)}})},
            "too complex",
        ),
        (
            {"grammar": grammar("regex", "a"), "ignore_eos": True},
            "cannot be combined with ignore_eos",
        ),
        ({"requests": [{}, {"grammar": grammar("regex", "(")}]}, "requests[1]: grammar cannot"),
    ],
)
async def test_a_bad_grammar_is_refused_and_never_sent(gateway, script, fields, reason):
    played = script("a")
    reply = await gateway.generate(played, **fields)
    assert reply.status_code == 422
    assert reason in reply.json()["error"]
    assert (await gateway.generate(script("a"), grammar=grammar("regex", "a"))).status_code == 200
    assert played.journal() == []


@pytest.mark.parametrize(
    ("model", "reason"),
    [("unguided", "guided_decoding_backend"), ("v0.17.0", "guided_decoding_guide_type")],
)
async def test_a_model_that_cannot_guide_says_so(triton, script, model, reason):
    async with running_gateway(triton.address, model=model) as gateway:
        reply = await gateway.generate(script("a"), grammar=grammar("regex", "a"))
        assert reply.status_code == 422
        assert reason in reply.json()["error"]
        assert "grammar" not in (await gateway.get("/info")).json()["models"][0]["abilities"]


@pytest.mark.parametrize(
    ("given", "text"),
    [
        (
            grammar("json", POINT),
            '{\n  "y": "\\u00e9\\/",\n  "x": 123456789012345678901234567890\n}',
        ),
        (grammar("json", POINT), '{"x": 1, "y": "\\ud800"}'),
        (grammar("json", {"multipleOf": 0.01, "type": "number"}), "19.99"),
        (grammar("json", {"type": "number"}), "1e999"),
        (grammar("json", {"enum": [0.1]}), "0.10000000000000001"),
        (grammar("json", {"type": "string", "format": "path"}), '"a"'),
        (grammar("json", {"type": "array", "items": [{"type": "integer"}]}), "[1]"),
        ({"type": "json"}, "[1]"),
        (grammar("json", {"type": "string", "pattern": "^(?!^[-+.]*$)[0-9.]*$"}), '"1.5"'),
        (grammar("json", {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}), "-5"),
        (grammar("ebnf", '# Lines\r\nroot ::= "#"\r\n  x  # go on\n  | "b"\n\nx ::= [a&&b]'), "#&"),
        (grammar("regex", r"\(?i\)\\p"), "(i)\\p"),
        (grammar("choice", ["a\x7f"]), "a\x7f"),
        (grammar("regex", r"a.b\W"), "a\nbé"),
        (grammar("regex", r"\w+?"), "a_"),
        (
            grammar("ebnf", 'root ::= "(" root ")" | n "0" | "a" "bc" | "ab" "d"\nn ::= [0-9]+'),
            "(100)",
        ),
        (grammar("ebnf", 'root ::= "(" root ")" | "a" "bc" | "ab" "d"'), "(abc)"),
        (grammar("choice", [str(n) for n in range(3000)]), "2999"),
    ],
)
async def test_valid_output_is_never_failed(gateway, script, given, text):
    reply = await gateway.generate(script(text), grammar=given)
    assert (reply.status_code, reply.json()["generated_text"]) == (200, text)


@pytest.mark.parametrize(
    ("given", "text", "reason"),
    [
        (grammar("json", POINT), '{"x": "1"}', "at /x"),
        (grammar("json", POINT), '{"x": 1', "not JSON"),
        (
            grammar("json", {"type": "string", "pattern": "^(a+)+$"}),
            f'"{"a" * 80}b"',
            "does not match",
        ),
        (grammar("json", {"type": "array", "items": [{"type": "integer"}]}), '["a"]', "at /0"),
        (grammar("json", {"type": "string", "pattern": "^(?!a)"}), '"a"', "does not match"),
        (grammar("json", {"uniqueItems": True}), "[1, 1]", "unique"),
        ({"type": "json"}, "[NaN]", "not JSON"),
        (grammar("regex", "[0-9]{3}"), "12", "incomplete"),
        (grammar("regex", "[0-9]{3}"), "1234", "at byte 3"),
        (grammar("choice", ["yes", "no"]), "", "incomplete"),
        (grammar("ebnf", 'root ::= "(" root ")" | "a"'), "(a))", "at byte 3"),
    ],
)
async def test_output_that_ends_off_its_grammar_is_a_violation(
    gateway, script, given, text, reason
):
    *tokens, error = await gateway.events(script(text), grammar=given)
    assert "".join(texts(tokens)) == text
    assert not any(token["details"] for token in tokens)
    assert error["code"] == "guide_violation"
    assert reason in error["error"]
    reply = await gateway.generate(script(text), grammar=given)
    assert (reply.status_code, reply.headers["x-should-retry"]) == (502, "false")
    assert reply.json()["generated_text"] == text


async def test_output_that_cannot_be_checked_in_time_does_not_pass(gateway, script):
    backtracking = {"items": {"not": {"pattern": r"^(a+)+\1b"}}}
    text = json.dumps(["a" * 18] * 400)
    reply = await gateway.generate(
        script(text), grammar=grammar("json", backtracking), max_tokens=8000
    )
    assert "too complex to check" in reply.json()["error"]


async def test_output_that_the_validator_cannot_read_does_not_pass(gateway, script):
    played = script('["a", "a", "\\ud800"]')
    reply = await gateway.generate(played, grammar=grammar("json", {"uniqueItems": True}))
    assert "could not check it" in reply.json()["error"]


async def test_output_that_a_stop_cuts_short_is_not_checked(gateway, script):
    reply = await gateway.generate(script('{"x": 1, "y'), grammar=grammar("json", POINT), stop=",")
    assert reply.json()["generated_text"] == '{"x": 1'


async def test_only_a_grammar_starts_a_subprocess_and_it_ends_with_the_gateway(triton, script):
    with command(
        "serve", "--triton", triton.address, "--tokenizer", folder("smollm2"), "--port", 0
    ) as served:
        process = psutil.Process(served.process.pid)
        async with Client(await served.url()) as client:
            await client.generate(script("a"))
            assert process.children() == []
            await client.generate(script("a"), grammar=grammar("regex", "a"))
            children = process.children()
    assert children
    assert not any(child.is_running() for child in children)
