"""OpenAI's routes for completions, chat, embeddings and models."""

import time
from functools import partial

from fastapi import Request, Response

from gateway.api.common.app_context import AppContext
from gateway.api.common.router import Router
from gateway.api.openai import shapes
from gateway.api.openai.chat_params import ChatParams
from gateway.api.openai.chat_responder import ChatResponder
from gateway.api.openai.completions import CompletionParams, CompletionResponder
from gateway.api.openai.embeddings import EmbeddingParams, EmbeddingResponder
from gateway.api.openai.errors import OpenAiEnvelope, OpenAiError
from gateway.model.model import Model
from gateway.model.registry import ModelRegistry

# Path prefixes whose 404s get OpenAI's error format. Those without /v1 mean a wrong SDK base URL.
CLAIMED_PATHS = ("/v1/", "/chat/", "/completions", "/embeddings", "/models")
CHAT_EXAMPLE = {"messages": [{"role": "user", "content": "Hello"}]}
TEXT_EXAMPLE = {"prompt": "1, 2,"}


def routers(context: AppContext) -> list[Router]:
    router = Router(
        prefix="/v1", tags=["OpenAI"], envelope=OpenAiEnvelope(), claimed_paths=CLAIMED_PATHS
    )
    started = int(time.time())

    def card(models: ModelRegistry, model: Model, name: str) -> shapes.ModelCard:
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "triton-gateway",
            "parent": models.base_name_of(model),
            "max_model_len": model.limits.max_total_tokens,
        }

    text, chat = shapes.Completion[shapes.TextChoice], shapes.Completion[shapes.ChatChoice]

    @router.post_json("/completions", CompletionParams, TEXT_EXAMPLE, text, text | OpenAiError)
    async def completions(request: Request) -> Response:
        """Generate a continuation of a prompt, or of each of several prompts."""
        return await context.reply(request, CompletionResponder)

    @router.post_json("/chat/completions", ChatParams, CHAT_EXAMPLE, chat, chat | OpenAiError)
    async def chat_completions(request: Request) -> Response:
        """Generate the assistant's reply to a conversation, using the model's chat template."""
        user_agent = request.headers.get("user-agent", "")
        return await context.reply(request, partial(ChatResponder, user_agent))

    @router.post_json("/embeddings", EmbeddingParams, {"input": "Hello"}, shapes.Embeddings)
    async def embeddings(request: Request) -> Response:
        """Embed each of the inputs, on an embedding model that vLLM serves."""
        return await context.reply(request, EmbeddingResponder)

    @router.get("/models")
    async def list_models(request: Request) -> shapes.ModelList:
        """List the served models, with one entry for each served name."""
        models = context.models_for(request)
        return {"object": "list", "data": [card(models, m, n) for m in models for n in m.names]}

    @router.get("/models/{name:path}", responses=router.error_responses("unknown_model"))
    async def one_model(request: Request, name: str) -> shapes.ModelCard:
        """Describe one served model."""
        models = context.models_for(request)
        return card(models, models.named(name), name)

    return [router]
