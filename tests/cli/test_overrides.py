"""`--set`, and the values and names of a sweep's jobs."""

import copy
import re

import pytest
import yaml

from rljob.api.errors import JobError
from rljob.api.manifest import MAX_NAME, NAME, parse
from rljob.cli.overrides import apply_overrides, load_job
from rljob.cli.train.sweep import describe, job_names, points
from tests.api import samples
from tests.cli.helpers import rljob

SHORT = {"name": "short", "function": "rewards:short"}
SPEC = samples.merged(samples.SPEC, {"rewards": [*samples.SPEC["rewards"], SHORT]})


@pytest.fixture
def manifest(tmp_path):
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(samples.manifest(**SPEC)))
    return tmp_path / "job.yaml"


@pytest.mark.parametrize(
    ("argument", "change"),
    [
        ("training.learningRate=3e-5", {"training": {"learningRate": 3e-5}}),
        ("spec.training.steps = 1e3", {"training": {"steps": 1000}}),
        ("rollout.refill=yes", {"rollout": {"refill": True}}),
        ("model.revision=0123", {"model": {"revision": "0123"}}),
        ("dataset.systemPrompt=a: b # c=d", {"dataset": {"systemPrompt": "a: b # c=d"}}),
        ("dataset.systemPrompt=", {"dataset": {"systemPrompt": ""}}),
        ('dataset.systemPrompt="null\\n"', {"dataset": {"systemPrompt": "null\n"}}),
        ('dataset.systemPrompt="a" or "b"', {"dataset": {"systemPrompt": '"a" or "b"'}}),
        ("rollout={stop: [a], topK: 5}", {"rollout": {"stop": ["a"], "topK": 5}}),
        ("model.chatTemplateArgs.think=off", {"model": {"chatTemplateArgs": {"think": False}}}),
        (
            "trainer.resources.limits[nvidia.com/gpu]=2",
            {"trainer": {"resources": {"limits": {"nvidia.com/gpu": 2}}}},
        ),
        ("lora.targetModules[1]=lm_head", {"lora": {"targetModules": ["all-linear", "lm_head"]}}),
        ("env.DEBUG.value=1", {"env": [{"name": "DEBUG", "value": "1"}]}),
        ("storage.url=null", {"storage": {"url": None}}),
        ("teacher.gpus=null", {}),
        ("rewards.correct=null", {"rewards": [SHORT]}),
        *(
            (f"rewards{item}.weight=-2", {"rewards": [SPEC["rewards"][0], SHORT | {"weight": -2}]})
            for item in (".short", "[short]", ".1", "[1]")
        ),
        (
            "rewards.more={builtin: exact}",
            {"rewards": [*SPEC["rewards"], {"name": "more", "builtin": "exact"}]},
        ),
    ],
)
def test_a_value_is_read_as_in_a_manifest(argument, change):
    before = copy.deepcopy(SPEC)
    assert apply_overrides(SPEC, [argument]) == samples.merged(SPEC, change)
    assert before == SPEC


def test_a_value_that_an_alias_shares_changes_in_one_place():
    spec = yaml.safe_load("{trainer: &same {gpus: 1}, inference: *same}")
    changed = apply_overrides(spec, ["trainer.gpus=4", "trainer.gpus=2"])
    assert changed == {"trainer": {"gpus": 2}, "inference": {"gpus": 1}}


@pytest.mark.parametrize(
    ("argument", "said"),
    [
        ("training.steps", "write PATH=VALUE"),
        ("training..steps=1", "write PATH=VALUE"),
        ("training.learning_rate=1", "unknown field (try learningRate)"),
        ("trainng.steps=null", "spec.trainng: unknown field (try training)"),
        ("temperature=1", "(try rollout.temperature)"),
        ("training.steps=", "To remove the field, write null"),
        ("training.steps=[1", "not valid YAML"),
        ("training.steps.0=1", "spec.training.steps is a single value"),
        ("rewards.corect.weight=1", "has no item corect. It has correct, short"),
        ("rewards[3]={name: a}", "has no item 3"),
        ("rewards.long=null", "has no item long"),
        ("rollout.stop=" + "[" * 50_000, "nested more than"),
        ("training.steps=0", "training.steps must be at least 1"),
        ("model=null", "spec.model: Field required"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_names_its_flag(manifest, argument, said):
    with pytest.raises(JobError) as caught:
        load_job(manifest, [argument])
    assert said in caught.value.message and f"--set {argument[:40]}" in caught.value.message


def test_a_wrong_value_gets_the_manifests_own_error(manifest, tmp_path):
    with pytest.raises(JobError) as caught:
        parse(samples.manifest(training={"learningRate": "fast"}))
    flags = ("--set", "training.steps=3", "--set", "training.learningRate=fast")
    for command in (["validate"], ["run", "-o", tmp_path / "out"], ["submit"]):
        said = rljob(*command, manifest, *flags, code=2)
        assert f"job.yaml with --set training.learningRate=fast: {caught.value.message}" in said


def test_a_flag_is_not_blamed_for_the_manifests_mistake(manifest):
    manifest.write_text(yaml.safe_dump(samples.manifest(lora={"rank": "8"})))
    with pytest.raises(JobError, match=r"job\.yaml: spec\.lora\.rank"):
        load_job(manifest, ["training.steps=3"])


def test_a_manifest_may_leave_a_field_to_the_command_line(manifest):
    manifest.write_text(yaml.safe_dump(samples.manifest(model=None)))
    assert load_job(manifest, ["model.name=org/other"]).spec.model.name == "org/other"


def test_a_sweep_splits_at_the_commas_between_values():
    chosen = points(["a=[q, v],{b: 1, c: 2}, 'x, y',it's,that's", "b=1,2"])
    assert [a.text for a, _ in chosen[::2]] == [
        "[q, v]",
        "{b: 1, c: 2}",
        "'x, y'",
        "it's",
        "that's",
    ]
    assert [b.text for _, b in chosen] == ["1", "2"] * 5


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["a=1,,2"], "a value is missing"),
        (["a.b=1", "a[b]=2"], "twice"),
        ([f"{key}=1,2,3,4,5" for key in "abc"], "125 jobs"),
    ],
)
def test_a_sweep_that_cannot_be_meant_is_refused(arguments, said):
    with pytest.raises(JobError, match=said):
        points(arguments)


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        (["training.learningRate=3e-5,0.001"], "lr-3e-5 lr-0p001"),
        (["lora.rank=8", "rewards.short.weight=-1,1"], "rank-8-weight-minus1 rank-8-weight-1"),
        (["training.loss.name=GRPO,CISPO"], "loss-grpo loss-cispo"),
        (["model.name=Qwen/Qwen3-0.6B"], "model-qwen3-0p6b-DIGEST"),
        (["dataset.source=a.jsonl,null"], "source-a-jsonl-DIGEST source-null"),
    ],
)
def test_a_sweeps_jobs_are_named_for_their_values(arguments, names):
    found = [re.sub("[0-9a-f]{6}$", "DIGEST", one) for one in job_names("job", points(arguments))]
    assert found == [f"job-{name}" for name in names.split()]


def test_a_jobs_name_depends_on_its_own_values_alone():
    values = ["v1/train.jsonl", "v2/train.jsonl", "Full", "full", "-1", "minus1", "0.5", "0p5"]
    names = job_names("job", points([f"dataset.source={','.join(values)}", "lora.rank=8"]))
    alone = [points(["lora.rank=8", f"dataset.source={value}"]) for value in values]
    assert [job_names("job", one)[0] for one in alone] == names and len({*names}) == len(values)


@pytest.mark.parametrize(
    "argument",
    [
        "env.HF_TOKEN.value=hush",
        "env.KEY=hush",
        "env.KEY.valeu=hush",
        "env.KEY.value hush",
        "env..KEY.value=hush",
        "env.KEY={value: *hush}",
        "env=[{name: KEY, value: hush}]",
        "HF_TOKEN=hush",
        "rewards.short.args.api_key=hush",
        "rewards.short.args={api_key: hush}",
        "rewards.short.url=ftp://me:hush@host/",
        "dataset.source=https://host/train.jsonl?signature=hush",
        "inference.args=[--api-key, hush]",
        "inference.args=--api-key=hush",
        "inference.args[1]=hush",
    ],
)
def test_a_secret_is_not_echoed(manifest, argument):
    with pytest.raises(JobError) as caught:
        load_job(manifest, [argument, "model=null"])
    assert "hush" not in caught.value.message and "--set" in caught.value.message
    with pytest.raises(JobError) as caught:
        load_job(manifest, [argument, "env.OTHER.valueFrom={}"])
    assert "hush" not in caught.value.message and "***" in caught.value.message


def test_a_sweep_hides_its_secrets():
    chosen = points(["env.KEY.value=hush,hushed", "code.url=https://host/a.tar?signature=hush"])
    names = job_names("job", chosen)
    assert len({*names}) == 2 and "hush" not in str([names, *map(describe, chosen)])
    with pytest.raises(JobError, match=r"env\.KEY\.value=\*\*\*: a value is missing"):
        points(["env.KEY.value=hush,"])


@pytest.mark.parametrize("sweep", ["j", "j" * 11 + "-" + "j" * 30])
def test_any_values_give_valid_and_distinct_names(sweep):
    long = "Think step by step. " * 5
    chosen = points([f'dataset.systemPrompt=A,a,"",?,好,{long}a,{long}b', "lora.rank=8,16"])
    names = job_names(sweep, chosen)
    assert len(set(names)) == len(chosen)
    assert all(re.fullmatch(NAME, name) and len(name) <= MAX_NAME for name in names)
