"""The playground's static files, and the streaming route that its page calls."""

from pathlib import Path
from typing import Any

from fastapi import Request, Response
from fastapi.responses import FileResponse

from gateway.api.http.context import AppContext
from gateway.api.http.encoding import event
from gateway.api.http.router import Router
from gateway.api.tgi.responder import GenerateResponder
from gateway.generation.leg import Ending
from gateway.model.registry import ModelRegistry
from gateway.stream import Token

FILES = {"/": "index.html", "/playground/style.css": "style.css", "/playground/app.js": "app.js"}
HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


class PlaygroundResponder(GenerateResponder):
    """`/generate_stream` with each token's own bytes added, so the page can show hold-back."""

    def __init__(self, models: ModelRegistry, body: dict[str, Any]) -> None:
        super().__init__(models, body, always_stream=True)

    def events(self, position: int, tokens: list[Token], ending: Ending | None) -> bytes:
        item = self.items[position]
        contents: list[Any] = item.events(tokens, ending)
        for content, token in zip(contents, tokens, strict=True):
            content["piece"] = list(item.model.tokenizer.piece(token.id))
        return b"".join(map(event, contents))


def routers(context: AppContext) -> list[Router]:
    return [_file_router(), _stream_router(context)] if context.settings.playground else []


def _file_router() -> Router:
    router = Router(include_in_schema=False, needs_key=False)

    def serve(path: str, name: str) -> None:
        @router.get(path)
        async def file() -> Response:
            return FileResponse(Path(__file__).with_name(name), headers=HEADERS)

    for path, name in FILES.items():
        serve(path, name)
    return router


def _stream_router(context: AppContext) -> Router:
    router = Router(include_in_schema=False)

    @router.post("/playground/stream")
    async def stream(request: Request) -> Response:
        return await context.reply(request, PlaygroundResponder)

    return router
