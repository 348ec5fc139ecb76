"""Learning from Triton which model to serve and where its files are, if the settings do not say."""

import re
from collections.abc import Callable, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import grpc

from gateway.chat.prompt.template import ChatTemplate
from gateway.config.settings import DEFAULT_TRITON_MODEL, BackendSettings
from gateway.config.value_types import Lora
from gateway.errors import SetupError
from gateway.tokenizer.files import TOKENIZER_FILES, chat_templates, model_folder, save_to_cache
from gateway.triton import token_protocol
from gateway.triton.client import TritonClient, Undecided, first_live_triton, run_blocking
from gateway.triton.dialects import kind_of, wrapped_models
from gateway.triton.tokenizer_check import named_tokenizer

S = TypeVar("S", bound=BackendSettings)
# The type of a function that runs a coroutine and blocks until it has the result.
Run = Callable[[Coroutine[Any, Any, Any]], Any]

MOST_IMAGES_BY_DEFAULT = 16  # vLLM's own default allows 999 images in a prompt.
HUB_CACHE_FOLDER = re.compile(r".*/models--(.+?)--([^/]+)/snapshots/[^/]+")
# The settings that were discovered from Triton. They are cached, so that a reload cannot choose a
# different model.
FOUND: dict[tuple[Any, ...], dict[str, Any]] = {}


def completed(settings: S, run: Run = run_blocking) -> S:
    """Fill in the model and tokenizer settings that were left out, by asking Triton.

    Raises `Undecided` if Triton is down or cannot yet say which model to serve.
    """
    model = settings.model if "model" in settings.model_fields_set else None
    if model and settings.tokenizer:
        return settings
    question = *settings.triton, model, settings.tokenizer
    if question not in FOUND:
        model, configs, described = run(_ask_triton(settings, model))
        found = _from_description(described, settings) if described else {}
        FOUND[question] = {"model": model} | (found or _from_configs(configs))
    given = {n for n in settings.model_fields_set if getattr(settings, n) not in ("", [], None)}
    names = type(settings).model_fields.keys() - given
    return settings.model_copy(update={k: v for k, v in FOUND[question].items() if k in names})


async def _ask_triton(
    settings: BackendSettings, model: str | None
) -> tuple[str, list[Any], dict[str, Any] | None]:
    """The name of the model to serve, and its Triton configs or its own description."""
    async with first_live_triton(settings) as triton:
        model = model or await _choose_model(triton, can_wait=bool(settings.tokenizer))
        if (config := await triton.ready_config(model)) and token_protocol.is_spoken_by(config):
            return model, [], await triton.describe(model, with_files=not settings.tokenizer)
        return model, [] if settings.tokenizer else await triton.configs_for(model), None


def _from_description(fields: dict[str, Any], settings: BackendSettings) -> dict[str, Any]:
    """The settings that follow from what a model says of itself."""
    description = token_protocol.Description.read(fields)
    found: dict[str, Any] = {"lora": [Lora(name, None) for name in description.adapters]}
    found |= {"eos_token_ids": description.end_ids, "served_name": [_name_of(description.name)]}
    if not (tokenizer := settings.tokenizer):
        tokenizer = found["tokenizer"] = str(save_to_cache(fields["files"]))
    if description.max_images:
        folder, file = (
            model_folder(tokenizer, TOKENIZER_FILES),
            getattr(settings, "chat_template", None),
        )
        if ChatTemplate(chat_templates(folder, file), {}).image_placeholder:
            found["max_images"] = min(description.max_images, MOST_IMAGES_BY_DEFAULT)
    return found


def _name_of(name_or_folder: str) -> str:
    """The name to serve a model under. A folder in the Hugging Face cache is named by a hash."""
    if in_cache := HUB_CACHE_FOLDER.fullmatch(name_or_folder):
        return "/".join(in_cache.groups())
    return Path(name_or_folder).name if name_or_folder.startswith(("/", ".")) else name_or_folder


async def _choose_model(triton: TritonClient, *, can_wait: bool) -> str:
    names: list[str] = []
    with suppress(grpc.aio.AioRpcError):
        names = await triton.model_names()
    if DEFAULT_TRITON_MODEL in names or await triton.ready_config(DEFAULT_TRITON_MODEL):
        return DEFAULT_TRITON_MODEL
    ready = {name: await triton.ready_config(name) for name in names}
    servable = {name: config for name, config in ready.items() if config and kind_of(config)}
    # Skip an ensemble or BLS model when the engine model that it wraps can be served directly.
    candidates = [n for n in servable if servable.keys().isdisjoint(wrapped_models(servable[n]))]
    if len(candidates) == 1:
        return candidates[0]
    if not candidates:
        listed = ", ".join(names) or "none"
        raise Undecided(f"Triton has no language model ready. Its models are: {listed}.")
    choices = ", ".join(servable)
    several = f"Triton has several language models: choose one with --model ({choices})."
    raise Undecided(several) if can_wait else SetupError(several)


def _from_configs(configs: list[Any]) -> dict[str, Any]:
    """Derive the tokenizer, served name and engine config settings from Triton's model configs."""
    if not configs:
        return {}
    advice = "Give --tokenizer: the model's name on Hugging Face, or a folder with its tokenizer."
    if not (tokenizer := next(filter(None, map(named_tokenizer, configs)), None)):
        raise SetupError(f"Triton's config for {configs[0].name!r} names no tokenizer. {advice}")
    try:
        model_folder(tokenizer, TOKENIZER_FILES)
    except SetupError as error:
        problem = f"Triton's config names the tokenizer {tokenizer!r}, which cannot be read here."
        raise SetupError(f"{problem} {advice}") from error
    found: dict[str, Any] = {"tokenizer": tokenizer}
    if HUB_CACHE_FOLDER.fullmatch(tokenizer):
        found["served_name"] = [_name_of(tokenizer)]
    for config in configs:
        engine = config.parameters.get("gpt_model_path")
        if engine and engine.string_value and Path(engine.string_value, "config.json").is_file():
            found["engine_config"] = Path(engine.string_value)
    return found
