"""Our tile sizes, as vLLM's own code looks them up."""

import subprocess
import sys

import pytest

from rljob.sidecar import lora_kernels
from tests.engines import require_vllm

LOOK_UP = """
from unittest.mock import patch
from vllm.lora.ops.triton_ops import utils

with patch.object(utils, "current_platform") as platform:
    platform.get_device_name.return_value = "NVIDIA H200"
    for slices in (1, 4):
        print(utils.get_lora_op_configs("shrink", 5, 700, 2560, 8, slices)["split_k"])
        for adds in (True, False):
            print(utils.get_lora_op_configs("expand", 5, 7, 9728, 64, slices, adds)["block_m"])
"""


@pytest.mark.vllm
def test_vllm_finds_tiles_for_any_layer(tmp_path, monkeypatch):
    require_vllm()
    lora_kernels.write_configs(tmp_path)
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", str(tmp_path))
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "ERROR")
    found = subprocess.check_output([sys.executable, "-c", LOOK_UP], text=True)
    assert found.split() == 2 * ["4", "32", "32"]  # its defaults are 8 and 64
