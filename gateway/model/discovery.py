"""Learning from Triton which model to serve and where its files are, if the settings do not say."""

import re
from pathlib import Path
from typing import Any, TypeVar

from gateway.config.settings import DEFAULT_TRITON_MODEL, BackendSettings
from gateway.errors import SetupError
from gateway.tokenizer.files import TOKENIZER_FILES, model_folder
from gateway.triton.catalog import Catalog, Undecided, catalog_of
from gateway.triton.dialects import is_servable, wrapped_models
from gateway.triton.tokenizer_check import named_tokenizer

S = TypeVar("S", bound=BackendSettings)

HUB_CACHE_FOLDER = re.compile(r".*/models--(.+?)--([^/]+)/snapshots/[^/]+")
# What was found is kept, and given to workers, so that no reload or new worker decides otherwise.
FOUND: dict[tuple[Any, ...], dict[str, Any]] = {}


def completed(settings: S) -> S:
    """The settings with a model and a tokenizer. Raises `Undecided` while Triton cannot tell."""
    model = settings.model if "model" in settings.model_fields_set else None
    if model and settings.tokenizer:
        return settings
    question = *settings.triton, model, settings.tokenizer
    if question not in FOUND:
        with catalog_of(settings) as catalog:
            model = model or _choose_model(catalog, can_wait=bool(settings.tokenizer))
            FOUND[question] = {"model": model} | (
                {} if settings.tokenizer else _files(catalog, model)
            )
    given = {name for name in settings.model_fields_set if getattr(settings, name)}
    names = type(settings).model_fields.keys() - given
    return settings.model_copy(update={k: v for k, v in FOUND[question].items() if k in names})


def _choose_model(catalog: Catalog, *, can_wait: bool) -> str:
    names = catalog.names()
    if DEFAULT_TRITON_MODEL in names or catalog.config(DEFAULT_TRITON_MODEL):
        return DEFAULT_TRITON_MODEL
    servable = {n: config for n in names if (config := catalog.config(n)) and is_servable(config)}
    # An ensemble or BLS is only another way to the engine model behind it.
    candidates = [
        n for n, config in servable.items() if not servable.keys() & wrapped_models(config)
    ]
    if len(candidates) == 1:
        return candidates[0]
    if not candidates:
        listed = ", ".join(names) or "none"
        raise Undecided(f"Triton has no language model ready. Its models are: {listed}.")
    several = (
        f"Triton has several language models: choose one with --model ({', '.join(servable)})."
    )
    raise Undecided(several) if can_wait else SetupError(several)


def _files(catalog: Catalog, model: str) -> dict[str, Any]:
    """The settings for the tokenizer and the engine's config that Triton's configs name."""
    if (own := catalog.config(model)) is None:
        if model in (names := catalog.names()):
            raise Undecided(f"Triton's model {model!r} is not ready; see Triton's log.")
        listed = ", ".join(names) or "none yet"
        raise Undecided(
            f"Triton has no model {model!r}: set --model to one that it has ({listed})."
        )
    configs = catalog.with_related(own)
    advice = "Give --tokenizer: the model's name on Hugging Face, or a folder with its tokenizer."
    if not (tokenizer := next(filter(None, map(named_tokenizer, configs)), None)):
        raise SetupError(f"Triton's config for {model!r} names no tokenizer. {advice}")
    try:
        model_folder(tokenizer, TOKENIZER_FILES)
    except SetupError as error:
        problem = f"Triton's config names the tokenizer {tokenizer!r}, which cannot be read here."
        raise SetupError(f"{problem} {advice}") from error
    found: dict[str, Any] = {"tokenizer": tokenizer}
    if in_cache := HUB_CACHE_FOLDER.fullmatch(tokenizer):  # Such a folder's own name is a hash.
        found["served_name"] = ["/".join(in_cache.groups())]
    for config in configs:
        engine = config.parameters.get("gpt_model_path")
        if engine and engine.string_value and Path(engine.string_value, "config.json").is_file():
            found["engine_config"] = Path(engine.string_value)
    return found
