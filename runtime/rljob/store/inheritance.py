"""What a run takes over from that of its `checkpoint.resumeFrom`, beside the checkpoint."""

from typing import Self

from pydantic import Field

from rljob.api.base import Message
from rljob.api.spec import Spec
from rljob.api.status import EvaluationStatus
from rljob.store import layout
from rljob.store.backends import Backend
from rljob.store.evaluations import read_evaluations
from rljob.store.folder import RunFolder


class Inheritance(Message):
    """`parent.json`: how much of this run's history is another's."""

    step: int = 0
    """The last step that the other run made. Its folder has the checkpoints of those."""
    evaluations: list[list[EvaluationStatus]] = Field(default=[], exclude=True)
    """Its results for those steps, until `write` has given them files here."""

    @classmethod
    def of(cls, parent: Backend, step: int, spec: Spec) -> Self:
        """What a run that starts at `step` inherits. One that only evaluates inherits nothing."""
        if not (step and spec.training.steps):
            return cls()
        is_due = spec.evaluation and step % spec.evaluation.every_steps == 0
        last = step - 1 if is_due else step  # as this run then begins by evaluating that step
        stored, _ = read_evaluations(parent)
        return cls(step=step, evaluations=[one for one in stored if one[0].step <= last])

    def write(self, folder: RunFolder) -> None:
        if not self.step:
            folder.storage.remove(layout.PARENT)
            return
        folder.write(layout.PARENT, self.model_dump_json().encode())
        for results in self.evaluations:
            text = layout.EVALUATION_JSON.dump_json(results)
            folder.write(layout.evaluation_file(results[0].step), text)
