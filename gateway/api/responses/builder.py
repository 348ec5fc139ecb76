"""The response object and its output items, as a reply's blocks fill them in."""

import secrets
import time
from typing import Any

from gateway.api.responses import shapes
from gateway.api.responses.params import ResponsesParams
from gateway.api.responses.tools import custom_input
from gateway.chat.reply.blocks import Block
from gateway.model.model import Model
from gateway.stream import Finish

ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class ResponseBuilder:
    """Builds one request's response object, at each stage of its life."""

    def __init__(self, model: Model, params: ResponsesParams) -> None:
        self._unique = secrets.token_hex(12)
        self._tools = params.conversation.toolbox.tools
        self.in_progress = _new_response(f"resp_{self._unique}", model, params)

    def item_id(self, block: Block) -> str:
        return f"{ID_PREFIXES[block.kind]}_{self._unique}_{block.index}"

    def item(self, block: Block, status: shapes.ItemStatus) -> shapes.OutputItem:
        """A block's output item. One that is still in progress has no content yet."""
        item: shapes.OutputItem = {"type": "message", "id": self.item_id(block), "status": status}
        if block.kind != "call":
            item["content"] = [] if status == "in_progress" else [content_part(block)]
            if block.kind == "reasoning":
                return item | {"type": "reasoning", "summary": []}
            return item | {"role": "assistant"}
        tool = self._tools[block.name]
        item |= {"call_id": block.call_id, "name": tool.name}
        if tool.namespace:
            item["namespace"] = tool.namespace
        if tool.is_custom:
            return item | {"type": "custom_tool_call", "input": custom_input(block.text)}
        return item | {"type": "function_call", "arguments": block.text}

    def is_custom_call(self, block: Block) -> bool:
        return self._tools[block.name].is_custom

    def finished(self, blocks: list[Block], finish: Finish) -> shapes.ResponseObject:
        response = self.in_progress | {"output": self._items(blocks), "usage": _usage(finish)}
        if finish.reason == "length":
            return response | {
                "status": "incomplete",
                "incomplete_details": {"reason": "max_output_tokens"},
            }
        return response | {"status": "completed", "completed_at": int(time.time())}

    def failed(self, blocks: list[Block], code: str, message: str) -> shapes.ResponseObject:
        return self.in_progress | {
            "status": "failed",
            "error": {"code": code, "message": message},
            "output": self._items(blocks),
        }

    def _items(self, blocks: list[Block]) -> list[shapes.OutputItem]:
        return [self.item(block, final_status(block)) for block in blocks]


def final_status(block: Block) -> shapes.ItemStatus:
    return "completed" if block.is_whole else "incomplete"


def content_part(block: Block) -> shapes.ContentPart:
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
    """A response with no output yet. It has every field that Open Responses requires."""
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
        "text": {"format": params.text.format or {"type": "text"}},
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
        "previous_response_id": None,
        "max_tool_calls": None,
        "safety_identifier": None,
        "prompt_cache_key": params.prompt_cache_key,
    }


def _reported_tools(tools: list[Any]) -> list[dict[str, Any]]:
    """The request's tools without the hosted ones, and with every field of a function present."""
    absent = {"description": None, "parameters": None, "strict": False}
    return [
        absent | tool if tool["type"] == "function" else tool
        for tool in tools
        if isinstance(tool, dict) and tool.get("type") in ("function", "custom", "namespace")
    ]
