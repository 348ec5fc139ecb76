"""A Triton model that speaks the token protocol from files, for what real vLLM will not do.

`description.json` beside it is its description. For each generation it sends the responses listed
in the file `PROMPT.json`, which is named after the prompt's first id, and journals the request.
"""

import json
import os
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb

HERE = Path(__file__).parent
FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL


def response(request_id, updates):
    text = json.dumps([{"id": request_id} | update for update in updates])
    return pb.InferenceResponse([pb.Tensor("updates", np.array([text.encode()], np.object_))])


class TritonPythonModel:
    def initialize(self, args):
        self._open = {}

    def execute(self, requests):
        for request in requests:
            inputs = {tensor.name(): tensor.as_numpy().tolist() for tensor in request.inputs()}
            fields, sender = json.loads(inputs["gateway_request"][0]), request.get_response_sender()
            getattr(self, fields["operation"])(request.request_id(), sender, fields, inputs)

    def describe(self, request_id, sender, fields, inputs):
        update = {"description": json.loads((HERE / "description.json").read_text())}
        sender.send(response(request_id, [update | {"index": 0, "finish": "done"}]), FINAL)

    def abort(self, request_id, sender, fields, inputs):
        for aborted in self._open.keys() & fields["ids"]:
            its_sender, index = self._open.pop(aborted)
            its_sender.send(response(aborted, [{"index": index, "finish": "aborted"}]), FINAL)
        sender.send(flags=FINAL)

    def generate(self, request_id, sender, fields, inputs):
        prompt = inputs["prompt_ids"]
        with (HERE / f"{prompt[0]}.journal").open("a") as journal:
            print(json.dumps(fields | {"prompt": prompt, "triton": os.getppid()}), file=journal)
        resumed = HERE / f"{prompt[0]}-resumed.json"
        file = resumed if len(prompt) > 1 and resumed.exists() else HERE / f"{prompt[0]}.json"
        updates = json.loads(file.read_text())
        if isinstance(updates, str):
            sender.send(pb.InferenceResponse(error=pb.TritonError(updates)), FINAL)
            return
        for update in updates:
            sender.send(response(request_id, [update]))
        if any("finish" in update for update in updates):
            sender.send(flags=FINAL)
        else:
            self._open[request_id] = sender, len(updates)
