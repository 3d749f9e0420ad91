"""A learner that has Inductor and Triton compile for real, which ours does only on a GPU."""

import json

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from rljob.learner.distributed.rank import new_learner
from tests.fakes.learner import FakeLearner


@triton.jit
def double(pointer):
    tl.store(pointer, 2 * tl.load(pointer))


class CompilingLearner(FakeLearner):
    def __init__(self, report):
        super().__init__()
        new_learner("learner")
        self._report = report

    def start(self, *args):
        import torch
        from torch._dynamo.utils import counters

        super().start(*args)
        inputs = torch.ones(8, requires_grad=True)
        torch.compile(lambda x: (x * x).sum())(inputs).backward()
        assert inputs.grad.tolist() == [2] * 8

        hits = []
        triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
        source = triton.compiler.ASTSource(double, {"pointer": "*fp32"})
        assert triton.compile(source, GPUTarget("cuda", 90, 32)).kernel
        graphs = {kind: counters["inductor"][f"fxgraph_cache_{kind}"] for kind in ("hit", "miss")}
        self._report.write_text(json.dumps({"graphs": graphs, "kernelHits": hits}))
