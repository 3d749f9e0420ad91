"""The RLJob's spec: the one source of the CRD and of the field reference."""

from pydantic import Field

from rljob.api.base import Rule, Section
from rljob.api.task import Code, Dataset, Reward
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
from rljob.api.workload import Inference, SharedGPU, Storage, Trainer


class Spec(Section):
    model: Model
    """The base model. It stays frozen."""
    lora: Lora = Lora()
    """The adapter that is trained."""
    dataset: Dataset
    """The prompts."""
    code: Code | None = None
    """Your Python modules and small data files."""
    rewards: list[Reward] = Field(min_length=1, max_length=32)
    """What makes a completion good. They are summed by weight."""
    rollout: Rollout = Rollout()
    """How completions are sampled."""
    training: Training
    """How the adapter is updated."""
    sync: Sync = Sync()
    """How replicas follow the learner."""
    router_replay: RouterReplay = RouterReplay()
    """Routing replay for mixture-of-experts models."""
    checkpoint: Checkpoint = Checkpoint()
    """When the run's state is saved."""
    storage: Storage = Storage()
    """Where checkpoints, metrics and the final adapter go."""
    output: Output = Output()
    """What else is recorded."""
    inference: Inference = Inference()
    """The vLLM replicas."""
    trainer: Trainer = Trainer()
    """The pod that runs the coordinator and the learner."""
    shared_gpu: SharedGPU | None = Field(default=None, alias="sharedGPU")
    """Lets inference and the trainer use the same GPU."""

    rules = (
        Rule(
            "self.training.updatesPerStep <= self.rollout.promptsPerStep",
            lambda self: self.training.updates_per_step <= self.rollout.prompts_per_step,
            "training.updatesPerStep must not exceed rollout.promptsPerStep",
        ),
    )
