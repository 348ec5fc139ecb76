"""The formats that `--tool-parser` and `--reasoning-parser` name.

A new family needs no entry here, since `chat.learning` learns its formats from its template. A
module is for what no template shows: a family's other generations, or gpt-oss's channels.
"""

from gateway.chat.families import deepseek_v31, deepseek_v32, gpt_oss, mistral
from gateway.chat.reply.syntax.json_calls import JsonCall
from gateway.chat.reply.syntax.literals import PYTHON, Notation
from gateway.chat.reply.syntax.named_calls import (
    NAME,
    OTHER,
    KeywordArguments,
    NamedCall,
    ObjectArguments,
)
from gateway.chat.reply.syntax.tagged_arguments import TaggedArguments
from gateway.chat.reply.tool_format import ToolFormat
from gateway.request import THINK_TAGS, ReasoningTags

GEMMA = Notation(quotes=('"', "'"), raw_quotes=('<|"|>',))
GLM = TaggedArguments(("<arg_key>",), {"</arg_key>": None}, ("</arg_value>",), "<arg_value>")
QWEN = TaggedArguments(
    ("<parameter=",), {">\n": None, ">": None}, ("\n</parameter>", "</parameter>")
)

TOOL_PARSERS = {
    "deepseek_v31": deepseek_v31.TOOL_FORMAT,
    "deepseek_v32": deepseek_v32.TOOL_FORMAT,
    "gemma4": ToolFormat(
        NamedCall((NAME,), ObjectArguments(GEMMA), prefix="call:"),
        openers=("<|tool_call>",),
        closers=("<tool_call|>",),
    ),
    "glm": ToolFormat(NamedCall((NAME,), GLM), ("<tool_call>",), ("</tool_call>",)),
    "gpt_oss": gpt_oss.TOOL_FORMAT,
    "hermes": ToolFormat(JsonCall(), ("<tool_call>",), ("</tool_call>",)),
    "kimi_k2": ToolFormat(
        NamedCall((NAME, ":", OTHER, "<|tool_call_argument_begin|>"), prefix="functions."),
        openers=("<|tool_calls_section_begin|>", "<|tool_call_begin|>"),
        closers=("<|tool_call_end|>", "<|tool_calls_section_end|>"),
    ),
    "llama3_json": ToolFormat(JsonCall(), ("<|python_tag|>",), bare_start="{"),
    "llama4_pythonic": ToolFormat(
        NamedCall((NAME,), KeywordArguments(PYTHON)),
        openers=("<|python_start|>",),
        closers=("<|python_end|>",),
        bare_start="[",
    ),
    "mistral": mistral.TOOL_FORMAT,
    "qwen3_xml": ToolFormat(
        NamedCall((NAME, ">"), QWEN),
        openers=("<tool_call>", "<function="),
        closers=("</function>", "</tool_call>"),
    ),
}
REASONING_PARSERS = {
    "gemma4": ReasoningTags("<|channel>thought\n", "<channel|>"),
    "gpt_oss": gpt_oss.REASONING_TAGS,
    "mistral": ReasoningTags("[THINK]", "[/THINK]"),
    "think": THINK_TAGS,
}
