"""`/v1/chat/completions`: from its body to a request."""

from dataclasses import replace
from typing import Any

from pydantic import Field

from gateway.api.openai.chat_choice import ChatChoice
from gateway.api.openai.messages import for_template
from gateway.api.openai.params import Parameters
from gateway.api.openai.responder import OpenAiResponder
from gateway.api.openai.tool_use import MAX_TOOLS, ToolUse, read_tool_use
from gateway.api.params import grammars
from gateway.errors import InvalidRequest
from gateway.model.limits import INT32_MAX
from gateway.model.model import Model
from gateway.model.registry import ModelRegistry
from gateway.request import Request, ThinkingMode


class ChatParameters(Parameters):
    messages: list[Any] = Field(min_length=1, description="Each has a role, and text as content.")
    tools: list[Any] = Field([], max_length=MAX_TOOLS, description="Functions for the model.")
    tool_choice: str | dict[str, Any] = Field("auto", description="Or none, required, or one.")
    parallel_tool_calls: bool = Field(True, description="If false, a reply has one call at most.")
    chat_template_kwargs: dict[str, Any] = Field({}, description="Variables for the template.")
    add_generation_prompt: bool = Field(True, description="End the prompt with the reply's header.")
    logprobs: bool = Field(False, description="Give the log probabilities of the chosen tokens.")

    def prompt(self, model: Model) -> str:
        prompt = self._render(model)
        if self._offered() and prompt == self._render(model, tools=None):
            raise InvalidRequest(
                "This model's chat template ignores tools, so the model would not know of them. "
                "Start the gateway with a --chat-template that lists them."
            )
        # Some templates always open the tag. Closing it is the only way to turn thinking off.
        is_off = self.chat_template_kwargs.get("enable_thinking") is False
        if is_off and model.settings.reasoning_parser and _thinking_after(prompt) == "open":
            return f"{prompt}\n</think>\n\n"
        return prompt

    def to_request(self, model: Model, tool_use: ToolUse | None) -> Request:
        prompt, grammar = self.prompt(model), self.grammar()
        if tool_use and grammar:
            raise InvalidRequest("tools cannot go with response_format or another guide.")
        grammar = grammars.only(grammar, tool_use.grammar if tool_use else None)
        thinking = _thinking_after(prompt) if model.settings.reasoning_parser else None
        # A template with a switch for thinking is for a model that thinks, tag or no tag.
        if (
            grammar
            and thinking
            and (thinking == "open" or self._render(model, enable_thinking=False) != prompt)
        ):
            raise InvalidRequest(
                "A guide or a forced tool_choice applies from the first token, so the model cannot "
                'think first. Send "chat_template_kwargs": {"enable_thinking": false}.'
            )
        request = self.request(
            model,
            prompt,
            default_limit=INT32_MAX,
            sampled=True,
            grammar=grammar,
            logprobs=self.logprobs,
        )
        marked = tuple(tool_use.special_markers.values()) if tool_use else ()
        rules = replace(request.rules, thinking=None if grammar else thinking, marked_ids=marked)
        return replace(request, rules=rules)

    def _offered(self) -> list[Any] | None:
        return self.tools if self.tools and self.tool_choice != "none" else None

    def _render(self, model: Model, **changes: Any) -> str:
        variables = {"add_generation_prompt": self.add_generation_prompt, "tools": self._offered()}
        messages = for_template(self.messages, model.chat_template)
        return model.chat_template.render(messages, variables | self.chat_template_kwargs | changes)


def _thinking_after(prompt: str) -> ThinkingMode | None:
    end = prompt.rstrip()
    return "open" if end.endswith("<think>") else None if end.endswith("</think>") else "may_open"


class ChatResponder(OpenAiResponder):
    id_prefix = "chatcmpl"
    objects = ("chat.completion", "chat.completion.chunk")

    def __init__(self, models: ModelRegistry, body: dict[str, Any]) -> None:
        model, parameters = ChatParameters.read(models, body)
        if body.get("echo"):
            raise InvalidRequest("echo is not supported in chat. Leave it out.")
        tool_use = read_tool_use(
            model, parameters.tools, parameters.tool_choice, parallel=parameters.parallel_tool_calls
        )
        requests = parameters.copies([parameters.to_request(model, tool_use)])
        choices = [ChatChoice(model, n, request, tool_use) for n, request in enumerate(requests)]
        super().__init__(model, parameters, choices)
