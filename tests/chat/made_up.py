"""Made-up model families, each a chat template with one of the usual syntaxes and its own tags."""

import json
from typing import NamedTuple

import jinja2

WORDS = ["act", "deed", "run:now", "use_fn", "OPS", "ask", "go", "step", "mull", "slot", "val"]
STYLES = [
    ("<{}>", "</{}>"),
    ("<|{}_start|>", "<|{}_end|>"),
    ("<|{}>", "<{}|>"),
    ("<|open|>{}<|sep|>", "<|close|>{}<|sep|>"),
    ("<ns:{}>", "</ns:{}>"),
]
NAME, ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
RAW = "{{ v if v is string else v | tojson }}"
NESTED = (
    "{% macro nested(v) %}{% if v is mapping %}"
    "{% for k, w in v.items() %}<{{ k }}>{{ nested(w) }}</{{ k }}>{% endfor %}"
    "{% elif v is string %}{{ v }}"
    "{% elif v is sequence %}{% for w in v %}<li>{{ nested(w) }}</li>{% endfor %}"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
PLAIN_JINJA = jinja2.Environment()
PLAIN_JINJA.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)


def each_argument(body, separator=""):
    between = "{{ " + repr(separator) + " if not loop.last }}"
    return "{% for k, v in c.function.arguments.items() %}" + body + between + "{% endfor %}"


def syntaxes(random, tag):
    """For each syntax, the Jinja of one call. `tag()` gives a new pair of tags."""
    name, arguments = random.choice([("name", "arguments"), ("tool", "input"), ("fn", "params")])
    fields = [f'"{name}": "{NAME}"', f'"{arguments}": {ARGUMENTS}', '"n": "{{ loop.index }}"']
    random.shuffle(fields := fields[: random.choice([2, 3])])
    (start, end), (key, key_end), (value, value_end) = tag(), tag(), tag()
    pad = random.choice(["", "{{ '\\n' }}"])
    kind = "{{ 'text' if v is string else 'flag' if v is boolean else 'json' }}"

    def invoked(body):
        return f'<do tool="{NAME}" n="{{{{ loop.index }}}}">{pad}{each_argument(body + pad)}</do>'

    return {
        "JSON": "{ " + ", ".join(fields) + "}",
        "JSON in an envelope": '{"kind": "call", "call": { ' + ", ".join(fields) + "}}",
        "the name as a key": f'{{"{NAME}": {ARGUMENTS} }}',
        "a name and JSON": NAME + random.choice([" ", ":", "|", "{{ '\\n' }}", start]) + ARGUMENTS,
        "an id, a name and JSON": "{{ c.id }}" + start + NAME + end + ARGUMENTS,
        "Python": f"{NAME}({each_argument('{{ k }}={{ v | tojson }}', ', ')})",
        "tags for key and value": NAME
        + pad
        + each_argument(f"{key}{{{{ k }}}}{key_end}{pad}{value}{RAW}{value_end}{pad}"),
        "padded tags": invoked(f"<arg={{{{ k }}}}>{pad}{RAW}{pad}</arg>"),
        "typed tags": invoked(f'<arg key="{{{{ k }}}}" type="{kind}">{RAW}</arg>'),
        "tags around JSON": invoked('<arg key="{{ k }}">{{ v | tojson }}</arg>'),
        "tags named for keys": invoked(f"<{{{{ k }}}}>{RAW}</{{{{ k }}}}>"),
        "nested tags": invoked("<{{ k }}>{{ nested(v) }}</{{ k }}>"),
    }


class Family(NamedTuple):
    template: str
    reply: jinja2.Template  # What the model writes for a message `m`.

    def writes(self, thought, text, calls):
        listed = [{"id": "a1", "function": {"name": n, "arguments": a}} for n, a in calls]
        return self.reply.render(m={"reasoning": thought, "content": text, "tool_calls": listed})


def family(random, syntax):
    words, style = iter(random.sample(WORDS, len(WORDS))), random.choice(STYLES)

    def tag():
        word = next(words)
        return tuple(form.format(word) for form in style)

    call, newline = syntaxes(random, tag)[syntax], random.choice(["", "{{ '\\n' }}"])
    section, each, thought = tag(), tag(), tag()
    layouts = [(section, each, ""), (("", ""), each, "")]
    if "tag" not in syntax and "and JSON" not in syntax:
        layouts.append(((section[0] + "[", "]" + section[1]), ("", ""), ", "))
    (before, after), (start, end), separator = random.choice(layouts)
    answer = random.choice([("", ""), ("", ""), tag()])
    reply = (
        NESTED
        + f"{{% if m.reasoning %}}{thought[0]}{{{{ m.reasoning }}}}{thought[1]}{{% endif %}}"
        + f"{{% if m.content %}}{answer[0]}{{{{ m.content }}}}{answer[1]}{{% endif %}}"
        + f"{{% if m.tool_calls %}}{before}{{% for c in m.tool_calls %}}{newline}{start}{newline} "
        + f"{call}{newline}{end}{{{{ {separator!r} if not loop.last }}}}"
        + f"{{% endfor %}}{after}{{% endif %}}"
    )
    template = (
        "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}"
        + f"{{% if m.role == 'assistant' %}}{reply}{{% else %}}{{{{ m.content }}}}{{% endif %}}"
        + "<|im_end|>{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
    )
    return Family(template, PLAIN_JINJA.from_string(reply))
