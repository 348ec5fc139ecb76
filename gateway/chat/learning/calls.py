"""Learning a `ToolFormat` from the text that a model would write for made-up calls.

Nearly every family writes a call as one JSON object, or as a name followed by an object, by keyword
arguments, or by a tag for each argument. Each of those is tried on the text of a call whose name,
keys and values are known, so that all else in it is markup. The markup around two calls then tells
what opens and closes one call from what opens and closes them all.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from gateway.chat.learning.markup import TAG, common_prefix, common_suffix, pieces
from gateway.chat.reply.parts import ToolCall
from gateway.chat.reply.syntax.json_calls import JsonCall
from gateway.chat.reply.syntax.literals import JSON, PYTHON, Notation
from gateway.chat.reply.syntax.named_calls import (
    NAME,
    OTHER,
    Arguments,
    KeywordArguments,
    NamedCall,
    ObjectArguments,
)
from gateway.chat.reply.syntax.tagged_arguments import KEY, TaggedArguments
from gateway.chat.reply.tool_format import CallSyntax, ToolFormat
from gateway.chat.reply.tool_parser import SEPARATORS

# Gives a reply that has only these calls, or "" if there can be no such reply.
WriteCalls = Callable[[Sequence[ToolCall]], str]

# The parts of the made-up calls: the tool's name and the call's id, two keys, and two values.
TOOL, ID = "probetool", "probeid"
FIRST, SECOND = "keyone", "keytwo"
TEXT, NUMBER = "probetext", 7777
CALL = "\ue003"  # Stands for a whole call, between its opening and closing markup.
# A call's id, or its number in the reply, unless that is part of a tag such as `<|extra_0|>`.
VARYING = re.compile(rf"{TAG}|({ID}\d\d|(?<!\d)\d(?!\d))")
OTHER_VALUES = (NUMBER, 7777.5, True, None, [NUMBER], {SECOND: NUMBER})


def learn_formats(write: WriteCalls) -> Iterator[ToolFormat]:
    """The formats that these replies may have. Only reading them back can tell if one is right."""
    sample = write([ToolCall(TOOL, json.dumps({FIRST: TEXT}))])
    found = re.search(rf"{TEXT}\s*(\S+?<)/", sample)
    if found and "<" not in sample.replace(start := found[1], ""):
        # Every tag has the same token before it, as in `<|ns|><city>Oslo<|ns|></city>`. It would
        # hide where one tag ends and the next starts, so the format is learnt without it.
        for plain in _formats(lambda calls: write(calls).replace(start, "<")):
            yield _with_tag_start(plain, start)
    yield from _formats(write)


def _with_tag_start(value: Any, start: str) -> Any:
    """A format, or any part of one, with `start` in place of each `<` in its delimiters."""
    match value:
        case str():
            return value.replace("<", start)
        case tuple():
            return tuple(_with_tag_start(item, start) for item in value)
        case dict():
            return {_with_tag_start(key, start): item for key, item in value.items()}
        case ToolFormat() | NamedCall() | TaggedArguments():
            return replace(value, **{k: _with_tag_start(v, start) for k, v in vars(value).items()})
    return value


def _formats(write: WriteCalls) -> Iterator[ToolFormat]:
    def written(*calls: dict[str, Any]) -> str:
        return write(
            [ToolCall(TOOL, json.dumps(each), f"{ID}{n:02}") for n, each in enumerate(calls)]
        )

    def marked(*calls: dict[str, Any]) -> str:
        return VARYING.sub(lambda found: OTHER if found[1] else found[0], written(*calls))

    call = {FIRST: TEXT}
    one, json_call = _without_json_calls(written(call))
    if json_call:
        yield _framed(json_call, one, _without_json_calls(written(call, call))[0])
    if not (found := re.match(f"(.*?{TOOL}.*?){FIRST}", marked(call), re.DOTALL)):
        return
    for arguments, opening, ending in _notations(found[1], marked):
        start = re.search(f"{TOOL}|{OTHER}", found[1])
        head = found[1][start.start() if start else 0 :].removesuffix(opening)
        parts = re.split(f"({NAME}|{OTHER})", head.replace(TOOL, NAME, 1).replace(TOOL, OTHER))
        syntax = NamedCall(tuple(piece for part in parts for piece in pieces(part)), arguments)
        whole = re.compile(f"{re.escape(head)}.*?{TEXT}{ending}", re.DOTALL)
        yield _framed(syntax, whole.sub(CALL, marked(call)), whole.sub(CALL, marked(call, call)))


def _without_json_calls(text: str) -> tuple[str, JsonCall | None]:
    """A reply with `CALL` in place of each call that is a JSON object, and their syntax."""
    syntax, start = None, 0
    while (start := text.find("{", start) + 1) > 0:
        with suppress(ValueError):
            value, end = json.JSONDecoder().raw_decode(text, start - 1)
            if found := _json_syntax(value):
                syntax, text = found, text[: start - 1] + CALL + text[end:]
    return text, syntax


def _json_syntax(value: dict[str, Any]) -> JsonCall | None:
    names = [key for key, item in value.items() if item == TOOL]
    arguments = [key for key, item in value.items() if FIRST in str(item)]
    if not arguments:
        return None
    if names:
        return JsonCall(names[0], arguments[0], ("type", "id", *value))
    inner = value[arguments[0]]
    if not (isinstance(inner, dict) and TOOL in inner.values() and (found := _json_syntax(inner))):
        return None
    return replace(found, other_keys=(*found.other_keys, *value), envelope_key=arguments[0])


def _notations(lead: str, marked: Callable[..., str]) -> Iterator[tuple[Arguments, str, str]]:
    """The notations that the arguments may have, given all that comes before the first key.

    With each come the text from their start to that key, and a regex for all after the last value.
    """
    middle = marked({FIRST: TEXT}).partition(FIRST)[2].partition(TEXT)[0]
    if found := re.fullmatch(r"""(?:\\?["'])?\s*([:=])\s*\\?(\S+)""", middle):
        assign, quote = found.groups()
        raw = Notation(PYTHON.quotes, (quote,))
        notation, end = PYTHON if quote in PYTHON.quotes else raw, rf"\\?{re.escape(quote)}\s*"
        if opening := re.search(r"""("?)\{\s*\\?(["']?)$""", lead):
            is_json = opening[2] == quote == '"'
            ending = end + r"\}" + ('"' if "\\" in opening[0] else "")
            start = opening[0] if "\\" in opening[0] else opening[0].removeprefix('"')
            yield ObjectArguments(JSON if is_json else notation), start, ending
        if opening := re.search(r"\(\s*$", lead):
            yield KeywordArguments(notation, assign), opening[0], end + r"\)"
    with suppress(IndexError, ValueError):  # The text does not have the parts that tags would give.
        yield _tagged(lead, marked)


def _tagged(lead: str, marked: Callable[..., str]) -> tuple[TaggedArguments, str, str]:
    def after_key(value: Any) -> str:
        return marked({FIRST: value}).partition(FIRST)[2]

    # Numbers show the tags best, since a string may have quotes around it.
    middle, gap, tail = (
        marked({FIRST: NUMBER, SECOND: NUMBER}).partition(FIRST)[2].split(f"{NUMBER}")
    )
    gap, tail = gap.replace(FIRST, KEY).rpartition(SECOND)[0], tail.replace(SECOND, KEY)
    value_end = pieces(common_prefix(gap, tail))[0]
    padding, _, gap = gap.partition(value_end)
    key_start = common_suffix(lead, gap).lstrip()
    key_start = key_start[key_start.index(pieces(key_start)[-1]) :]
    # A value's end tag is all the markup from that value to the tag that opens the next key.
    value_end = (value_end + gap.removesuffix(key_start)).rstrip()

    for_text, _, after_text = after_key(TEXT).partition(TEXT)
    quotes_strings = for_text == f'{middle}"'
    key_end, *starts = pieces(middle)
    key_ends: dict[str, bool | None] = {middle if not starts else key_end: None}
    if for_text != middle and not quotes_strings:  # The tag gives the value's type.
        size = len(middle) - len(common_suffix(middle, for_text))
        closing = re.escape(middle[size:])
        tags = (
            re.match(f".*?{closing}", after_key(v).replace(OTHER, ""), re.DOTALL)
            for v in OTHER_VALUES
        )
        key_ends = {tag[0]: False for tag in tags if tag}
        key_ends |= {middle: False, for_text: True}
        starts = []
    # A line break that pads a value is no part of it, and a model may leave it out.
    key_ends |= {end.rstrip(): is_string for end, is_string in key_ends.items()}
    nested = re.escape(middle) + rf"\s*{re.escape(key_start)}(\w+)"
    item = re.match(nested, after_key([NUMBER]))
    arguments = TaggedArguments(
        (key_start,),
        key_ends,
        tuple(dict.fromkeys([value_end, padding + value_end])),
        middle[middle.index(starts[0]) :] if starts else "",
        quotes_strings,
        item[1] if item else None,
    )
    ending = after_text[
        : after_text.replace(FIRST, KEY * len(FIRST)).index(
            value_end.replace(KEY, KEY * len(FIRST))
        )
    ]
    return arguments, key_start, re.escape(ending + value_end.replace(KEY, FIRST))


def _framed(syntax: CallSyntax, one: str, two: str) -> ToolFormat:
    """A syntax with the markup around it, from replies that have `CALL` in place of each call."""
    lead, _, tail = one.partition(CALL)
    between, tail = two.split(CALL)[1:] if two.count(CALL) == 2 else ("", tail)
    call_end = common_prefix(between, tail)
    call_start = common_suffix(lead, between.removeprefix(call_end))
    separator = between.removeprefix(call_end).removesuffix(call_start).strip()
    # The parser itself reads the brackets of a list, and the usual separators.
    section_start, is_list = re.subn(r"\[\s*$", "", lead.removesuffix(call_start))
    section_end = (
        re.sub(r"^\s*\]", "", tail.removeprefix(call_end), count=1)
        if is_list
        else tail.removeprefix(call_end)
    )
    openers, closers = (
        pieces(section_start) + pieces(call_start),
        pieces(call_end) + pieces(section_end),
    )
    if separator and separator not in SEPARATORS:
        (closers if call_start.strip() else openers).append(separator)
    if isinstance(syntax, NamedCall):
        syntax, openers, closers = _with_punctuation(syntax, openers, closers)
    bare_start = None
    if not (section_start + call_start).strip(' \n{"'):
        is_json = isinstance(syntax, JsonCall) or "{" in call_start
        bare_start = "[" if is_list else "{" if is_json else ""
    return ToolFormat(
        syntax, tuple(dict.fromkeys(openers)), tuple(dict.fromkeys(closers)), bare_start
    )


def _with_punctuation(
    syntax: NamedCall, openers: list[str], closers: list[str]
) -> tuple[NamedCall, list[str], list[str]]:
    """Move into the syntax the markup next to a call that could not open or close one by itself."""
    if openers and (found := re.fullmatch(r'(.*?)\[?\s*\{\s*"', openers[-1])):  # The name is a key.
        syntax = replace(syntax, head=("{", '"', *syntax.head), tail="}")
        closers = [re.sub(r"^\}\s*\]?", "", closer) for closer in closers[:1]] + closers[1:]
        openers = [*openers[:-1], found[1]]
    elif openers and (found := re.fullmatch(rf"(.*(?:{TAG}))(\w+[:.])", openers[-1])):
        syntax, openers = replace(syntax, prefix=found[2]), [*openers[:-1], found[1]]
    return syntax, list(filter(None, openers)), list(filter(None, closers))
