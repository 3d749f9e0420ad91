"""Each outside service of a starting trainer is taken away, from its real client.

The attempt must wait and say why. Were it to end, that would use up a restart.
"""

import asyncio
import contextlib
import functools
import os
import threading
import time
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from s3fs import S3FileSystem

from rljob.coordinator import admission
from rljob.core.bundle import write_tar
from rljob.learner.client import start_local
from rljob.models import hub
from rljob.task.task import Task
from rljob.telemetry.trackers import tracking
from tests.fakes import hub as fake_hub
from tests.fakes.gate import Gate
from tests.models import tiny_model
from tests.rig import until
from tests.task.helpers import wheel, write

pytestmark = pytest.mark.slow
ROWS = [{"prompt": f"Row {n}", "answer": "1"} for n in range(8)]
IMPATIENT = """
import time
sleep = time.sleep
time.sleep = lambda seconds: sleep(seconds if seconds < 1 else 0.01)
"""
faults = pytest.mark.parametrize("fault", ["503", "reset"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
async def gate():
    async with contextlib.AsyncExitStack() as stack:
        yield lambda *args: stack.enter_async_context(Gate(*args))


@pytest.fixture
def site(tmp_path):
    """A web server for the folder `site`."""
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(autouse=True)
def job(rig, model, tmp_path, monkeypatch):
    """The clients do not pause between their own tries, and know no server but ours."""
    write(tmp_path, {"python/sitecustomize.py": IMPATIENT, "job/data.jsonl": ROWS})
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "python"), prepend=os.pathsep)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub/hub"))
    monkeypatch.setattr(admission, "RETRY_SECONDS", 0.05)
    monkeypatch.setattr(admission, "LONGEST_SECONDS", 0.5)
    rig.set(model={"name": str(model), "dtype": "float32"}, dataset={"source": "data.jsonl"})
    rig.set(trainer={"gpus": 0}, sync={"verify": False})


@pytest.fixture
async def hub_gate(gate, model, tmp_path, monkeypatch):
    with fake_hub.serve() as server:
        server.files = {path.name: path.read_bytes() for path in model.iterdir()}
        front = await gate(server.url)
        local = {"endpoint": front.url, "cache_dir": tmp_path / "hub/hub", "token": False}
        download = functools.partial(hub.hf_hub_download, **local)
        for module in hub, huggingface_hub:
            monkeypatch.setattr(module, "hf_hub_download", download)
        monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(time, "sleep", lambda _: None)
        monkeypatch.setenv("HF_ENDPOINT", front.url)
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        yield front


async def waits(trainer, reason, words):
    def notice():
        found = trainer.report.notice
        return trainer.task.done() or (found and found.reason == reason and found.message)

    message = await until(notice, 300)
    assert not trainer.task.done(), trainer.task.result()[1].notice
    assert words in message


async def waits_and_goes_on(trainer, gate, reason, words):
    await waits(trainer, reason, words)
    gate.fault = None
    await until(lambda: trainer.task.done() or trainer.report.notice.reason == "NoReplicas", 300)
    assert not trainer.task.done(), trainer.task.result()[1].notice


@pytest.fixture
def real_task(rig, tmp_path):
    return lambda: rig.trainer(start_task=Task.start, code=tmp_path / "job")


@faults
@pytest.mark.parametrize("file", ["/config.json", "tokenizer"])
async def test_the_hub_for_the_config_and_the_tokenizer(rig, real_task, hub_gate, fault, file):
    hub_gate.fault, hub_gate.only = fault, file
    rig.set(model={"name": "org/good"})
    await waits_and_goes_on(real_task(), hub_gate, "SourceUnavailable", "org/good")


@pytest.mark.parametrize(("ranks", "fault"), [(1, "reset"), (2, "503")])
async def test_the_hub_for_the_weights(rig, hub_gate, ranks, fault):
    hub_gate.fault, hub_gate.only = fault, "safetensors"
    rig.set(model={"name": "org/good"}, trainer={"replicas": ranks})
    trainer = rig.trainer(start_learner=functools.partial(start_local, ranks))
    await waits_and_goes_on(trainer, hub_gate, "SourceUnavailable", "org/good")


async def test_the_hub_for_an_adapter(rig, hub_gate):
    hub_gate.fault = "503"
    rig.set(lora={"initFrom": "org/adapter"})
    await waits(rig.trainer(), "SourceUnavailable", "lora.initFrom")


@faults
async def test_the_hub_for_a_dataset(rig, real_task, hub_gate, fault):
    hub_gate.fault = fault
    rig.set(dataset={"source": "org/rows"})
    await waits(real_task(), "SourceUnavailable", "org/rows")


@faults
@pytest.mark.parametrize("path", ["rows/train.jsonl", "rows", "code.tar"])
async def test_a_web_server(rig, real_task, gate, site, tmp_path, fault, path):
    code = write_tar([("data.jsonl", (tmp_path / "job/data.jsonl").read_bytes(), False)])
    write(tmp_path / "site", {"rows/train.jsonl": ROWS, "code.tar": code})
    front = await gate(site, fault)
    url = f"{front.url}/{path}"
    rig.set(**{"code": {"url": url}} if path == "code.tar" else {"dataset": {"source": url}})
    await waits_and_goes_on(real_task(), front, "SourceUnavailable", url)


@faults
async def test_the_package_index(rig, real_task, gate, site, tmp_path, monkeypatch, fault):
    (tmp_path / "site/mine").mkdir(parents=True)
    wheel(tmp_path / "site/mine", "mine", "", "numpy")
    front = await gate(site, fault)
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    pip = {"INDEX_URL": front.url, "CONFIG_FILE": os.devnull, "RETRIES": "1", "NO_CACHE_DIR": "1"}
    for name, value in pip.items():
        monkeypatch.setenv(f"PIP_{name}", value)
    rig.set(code={"requirements": ["mine"]})
    await waits_and_goes_on(real_task(), front, "SourceUnavailable", "code.requirements")


@pytest.fixture
async def s3_gate(s3, s3_server, gate, monkeypatch):
    front = await gate(s3_server.endpoint)
    monkeypatch.setenv("AWS_ENDPOINT_URL", front.url)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    S3FileSystem.clear_instance_cache()
    yield front
    S3FileSystem.clear_instance_cache()


@faults
@pytest.mark.parametrize("path", ["rows/train.jsonl", "rows"])
async def test_an_object_store_for_a_dataset(rig, real_task, s3, s3_server, s3_gate, fault, path):
    s3_server.client().pipe_file(f"{s3}/rows/train.jsonl", b'{"prompt": "a", "answer": "1"}')
    s3_gate.fault = fault
    rig.set(dataset={"source": f"{s3}/{path}"})
    await waits_and_goes_on(real_task(), s3_gate, "SourceUnavailable", s3)


@faults
@pytest.mark.parametrize("only", ["", "manifest.json", "PUT"])
async def test_the_runs_storage_at_a_restart(rig, s3, s3_gate, fault, only):
    await rig.replica()
    await rig.trainer(output=f"{s3}/run").succeeds()
    s3_gate.fault, s3_gate.only = fault, only
    rig.set(training={"steps": 9})
    trainer = rig.trainer(output=f"{s3}/run")
    await waits(trainer, "StorageFailing", s3)
    s3_gate.fault = None
    assert not (await trainer.succeeds()).warnings
    assert len(trainer.learner.samples) == 1


@faults
@pytest.mark.parametrize(
    ("tracker", "reason"), [("mlflow", "MLflowFailing"), ("wandb", "WandbFailing")]
)
async def test_a_tracker_is_named_and_holds_nothing_up(
    rig, gate, site, monkeypatch, tracker, reason, fault
):
    front = await gate(site, fault)
    variables = {"MLFLOW_TRACKING_URI": front.url, "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
    variables |= {"WANDB_BASE_URL": front.url, "WANDB_API_KEY": "k" * 40, "HOME": str(rig.folder)}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(tracking, "CALL_SECONDS", 10)
    rig.set(output={"trackers": {tracker: {}}}, training={"steps": 10**6})
    (await rig.replica()).engine.token_seconds = lambda prompt: 0.1
    trainer = rig.trainer()
    await asyncio.gather(
        trainer.reaches(2), until(lambda: reason in trainer.attempt.notices.warnings)
    )
    assert not trainer.task.done()
