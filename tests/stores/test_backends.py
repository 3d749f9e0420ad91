"""What a run's folder assumes of an object store holds with each store's real client."""

import random
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import fsspec
import pytest

from rljob.core.errors import JobError, Superseded
from rljob.store.backends import open_backend
from rljob.store.folder import RunFolder
from rljob.store.reader import BucketReader
from tests.cli.helpers import rljob
from tests.stores.servers import ACCOUNT, AZURE_KEY

pytestmark = pytest.mark.slow


def test_a_folder_is_replaced_whole_and_its_namesakes_stay(bucket, tmp_path):
    storage = open_backend(f"{bucket}/run", "storage.url")
    large = random.randbytes(6 << 20)  # which gcsfs sends in parts
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/weights").write_bytes(large)
    (tmp_path / "manifest").write_bytes(b"")
    for name in ("all/attempt-1/stale", "all/attempt-10/manifest", "all.json"):
        storage.write(name, b"old")

    storage.put_folder("all/attempt-1", tmp_path, last="manifest")
    assert storage.names("all") == ["attempt-1", "attempt-10"]
    assert storage.names("all/attempt-1") == ["adapter", "manifest"]
    assert storage.read("all/attempt-1/manifest") == b""
    storage.download("all/attempt-1/adapter/weights", tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == large

    storage.remove_folder("all/attempt-1", first="manifest")
    storage.remove("all/attempt")
    assert set(BucketReader(f"{bucket}/run").files("")) == {"all/attempt-10/manifest", "all.json"}
    assert storage.read("all/attempt-1/manifest") is storage.digest("all/absent") is None
    assert storage.names("absent") == []
    with pytest.raises(FileNotFoundError):
        storage.download("all/absent", tmp_path / "absent")


def test_an_attempt_is_fenced_by_one_that_another_client_claims(bucket, store, tmp_path):
    first = RunFolder(f"{bucket}/run", 1, tmp_path)
    first.claim()
    first.write("status.json", b"first")
    store.client().pipe_file(f"{bucket}/run/attempts/2", b"")
    with pytest.raises(Superseded):
        first.write("status.json", b"late")
    assert first.storage.read("status.json") == b"first"


def test_a_reader_sees_each_change_and_no_torn_file(bucket, store, monkeypatch):
    client, reader = store.client(), BucketReader(f"{bucket}/run")
    client.pipe({f"{bucket}/run/{name}": b"1" for name in ("status.json", "status.json.old")})
    before = reader.stamps(""), reader.files("status.json")
    assert list(before[1]) == ["status.json"] and reader.files("absent") == {}
    client.pipe_file(f"{bucket}/run/status.json", b"2")
    assert reader.stamps("") != before[0] and reader.files("status.json") != before[1]

    def open_and_replace(*arguments, open=reader._fs.open, **options):
        file = open(*arguments, **options)
        client.pipe_file(f"{bucket}/run/status.json", b"a longer one")
        return file

    monkeypatch.setattr(reader._fs, "open", open_and_replace)
    assert reader.read("status.json") == b"a longer one"


@pytest.mark.parametrize("store", ["gcs", "azure"], indirect=True)  # seaweedfs would create it
async def test_a_bucket_that_does_not_exist_fails_the_job(rig, store):
    message = await rig.trainer(output=f"{store.scheme}://absent/run").fails("InvalidStorage")
    assert "no bucket absent" in message or "container does not exist" in message


@pytest.mark.parametrize("store", ["azure"], indirect=True)
async def test_azure_with_a_sas_token_and_the_account_in_the_url(rig, bucket, store, monkeypatch):
    from azure.storage.blob import generate_container_sas

    def sign(permission):
        expiry = datetime.now(UTC) + timedelta(days=1)
        token = generate_container_sas(ACCOUNT, container, AZURE_KEY, None, permission, expiry)
        store.use(monkeypatch)
        connection = store.connection(f"SharedAccessSignature={token}")
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection)
        return token.rpartition("sig=")[2]

    container = bucket.removeprefix("az://")
    url = f"abfss://{container}@{ACCOUNT}.dfs.core.windows.net/run"
    signature = sign("rl")
    message = await rig.trainer(output=url).fails("InvalidStorage")
    assert url in message and "not authorized" in message and signature not in message

    sign("racwdl")
    await rig.replica()
    await rig.trainer(output=url).succeeds()
    rljob("fetch", url, "-o", rig.output)
    rig.assert_whole_history()


def test_gcs_is_reached_without_grpc_which_a_fork_would_break(monkeypatch):
    monkeypatch.delenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", raising=False)
    program = "from rljob.store.remote.clouds import *; print(type(open_url('gs://b')[0]))"
    assert b"gcsfs.core." in subprocess.check_output([sys.executable, "-c", program])


def test_a_readers_pod_reaches_gcs_with_the_same_client(monkeypatch):
    monkeypatch.delenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", raising=False)
    program = (
        "from rljob.store.reader import *; serve('gs://b'); print(type(open_folder('gs://b')._fs))"
    )
    assert b"gcsfs.core." in subprocess.check_output([sys.executable, "-c", program], input=b"")


def test_azure_without_an_account_says_how_to_name_one():
    fsspec.get_filesystem_class("az").clear_instance_cache()
    with pytest.raises(JobError, match="Set AZURE_STORAGE_ACCOUNT_NAME, or write abfs://cont"):
        open_backend("az://container/run", "storage.url")
