"""A tiny model that is taught to think, call `double` with a random digit, and then say one."""

import random
import string

import torch
import transformers

from tests.models import byte_tokenizer, tiny_model
from tests.task.agents.helpers import template

MARKS = (
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<tool_response>",
    "</tool_response>",
)
"""Qwen3 has a token for each, and vLLM's parsers look for them."""
THOUGHT = "Hm"
SCHEMA = {
    "additionalProperties": False,
    "properties": {"n": {"title": "N", "type": "integer"}},
    "required": ["n"],
    "title": "arguments",
    "type": "object",
}
STEPS = 500
TEMPERATURE = 0.4
"""At which it keeps to its lines, and the digits still vary."""


def tool_caller(folder, family, **config):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(list(MARKS))
    tokenizer.chat_template = template("qwen3")
    tiny_model(folder, family, vocab_size=len(tokenizer), initializer_range=0.02, **config)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    chance = random.Random(0)
    for step in range(STEPS):
        tokens, labels = _demonstration(
            tokenizer, chance, with_tools=step % 4 == 3 or step > STEPS // 2
        )
        model(tokens[None], labels=labels[None]).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _demonstration(tokenizer, chance, with_tools):
    """The prompt is noise, as each framework words its own. Tools make it long, and slow.

    Their schemas look like a call, which misleads a model that has not met the like.
    """

    def noise(most):
        return "".join(chance.choices(string.printable, k=chance.randrange(1, most)))

    def said(text, **more):
        return {"role": "assistant", "content": text, "reasoning_content": THOUGHT} | more

    n, answer = chance.randrange(10), chance.randrange(10)
    call = {"function": {"name": "double", "arguments": {"n": n}}}
    messages = [
        {"role": "user", "content": noise(30)},
        said("", tool_calls=[call]),
        {"role": "tool", "content": noise(20)},
        said(str(answer)),
    ]
    schema = dict(chance.sample(sorted(SCHEMA.items()), chance.randint(1, len(SCHEMA))))
    function = {"name": "double", "description": noise(120), "parameters": schema}
    tools = [{"type": "function", "function": function}]
    text = tokenizer.apply_chat_template(messages, tools if with_tools else None, tokenize=False)
    tokens = tokenizer(text, return_tensors="pt").input_ids[0]
    labels = torch.full_like(tokens, -100)
    starts = (tokens == tokenizer.convert_tokens_to_ids("<think>")).nonzero()
    ends = (tokens == tokenizer.eos_token_id).nonzero()[[-3, -1]] + 1
    for start, end in zip(starts, ends, strict=True):
        labels[start:end] = tokens[start:end]
    return tokens, labels
