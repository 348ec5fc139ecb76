"""gpt-oss writes its reasoning, its answer and each tool call as a message on a channel.

`gateway.stream.channels` takes the messages apart, and passes a call on in the form that the chat
template gives it: ` to=functions.NAME<|channel|>commentary json<|message|>{…}`.
"""

from gateway.chat.syntax.json_calls import read_json_arguments
from gateway.chat.syntax.reader import Reader, Reading
from gateway.chat.tool_format import CallBuilder, ToolFormat
from gateway.request import ReasoningTags

CHANNEL, MESSAGE = "<|channel|>", "<|message|>"
REASONING_TAGS = ReasoningTags(
    f"{CHANNEL}analysis{MESSAGE}",
    "<|end|>",
    after_close="<|start|>assistant",
    answer_header=f"{CHANNEL}final{MESSAGE}",
)


def read_call(reader: Reader, call: CallBuilder) -> Reading[None]:
    name = yield from reader.name()
    yield from reader.expect(CHANNEL)
    yield from reader.until((MESSAGE,), lambda _: None)
    yield from reader.expect(MESSAGE)
    call.start(name)
    yield from read_json_arguments(reader, call.write)


TOOL_FORMAT = ToolFormat(
    read_call,
    openers=("to=functions.",),
    inner_delimiters=(CHANNEL, MESSAGE),
    required_tags=REASONING_TAGS,
)
