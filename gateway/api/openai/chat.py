"""`/v1/chat/completions`."""

from collections.abc import Iterator
from typing import Any

from pydantic import Field

from gateway.api.openai import shapes
from gateway.api.openai.call import Choice, OpenAiCall, finish_reason, stop_reason
from gateway.api.openai.messages import for_template
from gateway.api.openai.parameters import Parameters
from gateway.errors import InvalidRequest
from gateway.generation.limits import INT32_MAX
from gateway.generation.model import Model
from gateway.generation.models import Models
from gateway.stream import Finish, Token


class ChatParameters(Parameters):
    messages: list[Any] = Field(min_length=1, description="Each has a role, and text as content.")
    chat_template_kwargs: dict[str, Any] = Field({}, description="Variables for the template.")
    add_generation_prompt: bool = Field(True, description="End the prompt with the reply's header.")
    logprobs: bool = Field(False, description="Give the log probabilities of the chosen tokens.")

    def prompt(self, model: Model) -> str:
        variables = {
            "add_generation_prompt": self.add_generation_prompt
        } | self.chat_template_kwargs
        return model.chat_template.render(
            for_template(self.messages, model.chat_template), variables
        )


class ChatCall(OpenAiCall):
    id_prefix = "chatcmpl"
    objects = ("chat.completion", "chat.completion.chunk")

    def __init__(self, models: Models, body: dict[str, Any]) -> None:
        model, parameters = ChatParameters.read(models, body)
        if body.get("echo"):
            raise InvalidRequest("echo is not supported in chat. Leave it out.")
        request = parameters.request(
            model,
            parameters.prompt(model),
            default_limit=INT32_MAX,
            sampled=True,
            grammar=parameters.grammar(),
            logprobs=parameters.logprobs,
        )
        copies = enumerate(parameters.copies([request]))
        super().__init__(model, parameters, [ChatChoice(model, n, copy) for n, copy in copies])


class ChatChoice(Choice):
    _begun = False

    def chunks(self, tokens: list[Token], finish: Finish | None) -> Iterator[shapes.ChatChoice]:
        if tokens and not self._begun:
            self._begun = True
            yield self._chunk({"role": "assistant", "content": ""})
        for count, token in enumerate(tokens, 1):
            logprobs = self._logprobs([token], finish if count == len(tokens) else None)
            if token.text or (logprobs and logprobs["content"]):
                yield self._chunk({"content": token.text}, logprobs)
        if finish:
            yield self._chunk({}, finish=finish)

    def whole(self, tokens: list[Token], finish: Finish) -> shapes.ChatChoice:
        return {
            "index": self.index,
            "message": {"role": "assistant", "content": finish.text},
            "logprobs": self._logprobs(tokens, finish),
            "finish_reason": finish_reason(finish),
            "stop_reason": stop_reason(finish),
        }

    def _chunk(
        self,
        delta: shapes.Message,
        logprobs: shapes.ChatLogprobs | None = None,
        finish: Finish | None = None,
    ) -> shapes.ChatChoice:
        return {
            "index": self.index,
            "delta": delta,
            "logprobs": logprobs,
            "finish_reason": finish_reason(finish),
            "stop_reason": stop_reason(finish),
        }

    def _logprobs(self, tokens: list[Token], finish: Finish | None) -> shapes.ChatLogprobs | None:
        if not self.request.logprobs:
            return None
        return {
            "content": [
                {
                    "token": piece.decode(errors="replace"),
                    "logprob": logprob,
                    "bytes": list(piece),
                    "top_logprobs": [],
                }
                for piece, logprob in self.scored(tokens, finish)
            ]
        }
