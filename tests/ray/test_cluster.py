"""Real Ray, where it can reach nothing: two pods' worth of processes train, and part in order."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.models import tiny_model
from tests.ray.scenario import LEADER, WORKER

pytestmark = pytest.mark.slow

UNSHARE = ["unshare", "-r", "--net", "--uts", "--mount", "--pid", "--kill-child", "--mount-proc"]
SET_UP = f"""
    ip link set lo up; ip addr add {LEADER} dev lo; ip addr add {WORKER} dev lo; hostname leader
    for file in hosts resolv.conf; do mount --bind "$HOME/$file" /etc/$file; done
    exec "$@"
"""
KERNEL = "rljob/compiled/triton/key/kernel.cubin"
HOSTS = {"127.0.0.1": "localhost", LEADER: "leader", WORKER: "worker"}


def test_two_pods_train_and_call_nobody_else(tmp_path):
    programs = all(map(shutil.which, ["unshare", "ip"]))
    if not programs or subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("this needs unshare and ip, and leave to make namespaces")
    model = tiny_model(tmp_path / "model")
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # Ray's sockets need short paths
        hosts = (f"{form}{ip} {name}\n" for form in ("", "::ffff:") for ip, name in HOSTS.items())
        Path(home, "hosts").write_text("".join(hosts))
        Path(home, "resolv.conf").write_text("nameserver 127.0.0.1\noptions timeout:1\n")
        (kernel := Path(home, ".cache", KERNEL)).parent.mkdir(parents=True)
        kernel.write_text("code")
        scenario = [sys.executable, "-m", "tests.ray.scenario", model, home]
        subprocess.run(
            [*UNSHARE, "sh", "-ec", SET_UP, "sh", *scenario],
            env={"PATH": os.environ["PATH"], "HOME": home, "TMPDIR": home, "OMP_NUM_THREADS": "1"},
            cwd=Path(__file__).parents[2],
            check=True,
            timeout=400,
        )
        seen = json.loads(Path(home, "seen.json").read_text())
        assert Path(home, "checkpoint/adapter/adapter_model.safetensors").exists()
        assert Path(home, "worker", KERNEL).read_text() == "code"

    assert seen["tokens"] == 8 and 6 < seen["loss"] < 7  # the user's own
    for host in (LEADER, WORKER):
        assert sum(f" --node_ip_address={host} " in one for one in seen["processes"]) == 1
    assert sum("RayTrainWorker" in one for one in seen["processes"]) == 2
    assert not any("dashboard.py" in one for one in seen["processes"])
    assert seen["imported"] == []

    assert "Authentication" in seen["intruder"]
    assert (seen["ending"], seen["exit"]) == ("PodLeft('worker second was told to stop')", 143)
    assert (seen["unroutable"], seen["look-up"]) == (0, None)
    assert seen["unroutable after a try"] == 1
