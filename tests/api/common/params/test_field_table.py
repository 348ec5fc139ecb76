"""Every request field on /v1 is honoured, refused, or without effect on the answer.

The fields are those of the openai and anthropic SDKs' own types, so a new release of either fails
this test until its new fields are classed. vLLM's extensions, as of 0.36, are listed by hand.
"""

import json
import re
from importlib import import_module
from typing import get_args

import pytest
from typing_extensions import get_type_hints, is_typeddict

from gateway.api.anthropic.params import MessagesParams
from gateway.api.openai.chat_params import ChatParams
from gateway.api.openai.completions import CompletionParams
from gateway.api.openai.embeddings import EmbeddingParams
from gateway.api.responses.params import ResponsesParams
from tests.chat.families import agent_folder
from tests.support.gateway import running_gateway

pytestmark = pytest.mark.slow

HELLO = [{"role": "user", "content": "Hello"}]
# The names of the SDKs' types for a whole request body.
BODY_TYPE = r"\w+(ParamsStreaming|CountParams|CountTokensParams)|EmbeddingCreateParams"


class Table:
    """One route's request fields, by how the gateway treats them. A nested name has a dot.

    `refused` and `no_effect` give each field a value that asks for something. `honoured` only names
    its fields, whose effects other tests show.
    """

    def __init__(self, params, sdk_modules, body, *, honoured, refused, no_effect):
        self.params, self.sdk_modules, self.body = params, sdk_modules, body
        self.honoured, self.refused, self.no_effect = set(honoured.split()), refused, no_effect


VLLM_REFUSED_EVERYWHERE = {
    "media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 0]}},
    "mm_processor_kwargs": {"max_pixels": 9},
    "priority": 1,
}
VLLM_HONOURED = """ allowed_token_ids cache_salt
    add_special_tokens bad_words ignore_eos include_stop_str_in_output logit_bias
    min_p min_tokens repetition_penalty skip_special_tokens stop_token_ids top_k
    truncate_prompt_tokens truncation_side frequency_penalty presence_penalty seed temperature top_p
    model stream prompt_cache_key """
VLLM_REFUSED = VLLM_REFUSED_EVERYWHERE | {
    "chat_template": "{{ messages }}",
    "ec_transfer_params": {"a": 1},
    "kv_transfer_params": {"do_remote_decode": True},
    "logprob_token_ids": [5],
    "prompt_embeds": "AAAA",
    "repetition_detection": {"max_pattern_size": 2},
    "return_mm_kwargs": True,
    "return_prompt_text": True,
    "return_token_offsets": True,
    "return_weight_versions": True,
    "routed_experts_prompt_start": 1,
    "use_beam_search": True,
    "vllm_xargs": {"a": 1},
    "watermarking": True,
}
VLLM_NO_EFFECT = {
    "length_penalty": 2,  # length_penalty acts only in beam search.
    "mm_payload": "tensors",
    "request_id": "mine",
    "session_id": "mine",
    "spaces_between_special_tokens": False,
    "stream_interval": 4,
    "user": "someone",
}
# The fields that chat and completions share, and that Responses and Messages lack.
CHOICES_HONOURED = """ max_tokens n logprobs prompt_logprobs response_format return_token_ids
    return_tokens_as_token_ids stop stream_options.include_usage structured_outputs """
CHOICES_REFUSED = {"best_of": 3, "structured_outputs.whitespace_pattern": " "}
ONE_REPLY_REFUSED = {
    "n": 2,
    "return_token_ids": True,
    "return_tokens_as_token_ids": True,
    "structured_outputs": {"regex": "a"},
    "top_logprobs": 1,
}
OPENAI_NO_EFFECT = {
    "metadata": {"a": "b"},
    "prompt_cache_options.mode": "explicit",
    "prompt_cache_options.ttl": "30m",
    "prompt_cache_retention": "24h",
    "safety_identifier": "someone",
    "service_tier": "flex",
    "store": True,
    "stream_options.include_obfuscation": True,
}
TABLES = {
    "/v1/completions": Table(
        CompletionParams,
        ["openai.types.completion_create_params"],
        {"prompt": "Hello"},
        honoured=VLLM_HONOURED + CHOICES_HONOURED + "echo prompt",
        refused=VLLM_REFUSED | CHOICES_REFUSED | {"suffix": "end", "thinking_token_budget": 5},
        no_effect=VLLM_NO_EFFECT | {"stream_options.include_obfuscation": True},
    ),
    "/v1/chat/completions": Table(
        ChatParams,
        ["openai.types.chat.completion_create_params"],
        {"messages": HELLO},
        honoured=VLLM_HONOURED
        + CHOICES_HONOURED
        + """add_generation_prompt chat_template_kwargs continue_final_message documents
        include_reasoning max_completion_tokens messages parallel_tool_calls reasoning_effort
        thinking_token_budget tool_choice tools top_logprobs verbosity""",
        refused=VLLM_REFUSED
        | CHOICES_REFUSED
        | {
            "audio": {"format": "wav", "voice": "ash"},
            "echo": True,
            "function_call": {"name": "f"},
            "functions": [{"name": "f"}],
            "modalities": ["text", "audio"],
            "moderation": {"model": "m"},
            "web_search_options": {},
        },
        no_effect=VLLM_NO_EFFECT
        | OPENAI_NO_EFFECT
        | {"prediction": {"type": "content", "content": "Hi"}},
    ),
    "/v1/embeddings": Table(
        EmbeddingParams,
        ["openai.types.embedding_create_params"],
        {"input": "Hello"},
        honoured="add_special_tokens dimensions encoding_format input model",
        refused=VLLM_REFUSED_EVERYWHERE
        | {
            "embed_dtype": "float16",
            "endianness": "big",
            "messages": HELLO,
            "padding": "max_length",
            "truncate_prompt_tokens": 1,
            "use_activation": False,
        },
        no_effect={"request_id": "mine", "truncation_side": "right", "user": "someone"},
    ),
    "/v1/responses": Table(
        ResponsesParams,
        [
            "openai.types.responses.response_create_params",
            "openai.types.responses.input_token_count_params",
        ],
        {"input": "Hello"},
        honoured=VLLM_HONOURED
        + """ chat_template_kwargs include_reasoning input instructions max_output_tokens
        parallel_tool_calls reasoning.context reasoning.effort stop text.format text.verbosity
        previous_response_id
        prompt_cache_options.prewarm thinking_token_budget tool_choice tools""",
        refused=VLLM_REFUSED
        | ONE_REPLY_REFUSED
        | {
            "background": True,
            "conversation": "conv_1",
            "enable_response_messages": True,
            "include": ["message.output_text.logprobs"],
            "max_tool_calls": 1,
            "moderation": {"model": "m"},
            "personality": "friendly",
            "previous_input_messages": HELLO,
            "prompt": {"id": "pmpt_1"},
            "reasoning.experimental": {"a": 1},
            "reasoning.mode": "pro",
        },
        no_effect=VLLM_NO_EFFECT
        | OPENAI_NO_EFFECT
        | {
            "access_programs": {"cyber": "standard"},
            "background_options": {"completion_window": "2h"},
            # context_management and truncation shorten a conversation. The gateway reads a
            # conversation whole, or refuses it as too long.
            "context_management": [{"type": "compaction"}],
            "truncation": "auto",
            "image": {"context_compression": "enabled"},
            "prompt_cache_options.comparison_response_id": "resp_1",
            # Reasoning comes back whole, whichever summary of it is asked for.
            "reasoning.generate_summary": "concise",
            "reasoning.summary": "concise",
            "storage_routing": {"routing_key": "a"},
        },
    ),
    "/v1/messages": Table(
        MessagesParams,
        [
            f"anthropic.types.{beta}message_{call}_params"
            for beta in ("", "beta.")
            for call in ("create", "count_tokens")
        ],
        {"messages": HELLO},
        honoured=VLLM_HONOURED
        + """chat_template_kwargs include_reasoning max_tokens messages output_config.effort
        output_config.format stop_sequences system thinking.budget_tokens thinking.type
        tool_choice.disable_parallel_tool_use tool_choice.name tool_choice.type tools""",
        refused=VLLM_REFUSED
        | ONE_REPLY_REFUSED
        | {
            "compaction": {"type": "summarize"},
            "container": "container_1",
            "mcp_servers": [{"name": "a"}],
            "output_config.task_budget": {"type": "tokens", "total": 5},
            "resumption": {"type": "enabled"},
            "thread": {"type": "continue", "previous_message_id": "msg_1"},
        },
        no_effect=VLLM_NO_EFFECT
        | {
            "betas": ["any"],
            "billing_policy": {"type": "any"},
            "cache_control": {"type": "ephemeral"},
            # context_management shortens a conversation. The gateway reads a conversation whole, or
            # refuses it as too long.
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "diagnostics": {"previous_message_id": "msg_1"},
            "fallback_credit_token": "token",
            # Fallbacks act only when Anthropic's own classifiers refuse a request.
            "fallbacks": "default",
            "inference_geo": "us",
            "metadata": {"user_id": "someone"},
            "server_timeout_minutes": 5,
            "service_tier": "auto",
            "speed": "fast",
            "thinking.block_binding": {"prefix_mismatch_behavior": "error"},
            "thinking.display": "summarized",
            "user_profile_id": "someone",
            "workspace_id": "workspace_1",
        },
    ),
}


def typed_dicts(annotation):
    if is_typeddict(annotation):
        return [annotation]
    return [found for argument in get_args(annotation) for found in typed_dicts(argument)]


def unclassed(table):
    """The SDK's request fields that `table` lacks. It may list an object whole, or by its keys."""
    classed = {*table.honoured, *table.refused, *table.no_effect}
    for module in map(import_module, table.sdk_modules):
        bodies = [value for name, value in vars(module).items() if re.fullmatch(BODY_TYPE, name)]
        assert bodies, module
        for name, annotation in (pair for body in bodies for pair in get_type_hints(body).items()):
            if name not in classed:
                inner = {
                    f"{name}.{key}" for o in typed_dicts(annotation) for key in o.__annotations__
                }
                yield from (inner or {name}) - classed


@pytest.mark.parametrize("route", TABLES)
def test_every_field_of_the_sdk_is_classed(route):
    assert sorted(set(unclassed(TABLES[route]))) == []


@pytest.mark.parametrize("route", TABLES)
def test_an_honoured_field_is_one_that_the_route_reads(route):
    def names(model, prefix=""):
        for name, info in model.model_fields.items():
            yield (own := f"{prefix}{info.alias or name}")
            if hasattr(info.annotation, "model_fields"):
                yield from names(info.annotation, f"{own}.")

    assert TABLES[route].honoured - set(names(TABLES[route].params)) == set()


def with_field(body, name, value):
    outer, _, inner = name.partition(".")
    return body | {outer: {inner: value} if inner else value}


@pytest.fixture(scope="module")
async def vllm(triton):
    """A gateway in front of Triton's vLLM backend, the only one that serves all the /v1 routes."""
    async with running_gateway(triton.address, model="vllm", tokenizer=agent_folder()) as gateway:
        yield gateway


@pytest.mark.parametrize("route", TABLES)
async def test_a_refused_field_is_refused_by_name(vllm, route):
    table = TABLES[route]
    for name, value in table.refused.items():
        reply = await vllm.post(route, json=with_field(table.body, name, value))
        assert (reply.status_code, name.split(".")[-1] in reply.text) == (400, True), name


@pytest.mark.parametrize("route", TABLES)
async def test_a_field_without_effect_is_accepted_and_changes_no_request(vllm, script, route):
    table = TABLES[route]
    chat = (await vllm.post("/tokenize", json={"messages": HELLO})).json()["prompt"]
    prompt = {"/v1/completions": "Hello", "/v1/embeddings": ""}.get(route, chat)

    async def sent_for(body):
        played = script(" Hi", prompt=prompt)
        assert (await vllm.post(route, json=body)).status_code == 200, body
        await played.ended()
        return json.dumps(await played.received())

    usual = await sent_for(table.body)
    for name, value in table.no_effect.items():
        assert await sent_for(with_field(table.body, name, value)) == usual, name
