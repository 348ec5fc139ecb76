"""How each model family writes calls, a real tokenizer with its markers, and a template."""

import json
import shutil
import zlib
from functools import cache
from pathlib import Path

import tokenizers

from tests.support.tokenizers import SCRATCH, folder

TEMPLATE = """{% if tools %}<|im_start|>system
Tools: {{ tools | tojson }}<|im_end|>
{% endif %}
{% for message in messages %}
<|im_start|>{{ message.role }}
{{ message.content + '' }}
{% for call in message.tool_calls or [] %}
{% if call.id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}
{{ call.id }}: {{ call.function.name }} {{ call.function.arguments | tojson }}
{% endfor %}
{% if message.tool_call_id %}for {{ message.tool_call_id }}{% endif %}<|im_end|>
{% endfor %}
<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% elif opened %}<think>
{% endif %}"""
WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}},
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time"}},
]
ARGUMENTS = '{"city": "Zürich 🦜"}'
CALLS = [("weather", ARGUMENTS), ("time", "{}")]


def as_json(value):
    return json.dumps(value, ensure_ascii=False)


def as_text(value):
    return value if isinstance(value, str) else as_json(value)


def as_gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{as_gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(as_gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else as_json(value)


def each(pattern, arguments):
    return "".join(
        pattern.format(key, as_text(value), as_json(isinstance(value, str)))
        for key, value in arguments.items()
    )


# For each family: what comes before its calls, one call, what comes between two, and after them.
SYNTAX = {
    "hermes": (
        "",
        lambda n, a: f"<tool_call>\n{as_json({'name': n, 'arguments': a})}\n</tool_call>",
        "\n",
        "",
    ),
    "llama3_json": ("<|python_tag|>", lambda n, a: as_json({"name": n, "parameters": a}), "; ", ""),
    "mistral": ("[TOOL_CALLS] [", lambda n, a: as_json({"name": n, "arguments": a}), ", ", "]"),
    "llama4_pythonic": (
        "<|python_start|>[",
        lambda n, a: f"{n}({', '.join(f'{key}={value!r}' for key, value in a.items())})",
        ", ",
        "]<|python_end|>",
    ),
    "qwen3_xml": (
        "",
        lambda n, a: (
            f"<tool_call>\n<function={n}>\n"
            + each("<parameter={}>\n{}\n</parameter>\n", a)
            + "</function>\n</tool_call>"
        ),
        "\n",
        "",
    ),
    "glm": (
        "",
        lambda n, a: (
            f"<tool_call>{n}\n"
            + each("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n", a)
            + "</tool_call>"
        ),
        "",
        "",
    ),
    "gemma4": ("", lambda n, a: f"<|tool_call>call:{n}{as_gemma(a)}<tool_call|>", "", ""),
    "deepseek_v31": (
        "<｜tool▁calls▁begin｜>",
        lambda n, a: f"<｜tool▁call▁begin｜>{n}<｜tool▁sep｜>{as_json(a)}<｜tool▁call▁end｜>",
        "",
        "<｜tool▁calls▁end｜>",
    ),
    "deepseek_v32": (
        "<｜DSML｜function_calls>\n",
        lambda n, a: (
            f'<｜DSML｜invoke name="{n}">\n'
            + each('<｜DSML｜parameter name="{0}" string="{2}">{1}</｜DSML｜parameter>\n', a)
            + "</｜DSML｜invoke>"
        ),
        "\n",
        "\n</｜DSML｜function_calls>",
    ),
    "kimi_k2": (
        "<|tool_calls_section_begin|>",
        lambda n, a: (
            f"<|tool_call_begin|>functions.{n}:0<|tool_call_argument_begin|>"
            f"{as_json(a)}<|tool_call_end|>"
        ),
        "",
        "<|tool_calls_section_end|>",
    ),
    "gpt_oss": (
        "",
        lambda n, a: f" to=functions.{n}<|channel|>commentary json<|message|>{as_json(a)}",
        "",
        "",
    ),
}


def written(family, calls):
    """Pairs of a name and arguments, as a family writes them."""
    before, write, between, after = SYNTAX[family]
    return before + between.join(write(name, arguments) for name, arguments in calls) + after


# Both of `CALLS`, for each family that writes plain text beside its calls.
BOTH = {
    family: written(family, [(name, json.loads(arguments)) for name, arguments in CALLS])
    for family in SYNTAX
    if family != "gpt_oss"
}
SPECIAL_TOKENS = {
    "hermes": ("<tool_call>", "</tool_call>"),
    "llama3_json": (),
    "mistral": (),
    "llama4_pythonic": ("<|python_start|>", "<|python_end|>"),
    "qwen3_xml": ("<tool_call>", "</tool_call>"),
    "glm": (
        "<tool_call>",
        "</tool_call>",
        "<arg_key>",
        "</arg_key>",
        "<arg_value>",
        "</arg_value>",
    ),
    "gemma4": ("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    "deepseek_v31": (
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁call▁begin｜>",
        "<｜tool▁sep｜>",
        "<｜tool▁call▁end｜>",
    ),
    "deepseek_v32": ("｜DSML｜",),
    "kimi_k2": ("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"),
    "gpt_oss": ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"),
}


@cache
def agent_folder(*more_special):
    target = Path(SCRATCH.name, f"agent-{zlib.crc32(str(more_special).encode())}")
    shutil.copytree(folder("smollm2"), target, ignore=shutil.ignore_patterns("model*"))
    vocabulary = tokenizers.Tokenizer.from_file(str(target / "tokenizer.json"))
    vocabulary.add_special_tokens(["[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", *more_special])
    vocabulary.save(str(target / "tokenizer.json"))
    (target / "chat_template.jinja").write_text(TEMPLATE)
    return str(target)
