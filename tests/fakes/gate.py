"""A relay in front of a real server, through which that server can be taken away."""

import asyncio
import contextlib
import socket
from urllib.parse import urlsplit

BODY = b"<Error><Code>ServiceUnavailable</Code><Message>Try later</Message></Error>"
BUSY = b"HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%b"


class Gate:
    """`fault` is None, "503" or "reset". It applies to the requests that contain `only`."""

    def __init__(self, target, fault=None, only=""):
        self._target, self.fault, self.only = urlsplit(target), fault, only
        self._sock = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._sock.getsockname()[1]}"

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._relay, sock=self._sock)
        return self

    async def __aexit__(self, *_):
        self._server.close()

    async def _relay(self, asked, client):
        answers, server = await asyncio.open_connection(self._target.hostname, self._target.port)

        async def forward():
            while data := await asked.read(1 << 16):
                if self.fault and self.only.encode() in data:
                    body = b"" if data.startswith(b"HEAD") else BODY
                    client.write(BUSY % (len(body), body) if self.fault == "503" else b"")
                    break
                server.write(data)
            server.close()

        async def back():
            while data := await answers.read(1 << 16):
                client.write(data)
            client.close()

        with contextlib.suppress(ConnectionError, asyncio.CancelledError):
            await asyncio.gather(forward(), back())
