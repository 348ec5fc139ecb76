import logging

import pytest

from tests.support.gateway import command, running_gateway
from tests.support.tokenizers import folder

OPEN = {("get", "/health"), ("get", "/live")}


async def test_every_route_but_the_probes_and_static_pages_needs_a_key(triton, script, caplog):
    caplog.set_level(logging.INFO, "gateway")
    async with running_gateway(triton.address, api_key=["sesame", "other"]) as gateway:
        paths = (await gateway.get("/openapi.json")).json()["paths"]
        routes = {(method, path) for path in paths for method in paths[path]} | {
            ("post", "/playground/stream")
        }
        for method, path in routes:
            for headers in (
                {},
                {"authorization": "Bearer sesam"},
                {"x-api-key": "sesam"},
                {"authorization": "Bearer é".encode()},
            ):
                reply = await gateway.request(
                    method, path.format(name="ensemble", version=1, id=1), headers=headers
                )
                assert reply.status_code == (200 if (method, path) in OPEN else 401), path
        for page in "/", "/playground/app.js", "/docs":
            assert (await gateway.get(page)).status_code == 200
        assert (await gateway.get("/v1/models")).json()["error"]["code"] == "unauthorized"
        either = {"authorization": "Bearer stale", "x-api-key": "sesame"}
        assert (await gateway.get("/v1/models", headers=either)).status_code == 200
        gateway.headers["authorization"] = "bearer sesame"
        assert (await gateway.generate(script(" hi"))).status_code == 200
    assert "sesam" not in caplog.text + str([vars(record) for record in caplog.records])


async def test_cors_is_off_unless_the_origin_is_named(triton, gateway):
    async def allowed(client, origin):
        headers = {
            "origin": origin,
            "access-control-request-method": "POST",
            "access-control-request-headers": "authorization",
        }
        return (await client.options("/generate", headers=headers)).headers.get(
            "access-control-allow-origin"
        )

    assert await allowed(gateway, "https://a.example") is None
    async with running_gateway(
        triton.address, cors_origin=["https://a.example/"], api_key=["k"]
    ) as named:
        assert await allowed(named, "https://a.example") == "https://a.example"
        assert await allowed(named, "https://b.example") is None


@pytest.mark.slow
async def test_listening_beyond_loopback_without_a_key_is_warned_of():
    with command(
        "serve",
        "--tokenizer",
        folder("smollm2"),
        "--triton",
        "127.0.0.1:1",
        "--host",
        "0.0.0.0",
        "--port",
        0,
    ) as served:
        assert await served.says("set --api-key")


async def test_with_a_key_the_open_routes_do_not_say_why_a_model_is_down(triton):
    async with running_gateway(triton.address, model="typo", api_key="secret") as gateway:
        for path in ("/health", "/v2/health/ready"):
            reply = await gateway.get(path)
            assert reply.status_code == 503
            assert reply.json()["error"] == "No model is ready. The gateway's log says why."
        info = await gateway.get("/info", headers={"x-api-key": "secret"})
    assert "tensorrt_llm" in info.json()["models"][0]["warnings"][0]
