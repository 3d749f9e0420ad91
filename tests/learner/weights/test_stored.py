"""Adapters that are named from afar, through the real clients, against a server on loopback."""

import functools
import json
import socket
import time

import huggingface_hub
import pytest

from rljob.api.training import Lora, Model
from rljob.core.errors import JobError, TransientError
from rljob.learner.weights.stored import WEIGHTS, read_init_from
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
    with pytest.raises(JobError, match="no relative path"):
        read_init_from(Lora(init_from="out/adapter"))


def test_a_model_on_the_hub_is_refused_only_if_it_holds_an_adapter(server):
    refuse_adapter(Model(name="org/no-config"), COMMIT)
    refuse_adapter(Model(name="org/down"), COMMIT)
    with pytest.raises(JobError, match="holds an adapter"):
        refuse_adapter(Model(name="org/good"), COMMIT)
