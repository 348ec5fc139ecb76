"""A family that no code knows is learnt from its own files."""

import json
import re
import shutil
from random import Random

import pytest
import tokenizers

from gateway.chat.reply.parser import ReplyParser
from gateway.chat.reply.parts import Reasoning, Text, ToolCall
from gateway.chat.request import ChatRequest, Message
from gateway.config.settings import Settings
from gateway.model.chat_format import load_chat_format
from gateway.stream import Rules, Stream, Tokenizer
from tests.chat.made_up import NESTED, RAW, each_argument, family, syntaxes
from tests.chat.test_tool_parser import function_calls_to_read
from tests.support.properties import FACTOR, SEED
from tests.support.tokenizers import folder, tokenizer

SYNTAXES = list(syntaxes(Random(), lambda: ("", "")))
POINT = {"type": "object", "properties": {"x": {"type": "number"}, "tag": {"type": "string"}}}
FIELDS = {"note": {"type": "string"}, "n": {"type": "integer"}, "on": {"type": "boolean"}}
SCHEMA = {"properties": FIELDS | {"path": {"type": "array", "items": POINT}}}
TOOLS = [{"function": {"name": name, "parameters": SCHEMA}} for name in ("sail", "moor.now")]
BITS = ["a", " ", "\n", '"', "'", "\\", "é🦜", "{", "]", ")", ",", "<b>", "007", "null"]
ASK = Message(role="user", content="Hi")


def loaded(tmp_path, template, vocabulary=None):
    (tmp_path / "chat.jinja").write_text(template)
    settings = Settings(tokenizer="unused", chat_template=tmp_path / "chat.jinja")
    return load_chat_format(settings, vocabulary or tokenizer())


def with_files(tmp_path, special=(), **config):
    """A real tokenizer that has these further special tokens and entries in its config."""
    shutil.copytree(folder("smollm2"), tmp_path / "m", ignore=shutil.ignore_patterns("model*"))
    vocabulary = tokenizers.Tokenizer.from_file(str(tmp_path / "m/tokenizer.json"))
    vocabulary.add_special_tokens(list(special))
    vocabulary.save(str(tmp_path / "m/tokenizer.json"))
    file = tmp_path / "m/tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return Tokenizer.load(str(tmp_path / "m"))


def read(chat_format, ids, vocabulary=None, tools=TOOLS):
    """As (reasoning, text, calls)."""
    chat = chat_format.prepare(ChatRequest(messages=[ASK], tools=tools))
    stream = Stream(vocabulary or tokenizer(), [5], chat.extend_rules(Rules(max_new_tokens=9999)))
    parser, step = ReplyParser(chat.tool_use or chat.framed_answer), stream.feed(ids, whole=True)
    parts = [part for token in step.tokens for part in parser.feed(token)]
    parts += parser.flush(step.ending)
    texts = ("".join(p.text for p in parts if isinstance(p, kind)) for kind in (Reasoning, Text))
    return *texts, [(p.name, json.loads(p.arguments)) for p in parts if isinstance(p, ToolCall)]


def drawn_calls(random):
    def text():
        return "(" + "".join(random.choices(BITS, k=random.randrange(5))) + ")"

    def arguments():
        path = [{"x": random.random(), "tag": text()} for _ in range(random.randrange(3))]
        values = {"note": text(), "n": random.randrange(-5, 10**20), "on": False, "path": path}
        return dict(random.sample(list(values.items()), random.randrange(5)))

    names = random.choices(["sail", "moor.now", "unlisted"], [4, 4, 1], k=random.randrange(4))
    return [(name, {} if name == "unlisted" else arguments()) for name in names]


def drawn_split(random, text):
    cuts = sorted({0, len(text), *random.choices(range(len(text) + 1), k=len(text) // 3)})
    return [
        i
        for n, start in enumerate(cuts[:-1])
        for i in tokenizer().encode(text[start : cuts[n + 1]])
    ]


@pytest.mark.slow
@pytest.mark.property
@pytest.mark.parametrize("syntax", SYNTAXES)
@pytest.mark.parametrize("number", range(4 * FACTOR))
def test_a_made_up_family_is_learnt_and_read_in_any_split_and_in_linear_time(
    tmp_path, syntax, number
):
    random = Random(f"{SEED} {syntax} {number}")
    made_up = family(random, syntax)
    chat = loaded(tmp_path, made_up.template)
    assert (chat.tool_parser, chat.reasoning_parser) == ("learnt", "learnt"), made_up.template
    for _ in range(10):
        reply = random.choice(["", "Hm, <so>."]), random.choice(["", "See."]), drawn_calls(random)
        text = made_up.writes(*reply)
        for ids in (tokenizer().encode(text), drawn_split(random, text)):
            assert read(chat, ids) == reply, text
    call = made_up.writes("", "", [("f", {"note": "END"})])
    for text_of in (lambda n: call * n, lambda n: call.partition("END")[0] * n):
        small, large = (function_calls_to_read(chat.tool_format, text_of(n)) for n in (30, 300))
        assert large < 13 * small


@pytest.mark.slow
@pytest.mark.parametrize("syntax", ["JSON", "typed tags"])
@pytest.mark.parametrize("seed", range(3))
def test_a_made_up_familys_tags_may_be_special_tokens(tmp_path, syntax, seed):
    made_up = family(Random(f"{syntax} {seed}"), syntax)
    special = sorted(set(re.findall(r"<[^<> {]*\|[^<> {]*>|</?ns:[\w:]+>", made_up.template)))
    vocabulary = with_files(tmp_path, special)
    chat = loaded(tmp_path, made_up.template, vocabulary)
    reply = ("Hm", "See.", [("sail", {"note": "x"})])
    assert read(chat, vocabulary.encode(made_up.writes(*reply)), vocabulary) == reply
    answer = vocabulary.encode(made_up.writes("Hm", "See.", []))
    assert read(chat, answer, vocabulary, tools=()) == ("Hm", "See.", [])


def chat_ml(call="", prompt=""):
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}"
        "<|im_start|>{{ m.role }} {{ m.content }}"
        "{% for c in m.tool_calls %}" + call + "{% endfor %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant " + prompt + "{% endif %}"
    )


@pytest.mark.parametrize(
    "call",
    [
        "<run>{{ c.function.name }} {{ c.function.arguments.values() | join(' ') }}</run>",
        "<run>{{ c.function.name }}{{ c.function.arguments | tojson | replace('<', '&') }}</run>",
    ],
)
def test_a_format_that_cannot_be_read_back_is_not_used(tmp_path, call):
    assert loaded(tmp_path, chat_ml(call)).tool_format is None


def tagged(argument, call='<do name="{{ c.function.name }}">ARGUMENTS</do>'):
    return call.replace("ARGUMENTS", each_argument(argument))


def written(text):
    return tokenizer().encode(text)


@pytest.mark.parametrize("mark", ["]<]ns[>[", "<|ns|>", "@@"])
@pytest.mark.parametrize("is_special", [False, True])
def test_a_token_may_come_before_every_tag(tmp_path, mark, is_special):
    vocabulary = with_files(tmp_path, [mark]) if is_special else tokenizer()
    call = NESTED + tagged("<{{ k }}>{{ nested(v) }}</{{ k }}>")
    chat = loaded(tmp_path, chat_ml(call.replace("<", f"{mark}<")), vocabulary)
    text = '<do name="sail"><note>a%b></note><path><li><x>1</x></li></path></do>' * 2
    ids = vocabulary.encode(text.replace("<", f"{mark}<").replace("%", "<"))
    call = ("sail", {"note": "a<b>", "path": [{"x": 1}]})
    assert read(chat, ids, vocabulary) == ("", "", [call, call])


def test_a_named_format_is_passed_over_if_it_would_drop_a_values_line_breaks(tmp_path):
    call = "<function={{ c.function.name }}>ARGUMENTS</function>"
    chat = loaded(tmp_path, chat_ml(tagged("<parameter={{ k }}>" + RAW + "</parameter>", call)))
    ids = written("<function=sail><parameter=note>\na\n</parameter></function>")
    assert read(chat, ids) == ("", "", [("sail", {"note": "\na\n"})])


def test_an_opener_that_only_the_prompt_asks_for_is_read(tmp_path):
    asks = 'Write calls as deeds[{"name": NAME, "arguments": {}}]. '
    chat = loaded(tmp_path, asks + chat_ml("{{ c.function | tojson }}"))
    call = '{"name": "sail", "arguments": {}}'
    for text in (call, f"deeds[{call}]"):
        assert read(chat, written(text)) == ("", "", [("sail", {})])


def test_tags_that_only_the_prompt_asks_for_around_an_answer_are_dropped(tmp_path):
    chat = loaded(tmp_path, "Muse in <think></think> and reply in <say></say>. " + chat_ml())
    assert read(chat, written("<think>Hm</think><say>So.</say>"), tools=()) == ("Hm", "So.", [])


NAMED_TAGS = tagged("<{{ k }}>" + RAW + "</{{ k }}>")
KEYED_TAGS = tagged("<p={{ k }}>" + RAW + "</p>")
SPLIT_TAGS = tagged("<k>{{ k }}</k><v>" + RAW + "</v>")
JSON_CALL = "<go>{{ c.function | tojson }}</go>"


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (NAMED_TAGS, '<do name="sail"><note>a<n>2</n></do>'),
        (NAMED_TAGS, '<do name="sail"><note>a<n>2</do>'),
        (KEYED_TAGS, '<do name="sail"><p=note>a</q></do>'),
        (KEYED_TAGS, '<do name="sail"><p=note>a</q><p=n>2</p></do>'),
        (KEYED_TAGS, '<do name="sail"><p=note>a</p> and <p=n>2</p></do>'),
        (KEYED_TAGS, '<do name="sail"><p=note>a</p> oops</do>'),
        (KEYED_TAGS, '<do name="sail"><p=note>a</do> Done. <p=n>2</p>'),
        (SPLIT_TAGS, '<do name="sail"><k>note</k><v>a</v>n</k><v>2</v></do>'),
        (JSON_CALL, '<go>{"name": "sail", "arguments": {"n": 2}, "note": "a"}</go>'),
    ],
)
def test_a_slip_that_would_give_a_wrong_argument_gives_no_call(tmp_path, call, text):
    assert read(loaded(tmp_path, chat_ml(call)), written(text)) == ("", text, [])


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (NAMED_TAGS, '<do name="sail"><n>2</n><note>a</do>'),
        (KEYED_TAGS, '<do name="sail"><p=note>a<p=n>2</do>'),
        (JSON_CALL, '<go>{"name": "sail", "arguments": {"note": "a", "n": 2}}}</go>'),
        (JSON_CALL, '<go>{"name": "sail", "why": "", "arguments": {"note": "a", "n": 2}}</go>'),
        (JSON_CALL, """<go>{"name": "sail", "arguments": {'note': 'a', 'n': 2}}</go>"""),
        (JSON_CALL, "<go>{'name': 'sail', 'arguments': {'note': 'a', 'n': 2}}</go>"),
    ],
)
def test_a_slip_with_one_sensible_reading_is_read_so(tmp_path, call, text):
    calls = [("sail", {"note": "a", "n": 2})]
    assert read(loaded(tmp_path, chat_ml(call)), written(text)) == ("", "", calls)


def test_tags_are_learnt_from_a_template_that_only_opens_and_strips_them(tmp_path):
    strips = chat_ml(prompt="<mull>").replace("m.content", "m.content.split('</mull>')[-1]")
    assert read(loaded(tmp_path, strips), tokenizer().encode("Hm</mull>So"), tools=()) == (
        "Hm",
        "So",
        [],
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("calls", "text"),
    [
        (
            {
                "open": "<go>",
                "close": "</go>",
                "transform_each": True,
                "transform": {"function": {"name": "{tool}", "arguments": "{with}"}},
            },
            '<go>[{"tool": "sail", "with": {"note": "x", "n": 2}}]</go>',
        ),
        (
            {
                "open_pattern": r"<go>\s*<fn=(?P<name>\w+)>",
                "close": "</go>",
                "repeats": True,
                "content": "xml-inline",
                "content_args": {"tag_pattern": r"<p=(?P<key>\w+)>\s*(?P<value>.*?)\s*</p>"},
            },
            "<go>\n<fn=sail>\n<p=note>\nx\n</p>\n<p=n>2</p>\n</go>",
        ),
        (
            {
                "open_pattern": r"<go>use:(?P<name>\w+)",
                "close": ["</go>", "<end>"],
                "repeats": True,
                "content_args": {"unquoted_keys": True, "string_delims": [["<q>", "<q>"]]},
                "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
            },
            "<go>use:sail{note:<q>x<q>,n:2}</go>",
        ),
        (
            {"open": "<go>", "close": "</go>", "content": "python-call-list"},
            "<go>[sail(note='x', n=2)]</go>",
        ),
    ],
)
def test_a_models_response_template_gives_what_its_chat_template_does_not(tmp_path, calls, text):
    fields = {
        "thinking": {"open_pattern": r"(?:^|<mull>\s*)", "close": "</mull>"},
        "content": {"open": "<say>\n", "close_pattern": r"\n?</say>"},
        "tool_calls": calls,
    }
    vocabulary = with_files(tmp_path, ["<go>"], response_template={"fields": fields})
    chat = loaded(tmp_path, chat_ml(), vocabulary)
    ids = vocabulary.encode(f"<mull>Hm</mull>\n<say>\nA </say> tag.</say>\n{text}")
    assert read(chat, ids, vocabulary) == ("Hm", "A </say> tag.", [("sail", {"note": "x", "n": 2})])
    past = Message(role="assistant", tool_calls=[ToolCall("sail", '{"note": "<go>"}')])
    prompt = chat.prompt(ChatRequest(messages=[ASK, past]))
    assert (prompt.count("<go>"), prompt.count("go>")) == (1, 2 + prompt.count("</go>"))


@pytest.mark.parametrize(
    "spec", ["text", {"fields": {"tool_calls": {"open_pattern": "(", "transform": {}}}}]
)
def test_a_response_template_that_is_not_understood_is_passed_over(tmp_path, spec):
    hermes = chat_ml("<tool_call>{{ c.function | tojson }}</tool_call>")
    assert (
        loaded(tmp_path, hermes, with_files(tmp_path, response_template=spec)).tool_parser
        == "hermes"
    )
