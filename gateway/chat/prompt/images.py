"""Images in a conversation.

An image travels inside its message's text as a *mark*: its URL between two sentinel characters. So
it keeps its place when messages are merged or reordered, and only the template must know of it.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from gateway import request_context
from gateway.chat.prompt.image_files import ImageFile
from gateway.chat.request import Message
from gateway.errors import InvalidRequest

# An image in a message's text starts with REQUIRED, or OPTIONAL in a tool result, and ends with
# END. These sentinels are lone surrogates, which a request's JSON cannot contain.
REQUIRED, OPTIONAL, END = "\udffc", "\udffd", "\udffe"
MARK = re.compile(f"([{REQUIRED}{OPTIONAL}][^{END}]*){END}")
# What the model reads in place of a tool result's image or file that it cannot be shown. A refusal
# would end an agent's conversation for good, since the result stays in its history.
NOT_TEXT = "[Content that is not text was left out: this model reads only text.]"
LEFT_OUT = "[An image was left out: this model takes no more images, or none of its kind.]"


def mark(url: str, *, in_tool_result: bool = False) -> str:
    """The text that stands for an image in `Message.content`."""
    return f"{OPTIONAL if in_tool_result else REQUIRED}{url}{END}"


def keep_usable(messages: Sequence[Message], limit: int) -> Sequence[Message]:
    """The messages, with each image validated and its data URL replaced by bare base64.

    An image in a tool result becomes a text note if it is invalid or over `limit`, oldest first.
    """
    if not any(END in message.content for message in messages):
        return messages
    required = sum(message.content.count(REQUIRED) for message in messages)
    if required > limit:
        raise InvalidRequest(
            f"The conversation has {required} images, and this model takes {limit} (--max-images)."
            if limit
            else "This model takes only text. For images, it needs vLLM and --max-images."
        )
    room = limit - required

    def checked(marked: str) -> str:
        nonlocal room
        request_context.checkpoint()
        if marked[0] == REQUIRED:
            return mark(ImageFile(marked[1:]).for_backend())
        if room > 0:
            with suppress(InvalidRequest):
                file = ImageFile(marked[1:])
                # Count the image before decoding it, so that --max-images bounds damaged ones too.
                room -= 1
                return mark(file.for_backend())
        return LEFT_OUT if limit else NOT_TEXT

    def with_checked_images(message: Message) -> Message:
        pieces = MARK.split(message.content)
        # The split alternates text and images. Check the images from newest to oldest, so that the
        # oldest are the ones left out when there are too many.
        pieces[-2::-2] = map(checked, pieces[-2::-2])
        return replace(message, content="".join(pieces))

    return [with_checked_images(message) for message in reversed(messages)][::-1]


def found_in(text: str) -> list[str]:
    return [marked[1:] for marked in MARK.findall(text)] if END in text else []


def as_parts(text: str) -> list[dict[str, Any]]:
    """A message's content as the list of parts that the template of a vision model takes."""
    pieces, parts = MARK.split(text), []
    for position, piece in enumerate(pieces):
        if position % 2:
            parts.append({"type": "image"})
            continue
        # Drop the line breaks that joined text parts to an image: the template does the spacing.
        piece = piece.removeprefix("\n") if position else piece
        piece = piece.removesuffix("\n") if position < len(pieces) - 1 else piece
        if piece or len(pieces) == 1:
            parts.append({"type": "text", "text": piece})
    return parts
