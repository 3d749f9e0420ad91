"""Adapters that are named from afar, through the real clients, against a server on loopback."""

import functools
import json
import socket
import time

import huggingface_hub
import pytest

from rljob.api.training import Lora, Model
from rljob.core.errors import JobError, TransientError
from rljob.learner.weights.stored import WEIGHTS, read_init_from, read_start
from rljob.models import hub
from rljob.models.adapters import refuse_adapter
from tests.fakes.hub import COMMIT, serve

CONFIG = json.dumps({"peft_type": "LORA", "r": 32, "lora_alpha": 32}).encode()


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    with serve() as server:
        server.files |= {"adapter_config.json": CONFIG, "adapter_model.safetensors": b"weights"}
        local = {"endpoint": server.url, "cache_dir": tmp_path, "token": False}
        download = functools.partial(huggingface_hub.hf_hub_download, **local)
        for module in (huggingface_hub, hub):
            monkeypatch.setattr(module, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(time, "sleep", lambda _: None)  # between the client's retries
        yield server


@pytest.mark.parametrize("prefix", ["", "URL/"])
def test_an_outage_may_pass_and_a_missing_adapter_will_not(server, prefix):
    def read(name):
        return read_init_from(Lora(init_from=f"{prefix}org/{name}".replace("URL", server.url)))

    with pytest.raises(TransientError, match=r"lora\.initFrom"):
        read("down")
    for name in ("misspelt", "no-config"):
        with pytest.raises(JobError, match=r"lora\.initFrom"):
            read(name)
    assert read("good").files[WEIGHTS] == b"weights"


def test_a_server_that_takes_no_connection_may_come_back_and_its_password_is_not_shown():
    with socket.socket() as closed, pytest.raises(TransientError) as raised:
        closed.bind(("127.0.0.1", 0))
        read_init_from(Lora(init_from=f"http://me:hush@127.0.0.1:{closed.getsockname()[1]}/a"))
    assert "hush" not in raised.value.message


def test_a_hub_that_is_switched_off_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(JobError, match=r"the hub did not give.*starts with \./"):
        read_init_from(Lora(init_from="out/adapter"))


@pytest.mark.parametrize("path", ["./sft", "./sft/", ".//sft", "./runs/one/adapter", "./"])
def test_an_adapter_among_the_jobs_files_is_read_once_they_have_a_folder(tmp_path, path):
    lora, folder = Lora(init_from=path), tmp_path / "code" / path
    assert read_init_from(lora, weights=False) is None
    with pytest.raises(AssertionError, match="without the adapter"):
        read_start(lora, None)

    found = lora.within(tmp_path / "code")
    assert not found.in_code and found.within(tmp_path) == found
    with pytest.raises(JobError, match=r"has no adapter_config\.json.* submit` ships") as raised:
        read_start(found, None)
    assert f"at {path} cannot" in raised.value.message and str(tmp_path) not in raised.value.message
    folder.mkdir(parents=True)
    (folder / "adapter_config.json").write_bytes(CONFIG)
    (folder / "adapter_model.safetensors").write_bytes(b"weights")
    assert read_start(found, None).files[WEIGHTS] == b"weights"


def test_a_path_that_could_leave_the_jobs_files_is_refused():
    with pytest.raises(JobError, match="outside the job's files"):
        read_init_from(Lora(init_from="./../sft"), weights=False)


def test_a_model_on_the_hub_is_refused_only_if_it_holds_an_adapter(server):
    refuse_adapter(Model(name="org/no-config"), COMMIT)
    refuse_adapter(Model(name="org/down"), COMMIT)
    with pytest.raises(JobError, match="holds an adapter"):
        refuse_adapter(Model(name="org/good"), COMMIT)
