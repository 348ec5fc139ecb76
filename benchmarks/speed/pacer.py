"""A gRPC token source that costs far less than the gateway it feeds.

Like an in-flight batcher, it gives every live request one token per step. It speaks
Triton's protocol, and the TensorRT-LLM protocol of the peer gateway `smg`.
"""

import asyncio
import json
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import h2.config
import h2.connection
import h2.events
import h2.settings
from google.protobuf.message import Message
from smg_grpc_proto import trtllm_service_pb2 as smg
from tokenizers import Tokenizer
from tritonclient.grpc import model_config_pb2
from tritonclient.grpc import service_pb2 as triton

WORDS = [" the", " of", " and", " to", " in", " is", " that", " for"]
TENSORS = Path(__file__).parents[2] / "tests" / "support" / "tensors.json"


def framed(message: Message) -> bytes:
    body = message.SerializeToString()
    return b"\0" + struct.pack(">I", len(body)) + body


def unary_replies() -> dict[str, Message]:
    signature = json.loads(TENSORS.read_text())["1.x"]
    metadata = triton.ModelMetadataResponse(name="tensorrt_llm", versions=["1"])
    config = model_config_pb2.ModelConfig(
        name="tensorrt_llm", backend="tensorrtllm", max_batch_size=4096
    )
    config.model_transaction_policy.decoupled = True
    for side, described, configured in (
        ("inputs", metadata.inputs, config.input),
        ("outputs", metadata.outputs, config.output),
    ):
        for t in signature[side]:
            wire = "FP32" if t["dtype"].startswith("$") else t["dtype"]
            kind = "STRING" if wire == "BYTES" else wire
            described.add(name=t["name"], datatype=wire, shape=[-1, *t["dims"]])
            entry = configured.add(name=t["name"], data_type=f"TYPE_{kind}", dims=t["dims"])
            if side == "inputs":
                entry.optional = bool(t.get("optional"))
    return {
        "ServerLive": triton.ServerLiveResponse(live=True),
        "ServerReady": triton.ServerReadyResponse(ready=True),
        "ModelReady": triton.ModelReadyResponse(ready=True),
        "ServerMetadata": triton.ServerMetadataResponse(name="triton", version="2.51.0"),
        "ModelMetadata": metadata,
        "ModelConfig": triton.ModelConfigResponse(config=config),
        "HealthCheck": smg.HealthCheckResponse(status="OK"),
        "Abort": smg.AbortResponse(success=True),
        "GetModelInfo": smg.GetModelInfoResponse(model_id="paced", max_seq_len=1 << 20),
        "GetServerInfo": smg.GetServerInfoResponse(version="1.2.1", backend="pytorch"),
    }


@dataclass
class Job:
    stream_id: int
    prompt: list[int]
    length: int
    tokens: list[bytes]
    last: bytes
    ending: bytes = b""
    arrived_at: float = field(default_factory=time.perf_counter)
    sent_at: list[float] = field(default_factory=list)


class Pacer:
    """Serves connections, and records when each prompt came and its tokens left."""

    def __init__(self, tokenizer: Tokenizer, step_s: float) -> None:
        self.step_s = step_s
        self.ids = [tokenizer.encode(w, add_special_tokens=False).ids[-1] for w in WORDS]
        self.replies = unary_replies()
        self.connections: set[Connection] = set()
        self.jobs: list[Job] = []

    async def serve(self, port: int) -> None:
        loop = asyncio.get_running_loop()
        async with await loop.create_server(lambda: Connection(self), "127.0.0.1", port):
            due = time.perf_counter()
            while True:
                due = max(due + self.step_s, time.perf_counter())
                await asyncio.sleep(due - time.perf_counter())
                for connection in list(self.connections):
                    connection.step()

    def track(self, job: Job) -> Job:
        self.jobs.append(job)
        return job

    def triton_job(self, stream_id: int, body: bytes) -> Job | None:
        request = triton.ModelInferRequest.FromString(body)
        raw = dict(zip((t.name for t in request.inputs), request.raw_input_contents, strict=True))
        if raw.get("stop") == b"\1":
            return None

        def response(token: int, final: bool = False) -> bytes:
            message = triton.ModelStreamInferResponse()
            out = message.infer_response
            out.model_name, out.model_version, out.id = "tensorrt_llm", "1", request.id
            out.parameters["triton_final_response"].bool_param = final
            values = {"output_ids": token, "sequence_length": 1}
            values |= {"batch_index": 0, "sequence_index": 0}
            for name in [o.name for o in request.outputs if o.name in values] or values:
                shape = [1, 1, 1] if name == "output_ids" else [1, 1]
                out.outputs.add(name=name, datatype="INT32", shape=shape)
                out.raw_output_contents.append(struct.pack("<i", values[name]))
            if any(o.name == "output_log_probs" for o in request.outputs):
                out.outputs.add(name="output_log_probs", datatype="FP32", shape=[1, 1, 1])
                out.raw_output_contents.append(struct.pack("<f", -0.5))
            return framed(message)

        length = struct.unpack("<i", raw["request_output_len"])[0]
        last = response(self.ids[(length - 1) % len(self.ids)], final=True)
        prompt = memoryview(raw["input_ids"]).cast("i").tolist()
        return self.track(Job(stream_id, prompt, length, [response(t) for t in self.ids], last))

    def smg_job(self, stream_id: int, body: bytes) -> Job:
        request = smg.GenerateRequest.FromString(body)

        def response(**fields: object) -> bytes:
            return framed(smg.GenerateResponse(request_id=request.request_id, **fields))

        tokens = [response(chunk={"token_ids": [t]}) for t in self.ids]
        ending = response(
            complete={"finish_reason": "length", "completion_tokens": request.max_tokens}
        )
        last = tokens[(request.max_tokens - 1) % len(tokens)]
        prompt = list(request.tokenized.input_token_ids)
        return self.track(Job(stream_id, prompt, request.max_tokens, tokens, last, ending))


class Connection(asyncio.Protocol):
    def __init__(self, pacer: Pacer) -> None:
        self.pacer = pacer
        self.h2 = h2.connection.H2Connection(
            h2.config.H2Configuration(client_side=False, header_encoding="utf-8")
        )
        self.methods: dict[int, str] = {}
        self.inbox: dict[int, bytes] = {}
        self.half_closed: set[int] = set()
        self.jobs: list[Job] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.write: Callable[[bytes], None] = transport.write  # type: ignore[attr-defined]
        codes = h2.settings.SettingCodes
        # Wide windows, as Triton's are, so that a long prompt arrives without round trips.
        wide = {codes.MAX_CONCURRENT_STREAMS: 1 << 20, codes.INITIAL_WINDOW_SIZE: 1 << 22}
        self.h2.local_settings = h2.settings.Settings(False, wide)
        self.h2.initiate_connection()
        self.h2.increment_flow_control_window(1 << 24)
        self.write(self.h2.data_to_send())
        self.pacer.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.pacer.connections.discard(self)

    def data_received(self, data: bytes) -> None:
        events = self.h2.receive_data(data)
        reset = {e.stream_id for e in events if isinstance(e, h2.events.StreamReset)}
        for event in events:
            if isinstance(event, h2.events.DataReceived):
                self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            if getattr(event, "stream_id", None) in reset:
                continue
            match event:
                case h2.events.RequestReceived(stream_id=sid, headers=headers):
                    self.methods[sid], self.inbox[sid] = dict(headers)[":path"], b""
                    self.h2.send_headers(
                        sid, [(":status", "200"), ("content-type", "application/grpc")]
                    )
                case h2.events.DataReceived(stream_id=sid, data=chunk):
                    self.read_messages(sid, chunk)
                case h2.events.StreamEnded(stream_id=sid):
                    self.half_closed.add(sid)
        if reset:
            self.jobs = [job for job in self.jobs if job.stream_id not in reset]
            self.half_closed -= reset
        self.flush()

    def read_messages(self, sid: int, chunk: bytes) -> None:
        pending = self.inbox[sid] + chunk
        while len(pending) >= 5 and len(pending) >= (end := 5 + int.from_bytes(pending[1:5])):
            body, pending = pending[5:end], pending[end:]
            path = self.methods[sid]
            if path.endswith("/ModelStreamInfer"):
                self.jobs += filter(None, [self.pacer.triton_job(sid, body)])
            elif path == "/trtllm.TrtllmService/Generate":
                self.jobs.append(self.pacer.smg_job(sid, body))
            elif self.knows(path):
                self.h2.send_data(sid, framed(self.pacer.replies[path.rpartition("/")[2]]))
        self.inbox[sid] = pending

    def knows(self, path: str) -> bool:
        method = path.rpartition("/")[2]
        return path.startswith(("/inference.", "/trtllm.")) and (
            method in self.pacer.replies or method in ("ModelStreamInfer", "Generate")
        )

    def step(self) -> None:
        stamps, unfinished = [], []
        for job in self.jobs:
            sent = len(job.sent_at)
            data = job.tokens[sent % len(job.tokens)]
            if sent >= job.length - 1:
                data = job.last if sent < job.length else job.ending
            if self.h2.local_flow_control_window(job.stream_id) < len(data):
                unfinished.append(job)
                continue
            if data:
                self.h2.send_data(job.stream_id, data)
            if sent < job.length:
                stamps.append(job.sent_at)
                unfinished.append(job)
        self.jobs = unfinished
        now = time.perf_counter()
        for sent_at in stamps:
            sent_at.append(now)
        self.flush()

    def flush(self) -> None:
        for sid in self.half_closed - {job.stream_id for job in self.jobs}:
            status = "0" if self.knows(self.methods.pop(sid)) else "12"
            self.h2.send_headers(sid, [("grpc-status", status)], end_stream=True)
            self.half_closed.remove(sid)
            del self.inbox[sid]
        self.write(self.h2.data_to_send())
