"""The learner's process, which the coordinator starts when there is one rank."""

from rljob.channel import serve
from rljob.imports import uncollected

with uncollected():
    from rljob.learner.learner import Learner, prepare_process

prepare_process("learner")
serve(Learner())
