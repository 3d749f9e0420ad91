"""The projects that `init` writes."""

import runpy

import pytest
import yaml

from rljob.api.manifest import load
from rljob.cli.archive import pack
from rljob.cli.options import Template
from tests.cli.helpers import rljob
from tests.models import byte_tokenizer
from tests.rig import lines
from tests.task.helpers import spare_processes

TRIED = {
    "digits": "scores 1 (correct 1)",
    "chat": "(correct 1, brief",
    "agent": "scores 0.5 (agent 0.5",
    "tools": "environment/toolCalls 0",
    "math": "scores 1 (correct 1)",
}


def written(folder, template):
    rljob("init", folder / "task", "--template", template)
    return folder / "task"


@pytest.mark.parametrize("template", Template)
def test_it_is_listed_can_be_shipped_and_holds_its_test_rows_out(tmp_path, template):
    assert f" {template}  " in rljob("init", "--help")
    project = written(tmp_path, template)
    spec = load(project / "job.yaml").spec
    assert spec.output.save_rollouts and pack(spec, project / "job.yaml")
    trained = set((project / "train.jsonl").read_text().splitlines())
    assert trained.isdisjoint((project / "test.jsonl").read_text().splitlines())


@pytest.mark.slow
@pytest.mark.parametrize("template", Template)
def test_it_validates_without_a_warning(tmp_path, monkeypatch, template):
    """Only the model is replaced, by one whose tokens are bytes."""
    spare_processes(monkeypatch)
    byte_tokenizer().save_pretrained(model := tmp_path / "model")
    (model / "config.json").write_text('{"model_type": "qwen3"}')
    manifest = written(tmp_path, template) / "job.yaml"
    job = yaml.safe_load(manifest.read_text())
    job["spec"]["model"]["name"] = str(model)
    manifest.write_text(yaml.safe_dump(job))
    said = rljob("validate", manifest)
    assert TRIED[template] in said and said.endswith("\nOK\n")
    assert "warning" not in said


def test_a_reply_that_names_both_cities_earns_nothing(tmp_path):
    correct = runpy.run_path(written(tmp_path, "chat") / "rewards.py")["correct"]
    replies = [[{"content": text}] for text in ("To Rome.", "Paris", "Paris or Rome", "")]
    extra = {}
    assert correct(replies, ["Rome"] * 4, [["Paris", "Rome"]] * 4, extra.setdefault) == [1, 0, 0, 0]
    assert extra == {"named": ["Rome", "Paris", "Paris and Rome", ""]}


def test_the_shops_own_prices_give_the_answer(tmp_path):
    project = written(tmp_path, "tools")
    shop, row = runpy.run_path(project / "shop.py")["Shop"](), lines(project / "train.jsonl")[0]
    order = [part.split(" of the ") for part in row["prompt"][len("I want ") : -1].split(", ")]
    shop.reset(**row)
    total = sum(int(count) * int(shop.price(item).split()[0]) for count, item in order)
    assert str(total) == row["answer"] and "There is no sofa" in shop.price("sofa")
