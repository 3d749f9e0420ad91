"""Which errors are tried again, and after what pause."""

import pytest

from rljob.api.errors import JobError
from rljob.api.reasons import Reason
from rljob.core.errors import Crash, TransientError, classify
from rljob.core.notices import Notices
from rljob.core.retry import log_wait, retrying


def outage(retry_after=0):
    error = TransientError(Reason.SOURCE_UNAVAILABLE, "away")
    error.retry_after = retry_after
    return error


async def pauses_after(errors, **options):
    pauses, reported, expected = [], [], list(errors)

    async def sleep(seconds):
        pauses.append(seconds)

    @retrying(sleep=sleep, report=reported.append, **options)
    async def call():
        if errors:
            raise errors.pop(0)
        return "done"

    assert await call() == "done" and reported == expected
    return pauses


async def test_the_pause_doubles_up_to_its_limit():
    pauses = await pauses_after([outage() for _ in range(2000)], pause=1, longest=10)
    assert [int(pause) for pause in pauses[:6]] == [1, 2, 4, 8, 10, 10] and pauses[-1] == 10


async def test_a_server_may_ask_for_a_longer_pause_but_not_beyond_the_limit():
    assert await pauses_after([outage(7), outage(99)], pause=1, longest=10) == [7, 10]


@pytest.mark.parametrize(
    ("error", "calls"),
    [(outage(), 3), (outage().permanent(), 1), (Crash(KeyError()), 1), (OSError(), 1)],
)
def test_only_a_transient_error_is_tried_again_and_the_last_one_is_raised(error, calls):
    made = []

    @retrying(tries=3)
    def call():
        made.append(1)
        raise error

    with pytest.raises(type(error)):
        call()
    assert len(made) == calls


@pytest.mark.parametrize(
    ("cause", "kind"),
    [
        (ConnectionRefusedError(), TransientError),
        (TimeoutError(), TransientError),
        (None, JobError),
    ],
)
def test_a_librarys_error_may_pass_only_if_the_network_is_behind_it(cause, kind):
    error = ValueError("cannot load it")
    error.__cause__ = cause
    assert type(classify(error, Reason.INVALID_DATASET, "no")) is kind


def test_a_wait_is_logged_only_when_its_cause_changes(caplog):
    caplog.set_level("INFO", "rljob")
    report = log_wait("the hub")
    for cause in ("away", "away", "busy"):
        report(TransientError(Reason.SOURCE_UNAVAILABLE, cause))
    assert caplog.messages == ["waiting for the hub: away", "waiting for the hub: busy"]


def test_the_status_shows_the_most_severe_holdup():
    notices = Notices()
    for reason in (Reason.DOWNLOADING_MODEL, Reason.NO_SIGNAL, Reason.REWARDS_FAILING):
        notices.hold(reason, "")
        assert notices.worst_holdup.reason == reason
    notices.hold(Reason("OfANewerRelease"), "")
    assert notices.worst_holdup.reason == Reason.REWARDS_FAILING
    notices.release(Reason.REWARDS_FAILING)
    assert notices.worst_holdup.reason == "OfANewerRelease"
