"""Llama 3: `{"name": …, "parameters": {…}}`, alone or after a tag, with `;` between calls."""

from gateway.tools.calls import Format, Parsed, call_of, first_json

TAG = "<|python_tag|>"


def parse(text: str) -> Parsed:
    value, rest = first_json(text)
    calls = [call_of(value)]
    while (more := rest.lstrip(" \n;,").removeprefix(TAG).lstrip()).startswith("{"):
        value, rest = first_json(more)
        calls.append(call_of(value))
    return calls, rest if more else ""


FORMAT = Format(parse, opener=TAG, bare_start="{")
