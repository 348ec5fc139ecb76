"""The generation of a chat reply, which every chat API uses."""

from gateway.chat.prepared import PreparedChat
from gateway.generation.chat.plain import ChatGeneration
from gateway.generation.stages import StagedGeneration
from gateway.model.model import Model
from gateway.request import Request

__all__ = ["ChatGeneration", "chat_generation"]


def chat_generation(model: Model, request: Request, chat: PreparedChat) -> ChatGeneration:
    """The generation of one choice. `request` is what `request_for_chat` made of `chat`."""
    return (StagedGeneration if chat.is_staged else ChatGeneration)(model, request, chat)
