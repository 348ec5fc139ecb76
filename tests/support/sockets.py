"""HTTP by hand, for what no client library would send."""

import asyncio
import json
from contextlib import asynccontextmanager


def post(body, missing=0, headers=b""):
    """A request whose head announces `missing` more bytes than its body has."""
    data = json.dumps(body).encode()
    head = b"POST /generate HTTP/1.1\r\nhost: a\r\n%bcontent-length: %d\r\n\r\n"
    return head % (headers, len(data) + missing) + data


class Connection:
    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer

    async def send(self, data):
        self.writer.write(data)
        await self.writer.drain()

    async def reply(self):
        """The status and the JSON of the next unstreamed reply."""
        head = await asyncio.wait_for(self.reader.readuntil(b"\r\n\r\n"), 60)
        length = int(head.split(b"content-length: ")[1].split()[0])
        return int(head.split()[1]), json.loads(await self.reader.readexactly(length))

    async def is_closed(self):
        try:
            return await asyncio.wait_for(self.reader.read(), 60) == b""
        except ConnectionError:
            return True


@asynccontextmanager
async def connection_to(gateway, data=b""):
    url = gateway.base_url
    connection = Connection(*await asyncio.open_connection(url.host, url.port))
    try:
        await connection.send(data)
        yield connection
    finally:
        connection.writer.transport.abort()
