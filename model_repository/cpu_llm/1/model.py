"""The CPU engine as a model of Triton's Python backend."""

import json
from typing import Any

import numpy as np
import triton_python_backend_utils as pb

from gateway.cpu.engine import CpuEngine
from gateway.cpu.guide_compiler import GuideCompiler
from gateway.cpu.model_runner import ModelRunner
from gateway.cpu.request import ARRAYS, EngineConfig

FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class ResponseSender:
    """Sends the engine's output for one request as Triton responses."""

    def __init__(self, request: Any, tokens_per_block: int, *, reports_reuse: bool) -> None:
        self._reports_reuse = reports_reuse
        self._sender = request.get_response_sender()
        self._wanted = set(request.requested_output_names())
        self._tokens_per_block, self._reused_blocks = tokens_per_block, 0
        self._logits: dict[str, list[Any]] = {}

    def note_reuse(self, tokens: int) -> None:
        self._reused_blocks = tokens // self._tokens_per_block

    def add_logits(self, output: str, rows: Any) -> None:
        self._logits.setdefault(output, []).append(rows.numpy().copy())

    def respond(self, ids: list[int], log_probs: list[float] | None, final: bool) -> None:
        outputs: dict[str, Any] = {
            "output_ids": np.array([[ids]], np.int32),
            "sequence_length": np.array([[len(ids)]], np.int32),
        }
        if self._reports_reuse:
            outputs["kv_cache_reused_blocks"] = np.array([[self._reused_blocks]], np.int32)
        if log_probs is not None:
            outputs["output_log_probs"] = np.array([[log_probs]], np.float32)
            outputs["cum_log_probs"] = np.array([[sum(log_probs)]], np.float32)
        while self._logits:
            name, rows = self._logits.popitem()
            batch_and_beam = (None, None) if name == "generation_logits" else (None,)
            outputs[name] = np.concatenate(rows)[batch_and_beam]
        tensors = [pb.Tensor(name, a) for name, a in outputs.items() if name in self._wanted]
        self._sender.send(pb.InferenceResponse(tensors), flags=FINAL if final else 0)

    def acknowledge(self) -> None:
        self._sender.send(pb.InferenceResponse([]), flags=FINAL)

    def fail(self, message: str) -> None:
        self._sender.send(pb.InferenceResponse(error=pb.TritonError(message)), flags=FINAL)

    def is_cancelled(self) -> bool:
        return bool(self._sender.is_cancelled())


class TritonPythonModel:
    """The entry point that Triton's Python backend loads."""

    def initialize(self, args: dict[str, str]) -> None:
        if int(np.__version__.partition(".")[0]) >= 2:
            raise RuntimeError("This Triton corrupts tensors with numpy 2: install 'numpy<2'.")
        model_config = json.loads(args["model_config"])
        given = {key: value["string_value"] for key, value in model_config["parameters"].items()}
        runner = ModelRunner(given["hf_model"])
        longest = int(given["max_sequence_length"] or runner.context_size)
        config = EngineConfig(
            vocab_size=runner.vocab_size,
            max_sequence_length=longest,
            max_input_length=min(int(given["max_input_length"] or longest), longest - 1),
            decoupled=pb.using_decoupled_model_transaction_policy(model_config),
            exclude_input_in_output=given["exclude_input_in_output"] == "true",
            tokens_per_response=int(given["tokens_per_response"]),
            fast_forward=given["fast_forward"] == "true",
            prefix_cache_bytes=int(given["prefix_cache_mb"]) * 10**6,
            tokens_per_block=int(given["tokens_per_block"]),
            cached_adapters=int(given["cached_adapters"]),
        )
        self._tokens_per_block = config.tokens_per_block
        self._engine = CpuEngine(
            runner, GuideCompiler(given["hf_model"]), config, pb.Logger.log_info
        )

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            inputs = {t.name(): _values(t) for t in request.inputs()}
            reports_reuse = inputs.get("return_perf_metrics") == [True]
            sender = ResponseSender(request, self._tokens_per_block, reports_reuse=reports_reuse)
            if inputs.get("stop") != [True]:
                self._engine.submit(request.request_id(), inputs, sender)
            elif request.request_id():
                self._engine.stop(request.request_id())
                sender.acknowledge()
            else:
                sender.fail("A stop request needs the id of the request to stop.")

    def finalize(self) -> None:
        self._engine.close()


def _values(tensor: Any) -> Any:
    array = tensor.as_numpy()
    return array[0] if tensor.name() in ARRAYS else array.ravel().tolist()
