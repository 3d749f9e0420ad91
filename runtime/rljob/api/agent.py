"""The part of the spec that names an agent, and how its sandboxes reach the coordinator."""

from enum import StrEnum
from typing import Annotated, Any

from pydantic import Field

from rljob.api.base import Rule, Section
from rljob.api.task import Function, Requirement
from rljob.api.workload import Image, PodTemplate, Resources

GATEWAY_PORT = 8072
"""Where the coordinator serves agents and sandboxes. None of its other routes is there."""
SANDBOX_TOKEN_VARIABLE = "RLJOB_SANDBOX_TOKEN"
PROGRAM_ROUTE = "/sandbox/v1/program"

# Constant text, for any Python from 3.9 on. The program comes from the coordinator, so the image
# needs nothing of ours, and the two are always of one release.
BOOTSTRAP = f"""\
import os, signal, sys, tempfile, time, urllib.request as web
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
token = {{"Authorization": "Bearer " + os.environ["{SANDBOX_TOKEN_VARIABLE}"]}}
request = web.Request(sys.argv[1] + "{PROGRAM_ROUTE}", headers=token)
said = None
while True:
    try:
        program = web.build_opener(web.ProxyHandler({{}})).open(request, timeout=30).read()
        break
    except Exception as error:
        if str(error) != said:
            print("waiting for the trainer:", said := str(error), flush=True)
        time.sleep(1)
with open(os.path.join(tempfile.gettempdir(), "rljob-sandbox.pyz"), "wb") as file:
    file.write(program)
os.execv(sys.executable, [sys.executable, file.name, *sys.argv[1:]])
"""
IS_READY = (
    "import os, sys, tempfile; "
    "sys.exit(not os.path.exists(os.path.join(tempfile.gettempdir(), 'rljob-agent', 'ready')))"
)
"""A program that succeeds once a sandbox has loaded the agent."""


class Sandbox(Section):
    image: Image
    """An image with `python3`, of version 3.9 or later, and whatever else the agent needs."""
    replicas: int = Field(default=1, ge=1, le=4096)
    """The number of pods."""
    resources: Resources = Resources()
    """Of the `sandbox` container of each pod."""
    pod_template: PodTemplate | None = None
    """Merged into the sandbox pods, which get neither `spec.podTemplate` nor `spec.env`."""


class Agent(Section):
    function: Function | None = None
    """Your function, as `module:name`, which plays one episode through the OpenAI API."""
    command: list[Annotated[str, Field(max_length=65536)]] | None = Field(
        default=None, min_length=1, max_length=256
    )
    """A program that does so, such as `[python, agent.py]`. It reads the row as JSON."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Further arguments for the function."""
    requirements: list[Requirement] = Field(default=[], max_length=128)
    """Packages that pip installs for the agent alone. By default, those of `code.requirements`."""
    max_calls: int = Field(default=50, ge=1, le=100_000)
    """The most calls of the model in one episode."""
    timeout_seconds: int = Field(default=600, ge=1, le=86400)
    """How long an episode may take, apart from its waits for the model. It is then unscored."""
    concurrency: int = Field(default=64, ge=1, le=4096)
    """The most episodes at once in each sandbox pod, or else in the trainer's pod."""
    sandbox: Sandbox | None = None
    """Pods of their own for the episodes, without the job's storage, GPUs and Secrets."""

    rules = (
        Rule(
            "has(self.function) != has(self.command)",
            lambda self: (self.function is None) != (self.command is None),
            "an agent needs exactly one of function and command",
        ),
    )


class Outcome(StrEnum):
    """How an agent's episode has ended. Each is a metric under `agent/`, like `AGENT_COUNTS`."""

    FINISHED = "finished"
    MAX_CALLS = "maxCalls"
    CONTEXT_FULL = "contextFull"
    CUT_OFF = "cutOff"
    CRASHED = "crashed"
    TIMED_OUT = "timedOut"
    NO_CALLS = "noCalls"
    LOST = "lost"


AGENT_COUNTS = ("calls", "toolCalls", "samples")


def sandbox_command(gateway: str, name: str) -> list[str]:
    """What a sandbox pod runs. `gateway` is the URL of `GATEWAY_PORT`, and `name` the pod's."""
    return ["python3", "-c", BOOTSTRAP, gateway, name]
