"""Running Triton's requests as tasks, on a thread that has vLLM's event loop."""

import asyncio
import json
import os
import secrets
import signal
import threading
from collections.abc import Coroutine
from contextlib import aclosing
from pathlib import Path
from typing import Any, TypeVar

import triton_python_backend_utils as pb_utils

from vllm_tokens import operations
from vllm_tokens.description import VERSION, describe
from vllm_tokens.engine import Engine
from vllm_tokens.errors import Refusal, protocol_error
from vllm_tokens.load_metrics import LoadMetrics
from vllm_tokens.outbox import Outbox, Recipient

T = TypeVar("T")

WATCH_EVERY_S = 1.0


class Server:
    """Owns the engine. Every method but the three that Triton's thread calls runs on the loop."""

    def __init__(self, folder: Path, metric_labels: dict[str, str]) -> None:
        self._loop, self._outbox = asyncio.new_event_loop(), Outbox()
        self._running: dict[str, asyncio.Task[None]] = {}  # By Triton's request id.
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._triton_pid = os.getppid()
        self._engine = self._wait_for(Engine.start(folder))
        self._load_metrics = LoadMetrics(metric_labels)
        self._watching = asyncio.run_coroutine_threadsafe(self._watch(), self._loop)

    def submit(self, request: Any) -> None:
        # The tensors are copied now, because Triton frees them when `execute` returns.
        inputs = {tensor.name(): tensor.as_numpy().tolist() for tensor in request.inputs()}
        parameters = inputs["parameters"] = json.loads(request.parameters())
        channel = parameters.pop("channel", None) or secrets.token_hex()
        recipient = Recipient(request.request_id(), channel, request.get_response_sender())
        self._loop.call_soon_threadsafe(self._start, recipient, inputs)

    def close(self) -> None:
        self._watching.cancel()
        self._wait_for(self._shut_down())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._load_metrics.close()

    def _wait_for(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _start(self, recipient: Recipient, inputs: dict[str, Any]) -> None:
        def on_done(task: asyncio.Task[None]) -> None:
            if self._running.get(recipient.id) is task:
                del self._running[recipient.id]
            if not recipient.has_ended:
                self._outbox.add(recipient, {"finish": "aborted"})

        self._outbox.open(recipient)
        task = asyncio.create_task(self._answer(recipient, inputs))
        task.add_done_callback(on_done)
        self._running.setdefault(recipient.id, task)

    async def _answer(self, recipient: Recipient, inputs: dict[str, Any]) -> None:
        """Answer one request. Whatever goes wrong ends that request alone, with an error code."""
        try:
            request = json.loads(inputs["gateway_request"][0])
            if request["operation"] == "describe":
                described = await asyncio.to_thread(describe, self._engine, request)
                self._outbox.add(recipient, {"description": described, "finish": "done"})
            elif request.get("version") != VERSION:
                raise Refusal("wrong_version", f"This model speaks version {VERSION}.")
            elif request["operation"] == "abort":
                self._abort(request["ids"])
                self._outbox.add(recipient, {"finish": "done"})
            else:
                updates = operations.run(self._engine, recipient.id, request, inputs)
                async with aclosing(updates):
                    async for update in updates:
                        self._outbox.add(recipient, update)
        except Exception as error:
            if not recipient.has_ended:
                details = protocol_error(error, self._engine.llm.model_config.model)
                self._outbox.add(recipient, {"finish": "error", "error": details})

    def _abort(self, request_ids: list[str]) -> None:
        for request_id in request_ids:
            if task := self._running.get(request_id):
                task.cancel()

    async def _watch(self) -> None:
        """Abort the requests of gateway workers that have died, and notice a dead engine."""
        while not self._engine.llm.errored:
            try:
                self._abort(self._outbox.abandoned_ids())
                self._load_metrics.update()
            except Exception as error:  # The watch on the engine must go on whatever fails.
                pb_utils.Logger.log_error(f"Cannot check on the open requests: {error!r}")
            await asyncio.sleep(WATCH_EVERY_S)
        # Triton would go on reporting the model as ready, and a dead engine cannot be restarted.
        pb_utils.Logger.log_error("vLLM's engine has died. Stopping Triton, to be restarted.")
        os.kill(self._triton_pid, signal.SIGTERM)

    async def _shut_down(self) -> None:
        self._abort(list(self._running))
        await asyncio.gather(*self._running.values(), return_exceptions=True)
        self._engine.llm.shutdown()
