"""The table of families, and the list in the docs that follows from it."""

import json
from pathlib import Path

import pytest

from rljob.api.errors import JobError
from rljob.models.families import FAMILIES, family_of, is_moe
from rljob.models.support import check, engine_options
from tests.learner.helpers import full_spec, make_spec

GUIDE = Path(__file__).parents[1] / "docs/guides/models.md"


def row(kind):
    """The cells of a family's row, but for the last, which says where it has run."""
    switched_on = {"model_type": kind, "enable_moe_block": "unified" not in kind}
    family = family_of(switched_on)
    experts = "Some" if family.mixture and family.mixture.switch else "Yes" * bool(family.mixture)
    cells = family.title, f"`{kind}`", "Yes" * bool(family.vision), experts, family.tool_parser
    return "".join(f"| {cell} " if cell else "| " for cell in cells) + "|"


def test_the_guide_lists_every_family_as_the_table_has_it():
    table = GUIDE.read_text().partition("| Family |")[2].partition("\n\n")[0].splitlines()[2:]
    assert [line.rsplit("|", 2)[0] + "|" for line in table] == list(map(row, FAMILIES))


@pytest.mark.parametrize(
    ("text", "parser", "one_window"),
    [({}, "mistral", True), ({"model_type": "qwen3"}, "hermes", False)],
)
def test_a_wrapper_has_the_traits_of_its_own_decoder(text, parser, one_window):
    family = family_of({"model_type": "mistral3", "text_config": text})
    assert (family.title, family.tool_parser, family.one_window) == (
        "Mistral 3",
        parser,
        one_window,
    )
    assert family_of({"model_type": "mistral3", "text_config": {"model_type": "new"}}) is None


def test_gemma_4_is_a_mixture_only_if_its_config_says_so():
    for experts in (True, False):
        config = {"model_type": "gemma4", "text_config": {"enable_moe_block": experts}}
        assert is_moe(config) == experts


def test_vllm_is_told_of_ministrals_scaling_where_it_looks_for_it():
    rope = {"llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 16384}
    config = {"model_type": "mistral3", "text_config": {"rope_parameters": rope}}
    overrides = json.loads(engine_options(make_spec("/model"), config)["hf-overrides"])
    scaling = {"beta": 0.1, "original_max_position_embeddings": 16384}
    assert overrides == {"text_config": {"llama_4_scaling": scaling}}


def test_full_weights_of_a_mixture_are_never_swapped_unverified_on_a_cpu():
    def spec(gpus, verify):
        return full_spec("/model", inference={"gpus": gpus}, sync={"verify": verify})

    config = {"model_type": "qwen3_moe"}
    with pytest.raises(JobError, match="scrambles a mixture's experts"):
        check(spec(0, False), config)
    for allowed in spec(1, False), spec(0, True):
        check(allowed, config)


def test_full_weights_are_refused_where_vllm_would_swap_only_some():
    check(make_spec("/model"), config := {"model_type": "gpt_oss"})
    with pytest.raises(JobError, match="cannot swap all the weights of gpt-oss"):
        check(full_spec("/model"), config)
