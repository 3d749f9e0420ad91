"""TRL's side of `benchmarks.throughput`: GRPOTrainer with a colocated vLLM, tuned for speed."""

import json
import runpy
import sys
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

from benchmarks.workloads import WORKLOADS


class Metrics(TrainerCallback):
    """Writes the lines that `rljob run` would."""

    def __init__(self, path: Path, samples: int) -> None:
        self._path, self._samples, self._clock = path, samples, time.monotonic()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "reward" not in logs:
            return
        seconds, self._clock = time.monotonic() - self._clock, time.monotonic()
        tokens = logs["completions/mean_length"] * self._samples
        with self._path.open("a") as file:
            line = {"reward": logs["reward"], "tokens": tokens, "stepSeconds": seconds}
            file.write(json.dumps(line | {"time": time.time()}) + "\n")


def main(name: str, folder: Path, output: Path, steps: int, batch: int, engine: Any) -> None:
    workload = WORKLOADS[name]
    samples = workload.prompts * workload.samples
    # GRPOConfig has no way to pass engine settings on.
    vllm_generation.LLM = lambda **settings: vllm.LLM(**settings | engine)
    output.mkdir(parents=True)
    config = GRPOConfig(
        output_dir=str(output),
        max_steps=steps,
        num_generations=workload.samples,
        max_completion_length=workload.max_tokens,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=samples // batch,
        learning_rate=workload.learning_rate,
        lr_scheduler_type="constant",
        model_init_kwargs={"dtype": torch.bfloat16},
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
    GRPOTrainer(
        model=str(folder / "model"),
        args=config,
        train_dataset=Dataset.from_list(list(rows)),
        reward_funcs=runpy.run_path(str(folder / "rewards.py"))["even"],
        peft_config=LoraConfig(r=32, lora_alpha=32, target_modules="all-linear"),
        callbacks=[Metrics(output / "metrics.jsonl", samples)],
    ).train()


if __name__ == "__main__":
    name, folder, output, steps, batch, engine = sys.argv[1:]
    main(name, Path(folder), Path(output), int(steps), int(batch), json.loads(engine))
