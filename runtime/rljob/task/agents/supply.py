"""The sandboxes' routes: their program, the agent's files, and the calls for work."""

import io
import tarfile
import zipfile
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
from aiohttp import web

from rljob.api.agent import PROGRAM_ROUTE
from rljob.api.limits import MIB
from rljob.api.spec import Spec
from rljob.core import serving
from rljob.core.bundle import adapter_folder, datasets
from rljob.core.digest import digest, file_digest
from rljob.store.layout import ADAPTER_FILES
from rljob.task.agents.gateway import BODY_LIMIT
from rljob.task.agents.sandbox import link
from rljob.task.agents.sandboxes import Sandboxes, SandboxState
from rljob.task.code.archive import MOST_FILES, walk

ROOT = Path(__file__).parents[3]
SOURCES = ("rljob/task/agents/sandbox/*.py", "rljob/core/processes/keeper.py")
MAIN = "from rljob.task.agents.sandbox.main import main\n\nmain()\n"
MOST_BYTES = 64 * MIB
"""Each episode gets a copy of them."""
FILE_TIME = 1_600_000_000
"""One for all files, so that the same files make the same archive in every attempt."""


@dataclass(frozen=True)
class Supplies:
    """What a sandbox needs before its first episode."""

    program: Path
    code: Path
    setup: dict[str, Any]
    left_out: list[str]
    """The files for which the archive had no room."""


def prepare(spec: Spec, code: Path, scratch: Path) -> Supplies:
    assert spec.agent
    program, archive = scratch / "sandbox.pyz", scratch / "code.tar"
    program.write_bytes(_program())
    data = {code / dataset.source for dataset in datasets(spec) if dataset.source}
    if adapter := adapter_folder(spec):
        data |= {code / adapter / name for name in ADAPTER_FILES}
    left_out = _pack(code, data, archive)
    setup = spec.agent.model_dump(include={"function", "command", "args"})
    setup["requirements"] = spec.agent.requirements or (spec.code.requirements if spec.code else [])
    setup["digest"] = digest([setup, file_digest(program), file_digest(archive)])
    return Supplies(program, archive, setup, left_out)


def routes(supplies: Supplies, sandboxes: Sandboxes, token: str) -> web.Application:
    """An app to put under `link.PREFIX`."""

    async def program(_: web.Request) -> web.FileResponse:
        return web.FileResponse(supplies.program)

    async def code(_: web.Request) -> web.FileResponse:
        return web.FileResponse(supplies.code)

    async def setup(_: web.Request) -> web.Response:
        return web.json_response(supplies.setup)

    async def poll(request: web.Request) -> web.Response:
        try:
            state = msgspec.json.decode(await request.read(), type=SandboxState)
        except msgspec.DecodeError as problem:
            return serving.error(400, str(problem))
        return web.Response(body=msgspec.json.encode(await sandboxes.poll(state)))

    app = serving.application(token, limit=BODY_LIMIT)
    app.router.add_get(PROGRAM_ROUTE.removeprefix(link.PREFIX), program)
    app.router.add_get(link.CODE, code)
    app.router.add_get(link.SETUP, setup)
    app.router.add_post(link.POLL, poll)
    return app


def _program() -> bytes:
    """A zip that Python can run, with the sandbox's modules in otherwise empty packages."""
    paths = [path.relative_to(ROOT) for pattern in SOURCES for path in ROOT.glob(pattern)]
    files = {folder / "__init__.py": "" for path in paths for folder in path.parents[:-1]}
    files |= {path: (ROOT / path).read_text() for path in paths} | {Path("__main__.py"): MAIN}
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for path, text in sorted(files.items()):
            archive.writestr(zipfile.ZipInfo(str(path)), text)
    return buffer.getvalue()


def _pack(code: Path, data: set[Path], archive: Path) -> list[str]:
    """Leave the datasets out, as the model's own code could read the answers in them."""

    def plain(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        return entry.replace(mtime=FILE_TIME, uid=0, gid=0, uname="", gname="", deep=False)

    paths = (found.path for found in islice(walk(code), 10 * MOST_FILES))
    wanted = [one for one in paths if one.suffix == ".py" or data.isdisjoint([one, *one.parents])]
    room, left_out = MOST_BYTES, []
    with tarfile.open(archive, "w", dereference=True) as tar:
        for count, path in enumerate(sorted(wanted, key=lambda path: path.suffix != ".py")):
            name, size = str(path.relative_to(code)), path.stat().st_size
            if size > room or count >= MOST_FILES:
                left_out.append(name)
            else:
                room -= size
                tar.add(path, name, filter=plain)
    return left_out
