"""The peer of `benchmarks.throughput`: TRL's AsyncGRPOTrainer, tuned for speed.

Its vLLM runs apart, at `--url`. The lines in `metrics.jsonl` are shaped like those of `rljob run`.
"""

import argparse
import importlib
import json
import math
import signal
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from peft.helpers import disable_input_dtype_casting
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl.generation.weight_transfer import WeightTransferClient
from trl.trainer import async_grpo_trainer as grpo
from trl.trainer.async_grpo_config import AsyncGRPOConfig

from benchmarks.workloads import WORKLOADS, Workload
from rljob.core.processes.keeper import end_with_parent

SPARE_BYTES = 3 * 2**30
"""Left free for what vLLM allocates once it is serving."""


class WarmLoop(grpo.AsyncRolloutLoop):
    async def setup(self) -> None:
        end_with_parent(signal.SIGKILL)
        # TRL starts at what fits at full length, and adds a quarter with each turnover of the
        # rollouts. It still cuts the cap if the cache fills.
        self._kv_cap = self.config.max_concurrent_rollouts
        self._tokens_per_rollout = self.config.sample_tokens  # else one group runs alone first


@dataclass
class WarmConfig(AsyncGRPOConfig):
    sample_tokens: int = 0
    step_samples: int = 0


class WarmTrainer(grpo.AsyncGRPOTrainer):
    """Starts with the concurrency at which TRL's trainer arrives after several steps."""

    loop_cls = WarmLoop

    def get_train_dataloader(self) -> Any:
        # TRL generates ahead by `max_staleness` times the tokens that its last step read. The first
        # step also reads a micro-batch ahead, and so much more would be dropped as stale later.
        loader, rollouts = super().get_train_dataloader(), self._rollout_dataset
        step = self.args.step_samples * self.args.sample_tokens
        rollouts.lookahead_tokens = rollouts.token_allowance.value = self.args.max_staleness * step
        rollouts.step_tokens = -step // self.args.gradient_accumulation_steps
        return loader


class IpcTransfer(WeightTransferClient):
    """Sends full weights by vLLM's CUDA IPC. TRL has only NCCL, which needs a second GPU."""

    def __init__(self, trainer: grpo.AsyncGRPOTrainer) -> None:
        super().__init__(trainer.vllm_client, {})
        self._model = trainer.model

    def init_weight_transfer(self) -> None:
        from vllm.distributed.weight_transfer import base, clients, ipc_engine

        self._engine = ipc_engine.IPCTrainerWeightTransferEngine.trainer_init(
            ipc_engine.IPCTrainerInitInfo(rank=0),
            client=clients.HTTPVLLMWeightSyncClient(self.vllm.server_url),
            source=base.ModuleSource(self._model),
        )

    def send_weights(self, iterator: Any) -> None:
        self._engine.send_weights()


class Metrics(TrainerCallback):
    def __init__(self, path: Path, cap: float) -> None:
        self._path, self._cap = path, cap
        self._clock, self._graphs = time.monotonic(), compiled_graphs()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "batch/trained_tokens_per_step" not in logs:
            return
        now, graphs = time.monotonic(), compiled_graphs()
        self._cap = logs.get("rollout/concurrency_cap", self._cap)  # reported every 5 s
        line = {
            # Like ours, these two are of the samples that were trained on, without their prompts.
            "tokens": logs["batch/trained_tokens_per_step"],
            "reward": logs["reward_trained"],
            "stepSeconds": now - self._clock,
            "time": time.time(),
            "staleness": logs["sample/staleness_mean"],
            "staleSamples": logs.get("sample/dropped_stale_count", 0),
            "concurrencyCap": self._cap,
            "logprobGap": logs["sampling/sampling_logp_difference/mean"],
            "waitSeconds": logs["perf/rollout_wait_s"],
            "syncSeconds": logs["perf/weight_sync_s"],
            "compilations": graphs - self._graphs,
        }
        self._clock, self._graphs = now, graphs
        with self._path.open("a") as file:
            file.write(json.dumps(line) + "\n")


def compiled_graphs() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def micro_batches(workload: Workload) -> tuple[int, int]:
    """How many micro-batches, of what token budget, hold one of our steps on average.

    TRL sizes a step in tokens, and bounds what is in flight by that size. With smaller steps than
    ours, the same staleness would give it less concurrency.
    """
    lengths, mean = workload.completion_lengths(), workload.mean_completion
    # A micro-batch repeats a prompt of the one before, and ends short by part of a completion.
    unused = sum(length**2 * share for length, share in lengths.items()) / (2 * mean)
    slack = workload.mean_prompt + unused
    # A group shares all of its prompt but the last token.
    step = workload.prompts * (workload.mean_prompt - 1 + workload.samples * (mean + 1))
    count = math.ceil(step / (workload.trl_token_budget - slack))
    return count, round(step / count + slack)


def flash_attention_2(query: Tensor, key: Tensor, value: Tensor, **given: Any) -> Tensor:
    if given["window_size"] != (-1, -1):
        raise ValueError("sliding windows need TRL's own kernels: pip install kernels")
    bounds = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
    return torch.ops.aten._flash_attention_forward(
        *(query, key, value, *(given[name] for name in bounds)),
        dropout_p=0.0,
        is_causal=given["causal"],
        return_debug_mask=False,
        scale=given["softmax_scale"],
    )[0]


def choose_attention() -> None:
    """Use the FlashAttention that TRL takes from the hub's cache, or else torch's version 2."""
    try:
        grpo._flash_attn()
    except (ImportError, OSError, ValueError) as error:
        print(f"torch's FlashAttention 2 stands in for TRL's kernel: {error}")
        grpo._flash_attn = lambda: SimpleNamespace(flash_attn_varlen_func=flash_attention_2)
    grpo.register_tree_attention()


def compile_layers(decoder: Any) -> None:
    """Compile each layer, as we do. TRL's `torch_compile` would trace them all as one program."""
    attention = grpo.tree_attention

    # The tree is hidden from the compiler, which would compile again for each new depth.
    def hide_tree(forward: Any, *args: Any, **given: Any) -> Any:
        tree = {name: given.pop(name) for name in list(given) if name.startswith("tree_")}
        return forward(*args, tree=SimpleNamespace(**tree), **given)

    def attend(*args: Any, tree: SimpleNamespace, **given: Any) -> Any:
        return attention(*args, **vars(tree), **given)

    grpo.tree_attention = torch.compiler.disable(attend)
    grpo.register_tree_attention()
    torch._dynamo.config.specialize_float = True
    decoder.enable_input_require_grads()  # so the first layer shares the others' code
    for layer in decoder.layers:
        layer.forward = partial(hide_tree, torch.compile(layer.forward, dynamic=True))


def warm_up(decoder: Any, config: AsyncGRPOConfig) -> None:
    """Run one micro-batch, so that the layers compile while vLLM starts."""
    size = config.token_budget
    positions = torch.arange(size, device=config.device)
    bounds = torch.tensor([0, size], dtype=torch.int32, device=config.device)
    chain = {
        "tree_kv_index": positions,
        "tree_cu_seqlens_q": bounds,
        "tree_cu_seqlens_k": bounds,
        "tree_segment_parents": bounds[:1] - 1,
        "tree_segment_depths": bounds[:1],
        "tree_sizes": torch.tensor([size, size, size, 1, 1]),
    }
    tree = grpo.unpad_tree({name: value[None] for name, value in chain.items()})
    tokens = torch.zeros_like(positions)[None]
    with torch.autocast(config.device.type, torch.bfloat16):
        output = decoder(input_ids=tokens, position_ids=positions[None], use_cache=False, **tree)
    output.last_hidden_state.sum().backward()
    decoder.zero_grad()


def take_rest_of_gpu() -> None:
    """Hold torch's allocator, which keeps whatever it has once used, to what vLLM has left."""
    free, total = torch.cuda.mem_get_info()
    rest = free + torch.cuda.memory_reserved() - SPARE_BYTES
    torch.cuda.set_per_process_memory_fraction(rest / total)
    print(f"the trainer may take {rest / 2**30:.1f} GiB")


def train(options: argparse.Namespace) -> None:
    workload, folder = WORKLOADS[options.workload], options.folder
    count, budget = micro_batches(workload)
    options.output.mkdir(parents=True)
    config = WarmConfig(
        sample_tokens=round(workload.mean_prompt + workload.mean_completion),
        step_samples=workload.prompts * workload.samples,
        output_dir=str(options.output),
        max_steps=options.steps,
        num_generations=workload.samples,
        max_completion_length=workload.max_tokens,
        token_budget=budget,
        gradient_accumulation_steps=count,
        max_staleness=options.staleness,
        max_concurrent_rollouts=options.concurrency,
        learning_rate=workload.learning_rate,
        bf16=True,
        gradient_checkpointing=False,
        # TRL's default loss needs eight more logprobs for each token, so it is slower.
        score_centering=options.workload == "learning",
        vllm_server_base_url=options.url,
        logging_nan_inf_filter=False,  # saves waiting for the GPU after each micro-batch
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    choose_attention()
    torch.manual_seed(config.seed)
    base = AutoModelForCausalLM.from_pretrained(
        folder / "model",
        # TRL's default, and its master weights: in bfloat16, most steps of 1e-6 are rounded away.
        dtype=torch.float32 if workload.full_weights else torch.bfloat16,
        attn_implementation=grpo.TREE_ATTENTION,
        device_map=config.device,
    )
    lora = LoraConfig(r=32, lora_alpha=32, target_modules="all-linear")
    model = (base if workload.full_weights else get_peft_model(base, lora)).train()
    tokenizer = AutoTokenizer.from_pretrained(folder / "model")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    rows = map(json.loads, (folder / "rows.jsonl").read_text().splitlines())
    chats = [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]
    sys.path.insert(0, str(folder))  # the rollouts' process imports the reward by its name
    with disable_input_dtype_casting(model):  # to float32, which autocast would only undo
        if base.config.model_type == "qwen3" and not options.eager:  # only attention sees the tree
            compile_layers(base.model)
            warm_up(base.model, config)
        trainer = WarmTrainer(
            model=model,
            args=config,
            train_dataset=Dataset.from_list(chats),
            processing_class=tokenizer,
            reward_funcs=importlib.import_module("rewards").even,
            callbacks=[Metrics(options.output / "metrics.jsonl", options.concurrency)],
        )
        if workload.full_weights:
            trainer.weight_transfer = IpcTransfer(trainer)
        trainer.vllm_client.wait_for_server_ready()
        take_rest_of_gpu()
        trainer.train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    for name in ("--folder", "--output"):
        parser.add_argument(name, type=Path, required=True)
    for name in ("--steps", "--staleness", "--concurrency"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--url", required=True)
    parser.add_argument("--eager", action="store_true")
    train(parser.parse_args())


if __name__ == "__main__":
    main()
