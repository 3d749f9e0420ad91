"""A leader and a worker with real Ray, for test_cluster.py. It writes down what it saw.

It runs in namespaces of its own, where the only addresses are the two pods' and loopback.
"""

import asyncio
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil

from rljob.algorithms.policy_gradient import datum
from rljob.api.errors import ClassifiedError
from rljob.api.group import GROUP_PORT, GROUP_TOKEN_VARIABLE
from rljob.api.spec import Spec
from rljob.core import serving
from rljob.core.concurrency import Supervisor, race
from rljob.core.notices import Notices
from rljob.core.processes.process import Process
from rljob.core.types import Sample
from rljob.core.workspace import Workspace
from rljob.learner.client import LearnerClient
from rljob.ray import link
from rljob.ray.leader import Leader, PodLost
from rljob.ray.node import Node, NodeConfig

LEADER, WORKER, TOKEN, ATTEMPT = "10.0.0.1", "10.0.0.2", "group-token", 2


def unroutable():
    """How many connections and packets so far were for an address outside this namespace."""
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    six = Path("/proc/net/snmp6")
    six = dict(map(str.split, six.read_text().splitlines())) if six.exists() else {}
    return int(values[names.index("OutNoRoutes")]) + int(six.get("Ip6OutNoRoutes", 0))


async def intrude(head, folder):
    """A node with the token of the attempt before."""
    config = NodeConfig(WORKER, folder / "old", 1, link.ray_token(TOKEN, ATTEMPT - 1), head)
    try:
        await (await Process.start(Node, config)).close()
    except ClassifiedError as error:
        return str(error)
    return head


async def main(model, folder):
    seen = {}
    resolver = socket.socket(type=socket.SOCK_DGRAM)
    resolver.bind(("127.0.0.1", 53))
    resolver.setblocking(False)
    spec = Spec.model_validate(
        {
            "model": {"name": model, "dtype": "float32", "maxLength": 64},
            "dataset": {"source": "unused.jsonl"},
            "rewards": [{"name": "r", "builtin": "exact"}],
            "training": {"steps": 2, "loss": {"function": "algo:loss"}},
            "trainer": {"replicas": 2, "gpus": 0},
        }
    )
    supervisor = Supervisor()
    leader = Leader(spec.trainer, ATTEMPT, Notices(), supervisor, LEADER, TOKEN, folder)
    worker = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "rljob.ray.worker", f"--leader={serving.url(LEADER, GROUP_PORT)}"),
        *(f"--attempt={ATTEMPT}", "--name=second", f"--host={WORKER}"),
        env=os.environ | {GROUP_TOKEN_VARIABLE: TOKEN, "XDG_CACHE_HOME": str(folder / "worker")},
    )

    async def train(learner, halt):
        (folder / "code").mkdir()
        (folder / "code/algo.py").write_text("def loss(log_p): return 7 - log_p.exp()")
        (site,) = await leader.spread(Workspace(folder / "code", folder / "packages"))
        await learner.use_code([site.workspace])  # the worker's copy, which must be whole
        await learner.start(spec, None, None)
        sample = Sample(np.arange(8, dtype=np.int32), np.arange(8) > 3, np.full(8, -5, np.float32))
        await learner.accumulate([[datum(sample, a) for a in (1.0, 0.5)]])
        update = await learner.update(spec.training, 1, last=True)
        seen["tokens"], seen["loss"] = update.tokens, update.metrics["loss"]
        seen["intruder"] = await intrude(leader._head, folder)
        seen["processes"] = [" ".join(one.cmdline()) for one in psutil.process_iter()]
        worker.terminate()
        await halt.wait()
        await learner.accumulate([[datum(sample, a) for a in (1.0, 0.5)]])
        await learner.update(spec.training, 2, last=True)
        (await learner.save()).rename(folder / "checkpoint")
        return False

    async def run(halt):
        learner = LearnerClient(leader.start_learner, folder)
        try:
            return await race(train(learner, halt), supervisor.failure(), learner.lost())
        finally:
            await learner.close()

    try:
        await leader.oversee(run, asyncio.Event())
    except PodLost as error:
        seen["ending"] = f"{type(error).__name__}({error.message!r})"
    seen["exit"] = await worker.wait()
    seen["imported"] = sorted({"ray", "torch"} & set(sys.modules))

    seen["unroutable"] = unroutable()
    try:
        seen["look-up"] = repr(resolver.recv(512))
    except BlockingIOError:
        seen["look-up"] = None
    # The count must be one that can rise: take the worker's address away, and aim at it.
    subprocess.run(["ip", "addr", "del", f"{WORKER}/32", "dev", "lo"], check=True)
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect_ex((WORKER, 9))
    seen["unroutable after a try"] = unroutable()
    (folder / "seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], Path(sys.argv[2])))
