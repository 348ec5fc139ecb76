"""Compiling grammars on a separate thread, so that the running batch does not wait for them."""

import asyncio
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, lru_cache
from typing import Any

from transformers import AutoTokenizer

from gateway.grammar.checker import GrammarChecker
from gateway.guides import Guide, GuideError
from gateway.guides.guide import compile_guide
from gateway.request import Grammar, GrammarEngine

CACHED_GUIDES = 32


class GuideCompiler:
    """Compiles and caches grammars, and gives each request its own copy of the resulting guide."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._grammar_checker, self._thread = GrammarChecker(), ThreadPoolExecutor(1)
        self._compiled = lru_cache(CACHED_GUIDES)(self._compile)

    def new(self, grammar: Grammar) -> Future[Guide]:
        return self._thread.submit(lambda: self._compiled(grammar).copy())

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._grammar_checker.close()

    @cached_property
    def _tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)

    def _compile(self, grammar: Grammar) -> Guide:
        # Test the grammar in a subprocess first. A request that did not come through the gateway
        # could hold a grammar that hangs or crashes llguidance.
        checking = self._grammar_checker.prepare(grammar, GrammarEngine.LLGUIDANCE)
        if error := asyncio.run(checking).error:
            raise GuideError(error)
        return compile_guide(Guide, grammar, self._tokenizer)
