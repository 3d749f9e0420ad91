"""vLLM's parsers are chosen by what a model's own template shows."""

import pytest

from rljob.models import hub, parsers
from rljob.models.families import FAMILIES
from tests.models import byte_tokenizer
from tests.task.agents.helpers import template
from tests.task.helpers import make_spec

AGENT = {"agent": {"function": "a:b"}}


def chosen(family, name, **fields):
    options = parsers.engine_options(
        make_spec("/m", **fields), {"model_type": family}, template(name)
    )
    return options["tool-call-parser"], options.get("reasoning-parser")


@pytest.mark.parametrize(
    ("family", "name", "tools", "reasoning"),
    [
        ("qwen2", "qwen2_5", "hermes", None),
        ("qwen3", "qwen3", "hermes", "qwen3"),
        ("qwen3", "qwen3_thinking_2507", "hermes", "qwen3"),
        ("qwen3", "qwen3_instruct_2507", "hermes", None),
        ("qwen3_vl", "qwen3_vl", "hermes", None),
        ("qwen3_moe", "qwen3_coder", "qwen3_xml", None),
        ("qwen3_5", "qwen3_5_think", "qwen3_xml", "qwen3"),
        ("llama", "llama3_1", "llama3_json", None),
        ("llama", "smollm2", "hermes", None),
        ("mistral", "mistral_medium_3_5", "mistral", None),
        ("mistral", "qwen2_5", "hermes", None),
        ("deepseek_v3", "deepseekv3", "deepseek_v3", None),
        ("deepseek_v3", "smollm2", "hermes", None),
        ("gemma4", "gemma4", "gemma4", "gemma4"),
        ("glm4_moe", "glm4moe", "glm45", "glm45"),
        ("gpt_oss", "gptoss", "openai", None),
        ("olmo3", "olmo3_think", "olmo3", "olmo3"),
        ("olmo3", "olmo3_instruct", "olmo3", None),
        ("unknown", "qwen3", "hermes", None),
    ],
)
def test_the_familys_parsers_count_only_if_the_template_agrees(family, name, tools, reasoning):
    assert chosen(family, name, **AGENT) == (tools, reasoning)
    assert chosen(family, name) == (tools, None)


def test_the_spec_wins():
    environment = {"factory": "a:b", "toolParser": "llama3_json"}
    assert chosen("qwen3", "qwen3", environment=environment) == ("llama3_json", None)
    model = {"toolParser": "pythonic", "reasoningParser": "deepseek_r1"}
    assert chosen("qwen3", "qwen3", model=model) == ("pythonic", "deepseek_r1")


def test_every_familys_format_has_a_mark():
    known = {parsers.DEFAULT, parsers.HARMONY, *parsers.MARKS}
    assert {one.tool_parser for one in FAMILIES.values()} <= known


def test_gpt_oss_gets_the_only_parser_that_vllm_starts_it_with():
    environment = {"factory": "a:b", "toolParser": "qwen3_xml"}
    assert chosen("gpt_oss", "qwen2_5") == ("openai", None)
    assert chosen("gpt_oss", "gptoss", environment=environment) == ("openai", None)


@pytest.mark.parametrize("own_file", [True, False])
def test_the_template_is_found_where_transformers_keeps_it(tmp_path, own_file):
    (tmp_path / "config.json").write_text("{}")
    assert hub.chat_template(model := make_spec(tmp_path).model, None) == ""
    (tokenizer := byte_tokenizer()).save_pretrained(tmp_path, save_jinja_files=own_file)
    assert hub.chat_template(model, None) == tokenizer.chat_template
