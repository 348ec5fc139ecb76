"""The request body and the reply of `/v1/embeddings`."""

import base64
from dataclasses import replace
from itertools import starmap
from typing import Any, Literal

import numpy as np
from pydantic import Field

from gateway.api.common.encoding import json_list
from gateway.api.common.params import fields
from gateway.api.common.params.normalize import Normalizer, Params
from gateway.api.common.params.v1 import UNSUPPORTED_EVERYWHERE
from gateway.api.common.responder import Responder, Result
from gateway.api.openai import shapes
from gateway.errors import InvalidRequest, Unsupported
from gateway.generation.generation import Generation
from gateway.model.model import Model
from gateway.model.prompt_encoder import PromptEncoder
from gateway.model.registry import ModelRegistry
from gateway.request import EmbedRequest

MAX_INPUTS = 2048  # The most inputs in one embeddings request, as in OpenAI's API.


class EmbeddingParams(Params):
    """One or more inputs to embed."""

    input: fields.Prompts = Field(
        description="Text, a list of token ids, or a list of several such inputs."
    )
    encoding_format: Literal["float", "base64"] = Field(
        "float", description="A list of numbers, or little-endian 32-bit floats in base64."
    )
    dimensions: fields.Positive | None = Field(
        None, description="Shorten each embedding to this size, if the model was trained for that."
    )
    add_special_tokens: bool = Field(
        True, description="Add the tokenizer's own tokens, such as [CLS] and [SEP], around text."
    )

    def request_for(self, model: Model, prompt: str | list[int]) -> EmbedRequest:
        limits = replace(model.limits, is_generating=False)
        # An input to embed is always sent to the backend as token ids, and never as text.
        encoder = PromptEncoder(model.tokenizer, limits, text_backend=None)
        ids, _ = encoder.encode(prompt, add_special_tokens=self.add_special_tokens)
        return EmbedRequest(
            prompt_ids=ids,
            adapter=model.adapter,
            cache_salt=self.cache_salt,
            dimensions=self.dimensions,
        )


NORMALIZER = Normalizer(
    params_type=EmbeddingParams,
    aliases={"adapter_id": "lora_name"},
    unsupported=UNSUPPORTED_EVERYWHERE
    | {
        "embed_dtype": ["float32"],
        "endianness": ["native", "little"],
        "messages": [],
        "normalize": [],
        "padding": ["do_not_pad"],
        "truncate_prompt_tokens": [],
        "use_activation": [],
    },
    ignores_unknown=True,
    refuses_conflicts=True,
)


class EmbeddingResponder(Responder):
    """Answers `/v1/embeddings`. Each input runs as a generation that has no tokens."""

    stream, may_run_in_turns = False, True

    def __init__(self, models: ModelRegistry, body: dict[str, Any]) -> None:
        self._params = params = NORMALIZER.validate(NORMALIZER.normalize(body.items()))
        if len(params.input) > MAX_INPUTS:
            raise InvalidRequest(f"input may list at most {MAX_INPUTS} texts.")
        self._model = model = models.named(params.model, params.lora_name)
        try:
            self.generations = [
                Generation(model, params.request_for(model, p)) for p in params.input
            ]
        except Unsupported as error:
            subject = "/v1/embeddings" if error.subject == "embeddings" else error.subject
            raise Unsupported(subject, error.problem) from None

    def body(self, results: list[Result]) -> shapes.Embeddings:
        tokens = sum(len(generation.request.prompt_ids) for generation in self.generations)
        return {
            "object": "list",
            "data": json_list(starmap(self._embedding, enumerate(results))),
            "model": self._params.reply_name(self._model),
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }

    def _embedding(self, index: int, result: Result) -> shapes.Embedding:
        vector = np.asarray(result.embedding, "<f4")
        is_base64 = self._params.encoding_format == "base64"
        embedding = base64.b64encode(vector.tobytes()).decode() if is_base64 else vector.tolist()
        return {"object": "embedding", "index": index, "embedding": embedding}
