import json
import uuid
from importlib.resources import files

import numpy as np

from rljob.core.types import Transition
from rljob.task.environments import toolcalls
from tests.task.helpers import END, spell

ADD = {
    "type": "function",
    "function": {
        "name": "add",
        "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}},
    },
}
CLIENT = """
import json, os, urllib.request

def ask(*messages, path="chat/completions", **body):
    if messages:
        body["messages"] = [
            {"role": "user", "content": one} if isinstance(one, str) else one for one in messages
        ]
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    url = os.environ["OPENAI_BASE_URL"] + "/" + path
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]
"""
"""A client that is quick to import, for tests that are not about the API."""


def template(name):
    return (files("trl") / "chat_templates" / f"{name}.jinja").read_text()


def calling(**arguments):
    return f"<tool_call>\n{json.dumps({'name': 'add', 'arguments': arguments})}\n</tool_call>"


class Policy:
    """A sampler for the byte tokenizer. `say` turns a prompt's text into the turn's.

    Each sampled token gets a logprob of its own, and each row of routing names its position.
    """

    def __init__(self, say=lambda prompt: "Yes", *, routing=False):
        self.say, self.routing = say, routing
        self.requests, self.turns, self._count = [], [], 0

    async def generate(self, request):
        self.requests.append(request)
        turns = [self._turn(request) for _ in range(request.n)]
        self.turns += turns
        return turns

    def _turn(self, request):
        text = self.say(spell(request.prompt))
        ends = [text.index(stop) + len(stop) for stop in request.stop if stop in text]
        whole = [*text[: min(ends)].encode()] if ends else [*text.encode(), END]
        tokens = np.array(whole[: request.max_tokens], np.int32)
        numbers = self._count + 1 + np.arange(len(tokens))
        self._count += len(tokens)
        read = np.concatenate([request.prompt, tokens])[:-1]
        rows = routing_of(read)[request.routing_from :] if self.routing else None
        finish = "stop" if len(tokens) == len(whole) else "length"
        logprobs = (-numbers / 1024).astype(np.float32)
        return Transition(request.prompt, tokens, logprobs, 3, finish, rows)

    async def parse(self, turn, tools, stop):
        text = spell(turn.tokens).removesuffix("<|im_end|>")
        for one in stop:
            text = text.partition(one)[0]
        if not tools:
            return {"role": "assistant", "content": text}
        message = toolcalls.as_message("hermes", text, tools)
        for call in message.get("tool_calls", []):
            call["id"] = uuid.uuid4().hex
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        return message


def routing_of(tokens):
    return np.stack([tokens, np.arange(len(tokens))], 1).astype(np.uint16)[:, None]


def trained_texts(sample):
    """The stretches of a sample that are trained on."""
    edges = np.flatnonzero(np.diff(sample.trained, prepend=False, append=False))
    return [spell(sample.tokens[start:end]) for start, end in edges.reshape(-1, 2)]
