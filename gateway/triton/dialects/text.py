"""Reading the responses of models that answer in `text_output`."""

from os.path import commonprefix
from typing import Any

from gateway.request import FinishReason
from gateway.triton.chunks import TextChunk
from gateway.triton.responses import MalformedResponse, Response
from gateway.triton.tensors import Signature

REPLACEMENT = "\ufffd"
REASONS: dict[bytes | None, FinishReason | None] = {
    None: None,
    b"None": None,
    # The finish reason "stop" means EOS or a stop string. The gateway detects stop strings itself.
    b"stop": "eos_token",
    b"length": "length",
}
REPORTS = ["finish_reason", "num_input_tokens", "num_output_tokens"]


def report_tensors(signature: Signature) -> tuple[dict[str, Any], list[str]]:
    """The inputs that ask for a finish reason and token counts, and the outputs to request."""
    offered = [n for n in REPORTS if n in signature.outputs and f"return_{n}" in signature.inputs]
    return {f"return_{name}": True for name in offered}, ["text_output", *offered]


def finish_reason(response: Response) -> FinishReason | None:
    reason = response.text("finish_reason")
    if reason not in REASONS:
        raise MalformedResponse(f"the finish reason {reason!r:.40} is neither stop nor length")
    return REASONS[reason]


class TextReader:
    """Turns one generation's responses into chunks of new text."""

    def __init__(self, *, cumulative: bool = False) -> None:
        """`cumulative` is for a backend whose every response repeats all the text so far."""
        self._cumulative = cumulative
        self._so_far = self._returned = b""

    def __call__(self, response: Response) -> TextChunk:
        text, reason = response.text("text_output"), finish_reason(response)
        if text is None and response.outputs:
            raise MalformedResponse("text_output is missing")
        if self._cumulative:
            text = self._new_part(text, response.final)
        counts = response.count("num_output_tokens"), response.count("num_input_tokens")
        return TextChunk(text or b"", response.final, reason, *counts)

    def _new_part(self, text: bytes | None, final: bool) -> bytes:
        stable = self._so_far = self._so_far if text is None else text
        # An unfinished character appears as U+FFFD, and is replaced once its other bytes come.
        if not final and stable.endswith(REPLACEMENT.encode()):
            decoded = stable.decode(errors="surrogateescape")
            stable = decoded.rstrip(REPLACEMENT).encode(errors="surrogateescape")
        if self._returned.startswith(stable):
            return b""
        known, self._returned = self._returned, stable
        if stable.startswith(known):
            return stable[len(known) :]
        # The backend changed text that was already returned, for example by removing a space before
        # a comma. Sent text cannot be taken back, so continue from the first difference.
        old, new = known.decode(errors="replace"), stable.decode(errors="replace")
        return new[len(commonprefix([old, new])) :].encode()  # noqa: RUF071
