"""The model card: what an export is, how to load it, how it was trained and how well it does.

It may be published, so it takes less of the spec than `spec.json` shows.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import yaml

from rljob.api.status import EvaluationStatus
from rljob.cli.checks.report import say
from rljob.cli.results.base_model import BaseModelSource
from rljob.cli.results.tokenizer import TEMPLATE, has_tokenizer, own_template
from rljob.cli.results.weights import ChosenWeights
from rljob.cli.sources import RunSource
from rljob.core.errors import JobError
from rljob.core.redact import MASK
from rljob.core.retry import retrying
from rljob.core.text import plain
from rljob.models.families import vision_of
from rljob.store import layout
from rljob.store.identity import ModelOrigin
from rljob.store.recipe import RecipeLog
from rljob.view.run import Run
from rljob.view.text import number

CARD = "README.md"
RECENT_STEPS = 10
SECTIONS = (
    *("model", "lora", "dataset", "rewards", "environment", "agent", "warmStart", "teacher"),
    *("rollout", "training", "sync", "routerReplay", "evaluation"),
)
LEFT_OUT = {
    *("cache", "sandbox", "image", "resources", "podTemplate", "replicas", "gpus", "requirements"),
    *("apiKeyEnv", "concurrency", "processes", "spread", "retries", "verify"),
}
"""Fields that say where a job ran, and not what it learnt."""
FREE_FORM = ("args", "command")
"""Fields that may hold anything, so that only their numbers and switches are shown."""


@dataclass(frozen=True)
class TrainingRecord:
    """What a run's folder says about the exported weights."""

    run: Run
    weights: ChosenWeights
    base_model: BaseModelSource
    changes: dict[int, list[str]]
    """What changed in the recipe, by step."""

    @classmethod
    @retrying(tries=3)
    def read(cls, source: RunSource, weights: ChosenWeights) -> Self:
        """Read the record. A damaged file is left out, as the weights are worth having anyway."""
        status, results = source.status(), map(layout.evaluation_file, sorted({0, weights.step}))
        files, base, changes = {}, BaseModelSource("", None), {}
        with source.reading() as folder:
            for path in (layout.SPEC, layout.METRICS, layout.ORIGIN, layout.RECIPE, *results):
                if (content := folder.read(path)) is None:
                    continue
                try:
                    if path == layout.ORIGIN:
                        origin = ModelOrigin.model_validate_json(content)
                        base = BaseModelSource(origin.model, origin.commit)
                    elif path == layout.RECIPE:
                        changes = {one.step: one.changes for one in RecipeLog(content).recipes}
                    else:
                        Run.load(source.name, {path: content}, status)
                        files[path] = content
                except (JobError, ValueError):
                    say(f"warning: {path} is damaged, so the export goes without what it says")
        return cls(Run.load(source.name, files, status), weights, base, changes)

    def evaluations(self) -> list[EvaluationStatus]:
        """Those of the weights and of step 0. There are none unless the weights have one."""
        supervised = self.weights.supervised
        if supervised and supervised != self.run.total_warm_start_steps:
            return []  # step 0 is the policy after the whole warm start
        found = self.run.evaluations
        return found if any(one.step == self.weights.step for one in found) else []


@dataclass(frozen=True)
class ModelCard:
    record: TrainingRecord
    base: BaseModelSource
    folder: Path
    """The export, complete but for the card."""
    repository: str | None

    def text(self) -> str:
        metadata = yaml.safe_dump(self._metadata(), sort_keys=False)
        parts = (self._summary(), self._use(), self._results(), self._warnings(), self._recipe())
        return plain(f"---\n{metadata}---\n\n" + "\n\n".join(p for ps in parts for p in ps) + "\n")

    @property
    def _is_adapter(self) -> bool:
        return (self.folder / layout.ADAPTER_CONFIG).exists()

    def _loader(self) -> str:
        """The class of transformers whose modules have the names that were trained."""
        file = layout.ADAPTER_CONFIG if self._is_adapter else layout.MODEL_CONFIG
        config = json.loads((self.folder / file).read_bytes())
        sees = config.get("auto_mapping") if self._is_adapter else vision_of(config)
        return "AutoModelForImageTextToText" if sees else "AutoModelForCausalLM"

    def _metadata(self) -> dict[str, Any]:
        relation = "adapter" if self._is_adapter else "finetune"
        base = {"base_model": self.base.hub_id, "base_model_relation": relation}
        return {
            **(base if self.base.hub_id else {}),  # the hub refuses a path
            "library_name": "peft" if self._is_adapter else "transformers",
            "pipeline_tag": "image-text-to-text"
            if "Image" in self._loader()
            else "text-generation",
            "tags": ["rljob", *["lora"] * self._is_adapter],
        }

    def _summary(self) -> Iterator[str]:
        run, weights = self.record.run, self.record.weights
        yield f"# {_escaped((self.repository or run.name).rpartition('/')[2])}"
        base = _escaped(self.base.hub_id or self.base.name or "a base model")
        base += f" (commit {_escaped(self.base.commit[:12])})" if self.base.commit else ""
        if self._is_adapter:
            what = f"A LoRA adapter for {base}"
        elif weights.kind == layout.ADAPTER:
            what = f"{base} with a LoRA adapter merged in"
        else:
            what = f"{base} with all its weights trained"
        yield f"{what}. It is {weights.origin} of the RLJob run {_escaped(run.name)}."

    def _use(self) -> Iterator[str]:
        model, loader = self.record.run.spec.get("model", {}), self._loader()
        here, whole = json.dumps(self.repository or "."), has_tokenizer(self.folder)
        trust = ", trust_remote_code=True" * bool(model.get("trustRemoteCode"))
        base = json.dumps(self.base.hub_id or self.base.name)
        base += f", revision={json.dumps(self.base.commit)}" if self.base.commit else ""
        lines = [f"from transformers import {loader}, AutoTokenizer", ""]
        if self._is_adapter:
            lines.insert(0, "from peft import PeftModel")
            lines.append(f"base = {loader}.from_pretrained({base}{trust})")
            lines.append(f"model = PeftModel.from_pretrained(base, {here})")
        else:
            lines.append(f"model = {loader}.from_pretrained({here}{trust})")
        # An adapter has no config, by which transformers chooses some families' tokenizers.
        source = f"{here}, config=base.config" if self._is_adapter else here
        lines.append(
            f"tokenizer = AutoTokenizer.from_pretrained({source if whole else base}{trust})"
        )
        yield "## Use" + ("" if self.repository else "\n\nIn this folder:")
        yield _block("python", "\n".join(lines) + "\n")
        yield from self._prompting(dict(model.get("chatTemplateArgs", {})))

    def _prompting(self, template_args: dict[str, Any]) -> Iterator[str]:
        dataset = self.record.run.spec.get("dataset", {})
        if dataset.get("format") == "Raw":
            yield "It was trained on plain text, with no chat template."
        if dataset.get("systemPrompt"):
            yield "It was trained with the `systemPrompt` that the recipe shows."
        if own_template(template_args):
            yield f"It was trained with a chat template of its own, which is in `{TEMPLATE}`."
            del template_args["chat_template"]
        if template_args:
            given = ", ".join(f"{key}={value!r}" for key, value in _public(template_args).items())
            yield "Give `apply_chat_template` the arguments that it was trained with:"
            yield _block("python", given + "\n")

    def _results(self) -> Iterator[str]:
        run, weights = self.record.run, self.record.weights
        yield "## Results"
        if results := sorted(self.record.evaluations(), key=lambda one: (one.name, one.step)):
            yield _table([_figures(one, weights.step) for one in results])
            notes = ["These are the run's own evaluations, with its own rewards."]
            if any(one.standard_error is not None for one in results):
                notes.append("± is one standard error over the prompts.")
            if weights.step and any(not one.step for one in results):
                when = "after the warm start" if run.spec.get("warmStart") else "before training"
                notes.append(f"Step 0 is the policy {when}.")
            if run.status.checkpoint and run.status.checkpoint.best_step == weights.step > 0:
                notes.append(
                    "This step scored highest on the first set, which flatters that score."
                )
            yield " ".join(notes)
        else:
            yield "These weights were not evaluated on held-out data."
        recent = [line for line in run.steps if 0 <= weights.step - line["step"] < RECENT_STEPS]
        if scored := [line for line in recent if line.get("reward") is not None]:
            mean = number(fmean(line["reward"] for line in scored))
            steps = f"steps {scored[0]['step']} to {scored[-1]['step']}"
            yield f"The mean training reward of {steps} was {mean}."

    def _warnings(self) -> Iterator[str]:
        if warnings := self.record.run.status.warnings:
            yield "## Warnings"
            yield "\n".join(
                f"- **{_escaped(one.reason)}**, at step {one.step}"
                + " (after these weights)" * (one.step > self.record.weights.step)
                + f": {_escaped(one.message)}"
                for one in warnings
            )

    def _recipe(self) -> Iterator[str]:
        spec = self.record.run.spec
        recipe = {name: _public(spec[name]) for name in SECTIONS if spec.get(name)}
        if not recipe:
            return
        if self.record.weights.kind == layout.MODEL:
            recipe.pop("lora", None)
        if own_template(template_args := recipe.get("model", {}).get("chatTemplateArgs", {})):
            del template_args["chat_template"]
        yield "## Recipe"
        yield f"The run's last settings. `{MASK}` stands for an address or a hidden text."
        yield _block("yaml", yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True, width=100))
        changes = {  # to go on in another job is no change
            step: others
            for step, some in self.record.changes.items()
            if (others := [one for one in some if not one.startswith("checkpoint.resume")])
        }
        if changes:
            yield "The recipe changed during the run:"
            yield "\n".join(
                f"- From step {step}: {_escaped(', '.join(map(_public_change, some)))}"
                for step, some in changes.items()
            )


def _figures(result: EvaluationStatus, exported: int) -> dict[str, str]:
    error = "" if result.standard_error is None else f" ± {result.standard_error:.2g}"
    passes = result.pass_at_k is not None and f"{number(result.pass_at_k)} (k={result.k})"
    own = result.rewards if len(result.rewards or ()) > 1 else None
    cells = {
        "Held-out set": _escaped(result.name),
        "Step": f"**{result.step}**" if result.step == exported else str(result.step),
        "Reward": result.reward is not None and number(result.reward) + error,
        "pass@k": passes,
        "Teacher KL": result.teacher_kl is not None and number(result.teacher_kl),
        "Each reward": own and _escaped(", ".join(f"{n} {number(v)}" for n, v in own.items())),
        "Mean tokens": result.completion_length is not None and number(result.completion_length),
        "Cut off": result.truncated is not None and f"{result.truncated:.0%}",
        "Prompts scored": result.prompts is not None
        and f"{result.prompts} of {result.total_prompts}",
    }
    return {column: cell if isinstance(cell, str) else "" for column, cell in cells.items()}


def _table(rows: list[dict[str, str]]) -> str:
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    lines = [columns, ["---"] * len(columns), *([row[c] for c in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _public(value: Any, *, free_form: bool = False) -> Any:
    """A part of the spec without its addresses, its free-form texts and its empty fields."""
    if isinstance(value, dict):
        return {
            key: _public(item, free_form=free_form or key in FREE_FORM)
            for key, item in value.items()
            if (free_form or key not in LEFT_OUT) and item not in ("", [], {})
        }
    if isinstance(value, list):
        return [_public(item, free_form=free_form) for item in value]
    if isinstance(value, str):
        return MASK if free_form else re.sub(r"\b(?!hf://)[A-Za-z][\w+]*://\S+", MASK, value)
    return value


def _public_change(change: str) -> str:
    """A change to the recipe. Its values are shown only if they are numbers."""
    subject, _, detail = change.partition(" (")
    return change if re.fullmatch(r"from [\d.e-]+ to [\d.e-]+\)", detail) else subject


def _block(language: str, text: str) -> str:
    fence = "`" * max([2, *map(len, re.findall("`+", text))]) + "`"
    return f"{fence}{language}\n{text}{fence}"


def _escaped(text: str) -> str:
    """Text that Markdown shows as it is, on one line."""
    return re.sub(r"[\\`*\[\]<>|&]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))
