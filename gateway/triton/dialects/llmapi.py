"""TensorRT-LLM's LLM API: text in, and all the text so far in each response."""

from typing import Any, ClassVar

from gateway.request import Adapter, GenerateRequest, Request
from gateway.triton.dialects.base import BackendStops, Dialect, EncodedRequest, Problem
from gateway.triton.dialects.tensorrt import seed_for
from gateway.triton.dialects.text import TextReader, report_tensors


class LlmApi(Dialect):
    """The newer `tensorrt_llm` model, which NVIDIA writes in Python on top of the LLM API."""

    name = "llmapi"
    title = "Triton's LLM API backend"
    identified_by: ClassVar = {"sampling_param_max_tokens"}
    supports: ClassVar = {
        "sampling": ["sampling_param_temperature"],
        "presence_penalty": ["sampling_param_presence_penalty"],
        "frequency_penalty": ["sampling_param_frequency_penalty"],
        "lora": ["lora_id"],
    }
    # The LLM API model fails on stop strings, which it tokenizes as bytes, so it is sent none.
    takes_stops = False
    release = "TensorRT-LLM 1.x"

    def _why_no_streaming(self) -> Problem | None:
        # Detect the streaming fix (TensorRT-LLM pull request 14079) by the lora_id input, which was
        # added together with it.
        if not ("lora_id" in self.signature.inputs or self.settings.llmapi_streaming_fixed):
            return Problem(
                "Triton's model lacks the streaming fix of TensorRT-LLM "
                "pull request 14079, so each reply comes in one burst; asking it to stream can "
                "crash Triton",
                "Use a release after 1.2.1, or pass streaming=streaming to generate_async in its "
                "model.py and set --llmapi-streaming-fixed. The model must also be decoupled.",
            )
        return super()._why_no_streaming()

    def _why_missing(self, ability: str) -> str | None:
        # The fix that makes penalties work (TensorRT-LLM pull request 16485) added no tensor, so
        # the later image_url input serves as its sign.
        is_penalty = ability in ("presence_penalty", "frequency_penalty")
        if is_penalty and "image_url" not in self.signature.inputs:
            return f"this release of {self.title} accepts that penalty but ignores it"
        return super()._why_missing(ability)

    def _why_not(self, adapter: Adapter) -> str | None:
        return None if adapter.folder else f"{self.title} needs its folder, as --lora NAME=FOLDER"

    def check(self, request: Request) -> None:
        super().check(request)
        if isinstance(request, GenerateRequest):
            self._refuse_special_token_stops(request)

    def _encode(self, request: GenerateRequest, stops: BackendStops) -> EncodedRequest:
        signature = self.signature
        parameters: dict[str, Any] = {
            "max_tokens": request.rules.max_new_tokens,
            "exclude_input_from_output": True,
            "presence_penalty": request.presence_penalty,
            "frequency_penalty": request.frequency_penalty,
            "top_k": 1,
        }
        if sampling := request.sampling:
            parameters |= {"top_k": sampling.top_k, "top_p": sampling.top_p}
            parameters |= {"temperature": sampling.temperature, "seed": seed_for(sampling)}
        inputs, outputs = report_tensors(signature)
        inputs |= {f"sampling_param_{name}": value for name, value in parameters.items()}
        inputs |= {"text_input": self._text_input(request), "streaming": self.streams}
        if adapter := request.adapter:
            inputs |= {"lora_id": adapter.task_id, "lora_name": adapter.name}
            inputs["lora_path"] = adapter.folder
        stop = {"text_input": "", "stop": True}
        return EncodedRequest(
            signature.request(inputs, outputs),
            signature.request(stop, outputs) if "stop" in signature.inputs else None,
            TextReader(cumulative=True),
            tokens_per_response=1 if self.streams else request.rules.max_new_tokens,
        )
