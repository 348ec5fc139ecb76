import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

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


async def test_events_left_over_from_a_closed_loop_hold_up_no_call(triton):
    async def start_calls():
        channel = grpc.aio.insecure_channel(triton.address)
        is_live = service_pb2_grpc.GRPCInferenceServiceStub(channel).ServerLive
        return channel, [is_live(service_pb2.ServerLiveRequest()) for _ in range(100)]

    def start_calls_and_close_the_loop():
        with closing(asyncio.new_event_loop()) as loop:
            started = loop.run_until_complete(start_calls())
        time.sleep(0.3)  # Their events arrive while no loop reads them.
        return started

    async with grpc.aio.insecure_channel(triton.address) as channel:
        is_live = service_pb2_grpc.GRPCInferenceServiceStub(channel).ServerLive
        await is_live(service_pb2.ServerLiveRequest())
        with ThreadPoolExecutor(1) as thread:
            _, calls = thread.submit(start_calls_and_close_the_loop).result()
        assert (await asyncio.wait_for(is_live(service_pb2.ServerLiveRequest()), 10)).live
    assert not all(call.done() for call in calls)
