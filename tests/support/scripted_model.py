"""A model for Triton's Python backend that behaves as each dialect does, or misbehaves on cue.

A request plays the script that is filed under its prompt:

    tokens          the ids to generate; when they run out, the text ends
    burst           ids in each response (1)
    step_s          pause before each response (0)
    gate_at         after this many tokens, wait for `Script.open_gate`; a resumed request does not
    honours_stops, honours_limit, honours_stop_request   (true)
    then            "end" (default); "cut", as at a limit of the engine's; "hang"; "fail"
    error           the text to fail with
    other_tokens    played by every second request, as if its seed were not kept
    afterwards      changes to the script for every request but the first
    guided_tokens   played in place of `tokens` if the request has a guide

A prompt that goes on with the first of `tokens`, as a resumed one does, gets the rest.
"""

import json
import os
import threading
import time
import zlib
from itertools import pairwise
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb

FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL
LONGEST_RESUMABLE_PROMPT = 64
TRACE = 'engine fault\nTraceback (most recent call last):\n  File "/opt/engine/run.py", line 7'


def words(tensor):
    ids, ends = tensor[: len(tensor) // 2], [e for e in tensor[len(tensor) // 2 :] if e > 0]
    return [ids[start:end] for start, end in pairwise([0, *ends])]


def generate(script, inputs):
    """The ids to send, and whether the last of them ends the request."""
    honours_stops = script.get("honours_stops", True)
    stop_words = words(inputs.get("stop_words_list", [])) if honours_stops else []
    sequence, start = list(inputs["input_ids"]), len(inputs["input_ids"])
    for token in script["tokens"]:
        if [token] == inputs.get("end_id"):
            break
        sequence.append(token)
        full = [len(sequence) - start] == inputs["request_output_len"]
        stopped = any(sequence[-len(word) :] == word for word in stop_words)
        if stopped or (full and script.get("honours_limit", True)):
            return sequence[start:], True
    return sequence[start:], script.get("then") == "cut"


class Play:
    def __init__(self, request, inputs, script, echoes):
        self.sender, self.wanted = request.get_response_sender(), request.requested_output_names()
        self.inputs, self.script, self.echoes = inputs, script, echoes
        self.stopped = False

    def interruption(self):
        if self.stopped and self.script.get("honours_stop_request", True):
            return "stopped"
        return "cancelled" if self.sender.is_cancelled() else None

    def pause(self, seconds, until=lambda: False):
        deadline = time.monotonic() + seconds
        while not (self.interruption() or until()) and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, 0.01))
        return self.interruption()

    def wait_to_send(self, sent):
        if (gate_at := self.script.get("gate_at")) is not None and sent >= gate_at:
            self.pause(600, until=self.script["gate"].exists)
        return self.pause(self.script.get("step_s", 0))

    def send(self, ids, total, final):
        outputs = {
            "output_ids": np.array([[ids]], np.int32),
            "sequence_length": np.array([[len(ids)]], np.int32),
            "output_log_probs": -np.arange(1, total + 1, dtype=np.float32)[None, None] / 8,
        }
        tensors = [pb.Tensor(name, a) for name, a in outputs.items() if name in self.wanted]
        self.sender.send(pb.InferenceResponse(tensors), flags=FINAL if final else 0)

    def run(self):
        """How it ended."""
        ids, ends_on_last = generate(self.script, self.inputs)
        if self.inputs.get("streaming") != [True]:
            echoes = self.echoes and self.inputs.get("exclude_input_in_output") != [True]
            self.send(self.inputs["input_ids"] * echoes + ids, len(ids), final=True)
            return "finished"
        burst, then = self.script.get("burst", 1), self.script.get("then")
        for sent in range(0, len(ids), burst):
            if interruption := self.wait_to_send(sent):
                self.sender.send(flags=FINAL)
                return interruption
            chunk = ids[sent : sent + burst]
            self.send(chunk, sent + len(chunk), ends_on_last and sent + burst >= len(ids))
        if ends_on_last:
            return "finished"
        if then == "fail":
            error = pb.TritonError(self.script.get("error", TRACE))
            self.sender.send(pb.InferenceResponse(error=error), flags=FINAL)
            return "failed"
        interruption = self.pause(600) if then == "hang" else None
        self.send([], len(ids), final=True)
        return interruption or "finished"


class TextPlay(Play):
    def __init__(self, request, inputs, script, accumulates):
        super().__init__(request, inputs, script, echoes=False)
        self.is_llmapi, self.is_vllm = (
            "sampling_param_max_tokens" in inputs,
            "sampling_parameters" in inputs,
        )
        self.cumulative = accumulates or self.is_llmapi
        options = json.loads(inputs.get("sampling_parameters", ["{}"])[0])
        self.stops = [s.encode() for s in options.get("stop", [])] + inputs.get("stop_words", [])
        [self.limit] = (
            inputs.get("max_tokens")
            or inputs.get("sampling_param_max_tokens")
            or [options["max_tokens"]]
        )

    def generate(self):
        pieces = []
        for piece in self.script["pieces"]:
            pieces.append(bytes.fromhex(piece))
            if self.script.get("honours_stops", True) and any(
                s in b"".join(pieces) for s in self.stops
            ):
                break
            if self.script.get("honours_limit", True) and len(pieces) == self.limit:
                return pieces, b"length"
        return pieces, b"stop"

    def run(self):
        pieces, reason = self.generate()
        streams = [True] in (self.inputs.get("stream"), self.inputs.get("streaming"))
        burst, then = (
            self.script.get("burst", 1) if streams else len(pieces) or 1,
            self.script.get("then"),
        )
        flags_last = (self.is_vllm or self.is_llmapi) and then is None
        echoes = self.is_llmapi and self.inputs.get("sampling_param_exclude_input_from_output") != [
            True
        ]
        for sent in range(0, len(pieces) or flags_last, burst):
            if interruption := self.wait_to_send(sent):
                self.sender.send(flags=FINAL)
                return interruption
            data = b"".join(pieces[0 if self.cumulative else sent : sent + burst])
            text = data.decode(errors="replace").encode() if self.cumulative else data
            final = flags_last and sent + burst >= len(pieces)
            outputs = {
                "text_output": np.array([self.inputs["text_input"][0] * echoes + text], object),
                "finish_reason": np.array([reason if final else b"None"], object),
                "num_input_tokens": np.array(77, np.uint32),
                "num_output_tokens": np.array([len(pieces[sent : sent + burst])], np.uint32),
            }
            asked = [
                n for n in outputs if n == "text_output" or self.inputs.get(f"return_{n}") == [True]
            ]
            shaped = (
                outputs
                if self.is_vllm or self.is_llmapi
                else {n: a[None] for n, a in outputs.items()}
            )
            response = pb.InferenceResponse([pb.Tensor(name, shaped[name]) for name in asked])
            self.sender.send(response, flags=FINAL if final else 0)
        if flags_last:
            return "finished"
        if then == "fail":  # As BLS does, with the flag apart.
            self.sender.send(pb.InferenceResponse(error=pb.TritonError(TRACE)))
        interruption = self.pause(600) if then == "hang" else None
        self.sender.send(flags=FINAL)
        return interruption or "finished"


class TritonPythonModel:
    def initialize(self, args):
        parameters = json.loads(args["model_config"])["parameters"]
        self.folder = Path(parameters["scripts"]["string_value"])
        self.echoes = "exclude_input_in_output" not in parameters
        self.accumulates = "accumulate_tokens" in parameters
        self.playing, self.requests = {}, 0

    def execute(self, requests):
        for request in requests:
            inputs = {t.name(): t.as_numpy().ravel().tolist() for t in request.inputs()}
            if inputs.get("stop") == [True]:
                if play := self.playing.get(request.request_id()):
                    play.stopped = True
                request.get_response_sender().send(pb.InferenceResponse([]), flags=FINAL)
                continue
            file, script = self.find(inputs)
            self.playing[request.request_id()] = (
                TextPlay(request, inputs, script, self.accumulates)
                if "text_input" in inputs
                else Play(request, inputs, script, self.echoes)
            )
            threading.Thread(
                target=self.serve, args=(request.request_id(), request.parameters(), file)
            ).start()

    def find(self, inputs):
        whole = inputs.get("input_ids") or inputs["text_input"][0].decode()
        for end in [len(whole), *range(min(len(whole), LONGEST_RESUMABLE_PROMPT), 0, -1)]:
            file = self.folder / str(zlib.crc32(str(whole[:end]).encode()))
            if file.with_suffix(".script").exists():
                break
        script = json.loads(file.with_suffix(".script").read_text())
        if file.with_suffix(".journal").exists():
            script |= script.get("afterwards", {})
        self.requests += 1
        if self.requests % 2 and "other_tokens" in script:
            script["tokens"] = script["other_tokens"]
        if "guided_decoding_guide" in inputs:
            script["tokens"] = script.get("guided_tokens", script["tokens"])
        if resumed_at := len(whole) - end:
            script |= {"tokens": script["tokens"][resumed_at:], "gate_at": None}
        return file, script | {"gate": file.with_suffix(".gate")}

    def serve(self, request_id, parameters, file):
        def record(**outcome):
            entry = {
                "id": request_id,
                "inputs": play.inputs,
                "parameters": parameters,
                "pid": os.getppid(),
            } | outcome
            with file.with_suffix(".journal").open("a") as journal:
                journal.write(json.dumps(entry, default=bytes.decode) + "\n")

        play = self.playing[request_id]
        record()
        record(ended=play.run())
        self.playing.pop(request_id, None)
