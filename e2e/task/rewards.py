import time


def high_bytes(completion_ids, **columns):
    """Slow on purpose, so that a run that waits for a pod leaves it the processor."""
    time.sleep(0.5)
    return [sum(token >= 128 for token in ids) / len(ids) for ids in completion_ids]
