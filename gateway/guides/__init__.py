"""Output that fits a regex, a JSON schema, a list of choices or a grammar. It needs no torch."""

from gateway.guides.compiling import GuideError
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
