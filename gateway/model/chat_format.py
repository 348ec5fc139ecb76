"""Loading a model's chat conventions, and warning of settings that do not fit them."""

import logging

from gateway.chat import detection
from gateway.chat.families import REASONING_PARSERS, TOOL_PARSERS
from gateway.chat.prompt.format import ChatFormat
from gateway.chat.prompt.template import ChatTemplate
from gateway.config.settings import Settings
from gateway.errors import SetupError
from gateway.tokenizer import Tokenizer
from gateway.tokenizer.files import chat_templates, tokenizer_config

log = logging.getLogger(__name__)


def load_chat_format(settings: Settings, tokenizer: Tokenizer) -> ChatFormat:
    config = tokenizer_config(tokenizer.folder)
    named_tokens = {name: text for name, text in config.items() if name.endswith("_token")}
    sources = chat_templates(tokenizer.folder, settings.chat_template)
    template = ChatTemplate(sources, named_tokens | settings.chat_template_kwargs)
    if settings.chat_template and template.error:
        raise SetupError(template.error)
    if settings.max_images and not template.image_placeholder:
        raise SetupError(
            "--max-images is set, but the chat template has no place for an image: give the "
            "tokenizer of a vision model, or its --chat-template."
        )
    found = template.reasoning_parser
    tool_parser = _tool_parser(settings.tool_parser, template)
    reasoning_parser = _reasoning_parser(settings.reasoning_parser, found)
    is_allowed = settings.allow_special_tokens_in_messages
    return ChatFormat(
        template=template,
        special_tokens=tokenizer.special_by_piece,
        protected_tokens=[] if is_allowed else _protected_tokens(template, tokenizer),
        tool_parser=tool_parser,
        reasoning_parser=reasoning_parser,
        tool_format=TOOL_PARSERS.get(tool_parser or ""),
        reasoning_tags=REASONING_PARSERS.get(reasoning_parser or ""),
        template_tags=REASONING_PARSERS.get(found or ""),
        default_template_kwargs=settings.chat_template_kwargs,
        max_images=settings.max_images,
    )


def with_end_of_turn(settings: Settings, tokenizer: Tokenizer, template: ChatTemplate) -> Tokenizer:
    """Add the special token that the chat template writes after a reply to the EOS tokens.

    Llama 3 and Gemma end a turn with a token other than their EOS, and list it only in
    generation_config.json. Without that token, the model would go on to write the user's next turn.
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


def _protected_tokens(template: ChatTemplate, tokenizer: Tokenizer) -> list[str]:
    """The tokens that only the chat template may write: special tokens, and its turn markers.

    Some tokenizers, such as DeepSeek's, do not flag their turn markers as special.
    """
    chat = detection.plain_chat(template)
    tags = {tag for tags in REASONING_PARSERS.values() for tag in (tags.open, tags.close)}

    def is_turn_marker(text: str) -> bool:
        is_bracketed = text[0] in "<[" and text[-1] in ">]"
        return is_bracketed and text in chat and text not in tags

    return [
        text
        for token_id, text in tokenizer.added_tokens.items()
        if len(text) > 1 and (token_id in tokenizer.special_ids or is_turn_marker(text))
    ]


def _tool_parser(named: str, template: ChatTemplate) -> str | None:
    fitting = detection.fitting_tool_parsers(template)
    if (fitting or named != "auto") and not detection.lists_tools(template):
        log.warning(
            "The chat template does not list tools, so a request that has tools is refused: give a "
            "--chat-template that lists them."
        )
    if named != "auto":
        if fitting is not None and named not in fitting:
            log.warning(
                "--tool-parser %s cannot read tool calls as the chat template writes them%s.",
                named,
                f", and {fitting[0]} can: leave the flag out" if fitting else "",
            )
        return named
    if not fitting and detection.lists_tools(template):
        log.warning(
            "The chat template lists tools, but %s, so tool_choice must force a call: if the model "
            "writes one of the formats in --help, name it with --tool-parser.",
            "does not show how calls are written"
            if fitting is None
            else "no parser fits its calls",
        )
    return fitting[0] if fitting else None


def _reasoning_parser(named: str, found: str | None) -> str | None:
    if named == "none":
        return None
    if found and named not in (found, "auto"):
        log.warning(
            "--reasoning-parser %s does not fit the chat template, and %s does: leave it out.",
            named,
            found,
        )
    return found if named == "auto" else named
