"""OpenAI's custom tools, which take free text. The model sees each as a function of one string."""

import json
from typing import Any

import orjson

SCHEMA = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def describe_format(input_format: Any) -> str:
    """What to tell the model of a custom tool's `format`. A grammar is shown, but not enforced."""
    match input_format:
        case {"syntax": str(syntax), "definition": str(grammar)} | {
            "grammar": {"syntax": str(syntax), "definition": str(grammar)}
        }:
            return f"The input must follow this {syntax} grammar:\n{grammar}"
    return ""


def arguments_for(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def input_in(arguments: str) -> str:
    """A custom tool's text, from the arguments with which the model called its function."""
    try:
        text = orjson.loads(arguments).get("input")
    except orjson.JSONDecodeError:
        text = None
    # Arguments with no `input` text go to the tool unchanged, so it can tell the model its mistake.
    return text if isinstance(text, str) else arguments
