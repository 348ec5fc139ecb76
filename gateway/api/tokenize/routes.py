"""The `/tokenize` and `/detokenize` routes."""

from functools import partial
from typing import Any, NotRequired

from fastapi import Request, Response
from typing_extensions import TypedDict

from gateway.api.common.app_context import AppContext
from gateway.api.common.encoding import LongJsonResponse, json_pieces
from gateway.api.common.router import BODY_ERRORS, Router
from gateway.api.openai.chat_params import ChatParams
from gateway.api.tgi.params import body_schema, read_params
from gateway.errors import InvalidRequest
from gateway.model.model import Model
from gateway.model.registry import ModelRegistry

# The most tokens that /tokenize lists, as each takes nearly a kilobyte of memory. A model with a
# larger context raises the limit.
MAX_TOKENS_LISTED = 200_000


class InputToken(TypedDict):
    """A token of the prompt. `start` and `stop` are character offsets into `inputs`."""

    id: int
    text: str
    start: int
    stop: int


class CountedTokens(TypedDict):
    """A prompt's tokens in the form of vLLM's server. `token_strs` is null unless asked for."""

    count: int
    max_model_len: int | None
    tokens: list[int]
    token_strs: list[str] | None


class ChatPrompt(CountedTokens):
    """The text that the chat template makes of `messages`, and its token ids."""

    prompt: str
    ids: list[int]


class TokenIds(TypedDict):
    """The token ids to turn into text, and optionally the model whose tokenizer to use."""

    tokens: list[int]
    model: NotRequired[str]


class DecodedText(TypedDict):
    """The text of the token ids, with any special tokens spelled out."""

    prompt: str


def routers(context: AppContext) -> list[Router]:
    router = Router(tags=["Generate"])
    post = partial(router.post_json, errors=BODY_ERRORS)
    either = {"anyOf": [body_schema(), ChatParams.model_json_schema()]}

    @post(
        "/tokenize",
        either,
        {"inputs": "Hello, world"},
        list[InputToken] | CountedTokens | ChatPrompt,
    )
    async def tokenize(request: Request) -> Response:
        """List the tokens of `inputs`. Given `messages`, return the chat prompt and its ids.

        With `return_token_strs`, true or false, a text's reply has the form of vLLM's server.
        """
        return await context.read(request, _tokenize)

    @post("/detokenize", TokenIds, {"tokens": [1, 2]}, DecodedText)
    async def detokenize(request: Request) -> Response:
        """Return the text of a list of token ids."""
        return await context.read(request, _detokenize)

    return [router]


def _reply(content: Any) -> Response:
    return LongJsonResponse(json_pieces(content))


def _detokenize(models: ModelRegistry, body: dict[str, Any]) -> Response:
    model, ids = models.named(body.get("model")), body.get("tokens")
    if not isinstance(ids, list):
        raise InvalidRequest("tokens must be a list of token ids.")
    if len(ids) > (most := _most_tokens(model)):
        raise InvalidRequest(f"tokens has more than {most} ids, which is the limit of /detokenize.")
    model.check_ids(ids, "tokens")
    return _reply(DecodedText(prompt=model.tokenizer.decode(ids)))


def _most_tokens(model: Model) -> int:
    return max(MAX_TOKENS_LISTED, model.limits.max_input_tokens or 0)


def _tokenize(models: ModelRegistry, body: dict[str, Any]) -> Response:
    wants_texts = body.pop("return_token_strs", None)
    if not isinstance(wants_texts, bool | None):
        raise InvalidRequest("return_token_strs must be true or false.")
    if body.get("messages") is not None:
        return _reply(_chat_prompt(models, body, bool(wants_texts)))
    model, tokens = _tokens(models, body)
    if wants_texts is None:
        return _reply(tokens)
    return _reply(_counted(model, [token["id"] for token in tokens], wants_texts))


def _counted(model: Model, ids: list[int], wants_texts: bool) -> CountedTokens:
    texts = (model.tokenizer.piece(token_id).decode(errors="replace") for token_id in ids)
    return {
        "count": len(ids),
        "max_model_len": model.limits.max_total_tokens,
        "tokens": ids,
        "token_strs": list(texts) if wants_texts else None,
    }


def _chat_prompt(models: ModelRegistry, body: dict[str, Any], wants_texts: bool) -> ChatPrompt:
    model, chat = ChatParams.read(models, body)
    prompt = model.chat.prompt(chat.to_chat_request())
    _check_length(model, prompt)
    ids = model.prompts.chat_ids(
        prompt, add_special_tokens=chat.add_special_tokens, truncation=chat.prompt_truncation()
    )
    counted = _counted(model, list(ids), wants_texts)
    return {"prompt": model.prompts.as_sent(prompt), "ids": counted["tokens"], **counted}


def _check_length(model: Model, text: str) -> None:
    most = _most_tokens(model)
    if model.tokenizer.part_over(text, most):
        raise InvalidRequest(
            f"The text has more than {most} tokens, which is the limit of /tokenize."
        )


def _tokens(models: ModelRegistry, body: dict[str, Any]) -> tuple[Model, list[InputToken]]:
    params = read_params(body)
    if not isinstance(text := params.inputs, str):
        name = params.name_of("inputs")
        raise InvalidRequest(f"On /tokenize, {name} must be text, not token ids.")
    model = models.named(params.model, params.lora_name)
    _check_length(model, text)
    located = model.tokenizer.locate(text, add_special_tokens=params.add_special_tokens)
    if truncation := params.prompt_truncation():
        located = model.tokenizer.truncated(located, [i for i, _ in located], truncation)
    return model, [
        {"id": token_id, "text": text[start:stop], "start": start, "stop": stop}
        for token_id, (start, stop) in located
    ]
