"""Rendering a generation in the reply format of Triton's generate extension."""

from typing import Any, NotRequired

from typing_extensions import TypedDict

from gateway.api.common.encoding import event
from gateway.api.common.responder import Responder, Result
from gateway.api.triton.params import read_params
from gateway.errors import UnknownModel
from gateway.generation.update import Ending, Update
from gateway.model.model import Model
from gateway.model.registry import ModelRegistry
from gateway.request import FinishReason
from gateway.stream import Finish

STOCK_MODEL_NAMES = {"ensemble", "tensorrt_llm_bls", "vllm_model"}


class TritonOutput(TypedDict):
    """A reply in Triton's format, or one streamed event. Only the last has a finish reason."""

    id: NotRequired[str]
    model_name: str
    model_version: str
    text_output: str
    finish_reason: NotRequired[FinishReason]
    num_input_tokens: NotRequired[int]
    num_output_tokens: NotRequired[int]


class TritonResponder(Responder):
    """Answers `/v2/models/NAME/generate` and `generate_stream`."""

    def __init__(
        self, models: ModelRegistry, body: dict[str, Any], name: str, version: str, stream: bool
    ) -> None:
        model, self.stream = model_for(models, name), stream
        self._params = params = read_params(body)
        if params.lora_name:
            model = models.named(model.names[0], params.lora_name)
        params.stream = stream  # In Triton's API the route decides whether to stream.
        self.generations = [params.generation_for(model, params.to_request(model))]
        self._name, self._version = name, version
        self._echo = "" if params.exclude_input_in_output else params.text_input

    def events(self, position: int, update: Update) -> bytes:
        return event(self._output(update.token.text, update.ending)) if update.token else b""

    def body(self, results: list[Result]) -> TritonOutput:
        [result] = results
        return self._output(result.text, result.ending)

    def _output(self, text: str, ending: Ending | None) -> TritonOutput:
        output = TritonOutput(
            model_name=self._name, model_version=self._version, text_output=self._echo + text
        )
        self._echo = ""
        if self._params.id is not None:
            output["id"] = self._params.id
        if isinstance(ending, Finish):
            output["finish_reason"] = ending.reason
            if self._params.return_num_input_tokens:
                output["num_input_tokens"] = ending.prompt_tokens
            if self._params.return_num_output_tokens:
                output["num_output_tokens"] = ending.generated_tokens
        return output


def model_for(models: ModelRegistry, name: str) -> Model:
    """The model that a URL names. If only one is served, stock names such as `ensemble` select it.

    A caller of `ensemble` can then keep its URL while the gateway talks to another Triton model.
    """
    try:
        return models.named(name)
    except UnknownModel:
        if name in STOCK_MODEL_NAMES and len(models.base_models) == 1:
            return models.base_models[0]
        raise
