"""Tool calls in a model's text: one small module for each family's format. No I/O."""

from gateway.tools import hermes, llama3_json, mistral
from gateway.tools.calls import Format

FORMATS: dict[str, Format] = {
    "hermes": hermes.FORMAT,
    "llama3_json": llama3_json.FORMAT,
    "mistral": mistral.FORMAT,
}
