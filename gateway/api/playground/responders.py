"""The event streams for the playground web page, with what it needs to draw each token."""

from typing import Any

from gateway.api.common.encoding import event
from gateway.api.common.responder import Responder
from gateway.api.openai.chat_params import ChatParams
from gateway.api.tgi.params import read_params
from gateway.chat.reply.parts import CallArguments, CallStart, Part, Reasoning, Text, ToolCall
from gateway.generation.update import Update
from gateway.model.registry import ModelRegistry
from gateway.stream import Finish


class PlaygroundResponder(Responder):
    """Answers a `/generate` body for the playground: an event per token, and one for the ending."""

    stream = True
    _is_chat = False

    def __init__(self, models: ModelRegistry, body: dict[str, Any]) -> None:
        params = read_params(body)
        model = models.named(params.model, params.lora_name)
        self._request = params.to_request(model, streamed=True)
        self.generations = [params.generation_for(model, self._request)]

    def events(self, position: int, update: Update) -> bytes:
        """A token's event. `released` is the text that became safe to send, before tool parsing."""
        if (token := update.token) is None:
            return b""
        tokenizer = self.generations[0].model.tokenizer
        drawn = {
            "id": token.id,
            "piece": list(tokenizer.piece(token.id)),
            "released": token.reasoning + token.text,
            "is_silent": token.special or token.id in tokenizer.end_ids,
        }
        parts = update.parts if self._is_chat else [Text(token.text)]
        return event({"token": drawn, "parts": list(map(_part, parts))})

    def closing_events(self, finishes: list[Finish]) -> bytes:
        [finish], sampling = finishes, self._request.sampling
        details = {
            "finish_reason": finish.reason,
            "matched_stop": finish.matched_stop,
            "generated_tokens": finish.generated_tokens,
            # The seed is sent as a string, because JavaScript would round a 64-bit number.
            "seed": str(sampling.seed) if sampling else None,
        }
        return event({"details": details})


class SeededChatParams(ChatParams):
    """A chat request whose reply reports its sampling seed, so that the playground can show it."""

    reports_seed = True


class PlaygroundChatResponder(PlaygroundResponder):
    """Answers a `/v1/chat/completions` body for the playground, with an event per token."""

    _is_chat = True

    def __init__(self, models: ModelRegistry, body: dict[str, Any]) -> None:
        model, params = SeededChatParams.read(models, body | {"stream": True})
        chat = model.chat.prepare(params.to_chat_request())
        self._request = params.request_for(model, chat)
        self.generations = [params.generation_for(model, self._request, chat=chat)]


def _part(part: Part) -> dict[str, Any]:
    match part:
        case Text(text):
            return {"content": text}
        case Reasoning(text):
            return {"reasoning": text}
        case ToolCall(name, arguments, call_id):
            return {"call": {"id": call_id, "name": name}, "arguments": arguments}
        case CallStart(name, call_id):
            return {"call": {"id": call_id, "name": name}}
        case CallArguments(text):
            return {"arguments": text}
    return {"is_broken": True}
