"""The RLJob's spec: the one source of the CRD and of the field reference."""

from pydantic import Field

from rljob.api.agent import Agent
from rljob.api.base import Rule, Section
from rljob.api.flags import BREAK_REPLAY, NEED_VERIFYING
from rljob.api.task import Code, Dataset, EnvironmentSettings, Evaluation, Reward
from rljob.api.training import (
    Checkpoint,
    Lora,
    Model,
    Output,
    Rollout,
    RouterReplay,
    Sync,
    Training,
)
from rljob.api.workload import EnvVar, Inference, PodTemplate, SharedGPU, Storage, Trainer


class Spec(Section):
    model: Model
    """The base model. It stays frozen."""
    lora: Lora = Lora()
    """The adapter that is trained."""
    dataset: Dataset
    """The prompts."""
    code: Code | None = None
    """Your Python modules and small data files."""
    rewards: list[Reward] = Field(default=[], max_length=32)
    """What makes a completion good. They are summed by weight. Optional with an environment or
    an agent."""
    environment: EnvironmentSettings | None = None
    """What answers the policy's turns, for tools and multi-turn tasks."""
    agent: Agent | None = None
    """A program that plays the episodes through the OpenAI API, in place of `environment`."""
    rollout: Rollout = Rollout()
    """How completions are sampled."""
    training: Training
    """How the adapter is updated."""
    sync: Sync = Sync()
    """How replicas follow the learner."""
    router_replay: RouterReplay = RouterReplay()
    """Routing replay for mixture-of-experts models."""
    evaluation: Evaluation | None = None
    """Held-out sets on which the policy is measured as it trains."""
    checkpoint: Checkpoint = Checkpoint()
    """When the run's state is saved."""
    storage: Storage = Storage()
    """Where checkpoints, metrics and the final adapter go."""
    output: Output = Output()
    """What else is recorded."""
    inference: Inference = Inference()
    """The vLLM replicas."""
    trainer: Trainer = Trainer()
    """The pods that run the coordinator and the learner."""
    shared_gpu: SharedGPU | None = Field(default=None, alias="sharedGPU")
    """Lets inference and the trainer use the same GPU."""
    env: list[EnvVar] = Field(default=[], max_length=128)
    """Variables for the `vllm`, `sidecar` and `trainer` containers, such as `HF_TOKEN`."""
    pod_template: PodTemplate | None = None
    """Merged into every pod but a sandbox. Lists merge by name; containers are `vllm`, `sidecar`,
    `trainer`."""
    suspend: bool = False
    """Whether to checkpoint and free all pods. Set it back to false to resume."""
    backoff_limit: int = Field(default=3, ge=0, le=10_000)
    """How often a crashed trainer is restarted. Evictions and lost nodes do not count."""
    active_deadline_seconds: int | None = Field(default=None, ge=1, le=2**31 - 1)
    """The job fails this long after it started, or was last resumed."""
    ttl_seconds_after_finished: int | None = Field(default=None, ge=0, le=2**31 - 1)
    """The RLJob is deleted this long after it ends. Its storage stays."""

    rules = (
        Rule(
            "size(self.rewards) > 0 || has(self.environment) || has(self.agent)",
            lambda self: bool(self.rewards or self.environment or self.agent),
            "rewards is required, unless there is an environment or an agent",
        ),
        Rule(
            "!has(self.agent) || !has(self.environment)",
            lambda self: not (self.agent and self.environment),
            "a job takes agent or environment, not both",
        ),
        Rule(
            "!has(self.agent) || self.rewards.all(r, r.name != 'agent')",
            lambda self: not self.agent or all(one.name != "agent" for one in self.rewards),
            "the name agent is kept for the agent's own reward",
        ),
        Rule(
            "self.rewards.all(a, self.rewards.exists_one(b, a.name == b.name))",
            lambda self: len({reward.name for reward in self.rewards}) == len(self.rewards),
            "each of rewards needs a name of its own",
        ),
        Rule(
            "!has(self.evaluation) || self.evaluation.datasets.all(d, !has(d.passOn) || "
            "self.rewards.exists(r, r.name == d.passOn) || "
            "(d.passOn == 'environment' && has(self.environment)) || "
            "(d.passOn == 'agent' && has(self.agent)))",
            lambda self: all(
                one.pass_on in (None, *self.reward_names)
                for one in (self.evaluation.datasets if self.evaluation else ())
            ),
            "evaluation.datasets[].passOn must be the name of one of rewards, "
            "or `environment` or `agent` if there is one",
        ),
        Rule(
            "self.training.updatesPerStep <= self.rollout.promptsPerStep",
            lambda self: self.training.updates_per_step <= self.rollout.prompts_per_step,
            "training.updatesPerStep must not exceed rollout.promptsPerStep",
        ),
        Rule(
            f"!self.routerReplay.enabled || {BREAK_REPLAY.absent_from('self.inference.args')}",
            lambda self: (
                not (self.router_replay.enabled and BREAK_REPLAY.found_in(self.inference.args))
            ),
            "routerReplay cannot work with context parallelism, without prefix caching, "
            f"or with KV transfer: inference.args must not set {BREAK_REPLAY}",
            spares=("routerReplay.enabled", "inference.args"),
        ),
        Rule(
            f"self.sync.verify || {NEED_VERIFYING.absent_from('self.inference.args')}",
            lambda self: self.sync.verify or not NEED_VERIFYING.found_in(self.inference.args),
            f"inference.args may set {NEED_VERIFYING} only with sync.verify",
        ),
        Rule(
            "!has(self.sharedGPU) || (self.inference.gpus == 1 && self.trainer.gpus == 1)",
            lambda self: not self.shared_gpu or self.inference.gpus == self.trainer.gpus == 1,
            "sharedGPU needs inference.gpus and trainer.gpus to be 1",
        ),
        Rule(
            "!has(self.sharedGPU) || self.trainer.replicas == 1",
            lambda self: not self.shared_gpu or self.trainer.replicas == 1,
            "sharedGPU needs trainer.replicas to be 1",
        ),
        Rule(
            "!has(self.sharedGPU) || !has(self.inference.gpuMemoryFraction) || "
            "self.inference.gpuMemoryFraction * double(self.inference.replicas) <= 0.9",
            lambda self: (
                not self.shared_gpu
                or (self.inference.gpu_memory_fraction or 0) * self.inference.replicas <= 0.9
            ),
            "with sharedGPU, inference.gpuMemoryFraction times inference.replicas must not "
            "exceed 0.9, or nothing is left for the trainer",
        ),
    )

    @property
    def reward_names(self) -> list[str]:
        """The names of an episode's rewards, with the environment's or the agent's own."""
        own = ["environment"] if self.environment else ["agent"] if self.agent else []
        return [*(reward.name for reward in self.rewards), *own]
