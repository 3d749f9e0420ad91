"""Logprobs that only a replica with the right weights can reproduce."""
