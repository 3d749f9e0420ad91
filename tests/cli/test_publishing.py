"""An export's tokenizer and model card, and `--push`: the real hub client, against loopback."""

import json
import os
import re
import shutil
import socket
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard, constants
from huggingface_hub.utils import close_session
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

from rljob.store.backends import files
from tests.cli.helpers import Program, rljob
from tests.cli.test_merge import finished_run
from tests.fakes.hub_repositories import READER, WRITER, Refusal, Repository, serve
from tests.models import tiny_model
from tests.view.runs import lines

RELEASED = Path(__file__).parents[1] / "compatibility/released"
ADAPTER = {"adapter_config.json", "adapter_model.safetensors", "README.md"}
TOKENIZER = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """It has the base model of the release's runs. No other host can be reached."""
    lookup = socket.getaddrinfo

    def only_loopback(host, *rest, **options):
        assert host == "127.0.0.1"
        return lookup(host, *rest, **options)

    with serve() as hub:
        base = {path.name: path.read_bytes() for path in (RELEASED / "model").iterdir()}
        base |= {"LICENSE": b"theirs", "eval_results.json": b"{}"}
        hub.repositories["example/tiny"] = Repository(private=False, history=[base])
        monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_TOKEN_PATH": str(tmp_path / "no-token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", WRITER)
        close_session()
        yield hub
        close_session()


@pytest.fixture
def run(tmp_path, monkeypatch, hub):
    monkeypatch.chdir(tmp_path)
    run = shutil.copytree(RELEASED / "finished", tmp_path / "runs/run")
    edit(run / "adapter/adapter_config.json", revision=hub.repositories["example/tiny"].head)
    return run


def edit(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def card(folder="run-adapter"):
    return ModelCard.load(Path(folder, "README.md"))


def contents(folder):
    return {name: Path(folder, name).read_bytes() for name in files(Path(folder))}


def test_an_adapter_gets_its_bases_tokenizer_and_nothing_else_of_it(run, hub, tmp_path):
    assert "warning" not in rljob("export", run)
    assert contents("run-adapter").keys() == ADAPTER | TOKENIZER
    assert not list(tmp_path.glob("cache/**/model.safetensors"))
    assert card().data.to_dict() == {
        "base_model": "example/tiny",
        "base_model_relation": "adapter",
        "library_name": "peft",
        "pipeline_tag": "text-generation",
        "tags": ["rljob", "lora"],
    }
    del hub.repositories["example/tiny"]  # the cache is enough from now on
    assert "warning" not in rljob("export", run, "-o", "again")
    assert contents("again") == contents("run-adapter")


@pytest.mark.parametrize(
    ("trouble", "said"),
    [
        ("gated", "is gated"),
        ("offline", "is not in the cache"),
        ("in the cluster", "/models/tiny is not a folder on this computer"),
        ("light install", "`hub` extra"),
    ],
)
def test_a_base_out_of_reach_costs_only_the_tokenizer(run, hub, monkeypatch, trouble, said):
    hub.repositories["example/tiny"].gated = trouble == "gated"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", trouble == "offline")
    if trouble == "in the cluster":
        edit(run / "adapter/adapter_config.json", base_model_name_or_path="/models/tiny")
    with monkeypatch.context() as patch:
        if trouble == "light install":
            patch.setitem(sys.modules, "huggingface_hub", None)
        warning, _ = rljob("export", run).splitlines()
        assert "warning" not in rljob("export", run, "--base", RELEASED / "model", "-o", "whole")
    assert "without a tokenizer" in warning and said in warning and "--base" in warning
    assert contents("run-adapter").keys() == ADAPTER
    assert contents("whole").keys() == ADAPTER | TOKENIZER
    assert (card().data.base_model is None) == (trouble == "in the cluster")


def test_a_base_that_was_named_must_have_a_tokenizer(run):
    assert "--base gives no tokenizer" in rljob("export", run, "--base", run, code=2)
    assert not Path("run-adapter").exists()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_the_cards_code_loads_the_trained_model_with_the_jobs_own_template(
    tmp_path, monkeypatch, family
):
    run = finished_run(tmp_path / "run", tiny_model(tmp_path / "model", family))
    arguments = {"chat_template": "<{{ messages[0].content }}{{ mark }}", "mark": ">"}
    (run / "spec.json").write_text(json.dumps({"model": {"chatTemplateArgs": arguments}}))
    trained, tokens = AutoPeftModelForCausalLM.from_pretrained(run / "adapter"), torch.arange(9)
    for name, flags in {"adapter": [], "merged": ["--merge"]}.items():
        rljob("export", run, "-o", tmp_path / name, *flags)
        monkeypatch.chdir(tmp_path / name)
        code, given = re.findall(r"```python\n(.*?)```", card(".").text, re.DOTALL)
        exec(code, loaded := {})
        found, wanted = (
            model(input_ids=tokens[None]).logits for model in (loaded["model"], trained)
        )
        torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
        chat = [{"role": "user", "content": "Hi"}]
        for tokenizer in (loaded["tokenizer"], AutoTokenizer.from_pretrained(".")):
            text = tokenizer.apply_chat_template(chat, tokenize=False, **eval(f"dict({given})"))
            assert text == "<Hi>"
    AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")


def test_the_card_has_the_results_of_the_exported_step_and_the_warnings(run):
    for step, reward in (0, 0.25), (3, 0.5), (6, 0.75):
        result = {"name": "test", "step": step, "reward": reward, "standardError": 0.0312}
        result["rewards"] = {"right": reward, "a|b": 1}
        (run / f"evaluation/step-{step:06}.json").write_text(json.dumps([result]))
    warning = {"reason": "RewardGamed", "step": 5, "message": "It drops\n<b>a field</b>."}
    edit(run / "status.json", warnings=[warning])
    changes = ["training.learningRate (from 0.003 to 1e-05)", 'agent.args.pw (from "a" to "b")']
    (run / "recipe.jsonl").write_bytes(lines([{"step": 4, "changes": changes, "settings": {}}]))
    rljob("export", run)
    assert re.findall(r"(?m)^\| test.*", text := card().text) == [
        r"| test | 0 | 0.25 ± 0.031 | right 0.25, a\|b 1 |",
        r"| test | **6** | 0.75 ± 0.031 | right 0.75, a\|b 1 |",
    ]
    assert r"- **RewardGamed**, at step 5: It drops \<b\>a field\</b\>." in text
    assert "- From step 4: training.learningRate (from 0.003 to 1e-05), agent.args.pw\n" in text
    assert "learningRate: 0.003" in text and "training reward of steps 1 to 6" in text

    (run / "evaluation/step-000006.json").write_text("[{")
    assert "step-000006.json is damaged" in rljob("export", run, "-o", "later")
    assert "were not evaluated" in card("later").text and "| test" not in card("later").text


def test_the_card_shows_no_secret_and_claims_no_licence(run):
    secret = "hunter2"
    judge = {"baseURL": f"https://{secret}.internal/v1", "model": "judge", "apiKeyEnv": secret}
    edit(
        run / "spec.json",
        rewards=[{"name": "a", "url": f"https://hooks/{secret}"}, {"name": "b", "judge": judge}],
        dataset={"source": f"s3://{secret}/rows.jsonl", "systemPrompt": "```\nBe kind."},
        environment={"args": {"login": {"pw": secret}, "turns": 3}},
        agent={"command": ["run", secret], "requirements": [secret], "sandbox": {"image": secret}},
        teacher={"args": [secret], "podTemplate": {"x": secret}},
        **{field: {"x": secret} for field in ("env", "storage", "output", "code", "podTemplate")},
    )
    rljob("export", run)
    text = Path("run-adapter/README.md").read_text()
    assert secret not in text and "licen" not in text.lower()
    assert "turns: 3" in text and "Be kind." in text and "````yaml" in text


def test_push_makes_a_private_repository_with_just_the_export(run, hub, tmp_path):
    place = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0"}
    place |= {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_DISABLE_XET": "1"}
    with Program("export", run, "--push=tuned", **place) as program:
        said = program.ends(0)
    assert f"Pushed it to {hub.url}/me/tuned, which is private" in said and WRITER not in said
    pushed = hub.repositories["me/tuned"]
    assert pushed.private and len(pushed.history) == 2
    assert pushed.files == pushed.history[0] | contents("run-adapter")
    assert 'PeftModel.from_pretrained(base, "me/tuned")' in card().text

    rljob("export", run, "--push=me/open", "--public", "-o", "open")
    assert not hub.repositories["me/open"].private


@pytest.mark.parametrize(
    ("token", "flags", "code", "said"),
    [
        ("", "me/new", 1, "needs a token"),
        ("expired", "me/new", 1, "does not accept the token"),
        (READER, "me/new", 1, "a token that may write"),
        (READER, "me/empty", 1, "a token that may write"),
        (WRITER, "other/new", 1, "Check the owner's name"),
        (WRITER, "https://hub/me/new", 2, "OWNER/NAME"),
        (WRITER, "me/open", 2, "is public. Give --public"),
        (WRITER, "me/empty --public", 2, "is private"),
        (WRITER, "me/used", 2, "has files already, such as old.bin"),
        (WRITER, "me/new -o runs", 2, "exists"),
        (WRITER, "me/new --checkpoint=2", 2, "no checkpoint of step 2"),
    ],
)
def test_a_push_that_cannot_work_is_refused_before_the_weights_are_read(
    run, hub, token, flags, code, said
):
    hub.repositories |= {"me/empty": Repository(), "me/open": Repository(private=False)}
    hub.repositories["me/used"] = Repository(history=[{"old.bin": b""}])
    before = repr(hub.repositories)
    (run / "adapter/adapter_model.safetensors").unlink()
    assert said in rljob("export", run, "--push", *flags.split(), code=code, HF_TOKEN=token)
    assert repr(hub.repositories) == before and not Path("run-adapter").exists()


def test_overwrite_leaves_none_of_the_old_files(run, hub):
    old = {".gitattributes": b"", "README.md": b"old", "deep/model.bin": b""}
    hub.repositories["me/used"] = used = Repository(history=[old])
    rljob("export", run, "--push=me/used", "--overwrite")
    assert used.history == [old, {".gitattributes": b""} | contents("run-adapter")]


@pytest.mark.parametrize("said", ["Storage is full", "somebody else has changed it"])
def test_an_upload_that_fails_changes_nothing_there_and_keeps_the_export(run, hub, said):
    def meanwhile():
        if said == "Storage is full":
            raise Refusal(413, said)
        hub.repositories["me/new"].history.append({"theirs.bin": b""})

    hub.on_upload = meanwhile
    error = rljob("export", run, "--push=me/new", code=1)
    assert said in error and "`hf upload me/new run-adapter`" in error
    assert ADAPTER.isdisjoint(hub.repositories["me/new"].files)
    assert contents("run-adapter").keys() == ADAPTER | TOKENIZER
