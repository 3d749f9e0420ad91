"""A rank's process, as the local launcher starts it."""

import pickle
import sys

from rljob.core.processes.child import leave_stopping_to_parent
from rljob.learner.distributed.rank import serve

if __name__ == "__main__":
    leave_stopping_to_parent()
    rendezvous, rank, store_file = pickle.load(sys.stdin.buffer)
    serve(rendezvous, rank, rank, lambda dist: dist.FileStore(store_file, rendezvous.size))
