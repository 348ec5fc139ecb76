"""Loading a model's chat conventions, and warning of settings that do not fit them."""

import logging
from collections.abc import Mapping

from gateway.chat.families import REASONING_PARSERS, TOOL_PARSERS
from gateway.chat.learning import detection
from gateway.chat.learning.replies import TemplateReplies
from gateway.chat.prompt.format import ChatFormat
from gateway.chat.prompt.template import ChatTemplate
from gateway.chat.reply.tool_format import ToolFormat
from gateway.config.settings import Settings
from gateway.errors import SetupError
from gateway.request import ReasoningTags
from gateway.tokenizer import Tokenizer
from gateway.tokenizer.files import chat_templates, tokenizer_config

log = logging.getLogger(__name__)


def load_chat_format(settings: Settings, tokenizer: Tokenizer) -> ChatFormat:
    config = tokenizer_config(tokenizer.folder)
    named_tokens = {name: text for name, text in config.items() if name.endswith("_token")}
    sources = chat_templates(tokenizer.folder, settings.chat_template)
    variables = named_tokens | settings.chat_template_kwargs
    template = ChatTemplate(sources, variables, config.get("response_template"))
    if settings.chat_template and template.error:
        raise SetupError(template.error)
    if settings.max_images and not template.image_placeholder:
        raise SetupError(
            "--max-images is set, but the chat template has no place for an image: give the "
            "tokenizer of a vision model, or its --chat-template."
        )
    replies = TemplateReplies(template, [tokenizer.spell([i]) for i in tokenizer.end_ids])
    special = [token.decode(errors="replace") for token in tokenizer.special_by_piece]
    tool_format = _tool_format(
        settings.tool_parser, template, detection.ToolFormats(template, replies, special)
    )
    tags = _reasoning_tags(settings.reasoning_parser, template.reasoning_tags)
    described = template.response_template.framing
    is_allowed = settings.allow_special_tokens_in_messages
    return ChatFormat(
        template=template,
        special_tokens=tokenizer.special_by_piece,
        protected_tokens=[] if is_allowed else _protected_tokens(template, tokenizer),
        tool_parser=_name_of(tool_format, TOOL_PARSERS),
        reasoning_parser=_name_of(tags, REASONING_PARSERS),
        tool_format=tool_format,
        framing=described
        if described.starts and not (tags and tags.has_channels)
        else replies.framing,
        reasoning_tags=tags,
        template_tags=template.reasoning_tags,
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
    known = filter(None, [*REASONING_PARSERS.values(), template.reasoning_tags])
    tags = {tag for tags in known for tag in (tags.open, tags.close)}

    def is_turn_marker(text: str) -> bool:
        is_bracketed = text[0] in "<[" and text[-1] in ">]"
        return is_bracketed and text in chat and text not in tags

    return [
        text
        for token_id, text in tokenizer.added_tokens.items()
        if len(text) > 1 and (token_id in tokenizer.special_ids or is_turn_marker(text))
    ]


def _tool_format(
    named: str, template: ChatTemplate, formats: detection.ToolFormats
) -> ToolFormat | None:
    best, lists_tools = formats.best(), detection.lists_tools(template)
    if (best or named != "auto") and not lists_tools:
        log.warning(
            "The chat template does not list tools, so a request that has tools is refused: give a "
            "--chat-template that lists them."
        )
    if named != "auto":
        if formats.has_examples and not formats.fits(TOOL_PARSERS[named]):
            log.warning(
                "--tool-parser %s cannot read tool calls as the chat template writes them%s.",
                named,
                ", and the default can: leave the flag out" if best else "",
            )
        return TOOL_PARSERS[named]
    if not best and lists_tools:
        log.warning(
            "The chat template lists tools, but %s, so tool_choice must force a call: if the model "
            "writes one of the formats in --help, name it with --tool-parser.",
            "no parser fits its calls"
            if formats.has_examples
            else "does not show how calls are written",
        )
    return best


def _reasoning_tags(named: str, found: ReasoningTags | None) -> ReasoningTags | None:
    if named in ("auto", "none"):
        return found if named == "auto" else None
    if found and found != REASONING_PARSERS[named]:
        log.warning(
            "--reasoning-parser %s does not fit the chat template, which writes %s: leave it out.",
            named,
            found.open.strip(),
        )
    return REASONING_PARSERS[named]


def _name_of(chosen: object, named: Mapping[str, object]) -> str | None:
    """A format's name as a value of its flag, or "learnt" if it has none."""
    return (
        next((name for name, each in named.items() if each == chosen), "learnt") if chosen else None
    )
