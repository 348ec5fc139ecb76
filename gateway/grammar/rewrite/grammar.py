"""Rewriting a regex, GBNF grammar or JSON schema into text that a backend compiles safely."""

import json

from llguidance.gbnf_to_lark import GbnfToLarkError

from gateway import strict_json
from gateway.grammar.compiling import GuideError
from gateway.grammar.relaxing import for_guide
from gateway.grammar.rewrite import expressions, gbnf
from gateway.grammar.rewrite.cost import Budget, cost_of_rules
from gateway.grammar.rewrite.regex import ParsedRegex, write_regex
from gateway.grammar.rewrite.schema import SchemaRewriter
from gateway.request import Grammar, GrammarEngine


def safe_text(grammar: Grammar, engine: GrammarEngine) -> str:
    """Rewrite a grammar for a backend's compiler. Raises `GuideError` if it has no safe form."""
    if grammar.kind == "json":
        return grammar.text
    is_llguidance = engine is GrammarEngine.LLGUIDANCE
    if is_llguidance and grammar.kind != "json_schema":
        return grammar.text  # llguidance needs no rewrite: the gateway test-compiles with it too.
    try:
        if grammar.kind == "json_schema":
            parsed = strict_json.decoder().decode(grammar.text)
            # Encoding raises if the schema has an escaped lone surrogate, such as "\ud800".
            json.dumps(parsed, ensure_ascii=False).encode()
            schema = for_guide(parsed) if is_llguidance else SchemaRewriter(parsed, engine).result
            return json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
        if grammar.kind == "regex":
            rules = {"root": ParsedRegex(grammar.text).expression}
        else:
            rules = gbnf.parse_gbnf(grammar.text)
        advice = "use smaller counts in its repetitions, or * and + in their place"
        Budget(engine).charge(cost_of_rules(rules, engine), advice)
        if engine is GrammarEngine.OLD_XGRAMMAR:
            gbnf.check_top_down(rules)
        if grammar.kind == "ebnf":
            return gbnf.write_gbnf(rules, engine)
        if rules["root"] == expressions.EMPTY:
            raise GuideError("the regex matches only the empty string")
        return write_regex(rules["root"])
    except json.JSONDecodeError as error:
        raise GuideError(f"the schema is not JSON ({error})") from error
    except UnicodeEncodeError as error:
        raise GuideError("the schema has a lone surrogate, which is not a character") from error
    except RecursionError as error:
        raise GuideError("it is too complex, because it is nested too deeply") from error
    except (ValueError, IndexError, OverflowError, GbnfToLarkError) as error:
        raise GuideError(str(error)[:300]) from error
