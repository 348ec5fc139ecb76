"""DeepSeek 3.2 and later write tool calls in `DSML` tags, and ship no chat template.

`<｜DSML｜invoke name="NAME"><｜DSML｜parameter name="KEY" string="true">VALUE</｜DSML｜parameter>…`

Each version names the section around the calls differently, and models mix the names up. 4.1 puts
a space after the mark.
"""

from gateway.chat.reply.syntax.named_calls import NAME, NamedCall
from gateway.chat.reply.syntax.tagged_arguments import TaggedArguments
from gateway.chat.reply.tool_format import ToolFormat

KINDS = ("", "tool_", "tool", "function_", "function")
SECTIONS = ("tools", *(f"{kind}call{plural}" for kind in KINDS for plural in ("", "s")))


def _spellings(start: str, *ends: str) -> tuple[str, ...]:
    return tuple(f"{start}｜DSML｜{space}{end}" for end in ends for space in ("", " "))


ARGUMENTS = TaggedArguments(
    key_starts=_spellings("<", 'parameter name="'),
    key_ends={'" string="true">': True, '" string="false">': False, '">': None},
    value_ends=_spellings("</", "parameter>"),
)
TOOL_FORMAT = ToolFormat(
    NamedCall((NAME, '">'), ARGUMENTS),
    openers=_spellings("<", 'invoke name="', *(f"{name}>" for name in SECTIONS)),
    closers=_spellings("</", "invoke>", *(f"{name}>" for name in SECTIONS)),
)
