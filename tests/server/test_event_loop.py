import asyncio
import time

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

CALLS = 1000


async def test_grpcs_events_do_not_need_one_iteration_of_a_busy_loop_each(triton):
    async with grpc.aio.insecure_channel(triton.address) as channel:
        is_live = service_pb2_grpc.GRPCInferenceServiceStub(channel).ServerLive
        await is_live(service_pb2.ServerLiveRequest())
        calls = asyncio.gather(*(is_live(service_pb2.ServerLiveRequest()) for _ in range(CALLS)))
        iterations = 0
        while not calls.done():
            time.sleep(0.02)  # noqa: ASYNC251
            await asyncio.sleep(0)
            iterations += 1
    assert all(reply.live for reply in calls.result())
    assert iterations < CALLS / 4
