import socket
import time


def high_bytes(completion_ids, **columns):
    """Says where it ran. It is slow enough that calls overlap."""
    time.sleep(0.1)
    place = {"inWorker": "-worker-" in socket.gethostname()}
    return [{"score": sum(t >= 128 for t in ids) / len(ids)} | place for ids in completion_ids]
