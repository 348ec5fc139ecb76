"""The playground's static files, and the streaming routes that its page calls."""

from pathlib import Path

from fastapi import Request, Response
from fastapi.responses import FileResponse

from gateway.api.common.app_context import AppContext
from gateway.api.common.router import Router
from gateway.api.playground.responders import PlaygroundChatResponder, PlaygroundResponder

ASSETS = ("style.css", "app.js", "conversation.js", "dom.js", "drawing.js", "gateway.js")
FILES = {"/": "index.html"} | {f"/playground/{name}": name for name in ASSETS}
HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def routers(context: AppContext) -> list[Router]:
    if not context.settings.playground:
        return []
    files = Router(include_in_schema=False, needs_key=False)
    streams = Router(include_in_schema=False)

    def serve(path: str, name: str) -> None:
        @files.get(path)
        async def file() -> Response:
            return FileResponse(Path(__file__).with_name(name), headers=HEADERS)

    for path, name in FILES.items():
        serve(path, name)

    @streams.post("/playground/stream")
    async def stream(request: Request) -> Response:
        return await context.reply(request, PlaygroundResponder)

    @streams.post("/playground/chat")
    async def chat(request: Request) -> Response:
        return await context.reply(request, PlaygroundChatResponder)

    return [files, streams]
