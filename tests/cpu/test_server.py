"""The real Triton that the demo and the tests start."""

import socket

import pytest

from gateway.cpu.server import Triton, running_triton

pytestmark = [pytest.mark.triton, pytest.mark.slow]


def test_tritons_port_is_held_while_its_models_load(tmp_path, monkeypatch):
    wait_until_ready = Triton.wait_until_ready

    def try_to_take_the_port(triton):
        host, port = triton.address.split(":")
        with socket.socket() as other, pytest.raises(OSError, match="already in use"):
            other.bind((host, int(port)))
        wait_until_ready(triton)

    monkeypatch.setattr(Triton, "wait_until_ready", try_to_take_the_port)
    with running_triton(tmp_path) as triton:
        socket.create_connection(triton.address.split(":")).close()
