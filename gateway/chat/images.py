"""Images in a conversation.

An image travels inside its message's text, as a mark that holds its URL. It so keeps its place
however messages are merged and reordered, and only the chat template has to know of it.
"""

import base64
import binascii
import io
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from PIL import Image

from gateway.chat.request import Message
from gateway.errors import InvalidRequest

# A mark starts with one of these and ends with END. They are lone surrogates, which a request's
# JSON cannot contain.
REQUIRED, OPTIONAL, END = "\udffc", "\udffd", "\udffe"
MARK = re.compile(f"([{REQUIRED}{OPTIONAL}][^{END}]*){END}")
# What the model reads in place of a tool result's image or file that it cannot be shown. A refusal
# would end an agent's conversation for good, since the result stays in its history.
NOT_TEXT = "[Content that is not text was left out: this model reads only text.]"
LEFT_OUT = "[An image was left out: this model takes no more images, or none of its kind.]"
FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MAX_PIXELS = 25_000_000  # A small file can hold a huge image, and the backend would decode it all.

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is lower.


def mark(url: str, *, in_tool_result: bool = False) -> str:
    """The text that stands for an image in `Message.content`."""
    return f"{OPTIONAL if in_tool_result else REQUIRED}{url}{END}"


def keep_usable(messages: Sequence[Message], limit: int) -> Sequence[Message]:
    """The messages, with each image checked and its mark holding bare base64.

    Tool results' images that are unusable or over the limit, the oldest first, become a note.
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
        if marked[0] == REQUIRED:
            return mark(_base64_of(marked[1:]))
        if room > 0:
            with suppress(InvalidRequest):
                usable = mark(_base64_of(marked[1:]))
                room -= 1
                return usable
        return LEFT_OUT if limit else NOT_TEXT

    def with_checked_images(message: Message) -> Message:
        pieces = MARK.split(message.content)  # Every second piece is a mark's content.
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
        # Parts were joined by line breaks. Beside an image, the template chooses the spacing.
        piece = piece.removeprefix("\n") if position else piece
        piece = piece.removesuffix("\n") if position < len(pieces) - 1 else piece
        if piece or len(pieces) == 1:
            parts.append({"type": "text", "text": piece})
    return parts


def _base64_of(url: str) -> str:
    """Check an inline image without decoding it, and return it as the backend takes it."""
    header, _, payload = url.partition(",")
    if not (header[:5].lower() == "data:" and header.endswith(";base64")):
        raise InvalidRequest(
            "The gateway fetches no URL. Send each image inline, as data:image/png;base64,… or "
            "as a base64 source."
        )
    try:
        data = base64.b64decode("".join(payload.split()) + "==")
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        width, height = image.size
        image.verify()
    except Image.DecompressionBombError:
        width = height = MAX_PIXELS
    except (binascii.Error, OSError, SyntaxError, ValueError) as error:
        raise InvalidRequest(
            "An image is not a whole PNG, JPEG, WebP or GIF file in base64."
        ) from error
    if width * height > MAX_PIXELS:
        raise InvalidRequest(f"An image has over {MAX_PIXELS:,} pixels. Scale it down.")
    return base64.b64encode(data).decode()
