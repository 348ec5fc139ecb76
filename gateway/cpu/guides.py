"""A guide for each request, compiled away from the running batch."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, lru_cache
from typing import Any

from transformers import AutoTokenizer

from gateway.grammar_check.checker import GrammarChecker
from gateway.guides import Guide, GuideError
from gateway.request import Grammar

GUIDES_REMEMBERED = 32


class GuideCompiler:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._grammar_checker, self._thread = GrammarChecker(), ThreadPoolExecutor(1)
        self._compiled = lru_cache(GUIDES_REMEMBERED)(self._compile)

    def new(self, grammar: Grammar) -> Future[Guide]:
        return self._thread.submit(lambda: self._compiled(grammar).copy())

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._grammar_checker.close()

    @cached_property
    def _tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)

    def _compile(self, grammar: Grammar) -> Guide:
        # Callers other than the gateway have not checked that it is safe to compile here.
        if fault := self._grammar_checker.grammar_error(grammar).result():
            raise GuideError(fault)
        match grammar.kind:
            case "json":
                return Guide.from_json_schema({"type": "object"}, self._tokenizer)
            case "json_schema":
                return Guide.from_json_schema(grammar.text, self._tokenizer)
            case "regex":
                return Guide.from_regex(grammar.text, self._tokenizer)
            case "ebnf":
                return Guide.from_ebnf(grammar.text, self._tokenizer)
