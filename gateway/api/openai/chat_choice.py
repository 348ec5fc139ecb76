"""One generation as a chat reply. The whole message is its deltas, joined."""

import secrets
from collections.abc import Iterable, Iterator

from gateway.api.openai import responses
from gateway.api.openai.messages import call_id
from gateway.api.openai.responder import Choice, finish_reason, stop_reason
from gateway.api.openai.tool_use import ToolUse
from gateway.generation.generation import Ending
from gateway.model.model import Model
from gateway.request import Request
from gateway.stream import Finish, Token
from gateway.tools.calls import ToolCall


class ChatChoice(Choice):
    def __init__(
        self, model: Model, index: int, request: Request, tool_use: ToolUse | None
    ) -> None:
        super().__init__(model, index, request)
        self._reader = tool_use.reader() if tool_use else None
        self._parallel = bool(tool_use and tool_use.parallel)
        self._calls = 0

    def opening(self) -> list[responses.ChatChoice]:
        return [self._choice(delta={"role": "assistant", "content": ""})]

    def chunks(self, tokens: list[Token], ending: Ending | None) -> Iterator[responses.ChatChoice]:
        finish = ending if isinstance(ending, Finish) else None
        for token in tokens:
            last = finish if token is tokens[-1] else None
            logprobs = self._logprobs([token], last) if self.request.logprobs else None
            delta = self._delta(token.reasoning, self._parts(token.text))
            if delta or (logprobs and logprobs["content"]):
                yield self._choice(delta=delta, logprobs=logprobs)
        if ending and (delta := self._delta("", self._last_parts(finish))):
            yield self._choice(delta=delta)
        if finish:
            yield self._choice(delta={}, finish=finish)

    def whole(self, tokens: list[Token], finish: Finish) -> responses.ChatChoice:
        parts = [*self._parts(finish.text), *self._last_parts(finish)]
        message = self._delta("".join(token.reasoning for token in tokens), parts)
        message["role"] = "assistant"
        message.setdefault("content", None if self._calls else "")
        for call in message.get("tool_calls", []):
            del call["index"]
        logprobs = self._logprobs(tokens, finish) if self.request.logprobs else None
        choice = self._choice(delta=message, logprobs=logprobs, finish=finish)
        choice["message"] = choice.pop("delta")
        return choice

    def _parts(self, text: str) -> Iterable[str | ToolCall]:
        return self._reader.feed(text) if self._reader else (text,)

    def _last_parts(self, finish: Finish | None) -> Iterable[str | ToolCall]:
        cut_short = finish is None or finish.reason == "length"
        return self._reader.flush(cut_short=cut_short) if self._reader else ()

    def _delta(self, reasoning: str, parts: Iterable[str | ToolCall]) -> responses.Message:
        delta: responses.Message = {"reasoning_content": reasoning} if reasoning else {}
        for part in parts:
            if isinstance(part, str):
                if part:
                    delta["content"] = (delta.get("content") or "") + part
            elif self._parallel or not self._calls:
                delta.setdefault("tool_calls", []).append(self._call(part))
        return delta

    def _call(self, call: ToolCall) -> responses.ToolCall:
        self._calls += 1
        return {
            "index": self._calls - 1,
            "id": call_id(secrets.token_hex()),
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }

    def _choice(
        self,
        *,
        delta: responses.Message,
        logprobs: responses.ChatLogprobs | None = None,
        finish: Finish | None = None,
    ) -> responses.ChatChoice:
        reason = finish_reason(finish) if finish else None
        return {
            "index": self.index,
            "delta": delta,
            "logprobs": logprobs,
            "finish_reason": "tool_calls" if reason == "stop" and self._calls else reason,
            "stop_reason": stop_reason(finish) if finish else None,
        }

    def _logprobs(self, tokens: list[Token], finish: Finish | None) -> responses.ChatLogprobs:
        return {
            "content": [
                {
                    "token": piece.decode(errors="replace"),
                    "logprob": logprob,
                    "bytes": list(piece),
                    "top_logprobs": [],
                }
                for piece, logprob in self.scored(tokens, finish)
            ]
        }
