"""What is said of a URL that cannot work, before anything connects."""

import sys

import pytest
import yaml

from rljob.api.spec import Spec
from rljob.cli.checks.origins import Origins
from rljob.cli.checks.urls import check_urls
from rljob.core.errors import JobError, Reason
from rljob.core.redact import public_name, redact
from rljob.store.backends import open_backend
from rljob.task.download import download
from tests.cli.helpers import rljob

SPEC = {
    "model": {"name": "/model"},
    "dataset": {"source": "rows.jsonl"},
    "rewards": [{"name": "same", "builtin": "exact"}],
    "training": {"steps": 1},
}
SIGNED = "az://container/runs?sv=2026-01-01&sig=hunter2"


@pytest.mark.parametrize(
    ("scheme", "library", "extra"),
    [("s3", "s3fs", "s3"), ("gs", "gcsfs", "gcs"), ("abfss", "adlfs", "azure")],
)
def test_a_missing_library_names_its_extra(scheme, library, extra, monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, library, None)
    url, remedy = f"{scheme}://bucket/run", f"{library}. Install rljob with its `{extra}` extra"
    with pytest.raises(JobError, match=remedy):
        open_backend(url, "storage.url")
    with pytest.raises(JobError, match=remedy):
        download(url, tmp_path / "file", Reason.INVALID_DATASET)
    assert remedy in rljob("fetch", url, "-o", tmp_path / "copy", code=2)

    for start in ({"checkpoint": {"resumeFrom": url}}, {"lora": {"initFrom": url}}):
        spec = Spec.model_validate(SPEC | start)
        with pytest.raises(JobError, match=remedy):
            Origins(spec, tmp_path, here=True).check()
        assert not Origins(spec, tmp_path, here=False).check()  # the pod has it
        assert remedy in capsys.readouterr().out


@pytest.mark.parametrize(
    "part",
    [
        {"storage": {"url": SIGNED}},
        {"code": {"url": SIGNED}},
        {"evaluation": {"datasets": [{"name": "test", "source": SIGNED}]}},
    ],
)
def test_a_sas_token_in_a_url_is_refused_and_not_shown(part, tmp_path):
    job = {"apiVersion": "rljob.dev/v1alpha1", "kind": "RLJob", "metadata": {"name": "job"}}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job | {"spec": SPEC | part}))
    with pytest.raises(JobError) as in_trainer:
        open_backend(SIGNED, "storage.url")
    for said in (rljob("validate", tmp_path / "job.yaml", code=2), in_trainer.value.message):
        assert "AZURE_STORAGE_SAS_TOKEN" in said and "hunter2" not in said


@pytest.mark.parametrize(
    ("url", "image", "warned"),
    [
        ("oss://b", None, True),
        ("oss://b", "mine", False),
        ("gs://b", None, False),
        ("hf://datasets/a/b", None, False),
    ],
)
def test_a_scheme_that_the_image_lacks_is_warned_of(url, image, warned, capsys):
    check_urls(Spec.model_validate(SPEC | {"storage": {"url": url}, "trainer": {"image": image}}))
    assert ("storage.url: RLJob's trainer image has" in capsys.readouterr().out) == warned


def test_azures_secrets_are_redacted_and_its_containers_are_not():
    url = "abfs://runs@account.dfs.core.windows.net/one"
    assert redact(url) == public_name(url) == public_name(f"{url}?sig=hunter2") == url
    for text in (
        f"{url}?sv=1&sig=hunter2",
        "abfs://runs:hunter2@account.dfs.core.windows.net",
        "https://hunter2@account.dfs.core.windows.net",
        "AccountName=a;AccountKey=hunter2==;EndpointSuffix=core.windows.net",
        "SharedAccessSignature=sv=1&sig=hunter2",
    ):
        assert "hunter2" not in redact(text)
