"""The policy loss of a spec, built in or the user's own, as one checked call."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rljob.api.training import Loss
from rljob.core.errors import JobError, Reason
from rljob.core.workspace import Workspace, check_call, explain, find, parameters
from rljob.learner.loss.builtin import LOSSES

FIELD = "training.loss.function"
INPUTS = ("log_p", "log_q", "advantages", "owners", "entropy")
TRIAL_LENGTHS = (5, 1, 9, 3)


class LossFunction:
    """Gives the function the tensors that it takes, and checks what it returns."""

    def __init__(self, settings: Loss, workspaces: Sequence[Workspace] = ()) -> None:
        """The user's code is in whichever of `workspaces` lies in this pod."""
        self._name = settings.function
        if settings.function:
            next(one for one in workspaces if one.code.is_dir()).enter(last=True)
            self._function = find(settings.function, Reason.INVALID_ALGORITHM, FIELD)
        else:
            self._function = LOSSES[settings.name]
        clips = {"clip_low": settings.clip_low, "clip_high": settings.clip_high}
        self._args = {name: clip for name, clip in clips.items() if clip} | (settings.args or {})
        named, takes_any = parameters(self._function)
        self.inputs = [name for name in INPUTS if takes_any or name in named]
        if problem := check_call(self._function, INPUTS, self._args):
            raise self._invalid(f"{problem}, training.loss.args, and any clip_low and clip_high")

    def __call__(self, **tensors: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Each token's loss, and whether it was clipped, if the function tells."""
        try:
            result = self._function(**{name: tensors[name] for name in self.inputs}, **self._args)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise self._invalid(f"failed: {explain(error)}") from None
        parts = [*result] if isinstance(result, tuple) and len(result) == 2 else [result]
        log_p = tensors["log_p"]
        assert log_p is not None
        for part in parts:
            if not isinstance(part, Tensor) or part.shape != log_p.shape:
                found = f"the shape {[*part.shape]}" if isinstance(part, Tensor) else repr(part)
                raise self._invalid(
                    f"must return a tensor with a loss for each token, but gave {found:.80} for "
                    f"{len(log_p)} tokens. RLJob takes the mean itself"
                )
        # A loss may leave a whole micro-batch out, which must still go backward.
        loss = parts[0] if parts[0].requires_grad else parts[0] + 0 * log_p
        return loss, parts[1] if parts[1:] else None

    def try_out(self, device: torch.device) -> None:
        """Run it on made-up tensors, and refuse a result that is not finite or has no gradient."""
        flows = [
            self._flows(device, drift=drift, advantage=advantage)
            for drift, advantage in ((0, 1), (0.1, 1), (0.1, 0))
        ]
        if not any(flows):
            raise self._invalid("has no gradient. It must depend on log_p, and not detach it")

    def _flows(self, device: torch.device, *, drift: float, advantage: float) -> bool:
        """Whether a gradient flows, with the policy this far from the sampler."""
        seeded = torch.Generator().manual_seed(0)
        owners = torch.repeat_interleave(torch.tensor(TRIAL_LENGTHS))
        log_q = -3 * torch.rand(len(owners), generator=seeded)
        log_q[0] = 0  # a token that was certain
        noise = drift * torch.randn(len(owners), generator=seeded)
        advantages = advantage * torch.tensor([1.0, -0.5, -0.5, 0.0])[owners]
        made_up = (log_q + noise).clamp(max=0), log_q, advantages, owners, -log_q
        tensors = {
            name: one.to(device, copy=True) for name, one in zip(INPUTS, made_up, strict=True)
        }
        leaves = [tensors[name].requires_grad_() for name in ("log_p", "entropy")]
        loss, _ = self(**tensors)
        try:
            gradient = torch.cat(torch.autograd.grad(loss.sum(), leaves, materialize_grads=True))
        except RuntimeError as error:
            raise self._invalid(f"cannot be differentiated: {error!s:.300}") from None
        for what, values in ("loss", loss), ("gradient", gradient):
            if not values.isfinite().all():
                case = "all advantages are 0" if not advantage else "log_p is near log_q"
                case = case if drift else "log_p equals log_q"
                raise self._invalid(f"gives a {what} that is not finite where {case}")
        return bool(gradient.any())

    def _invalid(self, problem: str) -> JobError:
        return JobError(Reason.INVALID_ALGORITHM, f"{FIELD}: {self._name} {problem}")
