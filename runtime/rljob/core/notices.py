"""What a running trainer has to tell its user."""

import logging
from collections.abc import Iterable

from rljob.api.reasons import Reason, Severity
from rljob.api.wire import Notice

log = logging.getLogger(__name__)


def worst(notices: Iterable[Notice | None]) -> Notice | None:
    """The most severe, and among equals the first. `NoSignal` may last, so it hides no fault."""
    return max(
        filter(None, notices),
        key=lambda notice: (notice.severity, notice.reason != Reason.NO_SIGNAL),
        default=None,
    )


class Notices:
    """Holdups, which show on the status while they last, and warnings, which become events."""

    def __init__(self) -> None:
        self.holdups: dict[Reason, Notice] = {}
        self.warnings: dict[Reason, Notice] = {}

    @property
    def worst_holdup(self) -> Notice | None:
        return worst(self.holdups.values())

    def hold(self, reason: Reason, message: str) -> None:
        """Show a wait or a problem on the status until it is released."""
        notice = Notice(reason=reason, message=message)
        if reason not in self.holdups:
            level = logging.INFO if reason.severity is Severity.INFO else logging.WARNING
            log.log(level, "%s: %s", reason, notice.message)
        self.holdups[reason] = notice

    def release(self, reason: Reason) -> None:
        self.holdups.pop(reason, None)

    def warn(self, reason: Reason, message: str) -> None:
        """Tell the user, once for each reason."""
        if reason not in self.warnings:
            notice = self.warnings[reason] = Notice(reason=reason, message=message)
            log.warning("%s: %s", reason, notice.message)
