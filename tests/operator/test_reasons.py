"""Whoever meets a reason on an RLJob can look it up."""

import re
from pathlib import Path

from rljob.api import reasons
from rljob.api.reasons import Reason
from tests.operator.cluster import ROOT

PAGE = (ROOT / "docs/guides/troubleshooting.md").read_text()
ENUM = Path(reasons.__file__).resolve()


def test_every_reason_that_can_reach_a_status_is_explained():
    on_jobs, _ = ENUM.read_text().split("# A command has failed")
    found = [reason for reason in Reason if f" {reason.name} = " in on_jobs]
    assert {Reason.ACTIVE, Reason.UNSCHEDULABLE, Reason.TRAINER_FAILED} <= set(found)
    assert not [reason for reason in found if f"`{reason}`" not in PAGE]


def test_every_reason_that_is_explained_exists():
    listed = re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^\|[^|]+", PAGE)))
    assert len(listed) > 50
    assert not set(listed) - set(Reason)


def test_every_reason_is_used():
    paths = (path for folder in ("operator", "runtime") for path in (ROOT / folder).rglob("*.py"))
    source = "".join(path.read_text() for path in paths if path.resolve() != ENUM)
    used = set(re.findall(r"\bReason\.([A-Z_]+)\b", source))
    assert not [each for each in Reason if each.name not in used]
