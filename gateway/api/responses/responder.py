"""Rendering a chat reply as the events and the response object of `/v1/responses`."""

import secrets
import time
from itertools import count
from typing import Any

import orjson

from gateway.api.common import custom_tools
from gateway.api.common.block_responder import BlockResponder
from gateway.api.common.encoding import DONE, typed_event
from gateway.api.responses import shapes
from gateway.api.responses.errors import ResponsesEnvelope, StreamedOverflow
from gateway.api.responses.input_items import packed
from gateway.api.responses.params import ResponsesParams
from gateway.api.responses.stored import StoredResponses
from gateway.api.responses.tools import ClientTool
from gateway.chat.reply.blocks import Block
from gateway.errors import GatewayError, PromptTooLong
from gateway.model.model import Model
from gateway.model.registry import ModelRegistry
from gateway.stream import Finish

ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
# Maps the gateway's error codes to those of a `response.failed` event. The default is server_error.
FAILURE_CODES = {
    "context_length_exceeded": "context_length_exceeded",
    "invalid_request": "invalid_prompt",
    "overloaded": "rate_limit_exceeded",
}


class ResponsesResponder(BlockResponder):
    """Answers `/v1/responses`."""

    def __init__(
        self, stored: StoredResponses, models: ModelRegistry, body: dict[str, Any]
    ) -> None:
        model, params = ResponsesParams.read(models, stored.resolved(body))
        super().__init__(params)
        self._stored = stored if params.store and stored.is_on else None
        self._input_json = orjson.dumps(params.conversation.items) if self._stored else b""
        self._finished: shapes.ResponseObject | None = None
        self._tools = params.conversation.toolbox.tools
        self._numbers, self._unique = count(), secrets.token_hex(12)
        self._empty_response = _new_response(f"resp_{self._unique}", model, params)
        self._empty_response["store"] = bool(self._stored)
        try:
            self.generations = [params.generation(model)]
        except PromptTooLong as error:
            if not self.stream:
                raise
            events = self.error_event(0, ResponsesEnvelope().body(error))
            raise StreamedOverflow(error, events) from error

    def opening_events(self) -> bytes:
        return self._event("response.created", response=self._empty_response) + self._progress()

    def keep_alive(self) -> bytes:
        # The keep-alive is a real event, because Codex's idle timer ignores SSE comments.
        return self.open_once() or self._progress()

    def start_events(self, block: Block) -> bytes:
        item = self._item(block, "in_progress")
        events = self._event("response.output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            part = _content_part(block)
            events += self._content_event("response.content_part.added", block, part=part)
        return events

    def delta_events(self, block: Block, text: str) -> bytes:
        if block.kind == "text":
            return self._content_event("response.output_text.delta", block, delta=text, logprobs=[])
        if block.kind == "reasoning":
            return self._content_event("response.reasoning_text.delta", block, delta=text)
        if self._tool(block).is_custom:
            # A custom tool's input is sent at the end, once the JSON around it can be removed.
            return b""
        return self._content_event("response.function_call_arguments.delta", block, delta=text)

    def end_events(self, block: Block) -> bytes:
        item = self._item(block, _final_status(block))
        if item["type"] == "function_call":
            fields = {"name": item["name"], "arguments": item["arguments"]}
            events = self._content_event("response.function_call_arguments.done", block, **fields)
        elif item["type"] == "custom_tool_call":
            if not block.is_whole:
                # A custom tool's input is not sent if it was cut off: unlike JSON, it would look
                # whole.
                return b""
            text = item["input"]
            events = self._content_event("response.custom_tool_call_input.delta", block, delta=text)
            events += self._content_event("response.custom_tool_call_input.done", block, input=text)
        else:
            [part] = item["content"]
            done = f"response.{part['type']}.done"
            logprobs: dict[str, list[Any]] = {"logprobs": []} if block.kind == "text" else {}
            events = self._content_event(done, block, text=part["text"], **logprobs)
            events += self._content_event("response.content_part.done", block, part=part)
        return events + self._event(
            "response.output_item.done", output_index=block.index, item=item
        )

    def finish_events(self, finish: Finish) -> bytes:
        self.whole(finish)
        return b""

    async def conclude(self) -> bytes:
        """Store the response before the client has it, since its next request may need it."""
        if not (response := self._finished):
            return b""
        if self._stored:
            response["store"] = await self._stored.save(response, self._input_json)
        if not self.stream:
            return b""
        return self._event(f"response.{response['status']}", response=response) + DONE

    def streams_early_error(self, error: GatewayError) -> bool:
        """Stream a backend's prompt-too-long error, as Codex recognises it only in an event."""
        return isinstance(error, PromptTooLong)

    def error_event(self, position: int, body: Any) -> bytes:
        """Send an `error` event and then `response.failed`, since clients read only one kind."""
        detail = body["error"]
        code, message = detail["code"], detail["message"]
        events = self.open_once()
        # The error's fields are sent twice: OpenAI's types have them at the top level of the event,
        # and its SDK raises only on a nested `error`.
        events += self._event("error", code=code, message=message, param=None, error=detail)
        failed = self._empty_response | {
            "status": "failed",
            "store": False,
            "error": {"code": FAILURE_CODES.get(code, "server_error"), "message": message},
            "output": self._items(),
        }
        return events + self._event("response.failed", response=failed) + DONE

    def whole(self, finish: Finish) -> shapes.ResponseObject:
        response = self._empty_response | {"output": self._items(), "usage": _usage(finish)}
        if finish.reason == "length" and not self.is_prewarm:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
            response["status"] = "incomplete"
        else:
            response |= {"status": "completed", "completed_at": int(time.time())}
        self._finished = response
        return response

    def _items(self) -> list[shapes.OutputItem]:
        return [self._item(block, _final_status(block)) for block in self.blocks]

    def _item(self, block: Block, status: shapes.ItemStatus) -> shapes.OutputItem:
        """The entry of `output` for reasoning, text or a tool call. In progress, it is empty."""
        item: shapes.OutputItem = {"type": "message", "id": self._item_id(block), "status": status}
        if block.kind != "call":
            item["content"] = [] if status == "in_progress" else [_content_part(block)]
            if block.kind == "reasoning":
                if not self._stored and status != "in_progress":
                    item["encrypted_content"] = packed(block.text)
                return item | {"type": "reasoning", "summary": []}
            return item | {"role": "assistant"}
        tool = self._tool(block)
        item |= {"call_id": block.call_id, "name": tool.name}
        if tool.namespace:
            item["namespace"] = tool.namespace
        if tool.is_custom:
            return item | {"type": "custom_tool_call", "input": custom_tools.input_in(block.text)}
        return item | {"type": "function_call", "arguments": block.text}

    def _tool(self, block: Block) -> ClientTool:
        """The tool that a block calls. The model may have made its name up."""
        return self._tools.get(block.name) or ClientTool(block.name, None, False, {})

    def _item_id(self, block: Block) -> str:
        return f"{ID_PREFIXES[block.kind]}_{self._unique}_{block.index}"

    def _progress(self) -> bytes:
        return self._event("response.in_progress", response=self._empty_response)

    def _content_event(self, kind: str, block: Block, **fields: Any) -> bytes:
        if block.kind != "call":
            fields = {"content_index": 0, **fields}
        return self._event(kind, item_id=self._item_id(block), output_index=block.index, **fields)

    def _event(self, kind: str, **fields: Any) -> bytes:
        return typed_event({"type": kind, "sequence_number": next(self._numbers), **fields})


def _final_status(block: Block) -> shapes.ItemStatus:
    return "completed" if block.is_whole else "incomplete"


def _content_part(block: Block) -> shapes.ContentPart:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _usage(finish: Finish) -> shapes.ResponseUsage:
    return {
        "input_tokens": finish.prompt_tokens,
        "input_tokens_details": {
            "cached_tokens": finish.cached_tokens or 0,
            "cache_write_tokens": 0,
        },
        "output_tokens": finish.generated_tokens,
        "output_tokens_details": {"reasoning_tokens": finish.reasoning_tokens},
        "total_tokens": finish.prompt_tokens + finish.generated_tokens,
    }


def _new_response(response_id: str, model: Model, params: ResponsesParams) -> shapes.ResponseObject:
    """A response object with no output yet, and all the fields that Open Responses requires."""
    return {
        "id": response_id,
        "object": "response",
        "created_at": int(time.time()),
        "completed_at": None,
        "status": "in_progress",
        "incomplete_details": None,
        "error": None,
        "model": params.reply_name(model),
        "output": [],
        "usage": None,
        "instructions": params.instructions,
        "tools": _reported_tools(params.tools),
        "tool_choice": params.tool_choice,
        "parallel_tool_calls": params.parallel_tool_calls,
        "text": {"format": _reported_format(params.text.format)},
        "reasoning": {"effort": params.reasoning.effort, "summary": None},
        "max_output_tokens": params.max_new_tokens,
        "temperature": 1.0 if params.temperature is None else params.temperature,
        "top_p": params.top_p or 1.0,
        "presence_penalty": params.presence_penalty or 0.0,
        "frequency_penalty": params.frequency_penalty or 0.0,
        "metadata": params.metadata,
        "truncation": "disabled",
        "top_logprobs": 0,
        "store": False,
        "background": False,
        "service_tier": "default",
        "previous_response_id": params.previous_response_id or None,
        "max_tool_calls": None,
        "safety_identifier": None,
        "prompt_cache_key": params.prompt_cache_key,
    }


def _reported_format(text_format: dict[str, Any] | None) -> dict[str, Any]:
    """The `text.format` to repeat in a response, with no field of a schema's left out."""
    if text_format and text_format.get("type") == "json_schema":
        return {"name": "", "description": None, "strict": False} | text_format
    return text_format or {"type": "text"}


def _reported_tools(tools: list[Any]) -> list[dict[str, Any]]:
    """The `tools` to repeat in a response: no hosted ones, and no function field left out."""
    absent = {"description": None, "parameters": None, "strict": False}
    return [
        absent | tool if tool["type"] == "function" else tool
        for tool in tools
        if isinstance(tool, dict) and tool.get("type") in ("function", "custom", "namespace")
    ]
