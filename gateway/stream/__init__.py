"""Stops, limits and finish reasons for one stream, with no I/O: token ids in, text out."""

from gateway.request import Rules
from gateway.stream.events import Finish, Next, Step, StopOverrun, Token
from gateway.stream.stream import Stream
from gateway.tokenizer import Tokenizer

__all__ = ["Finish", "Next", "Rules", "Step", "StopOverrun", "Stream", "Token", "Tokenizer"]
