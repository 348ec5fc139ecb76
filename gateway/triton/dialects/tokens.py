"""A model that speaks the token protocol, such as `vllm_tokens`: token ids in, token ids out."""

import hashlib
from functools import partial
from typing import Any, ClassVar

import numpy as np
import orjson

from gateway import request_context
from gateway.config.settings import BackendSettings
from gateway.errors import GatewayError, InvalidRequest, SetupError, Unsupported
from gateway.request import (
    Adapter,
    EmbedRequest,
    GenerateRequest,
    GrammarEngine,
    Request,
    ScoreRequest,
    TokenScore,
)
from gateway.tokenizer import Tokenizer
from gateway.triton import token_protocol
from gateway.triton.chunks import Chunk, IdChunk, PromptChunk
from gateway.triton.dialects.abilities import ABILITIES
from gateway.triton.dialects.base import BackendStops, Dialect, EncodedRequest
from gateway.triton.dialects.vllm import check_bad_words, check_ranges
from gateway.triton.facts import Facts
from gateway.triton.tensors import Signature
from gateway.triton.token_protocol import Description, Report
from gateway.triton.tokenizer_check import check_sample

GUIDE_LIBRARIES = {"llguidance": GrammarEngine.LLGUIDANCE, "xgrammar": GrammarEngine.XGRAMMAR}
REASONS: dict[str | None, Any] = {None: None, "stop": "eos_token", "length": "length"}
FAILURES = ("error", "aborted")


class Tokens(Dialect):
    """A model that describes itself, and answers all of a worker's streams together."""

    name = "tokens"
    title = "This model"
    identified_by: ClassVar = {token_protocol.REQUEST_INPUT}
    supports: ClassVar[dict[str, list[str]]] = {name: [] for name in ABILITIES}

    def __init__(
        self, signature: Signature, tokenizer: Tokenizer, settings: BackendSettings
    ) -> None:
        described = signature.parameters[token_protocol.DESCRIPTION_PARAMETER]
        self.description = description = Description.read(orjson.loads(described))
        check_sample(tokenizer, **description.sample)
        if description.generates and tokenizer.decoding_error:
            raise SetupError(tokenizer.decoding_error)
        self.generates = description.generates
        super().__init__(signature, tokenizer, settings)
        size = min(
            description.context_size, self.served.max_total_tokens or description.context_size
        )
        self.facts = Facts(context_size=size)

    @property
    def release(self) -> str:
        return self.description.engine

    @property
    def grammar_engine(self) -> GrammarEngine:
        return GUIDE_LIBRARIES.get(self.description.guide_library or "", GrammarEngine.XGRAMMAR)

    @property
    def takes_end_id(self) -> bool:
        return True

    @property
    def can_stop(self) -> bool:
        return True

    def can_resume(self, request: GenerateRequest) -> bool:
        """Whether another replica would continue with the same result.

        It would not with a grammar, seed, penalty or banned word, whose state a new request lacks.
        """
        penalties = request.presence_penalty or request.frequency_penalty
        is_seeded = request.sampling and request.sampling.seed is not None
        return not (request.grammar or penalties or is_seeded or request.bad_words)

    def check(self, request: Request) -> None:
        if not (self.generates or isinstance(request, EmbedRequest)):
            raise InvalidRequest("This model has only embeddings. Use /v1/embeddings.")
        super().check(request)
        if isinstance(request, EmbedRequest):
            return
        if request.top_logprobs > (most := self.description.max_top_logprobs):
            ability = "prompt_logprobs" if isinstance(request, ScoreRequest) else "top_logprobs"
            raise Unsupported(ability, f"can list at most {most} tokens on this model.")
        if isinstance(request, GenerateRequest):
            check_ranges(request)
            check_bad_words(self.tokenizer, request.bad_words)
            if len(request.images) > (most := self.description.max_images):
                raise InvalidRequest(f"This model takes at most {most} images in a conversation.")

    def _why_missing(self, ability: str) -> str | None:
        description = self.description
        if ability == "embeddings":
            return None if description.embeds else "it generates text, and has no embeddings"
        if not (description.generates or ability in ("lora", "cache_salt")):
            return "it has only embeddings"
        if ability == "images" and not (description.max_images and self.served.max_images):
            return "--max-images is 0" if description.max_images else "it takes no images"
        if ability == "grammar" and description.guide_library not in GUIDE_LIBRARIES:
            return "its engine uses a library for guided decoding that the gateway does not know"
        return None

    def _why_not(self, adapter: Adapter) -> str | None:
        return (
            None
            if adapter.name in self.description.adapters
            else "Triton's model has not loaded it"
        )

    def _encode(self, request: GenerateRequest, stops: BackendStops) -> EncodedRequest:
        rules, grammar = request.rules, request.grammar
        fields = {
            "max_tokens": rules.max_new_tokens,
            "min_tokens": rules.min_new_tokens or None,
            "end_ids": None if stops.end_id is None else [stops.end_id, *self.tokenizer.end_ids],
            "stop_sequences": stops.words or None,
            "sampling": _sampling(request),
            "logit_bias": request.logit_bias,
            "allowed_token_ids": request.allowed_token_ids or None,
            "bad_words": request.bad_words or None,
            "grammar": grammar and {"kind": grammar.kind, "text": grammar.text},
            "top_logprobs": request.top_logprobs
            if request.logprobs or request.top_logprobs
            else None,
        }
        message = self._message("generate", request, fields, request.images)
        return EncodedRequest(message, None, self._read_tokens, stops.words, is_shared=True)

    def _encode_scoring(self, request: ScoreRequest) -> EncodedRequest:
        message = self._message("score", request, {"top_logprobs": request.top_logprobs})
        return EncodedRequest(message, None, partial(self._read_whole, request), is_shared=True)

    def _encode_embedding(self, request: EmbedRequest) -> EncodedRequest:
        message = self._message("embed", request, {"dimensions": request.dimensions})
        return EncodedRequest(message, None, partial(self._read_whole, request), is_shared=True)

    def _message(
        self, operation: str, request: Request, fields: dict[str, Any], images: tuple[str, ...] = ()
    ) -> Any:
        context = request_context.current()
        common = {
            "operation": operation,
            "adapter": request.adapter and request.adapter.name,
            "cache_salt": _salt(context.key_name, request.cache_salt),
            "priority": context.key_priority or None,
        }
        model = self.signature.model
        return token_protocol.message(model, common | fields, request.prompt_ids, images)

    def _read_tokens(self, report: Report) -> Chunk | GatewayError:
        if (finish := report.get("finish")) in FAILURES:
            return token_protocol.error_in(report, self.description.context_size)
        chunk = IdChunk(report["ids"], None, finish is not None, False, REASONS[finish])
        if report["index"] == 0:
            chunk.prompt_tokens = report.get("prompt_tokens")
            chunk.cached_tokens = report.get("cached_tokens")
        if scores := report.get("scores"):
            chunk.logprobs = [logprob for logprob, _, _ in scores]
            chunk.top_logprobs = [tuple(map(tuple, likeliest)) for _, _, likeliest in scores]
        return chunk

    def _read_whole(self, request: Request, report: Report) -> Chunk | GatewayError:
        if report["finish"] in FAILURES:
            return token_protocol.error_in(report, self.description.context_size)
        if isinstance(request, EmbedRequest):
            return PromptChunk(embedding=np.array(report["embedding"], np.float32))
        scored = zip(request.prompt_ids[1:], report["scores"], strict=True)
        return PromptChunk([TokenScore(token_id, *score) for token_id, score in scored])


def _sampling(request: GenerateRequest) -> dict[str, Any]:
    given: dict[str, Any] = {
        "repetition_penalty": request.repetition_penalty,
        "presence_penalty": request.presence_penalty,
        "frequency_penalty": request.frequency_penalty,
        "temperature": 0,
    }
    if sampling := request.sampling:
        given |= {"temperature": sampling.temperature, "top_k": sampling.top_k}
        given |= {"top_p": sampling.top_p, "min_p": sampling.min_p}
        given["seed"] = sampling.seed and sampling.seed % 2**63  # Engines keep a signed seed.
    return {name: value for name, value in given.items() if value is not None}


def _salt(key_name: str | None, callers_salt: str | None) -> str | None:
    """A request's prefix-cache salt. It goes by the key's name, which outlives its secret."""
    if key_name is None and callers_salt is None:
        return None
    return hashlib.sha256(orjson.dumps([key_name, callers_salt])).hexdigest()
