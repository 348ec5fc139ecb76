"""The playground's streams, which have what the page needs to draw each token."""

from typing import Any

from gateway.api.common.encoding import event
from gateway.api.common.responder import Responder, Result
from gateway.api.openai.chat_params import ChatParams
from gateway.api.tgi.params import read_params
from gateway.chat.reply.parts import CallArguments, CallStart, Part, Reasoning, Text, ToolCall
from gateway.generation.chat import chat_generation
from gateway.generation.generation import Generation
from gateway.generation.leg import Ending
from gateway.model.registry import ModelRegistry
from gateway.stream import Finish, Token


class PlaygroundResponder(Responder):
    """Streams a `/generate` body: an event for each token, and one for the ending."""

    stream = True

    def __init__(self, models: ModelRegistry, body: dict[str, Any]) -> None:
        params = read_params(body)
        model = models.named(params.model, params.lora_name)
        self.generations = [Generation(model, params.to_request(model, streamed=True))]

    def events(self, position: int, tokens: list[Token], ending: Ending | None) -> bytes:
        return b"".join(self._token_event(token, [Text(token.text)]) for token in tokens)

    def closing_events(self, endings: list[Ending]) -> bytes:
        [finish], sampling = endings, self.generations[0].request.sampling
        assert isinstance(finish, Finish)
        details = {
            "finish_reason": finish.reason,
            "matched_stop": finish.matched_stop,
            "generated_tokens": finish.generated_tokens,
            "seed": str(sampling.seed) if sampling else None,  # JavaScript would round a number.
        }
        return event({"details": details})

    def body(self, results: list[Result]) -> Any:
        raise NotImplementedError("The playground always streams.")

    def _token_event(self, token: Token, parts: list[Part]) -> bytes:
        """`released` is the text that the token let through, before any tool parser read it."""
        tokenizer = self.generations[0].model.tokenizer
        drawn = {
            "id": token.id,
            "piece": list(tokenizer.piece(token.id)),
            "released": token.reasoning + token.text,
            "is_silent": token.special or token.id in tokenizer.end_ids,
        }
        return event({"token": drawn, "parts": list(map(_part, parts))})


class SeededChatParams(ChatParams):
    """A chat body whose reply reports its seed, so that the page can show it."""

    reports_seed = True


class PlaygroundChatResponder(PlaygroundResponder):
    """Streams a `/v1/chat/completions` body in the same way."""

    def __init__(self, models: ModelRegistry, body: dict[str, Any]) -> None:
        model, params = SeededChatParams.read(models, body | {"stream": True})
        chat = model.chat.prepare(params.to_chat_request())
        self._generation = chat_generation(model, params.request_for_chat(model, chat), chat)
        self.generations = [self._generation]

    def events(self, position: int, tokens: list[Token], ending: Ending | None) -> bytes:
        return b"".join(self._token_event(*output) for output in self._generation.take_output())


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
