import os
import shutil
from pathlib import Path

import jsonschema
import pytest

from tests.support.gateway import Client, command, events_of
from tests.support.tokenizers import folder

COUNT = " one two three four"


@pytest.mark.slow
async def test_the_openapi_page_is_true_of_real_calls(gateway, script):
    assert "://" not in (await gateway.get("/docs")).text
    document = (await gateway.get("/openapi.json")).json()
    good = {"prompt": script(COUNT).prompt, "stop": " two", "parameters": {"details": True}}
    failing = {"inputs": script(" one", then="fail").prompt}
    batch = {"requests": [good, failing]}
    bodies = [good, failing, batch, batch | {"stream": True}, {"inputs": "a", "model": "b"}]
    chat = {"messages": [{"role": "user", "content": "Describe"}], "logprobs": True}
    script(COUNT, prompt=(await gateway.post("/tokenize", json=chat)).json()["ids"])
    script(COUNT, prompt="Describe")
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    asking, messages = {"input": "Describe"}, {"messages": chat["messages"]}
    others = {
        "/v2": [{"text_input": "Describe", "id": "a"}, {"text_input": ""}],
        "/tokenize": [{"inputs": "a"}, chat],
        "/detokenize": [{"tokens": [5]}, {"tokens": [-1]}],
        "/v1/completions": [
            good,
            good | streamed | {"logprobs": 1},
            good | {"echo": True, "logprobs": 0},
        ],
        "/v1/chat/completions": [chat, chat | streamed],
        "/v1/embeddings": [{"input": ["a"]}],
        "/v1/responses": [asking, asking | streamed, {"input": []}],
        "/v1/responses/input_tokens": [asking],
        "/v1/messages": [messages, messages | streamed, messages | {"model": "b"}],
        "/v1/messages/count_tokens": [messages],
    }
    stored = (await gateway.post("/v1/responses", json=asking)).json()["id"]
    routes = [(path, *each) for path, its in document["paths"].items() for each in its.items()]
    for path, method, operation in routes:
        for body in (
            [None] if method != "post" else others.get(path[:3] if "/v2" in path else path, bodies)
        ):
            if body:
                content = operation["requestBody"]["content"]["application/json"]
                jsonschema.validate(body, content["schema"])
            reply = await gateway.request(
                method, path.format(name="tensorrt_llm", version=1, id=stored), json=body
            )
            if path.endswith("/ready"):
                assert (reply.status_code, reply.content) == (200, b"")
                continue
            kind = reply.headers["content-type"].partition(";")[0]
            schema = operation["responses"][str(reply.status_code)]["content"][kind]["schema"]
            assert schema
            read = {"text/event-stream": events_of, "text/plain": lambda reply: [reply.text]}
            for content in read.get(kind, lambda reply: [reply.json()])(reply):
                jsonschema.validate(content, schema | {"components": document["components"]})


NEW_API = """
from fastapi import Request

from gateway.api.common.encoding import event
from gateway.api.common.errors import ErrorEnvelope
from gateway.api.common.responder import Responder
from gateway.api.common.router import Router
from gateway.api.common.params.generation import GenerationParams
from gateway.api.common.params.normalize import Normalizer
from gateway.chat.request import ChatRequest, Message

NORMALIZER = Normalizer(params_type=GenerationParams, ignored=["say"])


class Envelope(ErrorEnvelope):
    def body(self, error, text=None):
        return {"oops": error.code}


class PartsResponder(Responder):
    stream = True

    def __init__(self, models, body):
        params, model = NORMALIZER.validate(NORMALIZER.normalize(body.items())), models.named(None)
        chat = model.chat.prepare(ChatRequest(messages=[Message(role="user", content=body["say"])]))
        self.generations = [params.chat_generation(model, chat)]

    def events(self, position, update):
        return b"".join(event({type(part).__name__: part.text}) for part in update.parts)

    def body(self, results):
        raise NotImplementedError


def routers(context):
    router = Router(envelope=Envelope())

    @router.post("/parts")
    async def parts(request: Request):
        return await context.reply(request, PartsResponder)

    return [router]
"""
NEW_FAMILY = """{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}(({{ m.reasoning_content }})){% endif %}{{ m.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


@pytest.mark.slow
async def test_a_new_api_is_one_folder_and_a_new_family_only_its_template(triton, script, tmp_path):
    copy = shutil.copytree(Path(__file__).parents[2] / "gateway", tmp_path / "gateway")
    (copy / "api" / "parts").mkdir()
    (copy / "api" / "parts" / "routes.py").write_text(NEW_API)
    (template := tmp_path / "chat.jinja").write_text(NEW_FAMILY)
    flags = ["--triton", triton.address, "--tokenizer", folder("smollm2"), "--port", 0]
    flags += ["--chat-template", template, "--api-key", "k"]
    with command("serve", *flags, env=os.environ | {"PYTHONPATH": str(tmp_path)}) as served:
        async with Client(await served.url()) as client:
            assert (await client.post("/parts")).json() == {"oops": "unauthorized"}
            client.headers["authorization"] = "Bearer k"
            prompt = await client.chat_ids([{"role": "user", "content": "Hi"}])
            script("(( so)) yes", prompt=prompt, then="fail")
            assert events_of(await client.post("/parts", json={"say": "Hi"})) == [
                {"Reasoning": " so"},
                {"Text": "yes"},
                {"oops": "backend_error"},
            ]


@pytest.mark.parametrize(
    ("method", "path", "status", "is_nested"),
    [
        ("GET", "/nowhere", 404, False),
        ("GET", "/generate", 405, False),
        ("GET", "/v1/completions", 405, True),
        ("POST", "/v1/nowhere", 404, True),
        ("POST", "/chat/completions", 404, True),
        ("POST", "/responses", 404, True),
        ("GET", "/v1/responses/resp_1/input_items", 404, True),
        ("POST", "/v1/v1/messages", 404, True),
    ],
)
async def test_a_wrong_route_gets_the_envelope_that_its_client_reads_and_the_routes(
    gateway, method, path, status, is_nested
):
    reply = await gateway.request(method, path)
    assert (reply.status_code, isinstance(reply.json()["error"], dict)) == (status, is_nested)
    for route in "/generate", "/v1/chat/completions", "/v1/responses", "/v1/messages", "/health":
        assert f"{route}," in reply.text
