"""Turning a request's token ids and images into vLLM's form of a prompt."""

import asyncio
import base64
import io
from typing import Any

from PIL import Image
from vllm.inputs import tokens_input

from vllm_tokens.engine import Engine
from vllm_tokens.errors import VALIDATION_ERRORS, Refusal


async def prompt_for(
    engine: Engine, ids: list[int], files: list[bytes] | None, salt: str | None
) -> Any:
    """The engine's prompt. In `ids` each image has one placeholder, which vLLM expands."""
    if not files:
        return tokens_input(ids, cache_salt=salt)
    try:
        images = [await asyncio.to_thread(_decoded, file) for file in files]
        given = {"prompt_token_ids": ids, "multi_modal_data": {"image": images}}
        salted = {"cache_salt": salt} if salt else {}
        [prompt] = await engine.llm.renderer.render_cmpl_async([given | salted])
    except (*VALIDATION_ERRORS, OSError, RuntimeError) as error:
        # vLLM's message is not passed on, because it can quote the whole prompt.
        raise Refusal("invalid_image", type(error).__name__) from error
    _check_special_tokens(engine, ids, prompt)
    return prompt


def _decoded(file: bytes) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(file))).convert("RGB")


def _check_special_tokens(engine: Engine, ids: list[int], prompt: Any) -> None:
    """Refuse a prompt that has gained special tokens outside its images.

    If vLLM does not find a placeholder, it decodes the ids and tokenizes them again. A user's text
    that spells a special token would then become that token.
    """
    outside = list(prompt["prompt_token_ids"])
    for place in sorted(prompt["mm_placeholders"]["image"], key=lambda place: -place.offset):
        del outside[place.offset : place.offset + place.length]
    special = set(engine.llm.get_tokenizer().all_special_ids)
    if sum(i in special for i in outside) > sum(i in special for i in ids):
        raise Refusal("invalid_image", "vLLM did not keep the prompt's token ids.")
