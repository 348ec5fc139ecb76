"""A model for Triton's Python backend that runs vLLM by token ids, for triton-gateway.

The gateway's docs/token-protocol.md describes its requests and responses.
"""

import json
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    """The entry points that Triton calls."""

    def initialize(self, args: dict[str, str]) -> None:
        # vLLM is imported late, because Triton also imports this file just to inspect it.
        from vllm_tokens.server import Server

        [instances, *others] = json.loads(args["model_config"])["instance_group"]
        if others or instances["count"] != 1 or instances["kind"] != "KIND_MODEL":
            raise ValueError("vllm_tokens needs instance_group [ { count: 1 kind: KIND_MODEL } ].")
        labels = {"model": args["model_name"], "version": args["model_version"]}
        self._server = Server(Path(pb_utils.get_model_dir()), labels)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            self._server.submit(request)

    def finalize(self) -> None:
        self._server.close()
