"""Rendering a chat's text, reasoning and tool calls as the reply of `/v1/chat/completions`."""

from collections.abc import Iterable, Iterator
from typing import Any

from gateway.api.common import custom_tools
from gateway.api.common.encoding import json_list
from gateway.api.common.responder import Result
from gateway.api.openai import shapes
from gateway.api.openai.chat_params import ChatParams
from gateway.api.openai.responder import MIN_LOGPROB, ChoiceRenderer, OpenAiResponder
from gateway.chat.reply.parts import (
    CallArguments,
    CallBreak,
    CallStart,
    Part,
    Reasoning,
    Text,
    ToolCall,
)
from gateway.errors import InvalidRequest
from gateway.generation.generation import Generation
from gateway.generation.update import Update
from gateway.model.registry import ModelRegistry
from gateway.request import GenerateRequest
from gateway.stream import Finish, Token
from gateway.stream.events import NO_ID

# Clients read reasoning as `reasoning` or as `reasoning_content`, so a reply has both. But OpenAI's
# Agents SDK, whose User-Agent starts so, sends it back only if the reply has `reasoning` alone.
AGENTS_SDK = "Agents/"


class ChatResponder(OpenAiResponder):
    """Answers `/v1/chat/completions`."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, user_agent: str, models: ModelRegistry, body: dict[str, Any]) -> None:
        model, params = ChatParams.read(models, body)
        if body.get("echo"):
            raise InvalidRequest("echo is not supported in chat. Leave it out.")
        if params.top_logprobs and not params.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.")
        chat = model.chat.prepare(params.to_chat_request())
        request = params.request_for(
            model, chat, logprobs=params.logprobs, top_logprobs=params.top_logprobs
        )
        self._prompt_top = top = params.prompt_logprobs
        choices = []
        for index, its_request in enumerate(params.for_each_choice([request], top)):
            generation = params.generation_for(model, its_request, chat=chat, prompt_logprobs=top)
            choices.append(ChatRenderer(index, generation, its_request, params, user_agent))
        super().__init__(model, params, choices)
        if params.return_token_ids:
            self._completion["prompt_token_ids"] = list(request.prompt_ids)

    def body(self, results: list[Result]) -> shapes.Completion[Any]:
        body = super().body(results)
        if (top := self._prompt_top) is not None:
            scores = results[0].prompt_scores
            body["prompt_logprobs"] = self._choices[0].prompt_logprobs(scores, top)
        return body


class ChatRenderer(ChoiceRenderer):
    """One assistant message, rendered as a stream of deltas or as a whole."""

    def __init__(
        self,
        index: int,
        generation: Generation,
        request: GenerateRequest,
        params: ChatParams,
        user_agent: str = "",
    ) -> None:
        super().__init__(index, generation, request, params)
        self._has_both_names = not user_agent.startswith(AGENTS_SDK)
        self._custom_tools = params.custom_tool_names
        self._calls, self._has_broken_call = 0, False
        self._includes_reasoning = params.include_reasoning
        self._shown = (Text, Reasoning) if params.include_reasoning else (Text,)
        # Tokens kept out of `logprobs` and `token_ids` for now, as they may start a reasoning tag.
        self._undecided: list[Token] = []
        self._is_after_reasoning = False

    def opening_chunks(self) -> list[shapes.ChatChoice]:
        return [self._choice({"role": "assistant", "content": ""}, None)]

    def lone_text(self, update: Update) -> Text | Reasoning | None:
        if len(parts := update.parts) != 1 or update.ending or self._lists_tokens:
            return None
        return parts[0] if isinstance(parts[0], self._shown) else None

    def chunks(self, update: Update) -> list[shapes.ChatChoice]:
        delta, token = self._delta(update.parts), update.token
        listed = self._listed([token], None) if token and self._lists_tokens else []
        chunks = [self._choice(delta, listed)] if delta or listed else []
        if isinstance(finish := update.ending, Finish):
            chunks.append(self._choice({}, self._listed([], finish) or None, finish))
        return chunks

    def whole(self, result: Result) -> shapes.ChatChoice:
        parts, finish = result.parts, result.finish
        message: shapes.ChatMessage = {"role": "assistant"}
        reasoning = "".join(part.text for part in parts if isinstance(part, Reasoning))
        if reasoning:
            self._add_reasoning(message, reasoning)
        message["content"] = "".join(part.text for part in parts if isinstance(part, Text))
        if calls := [self._tool_call(part) for part in parts if isinstance(part, ToolCall)]:
            message["content"], message["tool_calls"] = message["content"] or None, calls
            self._calls = len(calls)
        choice = self._choice(message, self._listed(result.tokens, finish), finish)
        choice["message"] = choice.pop("delta")
        return choice

    def _delta(self, parts: Iterable[Part]) -> shapes.ChatMessage:
        delta: shapes.ChatMessage = {}
        for part in parts:
            if isinstance(part, Text):
                delta["content"] = (delta.get("content") or "") + part.text
            elif isinstance(part, Reasoning):
                self._add_reasoning(delta, part.text)
            elif isinstance(part, CallArguments):
                calls = delta.setdefault("tool_calls", [])
                if not calls:
                    calls.append({"index": self._calls - 1, "function": {"arguments": ""}})
                calls[-1]["function"]["arguments"] += part.text
            elif isinstance(part, CallBreak):
                self._has_broken_call = True
            else:
                call = self._tool_call(part)
                call["index"], self._calls = self._calls, self._calls + 1
                delta.setdefault("tool_calls", []).append(call)
        return delta

    def _add_reasoning(self, message: shapes.ChatMessage, text: str) -> None:
        if self._includes_reasoning:
            message["reasoning"] = message.get("reasoning", "") + text
            if self._has_both_names:
                message["reasoning_content"] = message["reasoning"]

    def _tool_call(self, call: ToolCall | CallStart) -> shapes.ChatToolCall:
        arguments = call.arguments if isinstance(call, ToolCall) else ""
        if call.name in self._custom_tools:
            text = custom_tools.input_in(arguments)
            return {"id": call.id, "type": "custom", "custom": {"name": call.name, "input": text}}
        function: shapes.Function = {"name": call.name, "arguments": arguments}
        return {"id": call.id, "type": "function", "function": function}

    def _listed(self, tokens: list[Token], finish: Finish | None) -> list[Token]:
        """The tokens to list now in `logprobs` and `token_ids`, without any hidden reasoning."""
        if not self._lists_tokens:
            return []
        listed = [token for token in tokens if token.id != NO_ID]
        if not self._includes_reasoning:
            listed = [answer for token in listed for answer in self._answer_tokens(token)]
        if finish is None:
            return listed
        listed += self._undecided
        if self.request.returns_ids and finish.end_id is not None:
            listed.append(Token(finish.end_id, ""))
        return listed

    def _answer_tokens(self, token: Token) -> list[Token]:
        """Take the next token, and return the tokens that are now known not to be reasoning.

        A token with no text yet may be part of a reasoning tag, so it waits for a later one.
        """
        is_blank_line = not token.text and self.model.tokenizer.piece(token.id).isspace()
        self._is_after_reasoning = token.is_reasoning or (
            self._is_after_reasoning and is_blank_line
        )
        self._undecided = [] if self._is_after_reasoning else [*self._undecided, token]
        if not (token.text or token.markers):
            return []
        answer, self._undecided = self._undecided, []
        return answer

    def _choice(
        self, delta: shapes.ChatMessage, tokens: list[Token] | None, finish: Finish | None = None
    ) -> shapes.ChatChoice:
        reason, stop = self.reasons(finish) if finish else (None, None)
        if reason == "stop" and self._calls and not self._has_broken_call:
            reason = "tool_calls"
        choice: shapes.ChatChoice = {
            "index": self.index,
            "delta": delta,
            "logprobs": None,
            "finish_reason": reason,
            "stop_reason": stop,
        }
        if tokens is not None and self.request.logprobs:
            choice["logprobs"] = {"content": json_list(self._logprobs(tokens))}
        if tokens is not None and self.request.returns_ids:
            choice["token_ids"] = [token.id for token in tokens if token.id != NO_ID]
        return choice

    def _logprobs(self, tokens: list[Token]) -> Iterator[shapes.TokenLogprob]:
        for token in tokens:
            if token.logprob is not None:
                likeliest = [self._scored(*top) for top in token.top_logprobs]
                yield {**self._scored(token.id, token.logprob), "top_logprobs": likeliest}

    def _scored(self, token_id: int, logprob: float) -> shapes.TopLogprob:
        name, piece = self.token_name(token_id), self.model.tokenizer.piece(token_id)
        return {"token": name, "logprob": max(logprob, MIN_LOGPROB), "bytes": list(piece)}
