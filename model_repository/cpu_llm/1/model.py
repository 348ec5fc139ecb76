"""The CPU engine as a model of Triton's Python backend."""

import json
from typing import Any

import numpy as np
import triton_python_backend_utils as pb

from gateway.cpu.engine import Engine
from gateway.cpu.guides import Guides
from gateway.cpu.network import Network
from gateway.cpu.order import Capacity

FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class Client:
    def __init__(self, request: Any) -> None:
        self._sender = request.get_response_sender()
        self._wanted = set(request.requested_output_names())

    def respond(self, ids: list[int], log_probs: list[float] | None, final: bool) -> None:
        outputs: dict[str, Any] = {
            "output_ids": np.array([[ids]], np.int32),
            "sequence_length": np.array([[len(ids)]], np.int32),
        }
        if log_probs is not None:
            outputs["output_log_probs"] = np.array([[log_probs]], np.float32)
            outputs["cum_log_probs"] = np.array([[sum(log_probs)]], np.float32)
        tensors = [pb.Tensor(name, a) for name, a in outputs.items() if name in self._wanted]
        self._sender.send(pb.InferenceResponse(tensors), flags=FINAL if final else 0)

    def acknowledge(self) -> None:
        self._sender.send(pb.InferenceResponse([]), flags=FINAL)

    def fail(self, message: str) -> None:
        self._sender.send(pb.InferenceResponse(error=pb.TritonError(message)), flags=FINAL)

    def is_cancelled(self) -> bool:
        return bool(self._sender.is_cancelled())


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        if int(np.__version__.partition(".")[0]) >= 2:
            raise RuntimeError("This Triton corrupts tensors with numpy 2: install 'numpy<2'.")
        config = json.loads(args["model_config"])
        given = {key: value["string_value"] for key, value in config["parameters"].items()}
        network = Network(given["hf_model"])
        longest = int(given["max_sequence_length"] or network.context_size)
        capacity = Capacity(
            vocab_size=network.vocab_size,
            max_sequence_length=longest,
            max_input_length=min(int(given["max_input_length"] or longest), longest - 1),
            decoupled=pb.using_decoupled_model_transaction_policy(config),
            exclude_input_in_output=given["exclude_input_in_output"] == "true",
            tokens_per_response=int(given["tokens_per_response"]),
            fast_forward=given["fast_forward"] == "true",
        )
        self._engine = Engine(network, Guides(given["hf_model"]), capacity, pb.Logger.log_info)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            inputs = {t.name(): t.as_numpy().ravel().tolist() for t in request.inputs()}
            client = Client(request)
            if inputs.get("stop") != [True]:
                self._engine.submit(request.request_id(), inputs, client)
            elif request.request_id():
                self._engine.stop(request.request_id())
                client.acknowledge()
            else:
                client.fail("A stop request needs the id of the request to stop.")

    def finalize(self) -> None:
        self._engine.close()
