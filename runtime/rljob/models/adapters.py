"""Refuses a base model that has an adapter among its files. Free of torch.

transformers would apply that adapter, and vLLM would not.
"""

from rljob.api.training import Model
from rljob.core.errors import ClassifiedError, JobError
from rljob.models import hub
from rljob.models.support import invalid

ADAPTER_CONFIG = "adapter_config.json"


def refuse_adapter(model: Model, revision: str | None) -> None:
    """Raise a JobError if the model is seen to hold an adapter. This blocks.

    An outage of the hub is not waited for: the learner looks again as it loads the model.
    """
    try:
        hub.download(model, revision, ADAPTER_CONFIG)
    except (ClassifiedError, OSError):
        return
    raise holds_adapter(model.name)


def holds_adapter(name: str) -> JobError:
    return invalid(
        f"model.name: {name} holds an adapter ({ADAPTER_CONFIG}), but must hold only a base model. "
        "Move the adapter's files out, or name its base model instead. To start from the adapter, "
        "name it in lora.initFrom"
    )
