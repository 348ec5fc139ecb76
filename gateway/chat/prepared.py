"""`PreparedChat`: a chat request after templating, with the settings for generating its reply."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gateway.chat.request import Message
from gateway.chat.tool_use import ToolUse
from gateway.request import Grammar, ReasoningTags, Rules, ThinkingMode
from gateway.tokenizer.escaping import Spellings


@dataclass(frozen=True, slots=True, kw_only=True)
class PreparedChat:
    """A chat's rendered prompt, its answer's grammar, and the settings for parsing the reply."""

    prompt: str  # The prompt's text, escaped wherever a message spells a special token.
    messages: Sequence[Message]
    images: tuple[str, ...]
    protected_tokens: Spellings
    grammar: Grammar | None
    tool_use: ToolUse | None
    # What reads a reply that may call no tool, if its family writes markup around an answer.
    framed_answer: ToolUse | None
    thinking: ThinkingMode | None
    thinking_budget: int | None
    reasoning_tags: ReasoningTags | None
    has_special_tags: bool
    closing_tag_in_prompt: str | None

    @property
    def thinks_first(self) -> bool:
        """Whether reasoning gets its own backend request, to skip the grammar or obey a budget."""
        may_start = self.thinking in ("open", "may_open")
        return may_start and bool(self.grammar or self.thinking_budget is not None)

    @property
    def free_tool_use(self) -> ToolUse | None:
        """The offered tools, if the model chooses for itself whether to call one."""
        return self.tool_use if self.tool_use and not self.tool_use.grammar else None

    @property
    def may_call_instead(self) -> bool:
        """Whether the model may call a tool instead of writing its structured answer."""
        return bool(self.grammar and self.free_tool_use)

    @property
    def is_staged(self) -> bool:
        """Whether the reply is planned as several requests to the backend."""
        has_budget = bool(self.thinking) and self.thinking_budget is not None
        return self.thinks_first or self.may_call_instead or has_budget

    def cut_to(self, kept: str) -> "PreparedChat":
        """The chat after truncating its prompt to `kept`, which may lose an opening `<think>`."""
        tag = self.reasoning_tags.open if self.reasoning_tags else ""
        has_lost_tag = self.thinking == "open" and kept.count(tag) < self.prompt.count(tag)
        return replace(self, thinking="may_open") if has_lost_tag else self

    def extend_rules(self, rules: Rules) -> Rules:
        """A copy of a stream's `Rules` with this chat's reasoning tags and tool-call markers."""
        reading = self.tool_use or self.framed_answer
        return replace(
            rules,
            thinking=self.thinking,
            reasoning_tags=self.reasoning_tags or rules.reasoning_tags,
            has_special_tags=self.has_special_tags,
            marked_ids=tuple(reading.special_markers.values()) if reading else (),
        )
