"""A client for the vLLM server beside us."""

import contextlib
import re
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

import aiohttp
import msgspec

from rljob.api.engine import BASE_MODEL
from rljob.api.wire import Adapter
from rljob.core.errors import TRANSIENT_STATUSES, JobError, Reason, TransientError
from rljob.core.retry import retrying
from rljob.core.sampling import with_mask
from rljob.core.serving import error_message

GENERATE = "/inference/v1/generate"
DERENDER = "/v1/chat/completions/derender"
TOKEN_COUNTERS = re.compile(r"^vllm:(?:generation|prompt)_tokens_total\S* (\S+)$", re.MULTILINE)


class EngineDown(TransientError):
    """vLLM is not there, or is not the process that we set up."""

    def __init__(self, message: str) -> None:
        super().__init__(Reason.ENGINE_DOWN, message)


def served_as(adapter: Adapter) -> str:
    """The model that a request to vLLM names. Full weights take the base model's place."""
    return BASE_MODEL if adapter.shards else adapter.name


def with_images(urls: list[str]) -> dict[str, Any]:
    """The part of a request that shows pictures. vLLM then answers with the expanded prompt too."""
    parts = [{"type": "image_url", "url": url} for url in urls]
    return {"content_parts": parts, "return_token_ids": True} if parts else {}


class Engine:
    """A client for vLLM at a URL or a Unix socket's path. It counts its running requests."""

    def __init__(self, address: str) -> None:
        unix = address.startswith("/")

        def session(**options: Any) -> aiohttp.ClientSession:
            return aiohttp.ClientSession(
                "http://localhost" if unix else address,
                connector=(
                    aiohttp.UnixConnector(address, limit=0, **options)
                    if unix
                    else aiohttp.TCPConnector(limit=0, **options)
                ),
                headers={"Content-Type": "application/json"},
                timeout=aiohttp.ClientTimeout(),
            )

        # vLLM drops idle connections after 5 s. Our own calls never reuse one, so that
        # a dropped connection always means that the server went away.
        self._traffic = session(keepalive_timeout=2)
        self._control = session(force_close=True)
        self.running = 0
        self.answered = 0
        self.loading = 0
        """The size of the adapters that it is loading."""

    async def close(self) -> None:
        await self._traffic.close()
        await self._control.close()

    @contextlib.asynccontextmanager
    async def forward(self, path: str, body: object) -> AsyncIterator[aiohttp.ClientResponse]:
        with self._counted():
            async with self._traffic.post(path, data=msgspec.json.encode(body)) as response:
                yield response

    async def generate(
        self, model: str, tokens: list[int], image: str | None = None, **sampling: Any
    ) -> Any:
        body = {"model": model, "token_ids": tokens, "sampling_params": with_mask(sampling)}
        body |= with_images([image] if image else [])
        with self._counted():
            return msgspec.json.decode(await self._call("POST", GENERATE, body))

    async def score(
        self, model: str, tokens: list[int], image: str | None = None
    ) -> tuple[list[int], list[float]]:
        """The tokens with any picture's placeholders, and the logprobs of all but the first."""
        reply = await self.generate(model, tokens, image, max_tokens=1, prompt_logprobs=0)
        tokens = reply.get("prompt_token_ids") or tokens
        rows = zip(tokens[1:], reply["prompt_logprobs"][1:], strict=True)
        scores = (row[str(token)]["logprob"] for token, row in rows)
        return tokens, [float("nan") if score is None else score for score in scores]

    async def derender(self, body: object) -> msgspec.Raw | str:
        """Parse a sampled turn. If vLLM's parser fails on it, this gives the cause."""
        try:
            async with self.forward(DERENDER, body) as response:
                if response.ok:
                    return msgspec.Raw(await response.read())
                if response.status in TRANSIENT_STATUSES:
                    raise EngineDown(await error_message(response))
                return await error_message(response)
        except (aiohttp.ClientError, OSError) as problem:
            raise EngineDown("vLLM is not answering") from problem

    async def abort(self, request_ids: list[str]) -> None:
        """Stop requests, which then answer with the tokens that they have so far."""
        ids = [f"generate-tokens-{request_id}" for request_id in request_ids]
        await self._call("POST", "/inference/v1/abort_requests", {"request_ids": ids})

    async def load(self, adapter: Adapter, folder: Path) -> None:
        body: dict[str, Any] = {"lora_name": adapter.name, "lora_path": str(folder)}
        if adapter.config.get("target_parameters"):
            body["is_3d_lora_weight"] = True
        self.loading += adapter.size
        try:
            with self._counted():  # a frozen engine may have nothing but this to do
                await self._call("POST", "/v1/load_lora_adapter", body)
        finally:
            self.loading -= adapter.size

    async def unload(self, name: str) -> None:
        with contextlib.suppress(JobError):  # it did not have it
            await self._call("POST", "/v1/unload_lora_adapter", {"lora_name": name})

    async def adapters(self) -> set[str]:
        models = msgspec.json.decode(await self._call("GET", "/v1/models"))["data"]
        return {model["id"] for model in models} - {BASE_MODEL}

    async def metrics(self) -> str:
        return (await self._call("GET", "/metrics")).decode()

    async def tokens_done(self) -> float:
        return sum(map(float, TOKEN_COUNTERS.findall(await self.metrics())))

    @contextlib.contextmanager
    def _counted(self) -> Iterator[None]:
        self.running += 1
        try:
            yield
            self.answered += 1
        finally:
            self.running -= 1

    async def _call(
        self, method: str, path: str, body: object = None, *, once: bool = False
    ) -> bytes:
        """Make a request. Raise EngineDown if vLLM is away, and a JobError if it refuses."""
        try:
            request = retrying(pause=2, tries=1 if once else 3)(self._request)
            return await request(method, path, body)
        except TransientError as error:
            raise error.permanent() from None
        except (aiohttp.ClientError, OSError) as problem:
            raise EngineDown("vLLM is not answering") from problem

    async def _request(self, method: str, path: str, body: object) -> bytes:
        async with self._control.request(method, path, json=body) as response:
            if response.ok:
                return await response.read()
            # A 5xx may come from a dying engine, so it counts as a refusal only if it lasts.
            kind = JobError if response.status < 500 else TransientError
            raise kind(Reason.ENGINE_REFUSED, f"vLLM refuses: {await error_message(response)}")
