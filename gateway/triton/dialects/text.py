"""Reading the responses of models that answer in `text_output`."""

from os.path import commonprefix
from typing import Any

from gateway.request import FinishReason
from gateway.triton.dialects.base import TextChunk
from gateway.triton.responses import MalformedResponse, Response
from gateway.triton.tensors import Signature

REPLACEMENT = "\ufffd".encode()
REASONS: dict[bytes | None, FinishReason | None] = {
    None: None,
    b"None": None,
    b"stop": "eos_token",  # A stop string is in the text, where the gateway has seen it.
    b"length": "length",
}
REPORTS = ["finish_reason", "num_input_tokens", "num_output_tokens"]


def reports(signature: Signature) -> tuple[dict[str, Any], list[str]]:
    """The inputs that ask for a finish reason and counts where there are any, and all outputs."""
    offered = [n for n in REPORTS if n in signature.outputs and f"return_{n}" in signature.inputs]
    return {f"return_{name}": True for name in offered}, ["text_output", *offered]


class TextReader:
    def __init__(self, *, cumulative: bool = False, echo: str = "") -> None:
        """`echo` is a prompt that the first response may start with."""
        self._cumulative, self._echo = cumulative, echo.encode()
        self._so_far = self._passed_on = b""

    def __call__(self, response: Response) -> TextChunk:
        text, reason = response.text("text_output"), response.text("finish_reason")
        if text is None and response.outputs:
            raise MalformedResponse("text_output is missing")
        if reason not in REASONS:
            raise MalformedResponse(f"the generation ended as {reason!r:.40}")
        if self._cumulative:
            text = self._new_part(text, response.final)
        text, self._echo = (text or b"").removeprefix(self._echo), b""
        counts = response.count("num_output_tokens"), response.count("num_input_tokens")
        return TextChunk(text, response.final, REASONS[reason], *counts)

    def _new_part(self, text: bytes | None, final: bool) -> bytes:
        stable = self._so_far = self._so_far if text is None else text
        # Half a character shows as U+FFFD, and is rewritten when the rest comes.
        while not final and stable.endswith(REPLACEMENT):
            stable = stable.removesuffix(REPLACEMENT)
        if self._passed_on.startswith(stable):
            return b""
        known, self._passed_on = self._passed_on, stable
        if stable.startswith(known):
            return stable[len(known) :]
        # Rewritten further back, as when a space before a comma is tidied. It is too late for that.
        old, new = known.decode(errors="replace"), stable.decode(errors="replace")
        return new[len(commonprefix([old, new])) :].encode()  # noqa: RUF071
