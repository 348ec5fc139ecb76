"""Structured output for your own decoding loop: a regex, JSON schema, choices or GBNF grammar.

It is built on llguidance, and does not need torch.
"""

from gateway.grammar.compiling import GuideError
from gateway.guides.guide import Guide, IllegalToken
from gateway.guides.instructions import Generate, Write
from gateway.guides.processors import BatchLogitsProcessor, FastForward, GuideLogitsProcessor

__all__ = [
    "BatchLogitsProcessor",
    "FastForward",
    "Generate",
    "Guide",
    "GuideError",
    "GuideLogitsProcessor",
    "IllegalToken",
    "Write",
]
