"""RL post-training of language models: the processes that an RLJob runs."""
