"""Rendering a chat reply's blocks as the events of `/v1/responses`."""

from itertools import count
from typing import Any

from gateway.api.common.block_responder import BlockResponder
from gateway.api.common.encoding import typed_event
from gateway.api.responses import shapes
from gateway.api.responses.builder import ResponseBuilder, content_part, final_status
from gateway.api.responses.errors import ResponsesEnvelope, StreamedOverflow
from gateway.api.responses.params import ResponsesParams
from gateway.chat.reply.blocks import Block
from gateway.errors import GatewayError, PromptTooLong
from gateway.model.registry import ModelRegistry
from gateway.stream import Finish

# The code in a failed response, for each of our own. Any other becomes server_error.
FAILURE_CODES = {
    "context_length_exceeded": "context_length_exceeded",
    "invalid_request": "invalid_prompt",
    "overloaded": "rate_limit_exceeded",
}


class ResponsesResponder(BlockResponder):
    """Answers `/v1/responses`."""

    def __init__(self, models: ModelRegistry, body: dict[str, Any]) -> None:
        model, params = ResponsesParams.read(models, body)
        super().__init__(stream=params.stream, includes_reasoning=params.include_reasoning)
        self._builder, self._numbers = ResponseBuilder(model, params), count()
        try:
            self.generations = [params.generation(model)]
        except PromptTooLong as error:
            if not self.stream:
                raise
            events = self.error_event(0, ResponsesEnvelope().body(error))
            raise StreamedOverflow(error, events) from error

    def opening_events(self) -> bytes:
        return (
            self._event("response.created", response=self._builder.in_progress) + self._progress()
        )

    def keep_alive(self) -> bytes:
        # Codex's idle timer counts events, so a comment would not keep it waiting.
        return self.open_once() or self._progress()

    def start_events(self, block: Block) -> bytes:
        added = self._item_event("response.output_item.added", block, "in_progress")
        if block.kind == "call":
            return added
        return added + self._part_event(
            "response.content_part.added", block, part=content_part(block)
        )

    def delta_events(self, block: Block, text: str) -> bytes:
        if block.kind == "text":
            return self._part_event("response.output_text.delta", block, delta=text, logprobs=[])
        if block.kind == "reasoning":
            return self._part_event("response.reasoning_text.delta", block, delta=text)
        if self._builder.is_custom_call(block):
            return b""  # Its input is sent at the end, once the JSON around it can be removed.
        return self._content_event("response.function_call_arguments.delta", block, delta=text)

    def end_events(self, block: Block) -> bytes:
        item = self._builder.item(block, final_status(block))
        if item["type"] == "function_call":
            fields = {"name": item["name"], "arguments": item["arguments"]}
            events = self._content_event("response.function_call_arguments.done", block, **fields)
        elif item["type"] == "custom_tool_call":
            if not block.is_whole:
                return b""  # Unlike cut-off JSON, cut-off text would look like a whole input.
            text = item["input"]
            events = self._content_event("response.custom_tool_call_input.delta", block, delta=text)
            events += self._content_event("response.custom_tool_call_input.done", block, input=text)
        else:
            [part] = item["content"]
            done = f"response.{part['type']}.done"
            logprobs: dict[str, list[Any]] = {"logprobs": []} if block.kind == "text" else {}
            events = self._part_event(done, block, text=part["text"], **logprobs)
            events += self._part_event("response.content_part.done", block, part=part)
        return events + self._item_event("response.output_item.done", block, item["status"])

    def finish_events(self, finish: Finish) -> bytes:
        response = self.whole(finish)
        return self._event(f"response.{response['status']}", response=response)

    def streams_early_error(self, error: GatewayError) -> bool:
        """The backend's refusal of a long prompt is streamed, as the gateway's own is."""
        return isinstance(error, PromptTooLong)

    def error_event(self, position: int, body: Any) -> bytes:
        """An `error` event and then `response.failed`, since clients read one or the other."""
        detail = body["error"]
        code, message = detail["code"], detail["message"]
        events = self.open_once()
        # OpenAI's types have the error's fields at the top, and its SDK raises on the nested ones.
        events += self._event("error", code=code, message=message, param=None, error=detail)
        failed = self._builder.failed(self.blocks, FAILURE_CODES.get(code, "server_error"), message)
        return events + self._event("response.failed", response=failed)

    def whole(self, finish: Finish) -> shapes.ResponseObject:
        return self._builder.finished(self.blocks, finish)

    def _progress(self) -> bytes:
        return self._event("response.in_progress", response=self._builder.in_progress)

    def _item_event(self, kind: str, block: Block, status: shapes.ItemStatus) -> bytes:
        return self._event(kind, output_index=block.index, item=self._builder.item(block, status))

    def _content_event(self, kind: str, block: Block, **fields: Any) -> bytes:
        item_id = self._builder.item_id(block)
        return self._event(kind, item_id=item_id, output_index=block.index, **fields)

    def _part_event(self, kind: str, block: Block, **fields: Any) -> bytes:
        item_id = self._builder.item_id(block)
        return self._event(
            kind, item_id=item_id, output_index=block.index, content_index=0, **fields
        )

    def _event(self, kind: str, **fields: Any) -> bytes:
        return typed_event({"type": kind, "sequence_number": next(self._numbers), **fields})
