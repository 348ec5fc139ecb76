"""Rendering a chat reply as the content blocks and events of Anthropic's `/v1/messages`."""

import secrets
from typing import Any

import orjson

from gateway.api.anthropic import shapes
from gateway.api.anthropic.errors import AnthropicEnvelope
from gateway.api.anthropic.params import MessagesParams
from gateway.api.common.block_responder import BlockResponder
from gateway.api.common.encoding import typed_event
from gateway.chat.reply.blocks import Block
from gateway.errors import BackendError
from gateway.model.registry import ModelRegistry
from gateway.stream import Finish

# A placeholder for the signature that Anthropic puts on each thinking block. If the signature is
# empty, pydantic-ai sends the thinking back as ordinary text.
SIGNATURE = "unsigned"
BROKEN_CALL = "The model broke off a tool call whose arguments were being streamed. Try again."
# For each kind of content block, the type of its streamed deltas and the field with their text.
DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesResponder(BlockResponder):
    """Answers `/v1/messages`."""

    def __init__(self, models: ModelRegistry, body: dict[str, Any]) -> None:
        model, params = MessagesParams.read(models, body)
        super().__init__(params)
        generation = params.generation(model)
        self.generations = [generation]
        self._max_tokens = params.max_tokens
        self._empty_message: shapes.AssistantMessage = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": params.reply_name(model),
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": len(generation.request.prompt_ids), "output_tokens": 0},
        }

    def opening_events(self) -> bytes:
        return _event({"type": "message_start", "message": self._empty_message})

    def start_events(self, block: Block) -> bytes:
        content = _content(block)
        return _event(
            {"type": "content_block_start", "index": block.index, "content_block": content}
        )

    def delta_events(self, block: Block, text: str) -> bytes:
        delta_type, field = DELTAS[block.kind]
        return _delta(block, {"type": delta_type, field: text})

    def end_events(self, block: Block) -> bytes:
        stop = _event({"type": "content_block_stop", "index": block.index})
        if block.kind == "reasoning":
            return _delta(block, {"type": "signature_delta", "signature": SIGNATURE}) + stop
        return stop

    def finish_events(self, finish: Finish) -> bytes:
        if finish.reason != "length" and any(block.is_broken for block in self.blocks):
            # A tool call that broke off must end the stream with an error. Anthropic's SDK
            # completes cut-off JSON, so after a normal ending the call would look whole.
            return typed_event(AnthropicEnvelope().body(BackendError(BROKEN_CALL)))
        delta = _event(
            {"type": "message_delta", "delta": self._stop(finish), "usage": _usage(finish)}
        )
        return delta + _event({"type": "message_stop"})

    def error_event(self, position: int, body: Any) -> bytes:
        return typed_event(body)

    def whole(self, finish: Finish) -> shapes.AssistantMessage:
        content, stop = list(map(_content, self.blocks)), self._stop(finish)
        return {**self._empty_message, **stop, "content": content, "usage": _usage(finish)}

    def _stop(self, finish: Finish) -> shapes.Stop:
        reason: shapes.StopReason = "end_turn"
        if finish.reason == "length":
            reached_max_tokens = finish.generated_tokens >= self._max_tokens
            reason = "max_tokens" if reached_max_tokens else "model_context_window_exceeded"
        elif any(block.kind == "call" for block in self.blocks):
            reason = "tool_use"
        elif isinstance(finish.matched_stop, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": finish.matched_stop}
        return {"stop_reason": reason, "stop_sequence": None}


def _content(block: Block) -> shapes.ContentBlock:
    text = block.text
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": SIGNATURE if text else ""}
    # A tool call's arguments are embedded unparsed, because parsing would round long numbers.
    arguments = orjson.Fragment(text or "{}")
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _usage(finish: Finish) -> shapes.MessageUsage:
    usage: shapes.MessageUsage = {
        "input_tokens": finish.prompt_tokens - (finish.cached_tokens or 0),
        "output_tokens": finish.generated_tokens,
        "output_tokens_details": {"thinking_tokens": finish.reasoning_tokens},
    }
    if finish.cached_tokens is not None:
        usage["cache_read_input_tokens"] = finish.cached_tokens
    return usage


def _delta(block: Block, delta: dict[str, str]) -> bytes:
    return _event({"type": "content_block_delta", "index": block.index, "delta": delta})


def _event(content: shapes.MessageEvent) -> bytes:
    return typed_event(content)
