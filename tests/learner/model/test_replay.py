import base64
import io
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from rljob.algorithms.policy_gradient import datum
from rljob.api.errors import JobError
from rljob.core.types import Sample
from rljob.learner.model.loading import decoder_layers
from rljob.learner.model.packing import plan
from rljob.models import families, support
from tests.learner.helpers import (
    as_sampled,
    assert_same,
    gradient_of,
    groups,
    make_spec,
    soak,
    start,
    trained,
    with_random_routing,
)
from tests.models import MOE_FAMILIES

FIXTURE = Path(__file__).parents[2] / "fixtures/routed-experts"


def recorded_data():
    for exchange in json.loads((FIXTURE / "responses.json").read_text()):
        prompt = exchange["prompt"]
        for choice in exchange["response"]["choices"]:
            tokens = np.int32(prompt + choice["token_ids"])
            logprobs = [0] * len(prompt) + [e["logprob"] for e in choice["logprobs"]["content"]]
            routing = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
            mask = np.arange(len(tokens)) >= len(prompt)
            yield datum(Sample(tokens, mask, np.float32(logprobs), routing), 1.0)


@pytest.mark.parametrize("mode", ["alone", "packed"])
def test_replay_closes_the_gap_to_a_recorded_vllm(mode):
    attention = ["q_proj", "k_proj", "v_proj", "o_proj"]
    lora = {"rank": 8, "targetModules": attention, "initFrom": str(FIXTURE / "adapter")}
    learner = start(make_spec(FIXTURE / "model", lora=lora), mode=mode)
    data = [*recorded_data()]
    assert len(plan(data, learner.forward.budget)) == {"alone": 8, "packed": 1}[mode]
    _, replayed = gradient_of(learner, data)
    _, own = gradient_of(learner, [replace(sequence, routing=None) for sequence in data])
    assert replayed["mismatchKL"] < 1e-4
    assert own["mismatchKL"] == pytest.approx(8.2e-4, rel=0.1)
    assert 0.9 < replayed["routingAgreement"] < 1
    assert replayed["routingUnrecorded"] == 0
    assert "routingAgreement" not in own


def with_own_routing(learner, data):
    """What the experts are handed in a plain pass. Dense layers hold zeros, as vLLM's do."""
    model, chosen = learner.forward.model, {}
    layers = decoder_layers(model)
    hooks = [
        module.register_forward_pre_hook(lambda _, given, i=index: chosen.update({i: given[1]}))
        for index, layer in enumerate(layers)
        for name, module in layer.named_modules()
        if f".{name}".endswith(".experts")
    ]
    routed = []
    for sequence in data:
        model(torch.from_numpy(sequence.tokens[None, :-1]).long())
        routing = np.zeros((len(sequence.tokens) - 1, len(layers), 2), np.uint8)
        for index, ids in chosen.items():
            routing[:, index] = ids
        routed.append(replace(sequence, routing=routing))
    for hook in hooks:
        hook.remove()
    return routed


@pytest.mark.parametrize(
    ("family", "config"),
    [*((family, {}) for family in MOE_FAMILIES), ("deepseek_v3", {"norm_topk_prob": False})],
)
def test_a_models_own_routing_changes_nothing_and_another_does(model_of, family, config):
    learner = trained(make_spec(model_of(family, **config), lora={"experts": True}))
    data = as_sampled(learner, groups())
    gradient, metrics = gradient_of(learner, with_own_routing(learner, data))
    assert_same(gradient, gradient_of(learner, data)[0])
    assert metrics["mismatchKL"] < 1e-9
    assert metrics["routingAgreement"] == 1
    assert all(part.any() for part in learner.weights.split(gradient).values())

    layers = len(decoder_layers(learner.forward.model))
    _, metrics = gradient_of(learner, with_random_routing(data, layers))
    assert metrics["mismatchKL"] > 1e-3
    assert metrics["routingAgreement"] < 0.2


@pytest.mark.parametrize("family", [f if f == "deepseek_v3" else soak(f) for f in MOE_FAMILIES])
def test_other_routes_change_the_logprobs_however_the_pass_is_run(model_of, family):
    def learner(mode=None, **training):
        spec = make_spec(model_of(family), lora={"experts": True}, training=training)
        return trained(spec, mode=mode)

    plain = learner("alone")
    layers = len(decoder_layers(plain.forward.model))
    data = with_random_routing(as_sampled(plain, groups()), layers)
    gradient, metrics = gradient_of(plain, data)
    assert metrics["mismatchKL"] > 1e-3
    assert metrics["routingAgreement"] < 0.2
    for other in (learner(), learner(gradientCheckpointing=True, microBatchTokens=40)):
        assert_same(gradient_of(other, data)[0], gradient)


@pytest.fixture(scope="module")
def learner(model_of):
    """For tests that make no update."""
    return trained(make_spec(model_of("qwen3_moe")))


def test_tokens_without_a_record_use_the_live_router_and_are_counted(learner):
    plain = groups(count=3, size=1)
    whole, part, _ = with_own_routing(learner, plain)
    data = [whole, replace(part, routing=part.routing[:5]), plain[2]]
    gradient, metrics = gradient_of(learner, data)
    assert_same(gradient, gradient_of(learner, plain)[0])
    read = sum(len(sequence.tokens) - 1 for sequence in plain)
    assert metrics["routingUnrecorded"] == pytest.approx(1 - (len(whole.routing) + 5) / read)
    assert metrics["routingAgreement"] == 1


def test_agreement_is_the_share_of_equal_sets_of_experts(learner):
    (sequence,) = with_own_routing(learner, groups(count=1, size=1))
    routing = sequence.routing[:, :, ::-1].astype(np.uint16)
    routing[-1, -1, 0] = min(set(range(8)) - set(routing[-1, -1].tolist()))
    _, metrics = gradient_of(learner, [replace(sequence, routing=routing)])
    assert metrics["routingAgreement"] == pytest.approx(1 - 1 / (2 * len(routing)))


def changed(routing, index, value):
    routing = routing.copy()
    routing[index] = value
    return routing


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (np.zeros_like, "all zeros in layer 1"),
        (lambda r: changed(r, np.s_[:, 2], 0), "all zeros in layer 2"),
        (lambda r: changed(r, np.s_[4, 1], 0), "all zeros in layer 1"),
        (lambda r: changed(r, np.s_[4, 2], 3), "repeats an expert ([3, 3]) in layer 2"),
        (lambda r: changed(r, np.s_[4, 1, 0], 8), "names expert 8, but the model has 8"),
        (lambda r: r[:, 1:], "3 layers"),
        (lambda r: r[:, :, :1], "2 experts a token"),
        (lambda r: np.concatenate([r, r]), "has the shape"),
    ],
)
def test_a_bad_record_fails_the_job_with_a_reason(learner, spoil, words):
    data = with_random_routing(groups(), layers=3)
    data[1] = replace(data[1], routing=spoil(data[1].routing))
    with pytest.raises(JobError) as raised:
        gradient_of(learner, data)
    assert raised.value.reason == "BadRouting"
    assert words in raised.value.message


def test_with_one_expert_a_token_zero_is_legal_but_nothing_but_zeros_is_not(model_of):
    learner = start(make_spec(model_of("mixtral", num_experts_per_tok=1)))
    data = with_random_routing(groups(), layers=2, experts=2, top_k=1)
    assert gradient_of(learner, data)[1]["routingUnrecorded"] == 0
    with pytest.raises(JobError, match="all zeros"):
        gradient_of(learner, [replace(s, routing=s.routing * 0) for s in data])


def test_a_router_that_is_bypassed_fails_the_job(model_of):
    learner = start(make_spec(model_of("mixtral")))
    decoder_layers(learner.forward.model)[1].mlp.forward = lambda hidden: hidden
    with pytest.raises(JobError, match="layer 1 was never called"):
        gradient_of(learner, with_random_routing(groups(), layers=2))


@pytest.mark.parametrize(
    ("sections", "field"),
    [
        ({"routerReplay": {"enabled": True}}, "routerReplay.enabled"),
        ({"lora": {"experts": True}}, "lora.experts"),
    ],
)
def test_dense_models_and_unknown_families_are_refused_by_name(dense, sections, field):
    spec = make_spec(dense, **sections)
    with pytest.raises(JobError, match=f"{field} needs .* qwen3 model is dense"):
        support.check(spec, json.loads((dense / "config.json").read_text()))
    with pytest.raises(JobError, match=f"{field} needs .* qwen3 model is dense"):
        gradient_of(start(spec), with_random_routing(groups(), layers=2))
    with pytest.raises(JobError, match=f"{field} does not support the model family jamba"):
        support.check(spec, {"model_type": "jamba", "num_experts": 16})
    support.check(spec, {"model_type": "olmoe", "num_experts": 16})


def test_a_mixture_is_recognised_in_any_family():
    assert families.is_moe({"model_type": "llama4", "text_config": {"num_local_experts": 16}})
    assert not families.is_moe({"model_type": "gemma4", "text_config": {"num_experts": None}})
