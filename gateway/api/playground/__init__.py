"""The page at `GET /`, which draws a stream token by token."""

from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse

from gateway.api.http.context import AppContext
from gateway.api.http.encoding import event
from gateway.api.tgi.responder import GenerateResponder
from gateway.generation.generation import Ending
from gateway.model.registry import ModelRegistry
from gateway.stream import Token

FILES = {"/": "index.html", "/playground/style.css": "style.css", "/playground/app.js": "app.js"}
HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


class CallWithPieces(GenerateResponder):
    """`/generate_stream`, with each token's own bytes beside the text that it released."""

    def __init__(self, models: ModelRegistry, body: dict[str, Any]) -> None:
        super().__init__(models, body, always_stream=True)

    def events(self, position: int, tokens: list[Token], ending: Ending | None) -> bytes:
        member = self.members[position]
        contents: list[Any] = member.contents(tokens, ending)
        for content, token in zip(contents, tokens, strict=False):
            content["piece"] = list(member.model.tokenizer.piece(token.id))
        return b"".join(map(event, contents))


def page() -> APIRouter:
    """It needs no key; its calls do."""
    router = APIRouter(include_in_schema=False)

    def serve(path: str, name: str) -> None:
        @router.get(path)
        async def file() -> Response:
            return FileResponse(Path(__file__).with_name(name), headers=HEADERS)

    for path, name in FILES.items():
        serve(path, name)
    return router


def routes(context: AppContext) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @router.post("/playground/stream")
    async def stream(request: Request) -> Response:
        return await context.reply(request, CallWithPieces)

    return router
