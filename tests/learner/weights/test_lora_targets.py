"""Which modules are adapted."""

import pytest
from peft import AutoPeftModelForCausalLM, get_peft_model

from rljob.api.engine import LINEAR_MODULES
from tests.learner.helpers import make_spec, plain_logprobs, refusal, soak, start, trained
from tests.models import MOE_FAMILIES, VISION_FAMILIES

TOKENS = [*range(40, 104)]


@pytest.mark.parametrize(
    ("family", "experts"),
    [
        *((family, False) for family in ("qwen3", "gpt2", "qwen2_moe")),
        *((family, False) for family in VISION_FAMILIES if family not in MOE_FAMILIES),
        *((family, True) for family in MOE_FAMILIES),
        *(soak(family, False) for family in MOE_FAMILIES if family != "qwen2_moe"),
    ],
)
def test_all_linear_spares_routers_and_head_and_plain_peft_loads_it(
    model_of, tmp_path, family, experts
):
    learner = trained(make_spec(model_of(family), lora={"experts": experts}))
    parts = {part for name in learner.weights.shapes for part in name.split(".")}
    assert parts.isdisjoint({"gate", "router", "shared_expert_gate", "lm_head", "kv_b_proj"})
    assert ("experts" in parts) == experts
    linear = {name.split(".")[-3] for name in learner.weights.shapes if ".experts." not in name}
    assert linear <= set(LINEAR_MODULES)  # or vLLM would not wrap them
    learner.save(tmp_path)
    loaded = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    expected = plain_logprobs(loaded, TOKENS).tolist()
    assert learner.policy.serialise(TOKENS).probe.logprobs == pytest.approx(expected, abs=1e-4)
    assert sum("lora_" in name for name in loaded.state_dict()) == len(learner.weights.shapes)


def test_a_router_that_is_a_linear_module_is_spared_too(model_of):
    model = model_of("phimoe", num_local_experts=4)
    parts = {part for name in start(make_spec(model)).weights.shapes for part in name.split(".")}
    assert "q_proj" in parts
    assert "router" not in parts


@pytest.mark.parametrize(
    ("targets", "modules"),
    [
        (["q_proj", "mlp.up_proj"], ["0.mlp.up_proj", "0.self_attn.q_proj", "1.self_attn.q_proj"]),
        (["layers.1.self_attn.v_proj"], ["1.self_attn.v_proj"]),
        (["down_proj"], ["0.mlp.down_proj"]),  # and not the experts' weight of that name
    ],
)
def test_only_the_named_modules_are_adapted(model_of, targets, modules):
    model = model_of("qwen3_moe", num_hidden_layers=2)
    names = start(make_spec(model, lora={"targetModules": targets})).weights.shapes
    assert sorted({name.split("layers.")[1].split(".lora_")[0] for name in names}) == modules


@pytest.mark.parametrize("target", ["query", "proj", "gate", "lm_head", "embed_tokens", "experts"])
def test_a_target_that_matches_nothing_is_named_even_among_good_ones(model_of, target):
    spec = make_spec(model_of("qwen3_moe"), lora={"targetModules": ["q_proj", target]})
    message = refusal(spec, "InvalidLora")
    assert f"{target} matches no module" in message
    assert "k_proj" in message


def test_a_target_that_peft_drops_is_named(dense, monkeypatch):
    def forgetful(model, config, **options):
        config.target_modules.remove("mlp.up_proj")
        return get_peft_model(model, config, **options)

    monkeypatch.setattr("peft.get_peft_model", forgetful)
    assert "did not adapt model.layers.0.mlp.up_proj" in refusal(make_spec(dense), "InvalidLora")
