"""Has vLLM import itself once and not three times, which is most of a start on a CPU.

Its two fresh interpreters keep CUDA's state and thread pinning apart, and this build has neither.
"""

import functools
import gc
import multiprocessing


def apply() -> None:
    from vllm.utils import gc_utils

    gc_utils.freeze_gc_heap = gc.freeze  # it would look for garbage first

    from vllm.model_executor.models import registry
    from vllm.v1.engine import utils

    registry._run_in_subprocess = lambda inspect: inspect()
    utils.get_mp_context = functools.partial(multiprocessing.get_context, "fork")
