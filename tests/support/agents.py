"""A gateway for a model that thinks and calls tools, and one conversation in each API's form."""

import json
from contextlib import asynccontextmanager

from tests.chat.families import BOTH, TOOLS, agent_folder
from tests.support.gateway import running_gateway

ASK = [{"role": "user", "content": "How is Zürich?"}]
THINKS_AND_CALLS = f"<think>A city.</think>\n\nLet me see.\n{BOTH['hermes']}"
RESPONSES_TOOLS = [{"type": "function"} | tool["function"] for tool in TOOLS]
# Anthropic's tools always have a schema.
MESSAGES_TOOLS = [
    {"name": tool["name"], "input_schema": tool.get("parameters", {})} for tool in RESPONSES_TOOLS
]
CHAT_TOOLS = [
    {"type": "function", "function": {"name": tool["name"], "parameters": tool["input_schema"]}}
    for tool in MESSAGES_TOOLS
]


@asynccontextmanager
async def agent_gateway(triton, script, **flags):
    """The gateway's `says` files a reply under the prompt that chat makes of a conversation.

    So a test gets that reply only if its own API made the same prompt.
    """
    defaults = {"tokenizer": agent_folder(), "reasoning_parser": "auto", "tool_parser": "hermes"}
    async with running_gateway(triton.address, **defaults | flags) as gateway:
        vocab = gateway.model.tokenizer

        async def says(text, messages=ASK, chat=None, after=(), **behaviour):
            body = {"messages": messages} | (chat or {})
            put, tokens = (await gateway.post("/tokenize", json=body)).json(), vocab.encode(text)
            behaviour["pieces"] = [vocab.piece(token).hex() for token in tokens]
            behaviour["special_ids"] = sorted(vocab.special_ids)
            if gateway.model.settings.model != "tensorrt_llm":
                return script(tokens, prompt=put["prompt"] + "".join(after), **behaviour)
            ids = put["ids"] + [token for part in after for token in vocab.encode(part)]
            return script(tokens, prompt=ids, **behaviour)

        gateway.says = says
        yield gateway


def typed_events(reply):
    """A stream's events, each of which must be named for its type."""
    assert (reply.status_code, reply.headers["content-type"]) == (200, "text/event-stream")
    events = []
    text, done, _ = reply.text.partition("data: [DONE]\n\n")
    assert bool(done) == (reply.url.path == "/v1/responses")
    for lines in text.removesuffix("\n\n").split("\n\n"):
        if not lines.startswith(":"):
            name, data = lines.split("\n")
            events.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {events[-1]['type']}"
    return events
