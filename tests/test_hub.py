"""The real hub client, against a server on loopback that answers as the hub does."""

import functools
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rljob import hub
from rljob.api.errors import JobError
from rljob.api.training import Model

COMMIT, CONFIG = "c0ffee" + "0" * 34, b'{"model_type": "qwen3"}'
ANSWERS = {
    "good": (200, {"X-Repo-Commit": COMMIT, "ETag": '"abc"'}),
    "misspelt": (401, {"X-Error-Code": "RepoNotFound"}),
    "gated": (403, {"X-Error-Code": "GatedRepo"}),
    "bad-token": (401, {"X-Error-Message": "Invalid credentials in Authorization header"}),
    "no-branch": (404, {"X-Error-Code": "RevisionNotFound"}),
    "no-config": (404, {"X-Error-Code": "EntryNotFound"}),
    "down": (503, {}),
}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, headers = ANSWERS[self.path.split("/")[2]]
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(CONFIG)}).items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(CONFIG)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def local_hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        local = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path}
        download = functools.partial(hub.hf_hub_download, token=False, **local)
        monkeypatch.setattr(hub, "hf_hub_download", download)
        monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(time, "sleep", lambda _: None)  # between the client's retries
        yield
        server.shutdown()


def test_a_branch_is_pinned_to_its_commit():
    model = Model(name="org/good")
    assert hub.resolve(model) == COMMIT
    assert hub.read_config(model, COMMIT) == {"model_type": "qwen3"}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("misspelt", "check the name"),
        ("gated", "accept its terms"),
        ("bad-token", "HF_TOKEN"),
        ("no-branch", "no revision 'main'"),
        ("no-config", "no config.json"),
    ],
)
def test_a_refusal_is_final_and_says_what_to_do(name, words):
    with pytest.raises(JobError, match=words) as raised:
        hub.resolve(Model(name=f"org/{name}"))
    assert (type(raised.value), raised.value.reason) == (JobError, "InvalidModel")


def test_an_outage_is_told_from_a_refusal():
    with pytest.raises(hub.HubUnreachable, match="503"):
        hub.resolve(Model(name="org/down"))
