"""Function calling on OpenAI's client. As a program, it reads its row from standard input."""

import json
import os
import sys

from openai import OpenAI

PARAMETERS = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
DOUBLE = {"name": "double", "description": "Double a number.", "parameters": PARAMETERS}


def double(n):
    return 2 * n


def solve(prompt, model, keep=None):
    """`keep` names the fields of the model's messages that go back to it. By default, all do."""
    client = OpenAI()
    messages = [{"role": "user", "content": prompt}]
    while True:
        reply = client.chat.completions.create(
            model=model, messages=messages, tools=[{"type": "function", "function": DOUBLE}]
        )
        message = reply.choices[0].message
        if not message.tool_calls:
            return int(message.content)
        messages.append(message.model_dump(include=set(keep)) if keep else message)
        for call in message.tool_calls:
            result = double(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})


if __name__ == "__main__":
    row = json.load(sys.stdin)
    print(json.dumps({"score": solve(row["prompt"], os.environ["OPENAI_MODEL"])}))
