"""Fuzzing with valid request bodies, changed so little that many get past validation."""

import json
import random
from collections import Counter

import pytest

from tests.chat.families import TOOLS, agent_folder
from tests.support.gateway import running_gateway
from tests.support.properties import FACTOR, SEED

pytestmark = pytest.mark.slow

EXAMPLES = 60 * FACTOR

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
SAMPLING = {"temperature": 0.5, "top_p": 0.9, "stream": True}
GENERATE = {
    "inputs": "Hi",
    "parameters": SAMPLING
    | {"max_new_tokens": 5, "stop": ["a"], "stop_token_sequences": [[5, 6]], "truncate": 9}
    | {"grammar": {"type": "json", "value": SCHEMA}, "details": True, "return_full_text": True},
}
BATCH = {"requests": [GENERATE, {"inputs": [5, 6], "bad_words": ["a"], "min_new_tokens": 1}]}
COMPLETION = SAMPLING | {"prompt": ["Hi", [5]], "n": 2, "logprobs": 1, "stop": "a", "seed": 1}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"city": "A"}'}}
CHAT = SAMPLING | {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}], "name": "a"},
        {"role": "assistant", "content": None, "reasoning_content": "Hm", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c", "content": "Sunny"},
    ],
    "tools": [
        {"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}
    ],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "stream_options": {"include_usage": True},
    "chat_template_kwargs": {"enable_thinking": True},
    "max_tokens": 9,
}
FORMATTED_CHAT = {
    "messages": [{"role": "user", "content": "Hi"}],
    "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
    "tools": TOOLS,
    "reasoning_effort": "low",
    "thinking_token_budget": 2,
    "logprobs": True,
}
RESPONSE = SAMPLING | {
    "instructions": "Be brief.",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "Sunny"},
    ],
    "tools": [
        {"type": "function", "name": "f", "parameters": SCHEMA},
        {"type": "custom", "name": "g"},
    ],
    "tool_choice": "auto",
    "text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}},
    "reasoning": {"effort": "low"},
    "metadata": {"a": "b"},
    "max_output_tokens": 20,
}
MESSAGE = SAMPLING | {
    "system": [{"type": "text", "text": "Be brief."}],
    "messages": [
        {"role": "user", "content": "Hi"},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm", "signature": ""},
                {"type": "tool_use", "id": "c", "name": "f", "input": {"city": "A"}},
            ],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c", "content": "Sun"}],
        },
    ],
    "tools": [{"name": "f", "input_schema": SCHEMA}],
    "tool_choice": {"type": "any"},
    "thinking": {"type": "enabled", "budget_tokens": 3},
    "stop_sequences": ["a"],
    "max_tokens": 20,
}
SCORED = {"prompt": "Hi", "echo": True, "logprobs": 2, "prompt_logprobs": 1, "max_tokens": 0}
ADAPTED = {"prompt": "Hi", "lora_name": "a", "logit_bias": {"5": 1}, "min_p": 0.1}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
EMBEDDING = {"input": ["Hi", [5, 6]], "dimensions": 1, "encoding_format": "base64"}
TRITON = {"text_input": "Hi", "id": "a", "parameters": {"max_tokens": 5, "stop_words": ["a"]}}
BODIES = {
    "/": [GENERATE],
    "/generate": [GENERATE, BATCH],
    "/generate_stream": [GENERATE, BATCH],
    "/tokenize": [GENERATE, CHAT],
    "/detokenize": [{"tokens": [5, 6], "model": "tensorrt_llm"}],
    "/v1/completions": [COMPLETION, COMPLETION, SCORED, ADAPTED],
    "/v1/embeddings": [EMBEDDING],
    "/v1/chat/completions": [
        CHAT,
        FORMATTED_CHAT,
        {"messages": [{"role": "user", "content": [IMAGE]}]},
    ],
    "/v1/responses": [RESPONSE],
    "/v1/responses/input_tokens": [RESPONSE],
    "/v1/messages": [MESSAGE],
    "/v1/messages/count_tokens": [MESSAGE],
    "/v2/models/{name}/generate": [TRITON],
    "/v2/models/{name}/generate_stream": [TRITON],
    "/v2/models/{name}/versions/{version}/generate": [TRITON],
    "/v2/models/{name}/versions/{version}/generate_stream": [TRITON],
}
ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 2, 0.5, 1e308, 2**31, 2**64, -(2**63)),
    *("", " ", "\0", "🦜", "<|im_end|>", "<think>", "{{ a }}", "{", "[1]", "a" * 3000),
    *([], [None], [[]], [""], [{}], {}, {"": None}, {"type": []}, {"$ref": "#"}),
]


def places(value):
    """Every container in a JSON value, with each of its keys or indexes."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


PARTS = [(key, holder[key]) for holder, key in places(BODIES)]


def mutated(body, draw):
    body = json.loads(json.dumps(body))
    for _ in range(draw.choice([1, 1, 2, 3])):
        holder, key = draw.choice(list(places(body)) or [(body, "a")])
        other_key, other_part = json.loads(json.dumps(draw.choice(PARTS)))
        change = draw.choice(["odd", "odd", "graft", "delete", "add"])
        if change == "delete" and holder:
            del holder[key]
        elif change == "add" and isinstance(holder, list):
            holder.insert(key, json.loads(json.dumps(draw.choice(holder))))
        elif change == "add":
            holder[str(other_key)] = other_part
        else:
            odd = json.loads(json.dumps(draw.choice(ODD_VALUES)))
            holder[key] = odd if change == "odd" else other_part
    return body


@pytest.fixture(scope="module", params=["tensorrt_llm", "vllm"])
async def agent(triton, request):
    flags = {"reasoning_parser": "auto", "tool_parser": "hermes", "served_name": "tensorrt_llm"}
    flags["lora"] = "a"
    async with running_gateway(
        triton.address, tokenizer=agent_folder(), model=request.param, **flags
    ) as gateway:
        yield gateway


async def test_every_route_has_a_body(agent):
    paths = (await agent.get("/openapi.json")).json()["paths"]
    assert {path for path, methods in paths.items() if "post" in methods} == set(BODIES)


@pytest.mark.parametrize("route", BODIES)
@pytest.mark.property
async def test_no_mutated_body_finds_a_bug(agent, route, caplog):
    draw, statuses = random.Random(f"{route} {SEED}"), Counter()
    for _ in range(EXAMPLES):
        body = mutated(draw.choice(BODIES[route]), draw)
        reply = await agent.post(route.format(name="tensorrt_llm", version=1), json=body)
        assert reply.status_code != 500, body
        assert "Unexpected error" not in caplog.text, body
        # A 502 counts as served: it is what a grammar gets, as the scripted answer fits none.
        statuses["served" if reply.status_code in (200, 502) else "refused"] += 1
    can_serve = route != "/v1/embeddings" or "embeddings" in agent.model.abilities
    assert (statuses["served"] > 0, statuses["refused"] > 0) == (can_serve, True)
