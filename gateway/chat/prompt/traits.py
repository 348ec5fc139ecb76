"""`Traits`: the form in which one chat template takes a conversation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from gateway.chat.reply.parts import ToolCall
from gateway.request import ReasoningTags

# Where the text goes that the assistant wrote beside a call: in the same message, in a message
# before it, in its thought, in the call's result, or in the reply that ends the tool loop.
Placement = Literal["beside", "before", "thought", "result", "after"]


@dataclass(frozen=True, kw_only=True)
class Traits:
    """How to write each thing so that a chat template shows it. The defaults are OpenAI's form."""

    content: Literal["string", "parts"] = "string"
    # System messages at the start stay as they are, are merged into one, or become the user's.
    system: Literal["separate", "merged", "user"] = "separate"
    has_developer_role: bool = True
    # A later system message stays one, or becomes the user's. With "result", it is added to any
    # tool result before it instead, because a user's message would end the loop's thinking.
    late_system: Literal["system", "user", "result"] = "system"

    needs_user: Literal["never", "somewhere", "first"] = "never"
    takes_users_in_a_row: bool = True
    takes_user_after_result: bool = True
    takes_empty_reply: bool = True
    opens_turn_after_reply: bool = True
    takes_history: bool = True  # If not, the whole conversation is written into one message.

    # Past calls are given as `tool_calls`, or are written into the content: by `write_calls` if the
    # model's own format is known, and else in Hermes's tags.
    calls: Literal["field", "text"] = "field"
    write_calls: Callable[[Sequence[ToolCall]], str] | None = None
    # "strings" is an object whose values are all text.
    arguments: Literal["object", "json", "strings"] = "object"
    # Mistral's templates take only ids of nine characters. Kimi's write an id in place of the name.
    call_ids: Literal["given", "short", "named"] = "given"
    content_without_text: Literal[""] | None = ""  # The content of a message that only has calls.
    takes_parallel_calls: bool = True
    results: Literal["tool", "named_tool", "user"] = "tool"

    # The current turn's thinking is a field of its message or a part of the content, or is written
    # into the content, with or without `reasoning_tags`.
    thoughts: Literal["field", "part", "tags", "text"] = "field"
    reasoning_tags: ReasoningTags | None = None
    current_preamble: Placement = "beside"
    earlier_preamble: Placement = "beside"

    def without(self, lost: str | None) -> "Traits":
        """The traits for a conversation of which the template has dropped this kind of thing."""
        if lost == "system message":
            return replace(self, system="user", late_system="result")
        if lost == "tool call":
            return replace(self, arguments="strings")
        return replace(self, thoughts="text") if lost == "thought" else self

    def plain(self) -> "Traits":
        """The form that nearly all templates take: text, from the user and assistant by turns."""
        return Traits(
            content=self.content,
            system="user",
            late_system="result",
            needs_user="first",
            takes_users_in_a_row=False,
            takes_empty_reply=False,
            opens_turn_after_reply=False,
            calls="text",
            write_calls=self.write_calls,
            arguments="strings",
            results="user",
            thoughts="text",
            reasoning_tags=self.reasoning_tags,
        )
