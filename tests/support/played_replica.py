"""Replicas with no Triton behind them, whose responses a test plays by hand in any order."""

import asyncio
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from gateway.config.settings import Settings
from gateway.model.registry import ModelRegistry
from gateway.model.source import ModelSource
from gateway.tokenizer import Tokenizer
from gateway.triton.facts import Facts
from tests.support.gateway import shared_tokenizer
from tests.support.tokenizers import folder
from tests.support.triton import Repository


class PlayedRpc:
    """Keeps the promise of `Listener`: no call follows a final chunk, a failure or `stop`."""

    def __init__(self, listener):
        self.listener, self.is_open, self.sending = listener, True, asyncio.Future()

    def stop(self):
        self.is_open = False
        if not self.sending.done():
            self.sending.set_result(None)

    def respond(self, chunk):
        self.is_open = not chunk.final
        self.listener.on_chunk(chunk)

    def fail(self, error):
        self.is_open = False
        self.listener.on_failure(error)


class PlayedReplica:
    is_ready, in_flight, problem, facts = True, 0, "", Facts()
    breaker = SimpleNamespace(state="healthy", record=lambda error: None)

    def __init__(self, address, dialect, rpcs):
        self.address, self.dialect, self._rpcs = address, dialect, rpcs

    def start(self, encoded, listener, metadata=()):
        self._rpcs.append(rpc := PlayedRpc(listener))
        return rpc


@cache
def engine_config():
    with tempfile.TemporaryDirectory() as scratch:
        (repository := Repository(Path(scratch))).add("engine")
        text = (repository.models / "engine" / "config.pbtxt").read_text()
    return text_format.Parse(text, ModelConfig())


def model_of(settings):
    return ModelRegistry.load([ModelSource(settings)]).base_models[0]


@cache
def load_model(name):
    with patch.object(Tokenizer, "load", shared_tokenizer):
        return model_of(Settings(tokenizer=str(folder("smollm2")), served_name=name))


def with_played_replicas(model, rpcs, count=3):
    """Give a model new replicas of the engine dialect. Each RPC is appended to `rpcs`."""
    dialect = model.fleet.dialect_for([engine_config()])
    model.fleet.replicas = [PlayedReplica(f"r{n}", dialect, rpcs) for n in range(count)]
    return model


async def settle():
    """Let every task that can go on do so."""
    for _ in range(8):
        await asyncio.sleep(0)
