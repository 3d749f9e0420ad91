"""A server on loopback that answers as the Hugging Face hub does, and counts what it sends."""

import contextlib
import hashlib
import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" + "0" * 34
REFUSALS = {
    "misspelt": (401, {"X-Error-Code": "RepoNotFound"}),
    "gated": (403, {"X-Error-Code": "GatedRepo"}),
    "bad-token": (401, {"X-Error-Message": "Invalid credentials in Authorization header"}),
    "no-branch": (404, {"X-Error-Code": "RevisionNotFound"}),
    "no-config": (404, {"X-Error-Code": "EntryNotFound"}),
    "mirror": (404, {}),
    "down": (503, {}),
}
"""By the model's name. Any other model has the hub's `files`."""


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {"config.json": b'{"model_type": "qwen3"}', "tokenizer.json": b"{}"}
        self.refused = {}
        """By file, a key of REFUSALS."""
        self.asked = []
        self.sent = Counter()
        """Bytes, by file."""
        self.flowing = threading.Event()
        """While it is clear, weights stop halfway."""
        self.flowing.set()

    def shard(self, count, size):
        """Give the model its weights, and return their names."""
        names = [f"model-{number}.safetensors" for number in range(count)]
        self.files |= {name: bytes([number]) * size for number, name in enumerate(names)}
        index = {"metadata": {"total_size": count * size}, "weight_map": {n: n for n in names}}
        self.files["model.safetensors.index.json"] = json.dumps(index).encode()
        return names


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, (_, _, model, *_, name) = self.server, self.path.split("/")
        hub.asked.append(name)
        body = hub.files.get(name, b"")
        refusal = REFUSALS.get(hub.refused.get(name, model if body else "no-config"))
        found = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
        status, headers = refusal or (200, found)
        self.send_response(status)
        for header, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(header, value)
        self.end_headers()
        return name, body

    def do_GET(self):
        name, body = self.do_HEAD()
        with contextlib.suppress(ConnectionError):
            self._send(name, body[: len(body) // 2])
            if name.endswith(".safetensors"):
                self.server.flowing.wait()
            self._send(name, body[len(body) // 2 :])

    def _send(self, name, data):
        self.wfile.write(data)
        self.server.sent[name] += len(data)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.flowing.set()
            hub.shutdown()
