"""TRL's side of `benchmarks.throughput`: GRPOTrainer with a colocated vLLM, tuned for speed."""

import argparse
import json
import runpy
import time
from pathlib import Path
from typing import Any

import torch
import vllm
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from trl.generation import vllm_generation

from benchmarks.trl_async import compiled_graphs
from benchmarks.workloads import WORKLOADS


class Metrics(TrainerCallback):
    """Writes the lines that `rljob run` would."""

    def __init__(self, path: Path, samples: int) -> None:
        self._path, self._samples, self._clock = path, samples, time.monotonic()
        self._graphs = compiled_graphs()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "reward" not in logs:
            return
        seconds, self._clock = time.monotonic() - self._clock, time.monotonic()
        tokens = logs["completions/mean_length"] * self._samples
        compilations, self._graphs = compiled_graphs() - self._graphs, compiled_graphs()
        with self._path.open("a") as file:
            line = {"reward": logs["reward"], "tokens": tokens, "stepSeconds": seconds}
            line |= {"compilations": compilations, "time": time.time()}
            file.write(json.dumps(line) + "\n")


def compile_layers(decoder: Any, batch: int, length: int) -> None:
    """Compile each layer, as we do: now, both for micro-batches with padding and without."""
    torch._dynamo.config.specialize_float = True
    for layer in decoder.train().layers:
        layer.forward = torch.compile(layer.forward, dynamic=True)
    tokens = torch.zeros(batch, length, dtype=torch.long, device=decoder.device)
    for last in (1, 0):
        mask = torch.ones_like(tokens)
        mask[0, -1] = last
        with torch.autocast(decoder.device.type, torch.bfloat16):
            output = decoder(input_ids=tokens, attention_mask=mask, use_cache=False)
        output.last_hidden_state.sum().backward()
    decoder.zero_grad()


def train(options: argparse.Namespace) -> None:
    workload, folder, output = WORKLOADS[options.workload], options.folder, options.output
    samples, batch, full = workload.prompts * workload.samples, options.batch, workload.full_weights
    # GRPOConfig has no way to pass engine settings on.
    vllm_generation.LLM = lambda **settings: vllm.LLM(**settings | options.engine)
    output.mkdir(parents=True)
    config = GRPOConfig(
        output_dir=str(output),
        max_steps=options.steps,
        num_generations=workload.samples,
        max_completion_length=workload.max_tokens,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=samples // batch,
        learning_rate=workload.learning_rate,
        lr_scheduler_type="constant",
        # TRL's default, and its master weights: in bfloat16, most steps of 1e-6 are rounded away.
        model_init_kwargs={"dtype": torch.float32 if full else torch.bfloat16},
        bf16=True,
        gradient_checkpointing=False,
        use_vllm=True,
        vllm_mode="colocate",
        vllm_max_model_length=workload.max_length,
        vllm_importance_sampling_correction=False,  # saves a forward pass over the batch
        generation_kwargs={"detokenize": False},
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = map(json.loads, (folder / "rows.jsonl").read_text().splitlines())
    lora = LoraConfig(r=32, lora_alpha=32, target_modules="all-linear")
    trainer = GRPOTrainer(
        model=str(folder / "model"),
        args=config,
        train_dataset=Dataset.from_list(list(rows)),
        reward_funcs=runpy.run_path(str(folder / "rewards.py"))["even"],
        peft_config=None if full else lora,
    )
    if full and not options.eager:
        compile_layers(trainer.model.model, batch, workload.max_length)
    trainer.add_callback(Metrics(output / "metrics.jsonl", samples))
    trainer.train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    for name in ("--folder", "--output"):
        parser.add_argument(name, type=Path, required=True)
    for name in ("--steps", "--batch"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--engine", type=json.loads, required=True)
    parser.add_argument("--eager", action="store_true")
    train(parser.parse_args())


if __name__ == "__main__":
    main()
