"""The kinds of request in the soak, and how each must end."""

import asyncio
import json
import random
from collections.abc import Iterator
from os.path import commonprefix
from typing import NamedTuple, Self

from tests.chat.families import BOTH, CALLS, TOOLS
from tests.support.gateway import Client
from tests.support.triton import Repository

TEXT, STOP = " the end is 🦜 not the end.", "ot the"
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
# The errors with which a replica's fault may end a request, on any API.
FAULT_CODES = {"backend_unavailable", "backend_timeout", "backend_error"}
REFUSED = "429"


class Kind(NamedTuple):
    name: str
    share: float
    route: str
    body: dict
    ending: str = ""  # None is expected if the client does not stay.
    text: str = TEXT
    raw: str = ""  # What may be held back, and so come before an error: a call, or part of a stop.


class Requests:
    """Sends requests over raw sockets, and judges each reply."""

    def __init__(self, port: int, kinds: list[Kind]) -> None:
        self._port, self._kinds = port, kinds

    @classmethod
    async def scripted(cls, repository: Repository, gateway: Client) -> Self:
        encode = gateway.model.tokenizer.encode

        def prompt(text: str, **behaviour: object) -> dict:
            return {"inputs": repository.script(encode(text), **behaviour).prompt}

        async def chat(said: list[str], reply: str = TEXT, **fields: object) -> list[dict]:
            roles = ["user", "assistant"] * len(said)
            messages = [{"role": r, "content": t} for r, t in zip(roles, said, strict=False)]
            ids, output = await gateway.chat_ids(messages, **fields), encode(reply)
            for sent in range(len(output) + 1):  # A stream may be resumed after any token.
                repository.script(output[sent:], prompt=ids + output[:sent], step_s=0.002)
            return messages

        good = prompt(TEXT, step_s=0.002)
        on_vllm = prompt(TEXT) | {"model": "vllm", "max_tokens": 30}
        overrun = prompt(TEXT, honours_stops=False) | {"stop": " is"}
        flood = prompt(" word" * 60_000, burst=2000, then="hang") | {"max_tokens": 70_000}
        guided = good | {"grammar": {"type": "regex", "value": "[ a-z🦜]+[.]"}}
        calling = {"messages": await chat(["Hi"], BOTH["hermes"], tools=TOOLS), "tools": TOOLS}
        calls = "".join(name + arguments for name, arguments in CALLS)
        stopped = "stop_sequence", TEXT.partition(STOP)[0], STOP[:-1]
        kinds = [
            Kind("vLLM", 4, "/generate", on_vllm, "eos_token"),
            Kind("vLLM, stop", 2, "/generate", on_vllm | {"stop": STOP}, *stopped),
            Kind("vLLM, leaves", 2, "/generate", on_vllm),
            Kind("plain", 17, "/generate", good | {"stop": " the end is near"}, "eos_token"),
            Kind("stop", 12, "/generate", good | {"stop": STOP}, *stopped),
            Kind("overrun", 6, "/generate", overrun, "stop_overrun", " the end"),
            Kind("bad", 10, "/generate", good | {"max_tokens": -1}, "invalid_request", ""),
            Kind("grammar", 8, "/generate", guided, "eos_token"),
            Kind("tool calls", 6, CHAT, calling, "tool_calls", calls, BOTH["hermes"]),
            Kind("leaves", 11.9, "/generate", good),
            Kind("stops reading", 0.1, "/generate", flood),
        ]
        for number in range(4):  # Several chats, so that routing sends some to each replica.
            short = await chat([f"Chat {number}"])
            long = await chat([f"Chat {number}:" + " word" * 400] * 21)
            kinds += [
                Kind("long chat", 1.25, CHAT, {"messages": long}, "stop"),
                Kind("Responses", 2, RESPONSES, {"input": short}, "response.completed"),
                Kind("Messages", 2, MESSAGES, {"messages": short, "max_tokens": 99}, "end_turn"),
            ]
        return cls(gateway.base_url.port, kinds)

    def draw(self, count: int) -> list[Kind]:
        return random.choices(self._kinds, [kind.share for kind in self._kinds], k=count)

    async def send(self, kind: Kind, key: str) -> str:
        """The outcome: the kind's name, a refusal, a replica's fault, or what was WRONG."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port, limit=2**16)
        body = json.dumps(kind.body | {"stream": True}).encode()
        head = (
            f"POST {kind.route} HTTP/1.0\r\nx-api-key: {key}\r\ncontent-length: {len(body)}\r\n\r\n"
        )
        writer.write(head.encode() + body)
        try:
            if kind.ending:
                return judge(kind, await asyncio.wait_for(reader.read(), 60))
            await asyncio.sleep(4 if kind.name == "stops reading" else random.random() * 0.05)
            return kind.name
        finally:
            writer.transport.abort()


def judge(kind: Kind, reply: bytes) -> str:
    if reply.startswith(b"HTTP/1.1 429"):
        return REFUSED
    lines = reply.decode().splitlines()
    events = [json.loads(line.removeprefix("data: ")) for line in lines if line.endswith("}")]
    endings = list(filter(None, map(ending_of, events)))
    text = "".join(piece for event in events for piece in text_of(event))
    if endings == [kind.ending] and text == kind.text:
        return kind.name
    # An error releases what was held back: half a character, or an unfinished call as text.
    held = text.removeprefix(commonprefix([text, kind.text])).rstrip("\ufffd")  # noqa: RUF071
    has_begun = reply.startswith(b"HTTP/1.1 200")
    # A Responses stream that has begun fails with two events: `error`, then `response.failed`.
    closing = ["response.failed"] if kind.route == RESPONSES and has_begun else []
    is_fault = endings in ([code, *closing] for code in FAULT_CODES)
    if is_fault and held in kind.raw and kind.name != "bad":
        return endings[0]
    return f"WRONG: {kind.name} gave {endings} and {text!r}"


def ending_of(event: dict) -> str | None:
    match event:
        case {"type": "response.completed" | "response.failed"}:
            return event["type"]
        case (
            {"details": {"finish_reason": ending}}
            | {"choices": [{"finish_reason": ending}]}
            | {"delta": {"stop_reason": ending}}
            | {"error": str(), "code": ending}
            | {"error": {"code": ending}}
        ):
            return ending
    return None


def text_of(event: dict) -> Iterator[str]:
    match event:
        case (
            {"token": {"text": text}}
            | {"type": "response.output_text.delta", "delta": text}
            | {"delta": {"text": text}}
        ):
            yield text
        case {"choices": [{"delta": delta}]}:
            yield delta.get("content") or ""
            for call in delta.get("tool_calls", []):
                yield call["function"]["name"] + call["function"]["arguments"]
