"""Packs against transformers' own forward pass, for each family."""

import pytest
import torch

from rljob.learner.model.packing import build, plan
from rljob.models.families import FAMILIES
from tests.learner.helpers import (
    as_sampled,
    gradient_of,
    groups,
    make_spec,
    plain_logprobs,
    trained,
)

WINDOW = {"sliding_window": 6}
QWEN_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
QUIRKS = {
    "cohere": {"logit_scale": 0.5},
    "gemma2": WINDOW | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0},
    "gemma3": WINDOW,
    "gemma3_text": WINDOW,
    "gemma4": WINDOW,
    "gemma4_text": WINDOW,
    "granite": {"logits_scaling": 2.0},
    "llama": WINDOW,  # which this family ignores
    "ministral3": WINDOW,
    "mistral": WINDOW,
    "mistral3": WINDOW,
    "mixtral": WINDOW,
    "olmo3": WINDOW,
    "phi3": WINDOW,
    "qwen2": QWEN_WINDOW,
    "qwen2_5_vl": QWEN_WINDOW,
    "qwen2_moe": QWEN_WINDOW,
    "qwen3": QWEN_WINDOW,
    "qwen3_moe": QWEN_WINDOW,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_sequence_scores_the_same_packed_as_alone(model_of, family):
    forward = trained(make_spec(model_of(family, **QUIRKS.get(family, {})))).forward
    (branches,) = plan(groups(), forward.budget, share=forward.shares_prefixes)
    with torch.no_grad():
        packed = forward.logprobs(build(branches, width=256), temperature=0.7)
        alone = [
            plain_logprobs(forward.model, b.datum.tokens, 0.7)[b.datum.trained[1:]]
            for b in branches
        ]
    torch.testing.assert_close(packed.double(), torch.cat(alone), atol=1e-4, rtol=0)


def test_a_cap_on_attention_scores_is_applied(model_of):
    models = (model_of("gemma2", attn_logit_softcapping=cap) for cap in (0.5, None))
    capped, free = (trained(make_spec(m)).forward.sequence_logprobs([*range(9)]) for m in models)
    assert (capped - free).abs().max() > 0.01


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),  # its convolution knows no masks
        ("gpt2", {}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
    ],
)
def test_other_models_are_never_packed(model_of, family, config):
    learner = trained(make_spec(model_of(family, **config)))
    data = as_sampled(learner, groups())
    assert [len(pack) for pack in plan(data, learner.forward.budget)] == [1] * len(data)
    gradient, metrics = gradient_of(learner, data)
    assert metrics["mismatchKL"] < 1e-9
    assert gradient.any()
    status = learner.forward.status
    assert status.mode == "Alone"
    assert ("dynamic" if family == "llama" else family) in status.slow_because
