"""The vLLM flags that a spec may not set, in any spelling that vLLM's parser accepts."""

import re
from collections.abc import Iterable, Sequence
from itertools import zip_longest

# A flag's name ends at `=`, or at the dot of `--json-flag.key`.
NAME = "^-[-_A-Za-z][-_A-Za-z0-9]*"
SIZE = re.compile(r"(\d+(?:\.\d+)?)([kmgt]?)", re.IGNORECASE)


class Flags:
    """A set of flags, matched as vLLM does: `_` is `-`, and a flag's start stands for the whole."""

    def __init__(self, names: str) -> None:
        self.names = names.split()

    def found_in(self, args: Iterable[str]) -> bool:
        given = (match[0].replace("_", "-") for arg in args if (match := re.match(NAME, arg)))
        return any(name.startswith(start) for start in given for name in self.names)

    def size_in(self, args: Sequence[str]) -> int | None:
        """The last number that such a flag is given. As in vLLM, `2k` is 2000 and `2K` is 2048."""
        values = [
            arg.partition("=")[2] or following
            for arg, following in zip_longest(args, args[1:], fillvalue="")
            if self.found_in([arg])
        ]
        if not (values and (size := SIZE.fullmatch(values[-1]))):
            return None
        number, unit = size.groups()
        power = "kmgt".index(unit.lower()) + 1 if unit else 0
        return int(float(number) * (1024 if unit.isupper() else 1000) ** power)

    def absent_from(self, args: str) -> str:
        """The opposite of `found_in`, in CEL. One search of one string fits CEL's cost limit."""
        names = " " + " ".join(self.names)
        return (
            f"{args}.all(arg, !arg.matches('^-[-_A-Za-z]') || "
            f"'{names}'.indexOf(' ' + arg.find('{NAME}').replace('_', '-')) < 0)"
        )

    def __str__(self) -> str:
        return ", ".join(self.names)


_ONE_SERVER = {
    Flags(
        "--host --port --uds --api-key --ssl-keyfile --ssl-certfile --served-model-name "
        "--enable-scale-out --no-enable-scale-out --disable-scale-out --tokens-only "
        "--skip-tokenizer-init --api-server-count -asc --data-parallel-size -dp --headless --grpc"
    ): "the sidecar needs one private server with its token and text routes",
}
_PARALLELISM = Flags(
    "--tensor-parallel-size -tp --pipeline-parallel-size -pp "
    "--prefill-context-parallel-size -pcp --distributed-executor-backend"
)
_OWN_GPUS = "a replica splits the model over its own GPUs by tensor parallelism"
_UNCHECKED = {
    Flags("--disable-log-stats"): "the sidecar tells a frozen engine by its token counters",
    Flags("--config"): "flags in a file cannot be checked, so list them in args",
}

RESERVED = {
    Flags(
        "--model --revision --code-revision --tokenizer --tokenizer-revision --hf-config-path "
        "--hf-overrides --dtype --max-model-len --trust-remote-code --no-trust-remote-code"
    ): "the sampler must serve the trainer's model, so use spec.model",
    Flags(
        "--enable-lora --no-enable-lora --disable-lora --lora-modules --lora-dtype "
        "--max-lora-rank --max-loras --max-cpu-loras --enable-mixed-moe-lora-format "
        "--no-enable-mixed-moe-lora-format --disable-mixed-moe-lora-format"
    ): "adapters follow from spec.lora and sync.maxStaleness",
    Flags(
        "--logprobs-mode --generation-config --override-generation-config --logits-processors"
    ): "the trainer must know the distribution that was sampled, so use spec.rollout",
    Flags(
        "--enable-return-routed-experts --no-enable-return-routed-experts "
        "--disable-return-routed-experts"
    ): "use routerReplay.enabled",
    **_ONE_SERVER,
    _PARALLELISM: f"{_OWN_GPUS}, so use inference.gpus",
    **_UNCHECKED,
}
"""What `inference.args` may not set, and why."""

RESERVED_FOR_TEACHER = {
    Flags("--model --revision --max-model-len"): (
        "use teacher.model, teacher.revision and model.maxLength"
    ),
    Flags("--logprobs-mode"): "distillation needs the teacher's own logprobs",
    **_ONE_SERVER,
    _PARALLELISM: f"{_OWN_GPUS}, so use teacher.gpus",
    **_UNCHECKED,
}

BREAK_REPLAY = Flags(
    "--decode-context-parallel-size -dcp --no-enable-prefix-caching --disable-prefix-caching "
    "--kv-transfer-config"
)

NEED_VERIFYING = Flags("--lora-target-modules")
"""Allowed, for unusual module names, only with `sync.verify`: a wrong list hides adapter parts."""
