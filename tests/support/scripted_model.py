"""A model for Triton's Python backend that behaves as each dialect does, or misbehaves on cue.

A request plays the script that is filed under its prompt:

    tokens          the ids to generate; when they run out, the text ends
    burst           ids in each response (1)
    step_s          pause before each response (0)
    gate_at         after this many tokens, wait for `Script.open_gate`; a resumed request does not
    honours_stops, honours_limit, honours_stop_request   (true)
    then            "end" (default); "cut", as at a limit of the engine's; "hang"; "fail"
    reused_blocks   the KV cache blocks to report as reused (0)
    forgets_adapter   whether weights that the request carries are evicted at once (false)
    echo            the prompt as an old BLS decodes it, before an unstreamed reply (the prompt)
    error           the text to fail with
    other_tokens    played by every second request, as if its seed were not kept
    afterwards      changes to the script for every request but the first
    guided_tokens, guided_then   in place of `tokens` and `then`, if the request has a guide

A prompt with no script gets a short answer. While the file `broken-PID` exists for this Triton,
every request fails with the text in that file. The config parameter `counts_with` names a
tokenizer.json by which vLLM counts a prompt, and a file `context` beside model.py gives its size.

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
CONTEXT_FILE = Path(__file__).with_name("context")
VLLM_CONTEXT = int(CONTEXT_FILE.read_text()) if CONTEXT_FILE.exists() else 2048
UNSCRIPTED = {"tokens": [5], "pieces": ["21"], "special_ids": []}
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
        if [True] in map(self.inputs.get, ["return_perf_metrics", "return_kv_cache_reuse_stats"]):
            blocks = self.script.get("reused_blocks", 0)
            outputs["kv_cache_reused_blocks"] = np.array([[blocks]], np.int32)
        tensors = [pb.Tensor(name, a) for name, a in outputs.items() if name in self.wanted]
        self.sender.send(pb.InferenceResponse(tensors), flags=FINAL if final else 0)

    def fail(self, message):
        self.sender.send(pb.InferenceResponse(error=pb.TritonError(message)), flags=FINAL)
        return "failed"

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
            return self.fail(self.script.get("error", TRACE))
        interruption = self.pause(600) if then == "hang" else None
        self.send([], len(ids), final=True)
        return interruption or "finished"


class TextPlay(Play):
    """What the text backends share. A subclass copies one real backend's habits."""

    ends_with_bare_flag = False

    def __init__(self, request, inputs, script, config):
        super().__init__(request, inputs, script, echoes=False)
        self.config, self.stops, self.stop_ids = config, [], []
        self.streams = [True] in (inputs.get("stream"), inputs.get("streaming"))
        self.set_up()

    def refusal(self):
        return None

    def prompt(self):
        return self.inputs["text_input"][0].decode()

    def is_asked(self, output):
        switch = f"return_{output.removeprefix('output_')}"
        return output == "text_output" or self.inputs.get(switch) == [True]

    def has_stopped(self, tokens):
        return any(stop in b"".join(piece for _, piece in tokens) for stop in self.stops)

    def generate(self):
        """Pairs of a token id and its bytes, and the finish reason."""
        tokens, honours_stops = [], self.script.get("honours_stops", True)
        for token_id, piece in zip(self.script["tokens"], self.script["pieces"], strict=True):
            is_hidden = token_id in self.script["special_ids"] and not self.shows_special_tokens
            tokens.append((token_id, b"" if is_hidden else bytes.fromhex(piece)))
            if honours_stops and (self.has_stopped(tokens) or token_id in self.stop_ids):
                return tokens, b"stop"
            if self.script.get("honours_limit", True) and len(tokens) == self.limit:
                return tokens, b"length"
        return tokens + self.end_of_text, b"stop"

    def run(self):
        if refusal := self.refusal():
            return self.fail(refusal)
        tokens, reason = self.generate()
        burst = self.script.get("burst", 1) if self.streams else len(tokens) or 1
        then = self.script.get("then")
        flags_last = then is None and not self.ends_with_bare_flag
        for sent in range(0, len(tokens) or flags_last, burst):
            steps = range(sent, sent + (1 if self.streams else burst))
            if interruption := next(filter(None, map(self.wait_to_send, steps)), None):
                self.sender.send(flags=FINAL)
                return interruption
            final = flags_last and sent + burst >= len(tokens)
            outputs = self.outputs(tokens[: sent + burst], tokens[sent : sent + burst])
            outputs["finish_reason"] = np.array([reason if final else b"None"], object)
            tensors = [pb.Tensor(name, a) for name, a in outputs.items() if self.is_asked(name)]
            self.sender.send(pb.InferenceResponse(tensors), flags=FINAL if final else 0)
        if flags_last:
            return "finished"
        if then == "fail":  # As BLS does, with the flag apart.
            error = pb.TritonError(self.script.get("error", TRACE))
            self.sender.send(pb.InferenceResponse(error=error))
        interruption = self.pause(600) if then == "hang" else None
        self.sender.send(flags=FINAL)
        return interruption or "finished"


def joined(tokens):
    return b"".join(piece for _, piece in tokens)


def decoded(tokens):
    return joined(tokens).decode(errors="replace").encode()


class BlsPlay(TextPlay):
    ends_with_bare_flag, shows_special_tokens, end_of_text = True, False, []

    def set_up(self):
        self.stops, [self.limit] = self.inputs.get("stop_words", []), self.inputs["max_tokens"]

    def has_stopped(self, tokens):
        """Besides the engine's stops, BLS has a check whose partial match all stops share."""
        prefix = b""
        for _, piece in tokens if self.streams else []:
            for stop in self.stops:
                prefix = prefix + piece if stop.startswith(prefix + piece) else b""
                if prefix == stop:
                    return True
        return super().has_stopped(tokens)

    def outputs(self, so_far, new):
        """Streamed, each response is decoded alone, which breaks a character that spans two."""
        text = decoded(so_far if "accumulate_tokens" in self.config["parameters"] else new)
        if not self.streams and self.inputs.get("exclude_input_in_output") != [True]:
            text = self.script.get("echo", self.prompt()).encode() + text
        return {
            "text_output": np.array([[text]], object),
            "output_log_probs": np.zeros((1, 1, len(so_far)), np.float32),
        }


class LlmApiPlay(TextPlay):
    shows_special_tokens, end_of_text = False, []

    def set_up(self):
        [self.limit] = self.inputs["sampling_param_max_tokens"]

    def refusal(self):
        inputs = {tensor["name"] for tensor in self.config["input"]}
        if self.streams and "lora_id" not in inputs and "mended" not in self.config["parameters"]:
            return "The real model would not stream, and could crash Triton."
        return None

    def outputs(self, so_far, new):
        echoes = self.inputs.get("sampling_param_exclude_input_from_output") != [True]
        prompt = self.inputs["text_input"][0] if echoes else b""
        return {"text_output": np.array([prompt + decoded(so_far)], object)}


class VllmPlay(TextPlay):
    def set_up(self):
        self.options = options = json.loads(self.inputs["sampling_parameters"][0])
        self.stops = [stop.encode() for stop in options.get("stop", [])]
        self.stop_ids, self.limit = options.get("stop_token_ids", []), options["max_tokens"]
        self.shows_special_tokens = options.get("skip_special_tokens") is False
        # vLLM lists and counts EOS as a token. A script that fails or hangs never reaches it.
        eos = (self.script.get("eos", 2), b"")
        self.end_of_text = [] if self.script.get("then") or options.get("ignore_eos") else [eos]

    def refusal(self):
        if "only_embeds" in self.config["parameters"]:
            return "Model m does not support 'generate' request"
        penalties = [self.options.get(f"{name}_penalty", 0) for name in ("presence", "frequency")]
        if self.options.get("temperature", 1) > 2 or max(map(abs, penalties)) > 2:
            return "Error generating stream: 'NoneType' object has no attribute 'lora_name'"
        prompt_tokens = len(self.prompt().split())
        if prompt_tokens >= VLLM_CONTEXT:
            return f"This model's maximum context length is {VLLM_CONTEXT} tokens. However, …"
        if len(self.stops) > 4:
            return "Error generating stream: 'NoneType' object has no attribute 'lora_name'"
        if prompt_tokens + self.options.get("min_tokens", 0) > VLLM_CONTEXT:
            return "The real vLLM would hang."
        return None

    def prompt_tokens(self):
        """As transformers 5 counts them, by tokenizer.json alone."""
        if not (file := self.config["parameters"].get("counts_with")):
            return 77
        from tokenizers import Tokenizer

        return len(Tokenizer.from_file(file["string_value"]).encode(self.prompt()))

    def outputs(self, so_far, new):
        logprobs = None
        if (count := self.options.get("logprobs")) is not None:
            # The sampled token comes first, although it is not the most likely one.
            likeliest = {1000 + k: {"logprob": -k / 8} for k in range(1, count + 1)}
            if count > 2:
                likeliest[1000 + count] = {"logprob": float("-inf")}
            logprobs = [{token_id: {"logprob": -2.0}} | likeliest for token_id, _ in new]
        return {
            "text_output": np.array([joined(new)], object),
            "logprobs": np.array([json.dumps(logprobs).encode()], object),
            "num_input_tokens": np.array(self.prompt_tokens(), np.uint32),
            "num_output_tokens": np.array([len(new)], np.uint32),
        }


class EmbeddingPlay(Play):
    """vLLM with an embedding model. The embedding is the input's token ids, halved."""

    def run(self):
        request = json.loads(self.inputs["embedding_request"][0])
        [size] = request["pooling_params"].get("dimensions", [None])
        if len(request["input"]) > VLLM_CONTEXT:
            return self.fail(f"It is longer than the maximum model length of {VLLM_CONTEXT}.")
        if size and size > len(request["input"]):
            return self.fail("Model 'm' does not support matryoshka representation")
        text = json.dumps([token_id / 2 for token_id in request["input"][:size]])
        output = pb.Tensor("text_output", np.array([text.encode()], object))
        self.sender.send(pb.InferenceResponse([output]), flags=FINAL)
        return "finished"


class TritonPythonModel:
    def initialize(self, args):
        self.config = json.loads(args["model_config"])
        parameters = self.config["parameters"]
        self.folder = Path(parameters["scripts"]["string_value"])
        self.echoes = "exclude_input_in_output" not in parameters
        self.playing, self.requests, self.adapters = {}, 0, set()

    def execute(self, requests):
        for request in requests:
            inputs = {t.name(): t.as_numpy().ravel().tolist() for t in request.inputs()}
            if inputs.get("stop") == [True]:
                if play := self.playing.get(request.request_id()):
                    play.stopped = True
                request.get_response_sender().send(pb.InferenceResponse([]), flags=FINAL)
                continue
            file, script = self.find(inputs)
            self.playing[request.request_id()] = self.play_for(request, inputs, script)
            threading.Thread(
                target=self.serve, args=(request.request_id(), request.parameters(), file)
            ).start()

    def play_for(self, request, inputs, script):
        if "input_ids" in inputs:
            return Play(request, inputs, script, self.echoes)
        if "embedding_request" in inputs:
            return EmbeddingPlay(request, inputs, script, echoes=False)
        kinds = {"sampling_parameters": VllmPlay, "sampling_param_max_tokens": LlmApiPlay}
        kind = next((kind for name, kind in kinds.items() if name in inputs), BlsPlay)
        return kind(request, inputs, script, self.config)

    def find(self, inputs):
        whole = inputs.get("input_ids") or inputs["text_input"][0].decode()
        for end in [len(whole), *range(min(len(whole), LONGEST_RESUMABLE_PROMPT), 0, -1)]:
            file = self.folder / str(zlib.crc32(str(whole[:end]).encode()))
            if file.with_suffix(".script").exists():
                break
        else:
            return self.folder / "unscripted", UNSCRIPTED
        script = json.loads(file.with_suffix(".script").read_text())
        if file.with_suffix(".journal").exists():
            script |= script.get("afterwards", {})
        self.requests += 1
        if self.requests % 2 and "other_tokens" in script:
            script["tokens"] = script["other_tokens"]
        if "guided_decoding_guide" in inputs:
            script["tokens"] = script.get("guided_tokens", script["tokens"])
            script["then"] = script.get("guided_then", script.get("then"))
        if resumed_at := len(whole) - end:
            script |= {"tokens": script["tokens"][resumed_at:], "gate_at": None}
        return file, script | {"gate": file.with_suffix(".gate")}

    def adapter_error(self, play):
        for task_id in play.inputs.get("lora_task_id", []):
            if "lora_weights" not in play.inputs and task_id not in self.adapters:
                return (
                    f"LoRA task {task_id} not found in cache. Please send LoRA weights with request"
                )
            if not play.script.get("forgets_adapter"):
                self.adapters.add(task_id)
        return None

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
        broken = self.folder / f"broken-{os.getppid()}"
        error = broken.read_text() if broken.exists() else self.adapter_error(play)
        record(ended=play.fail(error) if error else play.run())
        self.playing.pop(request_id, None)
