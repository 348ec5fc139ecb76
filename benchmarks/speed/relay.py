"""What gRPC's client and uvicorn cost by themselves: no stops, metrics, checks or FastAPI."""

import gc
import struct
import sys
from functools import cache

import grpc
import orjson
import uvicorn
from tokenizers import Tokenizer
from tritonclient.grpc import service_pb2, service_pb2_grpc

source, model_dir, port = sys.argv[1:]
tokenizer = Tokenizer.from_file(f"{model_dir}/tokenizer.json")


@cache
def stub() -> service_pb2_grpc.GRPCInferenceServiceStub:
    channel = grpc.aio.insecure_channel(source, [("grpc.enable_http_proxy", 0)])
    return service_pb2_grpc.GRPCInferenceServiceStub(channel)


@cache
def text_of(raw_id: bytes) -> str:
    return tokenizer.decode(struct.unpack("<i", raw_id))


async def app(scope, receive, send) -> None:
    body = orjson.loads((await receive())["body"])
    inputs = {
        "input_ids": tokenizer.encode(body["prompt"]).ids,
        "request_output_len": [body["max_tokens"]],
    }
    request = service_pb2.ModelInferRequest(
        inputs=[{"name": name} for name in inputs],
        outputs=[{"name": "output_ids"}, {"name": "sequence_length"}],
        raw_input_contents=[struct.pack(f"<{len(ids)}i", *ids) for ids in inputs.values()],
    )
    await send({"type": "http.response.start", "status": 200})
    async for message in stub().ModelStreamInfer(iter([request])):
        text = text_of(message.infer_response.raw_output_contents[0])
        event = b"data: %b\n\n" % orjson.dumps({"choices": [{"text": text}]})
        await send({"type": "http.response.body", "body": event, "more_body": True})
    await send({"type": "http.response.body"})


gc.freeze()
uvicorn.run(app, port=int(port), log_level="error", lifespan="off", proxy_headers=False)
