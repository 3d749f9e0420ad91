"""A stand-in for a teacher's vLLM, for faults. It answers each completion with its request."""

import asyncio
import sys

from aiohttp import web

from rljob.core.serving import error


class EchoEngine:
    def __init__(self, address):
        self.address, self.paths, self.waiting = str(address), set(), 0
        self.awake = asyncio.Event()
        """Clear it to freeze the engine's core."""
        self.awake.set()

    async def start(self):
        server = web.Server(self._answer, access_log=None, handler_cancellation=True)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.UnixSite(self._runner, self.address).start()
        return self

    async def stop(self):
        await self._runner.cleanup()

    async def _answer(self, request):
        self.paths.add(request.path)
        if request.path != "/v1/completions":
            return web.json_response({"data": [{"id": "teacher"}]})
        body = await request.json()
        self.waiting += 1
        await self.awake.wait()
        self.waiting -= 1
        return error(body["status"], "as asked") if "status" in body else web.json_response(body)


async def serve(address):
    await EchoEngine(address).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1]))
