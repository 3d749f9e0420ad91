"""Reading files. That the result is the API server's is tested with the operator."""

import json

import pytest
import yaml

from rljob.api import limits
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


def with_template(text):
    return f"{TEXT}  podTemplate:\n{text}\n"


def aliases(first, each, count):
    later = (f"    a{i}: &a{i} {each.replace('*', f'*a{i - 1}')}" for i in range(1, count))
    return with_template("\n".join([f"    a0: &a0 {first}", *later]))


def lists(depth):
    return "[" * depth + "]" * depth


TEN = "[" + ", ".join("*" * 10) + "]"
PAST_A_LIMIT = {
    "aliases": (lambda: aliases("[x, x]", TEN, 9), "by line .* 200,000 values"),
    "merges": (lambda: aliases("{a: b}", f"{{<<: {TEN}}}", 9), "200,000 values"),
    "aliases of a text": (lambda: aliases("x" * 100_000, TEN, 4), "larger than 16 MiB"),
    "a chain of aliases": (lambda: aliases("[x]", "[*]", 200), "more than 100 deep"),
    "deep YAML": (lambda: with_template("    a: " + lists(200_000)), "more than 100 deep"),
    "deep blocks": (lambda: "- " * 200_000, "more than 100 deep"),
    "deep JSON": (lambda: lists(200_000), "more than 100 deep"),
    "one level too deep": (lambda: with_template("    a: " + lists(98)), "more than 100 deep"),
    "the same in JSON": (
        lambda: json.dumps(manifest(podTemplate={"a": json.loads(lists(98))})),
        "more than 100 deep",
    ),
    "long JSON": (lambda: json.dumps([0] * 200_000), "200,000 values"),
    "a large file": (lambda: TEXT + "#" * limits.MANIFEST_BYTES, "larger than 16 MiB"),
    "a large job": (lambda: with_template("    a: " + "x" * 2**20), "RLJob is larger than 1 MiB"),
    "many faults": (lambda: TEXT + "".join(f"  k{i}: 1\n" for i in range(999)), "k19.*and more$"),
    "a long key": (lambda: json.dumps(manifest(**{"k" * 10**5: 1})), "unknown field"),
    "a huge number": (lambda: with_template("    a: 1" + "0" * 400), "finite"),
    "an object beside it": (lambda: TEXT + "---\nkind: A\nmetadata: b", "'A' has metadata that"),
}


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_a_manifest_past_a_limit_is_refused_in_a_short_line(tmp_path, case):
    make, words = PAST_A_LIMIT[case]
    (tmp_path / "job.yaml").write_text(make())
    with pytest.raises(JobError, match=words) as raised:
        load(tmp_path / "job.yaml")
    assert len(raised.value.message) < 1000


def test_a_manifest_within_the_limits_may_use_aliases_and_depth(tmp_path):
    (tmp_path / "job.yaml").write_text(aliases("[x]", TEN, 4) + "    deep: " + lists(97))
    template = load(tmp_path / "job.yaml").spec.pod_template
    assert (template["a3"][9][9][9], json.dumps(template["deep"])) == (["x"], lists(97))
