"""Has vLLM import itself once and not three times, which is most of a start on a CPU.

Its two fresh interpreters keep CUDA's state and thread pinning apart, and this build has neither.
"""

import functools
import gc
import multiprocessing


def apply() -> None:
    gc.set_threshold(50_000)  # the imports make a million objects, and no garbage

    from vllm.model_executor.models import registry
    from vllm.v1.engine import utils

    registry._run_in_subprocess = lambda inspect: inspect()
    utils.get_mp_context = functools.partial(multiprocessing.get_context, "fork")
