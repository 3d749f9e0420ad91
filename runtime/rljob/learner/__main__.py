"""The learner's process, which the coordinator starts when there is one rank."""

from rljob.core.imports import uncollected
from rljob.core.process import serve

with uncollected():
    from rljob.learner.learner import TorchLearner, prepare_process

prepare_process("learner")
serve(TorchLearner())
