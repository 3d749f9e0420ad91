"""Chooses vLLM's parsers for tool calls and reasoning.

A family's parser is used only if the model's chat template shows its format. A fine-tuned model may
have another, and vLLM does not start with a parser whose tokens the model lacks.
"""

from typing import Any

from rljob.api.spec import Spec
from rljob.models.families import Config, Family, family_of

DEFAULT = "hermes"
HARMONY = "openai"
"""vLLM starts gpt-oss with no other parser, whatever its template."""
MARKS = {
    "deepseek_v3": "tool▁calls▁begin",
    "gemma4": "<|tool_call>",
    "glm45": "<arg_key>",
    "granite": "<|tool_call|>",
    "llama3_json": "ipython",
    "mistral": "[TOOL_CALLS]",
    "olmo3": "<function_calls>",
    "qwen3_xml": "<function=",
}
"""What a template has if its model calls tools in that format."""
IN_ANY_FAMILY = ("qwen3_xml", "llama3_json")


def engine_options(spec: Spec, config: Config, template: str) -> dict[str, Any]:
    family = family_of(config) or Family("")
    options = {"enable-auto-tool-choice": True, "tool-call-parser": _tools(spec, family, template)}
    # Without an agent, the chat Service's answers keep their reasoning in `content`.
    usual = family.reasoning_parser if spec.agent and _thinks(template) else None
    reasoning = spec.model.reasoning_parser or usual
    return options | ({"reasoning-parser": reasoning} if reasoning else {})


def _tools(spec: Spec, family: Family, template: str) -> str:
    if family.tool_parser == HARMONY:
        return spec.model.tool_parser or HARMONY
    of_environment = spec.environment.tool_parser if spec.environment else DEFAULT
    if spec.model.tool_parser or of_environment != DEFAULT:
        return spec.model.tool_parser or of_environment
    names = (name for name in (family.tool_parser, *IN_ANY_FAMILY) if name in MARKS)
    return next((name for name in names if MARKS[name] in template), DEFAULT)


def _thinks(template: str) -> bool:
    """Whether the model's turns begin with reasoning. If not, a parser would take all for that."""
    opening = template.rpartition("add_generation_prompt")[2]
    return "enable_thinking" in template or "<think>" in opening
