"""A rank's process, as the local launcher starts it."""

import pickle
import signal
import sys
from typing import NoReturn

from rljob.core.imports import uncollected

with uncollected():
    import torch
    import torch.distributed as dist

    from rljob.learner.distributed.rank import serve


def main() -> NoReturn:
    # The driver decides when we stop: it may still want a checkpoint after a SIGTERM.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    rank, size, wants_gpu, store_file, rendezvous = pickle.load(sys.stdin.buffer)
    device = None
    if wants_gpu and torch.cuda.is_available():  # If it is not, loading the model says so.
        device = torch.device("cuda", rank)
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if device else "gloo",
        store=dist.FileStore(store_file, size),  # type: ignore[attr-defined]
        rank=rank,
        world_size=size,
        device_id=device,
    )
    serve(rendezvous)


if __name__ == "__main__":
    main()
