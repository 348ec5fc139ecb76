"""Finding the token that ends a model's turn, when no file or flag lists its end ids."""

import logging

from gateway.chat import detection
from gateway.chat.prompt.template import ChatTemplate
from gateway.config.settings import Settings
from gateway.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def with_end_of_turn(settings: Settings, tokenizer: Tokenizer, template: ChatTemplate) -> Tokenizer:
    """The tokenizer, with the special token that the template writes after a reply as an end id.

    Llama 3 and Gemma end a turn with a token other than their EOS, and list it only in
    generation_config.json. Without it, the model would go on to write the user's next turn.
    """
    is_listed = settings.eos_token_ids or (tokenizer.folder / "generation_config.json").exists()
    if not is_listed:
        for token_id in tokenizer.encode(detection.after_reply(template))[:1]:
            if token_id in tokenizer.special_ids:
                tokenizer = tokenizer.with_end_id(token_id)
    if not tokenizer.end_ids:
        log.warning(
            "No EOS token is known, so every generation will run to its limit: put the model's "
            "tokenizer_config.json and generation_config.json beside the tokenizer, "
            "or give --eos-token-ids."
        )
    elif not is_listed:
        log.warning(
            "The tokenizer has no generation_config.json, so the end ids are %s: if the model "
            "has others, give them with --eos-token-ids.",
            list(tokenizer.end_ids),
        )
    return tokenizer
