"""Reading files. That the result is the API server's is tested with the operator."""

import json

import pytest
import yaml

from rljob.api.errors import JobError
from rljob.api.manifest import load, parse
from tests.api.samples import manifest

DOCUMENT = manifest(dataset={"systemPrompt": "Réponds.\nVite."})
TEXT = yaml.dump(DOCUMENT, allow_unicode=True)
OTHER = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: task}\n"
FETCHED = DOCUMENT | {"metadata": {"name": "job", "uid": "1"}, "status": {"phase": "Running"}}


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        f"---\n{OTHER}---\n{TEXT}---\n".encode(),
        json.dumps(DOCUMENT, indent="\t").encode(),
        yaml.dump({"kind": "List", "items": [FETCHED]}).encode(),
    ],
    ids=["plain", "bom", "utf-16", "crlf", "with other objects", "json", "from kubectl get"],
)
def test_files_as_people_save_them(tmp_path, data):
    (tmp_path / "job.yaml").write_bytes(data)
    job = load(tmp_path / "job.yaml")
    assert (job.metadata.name, job.spec) == ("job", parse(DOCUMENT).spec)
    assert job.spec.dataset.system_prompt == "Réponds.\nVite."


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (None, "No such file"),
        (b"", "has 0"),
        (f"{TEXT}---\n{TEXT}".encode(), "has 2"),
        (b"kind: RLJob\nspec:\n\tmodel: 1\n", "line 3"),
        (TEXT.encode("latin-1"), "UTF-8"),
        (b"kind: !!python/name:os.system\n", "not valid YAML"),
        (b"kind: RLJob\nspec: &a {model: {chatTemplateArgs: {a: *a}}}\n", "JSON cannot"),
        (TEXT.replace("v1alpha1", "v1").encode(), "apiVersion"),
        (TEXT.replace("steps: 10", "steps: ten").encode(), r'spec.training.steps: .*got "ten"'),
        (TEXT.replace("steps: 10", "steps: .inf").encode(), "spec.training.steps: .*finite"),
        (TEXT.replace("systemPrompt", "system_prompt").encode(), r"\(try systemPrompt\)"),
        (TEXT.replace("exact", "exakt").encode(), r"spec.rewards\[0\].builtin"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_problem_names_the_file_and_the_cause(tmp_path, data, words):
    path = tmp_path / "job.yaml"
    if data is not None:
        path.write_bytes(data)
    with pytest.raises(JobError, match=words) as raised:
        load(path)
    assert raised.value.reason == "InvalidManifest"
    assert raised.value.message.startswith(f"{path}: ")
