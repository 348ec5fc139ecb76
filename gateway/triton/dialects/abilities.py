"""The features that only some backends have, and which requests need each of them."""

from collections.abc import Callable
from typing import NamedTuple

from gateway.request import EmbedRequest, GenerateRequest, ScoreRequest


class Ability(NamedTuple):
    """A feature that only some backends have."""

    is_needed_by: Callable[[GenerateRequest], object]
    if_missing: str  # The error's wording if the feature is missing, to follow "This backend".


# `/info` lists a model's abilities by these names.
ABILITIES = {
    "token_id_prompts": Ability(
        lambda request: request.prompt_text is None, "takes only text, and adds the BOS itself"
    ),
    "stop_token_ids": Ability(
        lambda request: request.rules.stop_token_sequences or request.returns_ids,
        "returns text without token ids",
    ),
    "min_new_tokens": Ability(
        lambda request: request.rules.min_new_tokens, "has no minimum output length"
    ),
    "ignore_eos": Ability(lambda request: request.rules.ignore_eos, "always ends at EOS"),
    "special_tokens": Ability(
        lambda request: (
            request.rules.marked_ids
            or request.rules.has_special_tags
            or not request.rules.skip_special_tokens
        ),
        "leaves special tokens, such as tool-call markers and reasoning tags, out of its output",
    ),
    "sampling": Ability(lambda request: request.sampling, "has only greedy decoding"),
    "min_p": Ability(lambda request: request.sampling and request.sampling.min_p, "has no min-p"),
    "logit_bias": Ability(lambda request: request.logit_bias, "cannot bias token ids"),
    "allowed_token_ids": Ability(
        lambda request: request.allowed_token_ids, "cannot limit the output to some token ids"
    ),
    "repetition_penalty": Ability(
        lambda request: request.repetition_penalty, "has no repetition penalty"
    ),
    "presence_penalty": Ability(
        lambda request: request.presence_penalty, "has no presence penalty"
    ),
    "frequency_penalty": Ability(
        lambda request: request.frequency_penalty, "has no frequency penalty"
    ),
    "bad_words": Ability(lambda request: request.bad_words, "cannot ban words"),
    "logprobs": Ability(
        # A request for top_logprobs gets the generated token's log probability along with them.
        lambda request: request.logprobs and not request.top_logprobs,
        "returns no log probabilities",
    ),
    "top_logprobs": Ability(
        lambda request: request.top_logprobs,
        "reports only the generated tokens, and not their alternatives",
    ),
    "prompt_logprobs": Ability(lambda _: False, "cannot score the prompt's tokens"),
    "grammar": Ability(lambda request: request.grammar, "has no guided decoding"),
    "lora": Ability(lambda request: request.adapter, "takes no adapters"),
    "images": Ability(lambda request: request.images, "takes no inline images"),
    "embeddings": Ability(lambda _: False, "has no embeddings"),
    "cache_salt": Ability(lambda _: False, "has one prefix cache for all requests"),
}
# The backend feature that a scoring request needs, and the one that an embedding request needs.
NEEDED_BY_KIND = {ScoreRequest: "prompt_logprobs", EmbedRequest: "embeddings"}
