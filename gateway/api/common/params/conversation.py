"""What the request bodies of the Responses and Messages APIs share."""

from abc import abstractmethod
from typing import Any

from pydantic import Field

from gateway.api.common.params import fields
from gateway.api.common.params.v1 import UNSUPPORTED_IN_GENERATION, V1Params
from gateway.chat.request import ChatRequest
from gateway.errors import InvalidRequest, PromptTooLong
from gateway.generation.generation import Generation
from gateway.model.limits import INT32_MAX
from gateway.model.model import Model
from gateway.model.registry import ModelRegistry

# The fields of /v1/chat/completions that Responses and Messages lack. Each is refused, unless it
# has one of its listed values, which ask for nothing.
CHAT_ONLY: dict[str, list[Any]] = {
    "add_generation_prompt": [True],
    "best_of": [1],
    "continue_final_message": [False],
    "documents": [[]],
    "echo": [False],
    "guided_choice": [],
    "guided_grammar": [],
    "guided_json": [],
    "guided_regex": [],
    "logprobs": [False],
    "n": [1],
    "prompt_logprobs": [],
    "structured_outputs": [{}],
    "top_logprobs": [0],
}


class ConversationParams(V1Params):
    """The base class of a request body that asks for one reply to a conversation."""

    default_max_tokens = INT32_MAX  # By default, only the context size limits a reply's length.
    unsupported = UNSUPPORTED_IN_GENERATION | CHAT_ONLY

    tools: list[Any] = Field(
        [],
        max_length=fields.MAX_TOOLS,
        description="Tools that the model may call. Those that a server would run are skipped.",
    )
    chat_template_kwargs: dict[str, Any] = Field(
        default_factory=dict,
        description="Variables to pass to the chat template, such as enable_thinking.",
    )
    include_reasoning: bool = Field(
        True, description="If false, the model may still reason, but the reply leaves that out."
    )

    @property
    @abstractmethod
    def is_prewarm(self) -> bool:
        """Whether the request only wants its prompt in the backend's cache, and no reply.

        A backend cannot be asked for no tokens, so it generates one, which is thrown away.
        """

    @abstractmethod
    def to_chat_request(self) -> ChatRequest:
        """Validate the body's messages and tools, and translate them into a `ChatRequest`."""

    def generation(self, model: Model) -> Generation:
        chat = model.chat.prepare(self.to_chat_request())
        try:
            return self.chat_generation(model, chat)
        except PromptTooLong as error:
            # Report the prompt's token count, from which agents decide how much history to drop.
            error.tokens = error.tokens or self._count(model, chat.prompt)
            raise

    @classmethod
    def count_tokens(cls, models: ModelRegistry, body: dict[str, Any]) -> int:
        """The number of input tokens that a reply to a request body would report in its usage."""
        model, params = cls.read(models, body)
        request = params.to_chat_request()
        if model.chat.has_images(request):
            raise InvalidRequest(
                "A conversation with images cannot be counted, because only the backend knows how "
                "many tokens they take. The usage of a reply to it has the count."
            )
        tokens = params._count(model, model.chat.prompt(request))
        return min(tokens, params.truncate or tokens)

    def _output_limit(self, model: Model, prompt_tokens: int) -> int:
        return 1 if self.is_prewarm else super()._output_limit(model, prompt_tokens)

    def _count(self, model: Model, prompt: str) -> int:
        return len(model.prompts.chat_ids(prompt, add_special_tokens=self.add_special_tokens))
