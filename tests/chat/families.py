"""A real tokenizer with each family's markers added, and a template that lists tools."""

import shutil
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
# Both calls, as each family writes them.
BOTH = {
    "hermes": f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>\n'
    '<tool_call>{"name": "time"}</tool_call>',
    "llama3_json": f'<|python_tag|>{{"name": "weather", "parameters": {ARGUMENTS}}}; '
    '{"name": "time", "parameters": {}}',
    "mistral": f'[TOOL_CALLS] [{{"name": "weather", "arguments": {ARGUMENTS}}}, '
    '{"name": "time", "arguments": {}}]',
}
CALLS = [("weather", ARGUMENTS), ("time", "{}")]


@cache
def agent_folder(*more_special):
    target = Path(SCRATCH.name, f"agent-{len(more_special)}")
    shutil.copytree(folder("smollm2"), target, ignore=shutil.ignore_patterns("model*"))
    vocabulary = tokenizers.Tokenizer.from_file(str(target / "tokenizer.json"))
    vocabulary.add_special_tokens(["[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", *more_special])
    vocabulary.save(str(target / "tokenizer.json"))
    (target / "chat_template.jinja").write_text(TEMPLATE)
    return str(target)
