"""The event streams for the playground web page, with what it needs to draw each token."""

from itertools import chain
from typing import Any

from gateway.api.common.encoding import event
from gateway.api.common.responder import Responder
from gateway.api.openai.chat_params import ChatParams
from gateway.api.tgi.params import read_params
from gateway.chat.prompt.format import ChatFormat
from gateway.chat.reply.parts import CallArguments, CallStart, Part, Reasoning, Text, ToolCall
from gateway.generation.update import Ending, Update
from gateway.model.registry import ModelRegistry
from gateway.stream import Finish, Token
from gateway.stream.events import NO_ID


class PlaygroundResponder(Responder):
    """Answers a `/generate` body for the playground: an event per token, and one for the ending."""

    stream = True
    _is_chat = _has_ids = False
    _drawn_tokens = 0

    def __init__(self, models: ModelRegistry, body: dict[str, Any]) -> None:
        params = read_params(body)
        model = models.named(params.model, params.lora_name)
        self._request = params.to_request(model, streamed=True)
        self.generations = [params.generation_for(model, self._request)]

    def events(self, position: int, update: Update) -> bytes:
        """A token as the model wrote it, with the `parts` that a client gets at that moment."""
        token = update.token or Token(NO_ID, "")
        model, token_id = self.generations[0].model, self._id_of(token, update.ending)
        self._has_ids |= token.id != NO_ID or not model.text_backend
        piece = model.tokenizer.piece(token_id)
        if not self._has_ids:  # Such a backend shows the model's output only as it is released.
            piece = piece or (token.reasoning + token.text).encode()
        content: dict[str, Any] = {}
        if token_id != NO_ID or piece:
            is_silent = (
                token_id in model.tokenizer.special_ids or token_id in model.tokenizer.end_ids
            )
            content["token"] = {"id": token_id, "piece": list(piece), "is_silent": is_silent}
            if not self._drawn_tokens:
                content["markup"] = _markup(model.chat) if self._is_chat else []
            self._drawn_tokens += 1
        parts = update.parts if self._is_chat else [Text(token.text)]
        return event(content | {"parts": list(map(_part, parts))})

    def _id_of(self, token: Token, ending: Ending | None) -> int:
        """A token's id. In a chat, only the finish has that of the token that ended it."""
        if token.id == NO_ID and isinstance(ending, Finish) and ending.end_id is not None:
            return ending.end_id if ending.generated_tokens > self._drawn_tokens else NO_ID
        return token.id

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


def _markup(chat: ChatFormat) -> list[str]:
    """The tags that a model writes around its reasoning, answer and calls, and no client gets."""
    tags, calls = chat.reasoning_tags, chat.tool_format
    around_thought = (tags.open, tags.close, tags.after_close, tags.answer_header) if tags else ()
    markup = *around_thought, *chain(*chat.framing), *(calls.delimiters if calls else ())
    return [tag for tag in map(str.strip, markup) if len(tag) > 1]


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
