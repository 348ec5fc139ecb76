"""HTTPS from clients, on a real process."""

import asyncio
import ssl

import httpx
import pytest
import trustme

from tests.support.gateway import Client, command, texts, workers_of
from tests.support.sockets import Connection, post
from tests.support.teams import config_text
from tests.support.tokenizers import ids

pytestmark = pytest.mark.slow


@pytest.fixture
def trusting(tmp_path):
    """Write a certificate and its key, and give a client's context that trusts them."""
    authority, context = trustme.CA(), ssl.create_default_context()
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(tmp_path / "key.pem")
    authority.private_key_pem.write_to_path(tmp_path / "other.pem")
    authority.configure_trust(context)
    return context


@pytest.mark.parametrize("workers", [1, 2])
async def test_streams_and_limits_hold_over_tls(triton, script, tmp_path, trusting, workers):
    top = "tls_cert = 'cert.pem'\ntls_key = 'key.pem'\nmax_total_tokens = 1_000_000"
    (file := tmp_path / "gateway.toml").write_text(config_text(triton, top))
    with command("serve", "--config", file, "--workers", workers) as served:
        async with Client(await served.url(), verify=trusting) as gateway:
            await gateway.get("/live", headers={"connection": "close"})
            (tmp_path / "cert.pem").unlink()  # A replaced worker must not need it.
            for worker in workers_of(served):
                worker.kill()
            assert "".join(texts(await gateway.events(script(" one two")))) == " one two"
            with pytest.raises(httpx.TransportError):
                await gateway.get(gateway.url.replace("https", "http"))

            async def sent(data):
                host, port = gateway.base_url.host, gateway.base_url.port
                connection = Connection(*await asyncio.open_connection(host, port, ssl=trusting))
                await connection.send(data)
                return connection

            refused = await sent(b"not HTTP\r\n\r\n")
            assert ((await refused.reply())[0], await refused.is_closed()) == (400, True)
            flood = script(ids(" word") * 200_000, burst=500, step_s=0.005, then="hang")
            deaf = await sent(post({"inputs": flood.prompt, "max_tokens": 300_000, "stream": True}))
            assert await flood.ended() == "stopped"
            deaf.writer.transport.abort()
    assert "Traceback" not in served.output()


@pytest.mark.parametrize(
    ("key", "sentence"),
    [(None, "needs both"), ("absent.pem", "No such file"), ("other.pem", "its own key")],
)
@pytest.mark.usefixtures("trusting")
async def test_a_bad_certificate_ends_the_command_with_one_sentence(tmp_path, key, sentence):
    flags = ["--tls-cert", "cert.pem", *(["--tls-key", key] if key else [])]
    with command("serve", "--port", 0, *flags, cwd=tmp_path) as served:
        assert await served.status() == 1
    [message] = served.messages()
    assert sentence in message
