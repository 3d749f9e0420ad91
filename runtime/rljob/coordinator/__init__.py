"""Draws prompts, spreads rollouts over replicas, feeds the learner, publishes adapters."""
