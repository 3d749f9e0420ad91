"""As much of a W&B server as the real library needs to open, continue and end a run."""

import json
from operator import itemgetter

from aiohttp import web


class WandbServer:
    def __init__(self):
        self.down = False
        self.runs, self.paths, self.files = {}, set(), {}

    def app(self):
        @web.middleware
        async def outage(request, handler):
            self.paths.add(request.path.split("/")[1])
            return web.Response(status=503) if self.down else await handler(request)

        app = web.Application(middlewares=[outage])
        app.router.add_post("/graphql", self._graphql)
        app.router.add_post("/files/{entity}/{project}/{run}/file_stream", self._stream)
        app.router.add_put("/upload", self._upload)
        return app

    def points(self, name, axis="step"):
        rows = [json.loads(row) for run in list(self.runs.values()) for row in run["history"]]
        return [(row[axis], row[name]) for row in rows if name in row]

    def tables(self):
        """The columns and rows of the last table of each step, as far as they have arrived."""
        return {
            step: itemgetter("columns", "data")(json.loads(self.files[table["path"]]))
            for step, table in self.points("completions")
            if table["path"] in self.files
        }

    def axes(self):
        """The metric that each is drawn against. The library numbers these fields."""
        (run,) = self.runs.values()
        metrics = json.loads(run["config"])["_wandb"]["value"]["m"]
        return {
            one.get("1") or one["2"]: metrics[one["5"] - 1]["1"] for one in metrics if "5" in one
        }

    async def _graphql(self, request):
        body = await request.json()
        query, given = body["query"], body.get("variables") or {}
        entity = {"id": "e", "name": "team"}
        if "upsertBucket" in query:
            fresh = {"history": [], "summary": "{}", "config": "{}"}
            run = self.runs.setdefault(given["name"], fresh)
            run |= {key: given[key] for key in ("config", "displayName", "project") if given[key]}
            project = {"id": "p", "name": run["project"], "entity": entity}
            data = {"upsertBucket": {"bucket": self._bucket(given["name"]) | {"project": project}}}
        elif "RunResumeStatus" in query:
            bucket = self._bucket(given["name"]) if given["name"] in self.runs else None
            data = {
                "model": {"id": "p", "name": given["project"], "entity": entity, "bucket": bucket}
            }
        elif "createRunFiles" in query:
            files = [
                {"name": name, "uploadUrl": f"{request.url.origin()}/upload?name={name}"}
                for name in given["files"]
            ]
            data = {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}
        elif "query ArtifactType" in query:
            data = {"project": {"artifact": None}}
        elif "createArtifact(" in query:  # as if it had these files; the run's own copy is uploaded
            artifact = {"id": "a", "state": "COMMITTED", "artifactSequence": {}}
            data = {"createArtifact": {"artifact": artifact}}
        elif "viewer" in query:
            data = {"viewer": {"id": "u", "entity": "team", "flags": "{}", "teams": {"edges": []}}}
        else:
            data = {}
        return web.json_response({"data": data})

    def _bucket(self, name):
        run = self.runs[name]
        return {
            "id": name,
            "name": name,
            "config": run["config"],
            "wandbConfig": '{"t": {}}',
            "summaryMetrics": run["summary"],
            "historyLineCount": len(run["history"]),
            "historyTail": json.dumps(run["history"][-1:]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
        }

    async def _stream(self, request):
        body, run = await request.json(), self.runs[request.match_info["run"]]
        files = body.get("files", {})
        if history := files.get("wandb-history.jsonl"):
            run["history"][history["offset"] :] = history["content"]
        if summary := files.get("wandb-summary.json"):
            run["summary"] = summary["content"][-1]
        run |= {key: body[key] for key in ("exitcode", "preempting") if key in body}
        return web.json_response({})

    async def _upload(self, request):
        self.files[request.query["name"]] = await request.read()
        return web.Response()
