"""What we rely on in an engine. The fake and real vLLM both pass these."""

import asyncio
import json

import numpy as np
import pytest

from rljob.api.errors import JobError
from rljob.api.wire import Adapter
from rljob.core.types import Transition
from rljob.replicas import derender
from rljob.replicas.completions import parse
from rljob.sidecar.engine import DERENDER, GENERATE, Engine
from rljob.sidecar.full.engine import SwappingEngine
from rljob.sidecar.metrics import bounded

PROMPT = list(range(10, 20))


class Contract:
    """A subclass gives the fixtures `server` (with `address`), `max_length` and `weights`."""

    @pytest.fixture
    async def engine(self, server):
        engine = Engine(server.address)
        yield engine
        for name in await engine.adapters():
            await engine.unload(name)
        await engine.close()

    @staticmethod
    def adapter(name):
        return Adapter(name=name, version=1, digest="0" * 64, size=0, config={})

    @staticmethod
    async def rollout(engine, model="base", prompt=PROMPT, request_id="r", **params):
        params = {"seed": 1, "logprobs": 0, "ignore_eos": True} | params
        body = {"model": model, "token_ids": prompt, "sampling_params": params}
        async with engine.forward(GENERATE, body | {"request_id": request_id}) as response:
            return parse(await response.read()) if response.ok else response.status

    async def test_adapters_are_loaded_listed_and_unloaded(self, engine, weights, tmp_path):
        await engine.load(self.adapter("a"), weights)
        assert await engine.adapters() == {"a"}
        assert await engine.score("a", PROMPT) != await engine.score("base", PROMPT)
        with pytest.raises(JobError, match="already been loaded"):
            await engine.load(self.adapter("a"), weights)
        with pytest.raises(JobError, match="No adapter found"):
            await engine.load(self.adapter("b"), tmp_path / "absent")
        await engine.unload("a")
        await engine.unload("a")
        assert await engine.adapters() == set()
        assert await self.rollout(engine, "a", max_tokens=1) == 404

    async def test_no_metric_that_we_pass_on_names_an_adapter(self, engine, weights):
        await engine.load(self.adapter("v7-telltale"), weights)
        await self.rollout(engine, "v7-telltale", max_tokens=4)
        metrics = await engine.metrics()
        assert "telltale" in metrics
        assert "telltale" not in bounded(metrics)
        assert "vllm:generation_tokens_total" in bounded(metrics)

    async def test_choice_i_is_seeded_with_seed_plus_i(self, engine):
        first, second = await self.rollout(engine, n=2, seed=7, max_tokens=6)
        (alone,) = await self.rollout(engine, seed=8, max_tokens=6)
        assert first.token_ids != second.token_ids == alone.token_ids
        assert (len(first.logprobs.content), first.finish_reason) == (6, "length")

    async def test_sampled_tokens_are_parsed_into_a_message(self, engine):
        async def parsed(text):
            tokens = np.array(list(text), np.int32)
            turn = Transition(np.array(PROMPT), tokens, np.zeros(len(text)), 0, "length")
            async with engine.forward(DERENDER, derender.request(turn, None, (), {})) as response:
                return derender.message(await response.json()) if response.ok else response.status

        assert await parsed(b"Hi there") == {"role": "assistant", "content": "Hi there"}
        assert await parsed(b"") == 400

    async def test_the_context_limit(self, engine, max_length):
        assert await self.rollout(engine, prompt=[5] * max_length, max_tokens=1) == 400
        (cut,) = await self.rollout(engine, prompt=[5] * (max_length - 2), max_tokens=9)
        assert (len(cut.token_ids), cut.finish_reason) == (2, "length")

    async def test_an_abort_returns_the_tokens_so_far_of_every_choice(self, engine, max_length):
        before = await engine.tokens_done()
        running = asyncio.create_task(self.rollout(engine, n=3, max_tokens=max_length))
        while await engine.tokens_done() < before + 3 * len(PROMPT) + 9:
            await asyncio.sleep(0.01)
        await engine.abort(["r"])
        choices = await running
        assert [choice.finish_reason for choice in choices] == ["abort"] * 3
        for choice in choices:
            assert 0 < len(choice.token_ids) == len(choice.logprobs.content)


async def sample(engine, prompt=PROMPT, **params):
    """The choices of a rollout, as vLLM sends them."""
    params = {"seed": 1, "logprobs": 0, "ignore_eos": True} | params
    body = {"model": "base", "token_ids": prompt, "sampling_params": params}
    async with engine.forward(GENERATE, body) as response:
        assert response.ok, await response.text()
        return json.loads(await response.read())["choices"]


async def under_way(engine, prompt=PROMPT, **params):
    """Start a rollout, and return its task once it has sampled some tokens."""
    before = await engine.tokens_done()
    running = asyncio.create_task(sample(engine, prompt, **params))
    while await engine.tokens_done() < before + params["n"] * (len(prompt) + 3):
        assert not running.done(), running.result()
        await asyncio.sleep(0.01)
    return running


class SwapContract:
    """A subclass gives the fixtures `server` (with `address`) and `folders`: two whole models."""

    adapter = staticmethod(Contract.adapter)

    @pytest.fixture
    async def engine(self, server, folders):
        engine = SwappingEngine(server.address)
        await engine.reset()
        await engine.swap(self.adapter("a"), folders[0])
        yield engine
        await engine.close()

    async def test_a_swap_changes_weights_and_label_and_can_be_undone(self, engine, folders):
        first = await engine.score("base", PROMPT)
        await engine.swap(self.adapter("b"), folders[1])
        assert await engine.adapters() == {"b"}
        assert await engine.score("base", PROMPT) != first
        await engine.swap(self.adapter("a"), folders[0])
        await engine.relabel(self.adapter("c"))
        assert await engine.score("base", PROMPT) == first
        (choice,) = await sample(engine, max_tokens=3)
        assert choice["weight_versions"] == [{"version": "c", "start": 0, "end": 3}]

    async def test_every_choice_goes_on_through_a_swap_and_says_where(self, engine, folders):
        running = await under_way(engine, n=3, max_tokens=400)
        await engine.swap(self.adapter("b"), folders[1])
        for choice in await running:
            before, after = choice["weight_versions"]
            assert (before["version"], after["version"]) == ("a", "b")
            assert 0 == before["start"] < before["end"] == after["start"] < after["end"] == 400

    async def test_a_failed_swap_stays_paused_and_a_reset_ends_its_requests(self, engine, tmp_path):
        running = await under_way(engine, n=2, max_tokens=1000)
        (empty := tmp_path / "empty").mkdir()
        with pytest.raises(JobError, match="cannot load b"):
            await engine.swap(self.adapter("b"), empty)
        assert await engine.adapters() == {"a"}
        await engine.reset()
        for choice in await running:
            assert choice["finish_reason"] == "abort"
            assert [span["version"] for span in choice["weight_versions"]] == ["a"]
