"""A server on loopback that takes uploads as the Hugging Face hub does, by its client's source.

It speaks Git LFS's basic transfer, and not Xet.
"""

import base64
import contextlib
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import yaml

WRITER, READER = "write-token", "read-token"
USER = "me"
REPO = r"([\w.-]+/[\w.-]+)"


@dataclass
class Repository:
    private: bool = True
    gated: bool = False
    history: list = field(default_factory=lambda: [{".gitattributes": b"*.safetensors lfs"}])
    """The files after each commit."""

    @property
    def files(self):
        return self.history[-1]

    @property
    def head(self):
        return f"{len(self.history):040x}"


class Refusal(Exception):
    """A status, a message and perhaps the hub's code for it."""


class RepositoryHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Requests)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.objects = {}, {}
        self.on_upload = lambda: None
        """Called as a large file arrives."""


class Requests(BaseHTTPRequestHandler):
    def handle_any(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        status, headers, path = 200, {}, urlsplit(self.path).path
        try:
            for pattern, answer in ROUTES.items():
                if match := re.fullmatch(pattern, path):
                    body = answer(self, *match.groups())
                    break
            else:
                raise Refusal(404, f"no route {path}")
        except Refusal as refusal:
            status, message, *code = refusal.args
            body = {"error": message}
            headers = {"X-Error-Message": message, "X-Error-Code": "".join(code)}
        if isinstance(body, tuple):
            body, headers = body
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_HEAD = do_POST = do_PUT = handle_any

    def log_message(self, *_):
        pass

    def find(self, name):
        if name not in self.server.repositories:
            raise Refusal(404, "Repository not found", "RepoNotFound")
        return self.server.repositories[name]

    def may_write(self, name):
        if self.token != WRITER or not name.startswith(f"{USER}/"):
            raise Refusal(403, f"You don't have the rights to write to {name}")
        return {}

    def whoami(self):
        if self.token not in (WRITER, READER):
            raise Refusal(401, "Invalid credentials in Authorization header")
        return {"name": USER}

    def create(self):
        asked = json.loads(self.body)
        self.may_write(name := f"{asked['organization']}/{asked['name']}")
        self.server.repositories[name] = Repository(asked.get("visibility") == "private")
        return {"url": f"{self.server.url}/{name}"}

    def info(self, name):
        found = self.find(name)
        siblings = [{"rfilename": path} for path in found.files]
        return {"id": name, "sha": found.head, "private": found.private, "siblings": siblings}

    def tree(self, name):
        return [
            {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for path, data in self.find(name).files.items()
        ]

    def download(self, name, path):
        if (found := self.find(name)).gated:
            raise Refusal(403, "Access is restricted", "GatedRepo")
        if (data := found.files.get(path)) is None:
            raise Refusal(404, "Entry not found", "EntryNotFound")
        return data, {"X-Repo-Commit": found.head, "ETag": hashlib.sha1(data).hexdigest()}

    def validate(self):
        metadata = yaml.safe_load(json.loads(self.body)["content"].split("---\n")[1])
        if not re.fullmatch(REPO, metadata.get("base_model", "a/b")):
            raise Refusal(400, '"base_model" is not valid. Use a model id')
        return {}

    def preupload(self, name):
        self.may_write(name)
        modes = {True: "lfs", False: "regular"}
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        return {
            "files": [
                {"path": path, "uploadMode": modes[".safetensors" in path], "shouldIgnore": False}
                for path in paths
            ]
        }

    def batch(self, name):
        self.may_write(name)
        return {
            "objects": [
                one | {"actions": {"upload": {"href": f"{self.server.url}/lfs/{one['oid']}"}}}
                for one in json.loads(self.body)["objects"]
            ]
        }

    def store(self, oid):
        self.server.on_upload()
        if hashlib.sha256(self.body).hexdigest() != oid:
            raise Refusal(400, "The digest differs")
        self.server.objects[oid] = self.body
        return {}

    def commit(self, name):
        self.may_write(name)
        found = self.find(name)
        files = dict(found.files)
        for line in map(json.loads, self.body.splitlines()):
            match line["key"], line["value"]:
                case "header", value if value.get("parentCommit", found.head) != found.head:
                    raise Refusal(412, "A commit has happened since")
                case "file", value:
                    files[value["path"]] = base64.b64decode(value["content"])
                case "lfsFile", value:
                    files[value["path"]] = self.server.objects[value["oid"]]
                case "deletedFile", value:
                    del files[value["path"]]
        found.history.append(files)
        url = f"{self.server.url}/{name}/commit/{found.head}"
        return {"commitUrl": url, "commitOid": found.head}


ROUTES = {
    "/api/whoami-v2": Requests.whoami,
    "/api/repos/create": Requests.create,
    "/api/validate-yaml": Requests.validate,
    rf"/api/models/{REPO}(?:/revision/\w+)?": Requests.info,
    rf"/api/models/{REPO}/tree/\w+": Requests.tree,
    f"/api/models/{REPO}/auth-check/write": Requests.may_write,
    f"/api/models/{REPO}/preupload/main": Requests.preupload,
    f"/api/models/{REPO}/commit/main": Requests.commit,
    rf"/{REPO}\.git/info/lfs/objects/batch": Requests.batch,
    rf"/{REPO}/resolve/\w+/(.+)": Requests.download,
    r"/lfs/(\w+)": Requests.store,
}


@contextlib.contextmanager
def serve():
    with RepositoryHub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
