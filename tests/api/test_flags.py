"""The reserved flags, against the command that we build and against vLLM's own parser."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from rljob.api.engine import engine_command
from rljob.api.flags import BREAK_REPLAY, NEED_VERIFYING, RESERVED, RESERVED_FOR_TEACHER
from rljob.api.manifest import parse
from tests.api.samples import manifest

TUNING = {
    *("--gpu-memory-utilization", "--kv-cache-memory-bytes", "--enforce-eager", "--block-size"),
    *("--max-num-batched-tokens", "--max-num-seqs", "--disable-uvicorn-access-log"),
    *("--no-enable-chunked-prefill", "--config-format", "--load-format", "--tokenizer-mode"),
    *("--scheduling-policy", "--cudagraph-capture-sizes"),
}
OPTIONS = """
import gc, json, os
gc.disable()
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser = ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())
spellings = {}
for name, action in parser._option_string_actions.items():  # with those that help hides
    spellings.setdefault(action, []).append(name)
print(json.dumps(list(spellings.values())), flush=True)
os._exit(0)
"""


def reserved(flag):
    return any(group.found_in([flag]) for group in [*RESERVED, NEED_VERIFYING])


@pytest.mark.parametrize("gpus", [0, 1, 4])
def test_each_flag_that_we_set_is_reserved_or_only_tunes(gpus):
    spec = manifest(
        model={"trustRemoteCode": True},
        lora={"experts": True},
        routerReplay={"enabled": True},
        inference={"gpus": gpus},
    )
    command = engine_command(parse(spec).spec, vllm="vllm", folder="/a", listen=["--port=1"])
    flags = {word.partition("=")[0] for word in command if word.startswith("--")}
    assert {flag for flag in flags if not reserved(flag)} <= TUNING


@pytest.mark.vllm
def test_reserved_flags_are_vllms_with_all_their_aliases_and_block_no_other():
    if not find_spec("vllm"):
        pytest.skip("vLLM is not installed")
    offline = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    output = subprocess.check_output([sys.executable, "-c", OPTIONS], env=os.environ | offline)
    options = json.loads(output.splitlines()[-1])
    # -dc, for diffusion models, is also the start of -dcp. Its long form is not blocked.
    known = {name for names in options for name in names} - {"-dc"}
    for group in [*RESERVED, *RESERVED_FOR_TEACHER, BREAK_REPLAY, NEED_VERIFYING]:
        assert set(group.names) <= known
        assert {name for name in known if group.found_in([name])} == set(group.names)
        for names in options:
            off = {name for name in names if name.startswith(("--no-", "--disable-"))}
            for synonyms in (off, set(names) - off):
                assert synonyms <= set(group.names) or not synonyms & set(group.names), names
