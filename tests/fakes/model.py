"""The toy model that the fake engine and the fake learner both compute."""

import json
import random
import zlib

KINDS = ("q_proj", "down_proj")
LAYERS, TOP_K, EXPERTS = 3, 2, 8


def weights(**content):
    """An adapter: `kind` is the only module that it touches, `version` and `state` its training."""
    return json.dumps(content, sort_keys=True).encode()


def tensors(steps=(), noisy=()):
    """Full weights after these steps: for each kind, what its shard says."""
    state = zlib.crc32(json.dumps(list(steps)).encode())
    return {kind: {"version": len(steps), "state": state, "noise": kind in noisy} for kind in KINDS}


def shard(kind, tensor):
    """A line, and then bytes that never change and do not compress. All have one length."""
    return weights(**{kind: tensor}).ljust(127) + b"\n" + random.Random(kind).randbytes(8192)


def logprobs(base, adapter, tokens):
    """Of tokens[1:]. Other base weights or another adapter give unrelated values."""
    key = zlib.crc32(json.dumps([base, adapter], sort_keys=True).encode())
    return [-(zlib.crc32(f"{token}".encode(), key) * 7919 % 1000) / 100 for token in tokens[1:]]


def routing(position):
    return [[(position + layer + k) % EXPERTS for k in range(TOP_K)] for layer in range(LAYERS)]
