"""A sandbox's connection to the coordinator."""

from __future__ import annotations

import http.client
import json
import sys
import time
import uuid
from typing import Any
from urllib.parse import urlsplit

PREFIX = "/sandbox/v1"
SETUP, CODE, POLL = "/setup", "/code", "/poll"
TOKEN_VARIABLE = "RLJOB_SANDBOX_TOKEN"
SILENT_SECONDS = 10
FAULTS = (OSError, http.client.HTTPException, ValueError)


class Link:
    def __init__(self, url: str, name: str, token: str) -> None:
        self.url, self._token = url, token
        self.identity = {"name": name, "instance": uuid.uuid4().hex}
        self._fault = ""

    def send(self, path: str, state: dict[str, Any] | None = None) -> http.client.HTTPConnection:
        """Make a request. The caller closes the connection."""
        connection = http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=SILENT_SECONDS)
        body = None if state is None else json.dumps({**self.identity, **state})
        headers = {"Authorization": f"Bearer {self._token}"}
        connection.request("POST" if body else "GET", PREFIX + path, body, headers)
        return connection

    def receive(self, connection: http.client.HTTPConnection) -> http.client.HTTPResponse:
        response = connection.getresponse()
        if response.status != 200:
            raise ValueError(f"it answers {response.status}: {response.read(300)!r}")
        self._fault = ""
        return response

    def ask(self, path: str, state: dict[str, Any] | None = None) -> Any:
        connection = self.send(path, state)
        try:
            return json.load(self.receive(connection))
        finally:
            connection.close()

    def pause(self, fault: Exception) -> None:
        """Wait a moment after one of `FAULTS`. The trainer may be restarting."""
        if str(fault) != self._fault:
            self._fault = str(fault)
            print("waiting for the trainer:", fault, file=sys.stderr, flush=True)
        time.sleep(1)
