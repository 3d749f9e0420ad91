"""A stand-in for vLLM, for faults and load. tests/sidecar/contract.py holds it to the real one.

Every token that it samples is 1000 times its weights' version, plus a seeded number below 1000.
"""

import asyncio
import base64
import contextlib
import io
import itertools
import json
import random
import sys
from pathlib import Path

import numpy as np
from aiohttp import web

from rljob.core.serving import error
from tests.fakes import model

TORN = 999_999


class FakeEngine:
    def __init__(self, address, *, max_length=64, routing=False, full=False):
        """With `full`, it has vLLM's development routes in place of those for adapters."""
        self.full = full
        self.address, self.max_length, self.routing = str(address), max_length, routing
        self.base = "right"
        self.ignored = set()
        """Kinds of module on which adapters, or reloads, do nothing."""
        self.zero_routing = False
        self.token_seconds = lambda prompt: 0
        self.errors = []
        """Rollouts get these (status, message) first. Status 0 drops the connection."""
        self.load_errors, self.parse_errors = [], []
        """The same for loads, and for parsing."""
        self.spoil = lambda choice: None
        self.awake, self.answering = asyncio.Event(), asyncio.Event()
        """Clear the first to freeze its core, and the second to freeze its metrics."""
        self.awake.set()
        self.answering.set()
        self.load_seconds = 0
        self.adapters, self.running, self.aborted = {}, {}, set()
        self.loads, self.rollouts, self.priorities = [], [], []
        self.tokens = self.rollout_tokens = 0
        self.unpaused, self.reloading = asyncio.Event(), asyncio.Event()
        """Clear the second to hold a reload up after its first shard."""
        self.reloading.set()
        self._core = asyncio.Lock()
        self._runner = None

    async def start(self):
        self.adapters, self.tensors, self.label = {}, model.tensors(), "default"
        self.unpaused.set()
        app = web.Application()
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/metrics", self._metrics)
        if self.full:
            app.router.add_get("/weight_info", self._weight_info)
            app.router.add_post("/pause", self._pause)
            app.router.add_post("/resume", self._resume)
            app.router.add_post("/collective_rpc", self._reload)
            app.router.add_post("/update_weight_version", self._relabel)
        else:
            app.router.add_post("/v1/load_lora_adapter", self._load)
            app.router.add_post("/v1/unload_lora_adapter", self._unload)
        app.router.add_post("/inference/v1/generate", self._generate)
        app.router.add_post("/inference/v1/abort_requests", self._abort)
        app.router.add_post("/v1/chat/completions/derender", self._derender)
        self._runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01
        )
        await self._runner.setup()
        await web.UnixSite(self._runner, self.address, backlog=4096).start()
        return self

    async def stop(self):
        if self._runner:
            runner, self._runner = self._runner, None
            await runner.cleanup()

    async def _models(self, _):
        return web.json_response({"data": [{"id": name} for name in ("base", *self.adapters)]})

    async def _metrics(self, _):
        await self.answering.wait()
        lines = [
            "# TYPE vllm:lora_requests_info gauge",
            *(f'vllm:lora_requests_info{{running_lora_adapters="{n}"}} 1' for n in {*self.loads}),
            "# TYPE vllm:generation_tokens_total counter",
            f'vllm:generation_tokens_total{{engine="0"}} {self.tokens}',
        ]
        return web.Response(text="\n".join(lines) + "\n")

    async def _load(self, request):
        body = await request.json()
        name, file = body["lora_name"], Path(body["lora_path"], "adapter_model.safetensors")
        await self.awake.wait()
        await asyncio.sleep(self.load_seconds)
        if self.load_errors:
            return error(*self.load_errors.pop(0))
        if name in self.adapters:
            return error(400, f"The lora adapter '{name}' has already been loaded.")
        if not file.exists():
            return error(404, f"No adapter found for {body['lora_path']}")
        with file.open("rb") as weights:  # what follows the first line is only there for its size
            self.adapters[name] = json.loads(weights.readline())
        self.loads.append(name)
        return web.Response(text="Success")

    async def _unload(self, request):
        if self.adapters.pop((await request.json())["lora_name"], None) is None:
            return error(404, "The lora adapter cannot be found.")
        return web.Response(text="Success")

    async def _weight_info(self, _):
        await self.awake.wait()
        async with self._core:
            return web.json_response({"weight_version": self.label})

    async def _pause(self, request):
        await self.awake.wait()
        async with self._core:
            if request.query["mode"] == "abort":
                self.aborted |= set(self.running)
                self.unpaused.set()  # for them to notice
                await asyncio.sleep(0)
            self.unpaused.clear()
        return web.json_response({"status": "paused"})

    async def _resume(self, _):
        self.unpaused.set()
        return web.json_response({"status": "resumed"})

    async def _reload(self, request):
        folder = Path((await request.json())["kwargs"]["weights_path"])
        if not (shards := sorted(folder.glob("*.safetensors"))):
            return error(500, f"Cannot find any model weights with `{folder}`")
        async with self._core:
            for shard in shards:
                with shard.open("rb") as file:
                    read = json.loads(file.readline())
                self.tensors = self.tensors | {k: read[k] for k in read.keys() - self.ignored}
                await self.reloading.wait()
                if self.load_errors:
                    return error(*self.load_errors.pop(0))
            await asyncio.sleep(self.load_seconds)
        return web.json_response({"results": [None]})

    async def _relabel(self, request):
        self.label = (await request.json())["new_version"]
        self.loads.append(self.label)
        return web.json_response({"success": True})

    async def _abort(self, request):
        self.aborted |= set((await request.json())["request_ids"]) & set(self.running)
        return web.Response()

    async def _derender(self, request):
        (choice,) = (await request.json())["generate_response"]["choices"]
        if self.parse_errors:
            return error(*self.parse_errors.pop(0))
        if not choice["token_ids"]:
            return error(400, "choice 0 has empty or null token_ids")
        text = "".join(chr(token % 1000) for token in choice["token_ids"])
        message = {"role": "assistant", "content": text, "reasoning": None, "tool_calls": []}
        return web.json_response({"choices": [{"index": 0, "message": message}]})

    async def _generate(self, request):
        body = await request.json()
        name, prompt, params = body["model"], body["token_ids"], body["sampling_params"]
        if name != "base" and name not in self.adapters:
            return error(404, f"The model `{name}` does not exist.")
        if len(prompt) >= self.max_length:
            return error(
                400, f"The prompt is longer than the maximum model length of {self.max_length}."
            )
        adapter = self.adapters.get(name)
        if adapter and adapter.get("kind") in self.ignored:
            adapter = None
        if is_rollout := "seed" in params:
            if self.errors:
                status, message = self.errors.pop(0)
                if not status:
                    request.transport.abort()
                return error(status or 500, message)
            self.rollouts.append({"model": name, "prompt": prompt, **params})
            self.priorities.append((prompt[0], body.get("priority")))
        wanted = min(params["max_tokens"], self.max_length - len(prompt))
        with self._tracked(f"generate-tokens-{body.get('request_id', id(body))}", prompt) as key:
            seconds = self.token_seconds(prompt) * is_rollout
            held = await self._decode(key, wanted, seconds, is_rollout)
        if self.full:
            adapter = held[0][1] if held else self.tensors
        choices = [
            self._choice(index, prompt, params, adapter, held, len(held) < wanted)
            for index in range(params.get("n", 1))
        ]
        reply = {"choices": choices}
        if is_rollout:
            self.spoil(choices[0])
        if "prompt_logprobs" in params:
            scores = zip(prompt[1:], model.logprobs(self.base, adapter, prompt), strict=True)
            reply["prompt_logprobs"] = [None, *({t: {"logprob": score}} for t, score in scores)]
        return web.json_response(reply)

    @contextlib.contextmanager
    def _tracked(self, key, prompt):
        self.running[key] = prompt
        try:
            yield key
        finally:
            del self.running[key]
            self.aborted.discard(key)

    async def _decode(self, key, wanted, seconds, is_rollout):
        """The label and the full weights that it has at each token."""
        held = []
        for _ in range(wanted):
            await self.awake.wait()
            await self.unpaused.wait()
            if key in self.aborted:
                break
            held.append((self.label, self.tensors))
            if seconds:
                await asyncio.sleep(seconds)
            self.tokens += 1
            self.rollout_tokens += is_rollout
        return held

    def _choice(self, index, prompt, params, adapter, held, aborted):
        rng, count = random.Random(params.get("seed", 0) + index), len(held)
        versions = [(adapter or {}).get("version", 0)] * count
        if self.full:  # half a swap gives tokens that no version does
            versions = [{tensor["version"] for tensor in one.values()} for _, one in held]
            versions = [min(one) if len(one) == 1 else TORN for one in versions]
        tokens = [1000 * version + rng.randrange(1000) for version in versions]
        choice = {
            "index": index,
            "finish_reason": "abort" if aborted else "length",
            "token_ids": tokens,
            "logprobs": {"content": [{"logprob": -(1 + token % 1000) / 1000} for token in tokens]},
        }
        choice["weight_versions"], end = [], 0
        for label, run in itertools.groupby(label for label, _ in held):
            start, end = end, end + len(list(run))
            choice["weight_versions"].append({"version": label, "start": start, "end": end})
        if "top_k" in params:
            choice["sampling_mask"] = [[token, token + 1] for token in tokens]
        positions = range(params.get("routed_experts_prompt_start", 0), len(prompt) + count - 1)
        if self.routing and positions:
            rows = np.array([model.routing(position) for position in positions], np.uint8)
            np.save(file := io.BytesIO(), rows * (not self.zero_routing))
            choice["routed_experts"] = base64.b64encode(file.getvalue()).decode()
        return choice


async def _main(address, *flags):
    engine = await FakeEngine(address, full="--full-weights" in flags).start()
    engine.token_seconds = lambda prompt: 0.002 * (1 + prompt[0] % 7) ** 2
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(_main(*sys.argv[1:]))
