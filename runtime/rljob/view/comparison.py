"""What differs between the settings of several runs."""

import contextlib
import dataclasses
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from rljob.api.base import ADMITTED
from rljob.api.spec import Spec
from rljob.api.status import Status
from rljob.store.layout import RECIPE
from rljob.store.recipe import RecipeLog, leaves
from rljob.view.run import History, Run

NOISE = ("suspend", "ttlSecondsAfterFinished", "code.configMap")
SHIPPED_CODE = re.compile(r".+-code-([0-9a-f]{12})")
"""The name that `submit` gives a ConfigMap, which ends with a digest of its files."""
SHORT_DIGEST = 7
LAST_STEPS = 5
"""Runs are compared by the mean of so many."""


@dataclass(frozen=True)
class ComparedRun(Run):
    """A run with the digests of what its spec only names: its code, rows and prompts."""

    digests: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def load(
        cls,
        name: str,
        files: Mapping[str, bytes],
        status: Status | None = None,
        history: History | None = None,
    ) -> Self:
        run = super().load(name, files, status, history)
        with contextlib.suppress(ValueError, IndexError):  # older releases wrote no recipe
            digests = RecipeLog(files.get(RECIPE, b"")).recipes[-1].digests
            return dataclasses.replace(run, digests=digests)
        return run


def differences(runs: Sequence[Run]) -> dict[str, list[Any]]:
    """The settings that are not the same in all runs: by path, each run's value or None.

    Code and data that differ follow, as short digests. A run with no spec yet makes no difference.
    """
    settings = [_settings(run.spec) for run in runs]
    # A part that only some runs have, such as another reward, shows without its defaults.
    chosen = {path for _, own in settings for path in own}
    found = {
        path: values
        for path, values in _differing([whole for whole, _ in settings]).items()
        if path in chosen
    }
    digests = list(map(digests_of, runs))
    shipped = _differing([_shipped_code(run.spec) for run in runs]) if without_digests(runs) else {}
    for name, values in (_differing(digests) | shipped).items():
        if name.endswith(".py") or len(set(values) - {None}) > 1:  # else a setting has said it
            found[name] = [value and value[:SHORT_DIGEST] for value in values]
    return found


def digests_of(run: Run) -> Mapping[str, str]:
    return run.digests if isinstance(run, ComparedRun) else {}


def without_digests(runs: Sequence[Run]) -> list[str]:
    """The names of the runs whose code and data may differ unseen."""
    return [run.name for run in runs if not digests_of(run)]


def parsed_spec(spec: dict[str, Any]) -> Spec | None:
    """A stored spec, in which a field that an older release lacks has its default."""
    with contextlib.suppress(ValueError):
        return Spec.model_validate(spec, extra="ignore", context=ADMITTED)
    return None


def _differing(maps: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    known = [one for one in maps if one]
    return {
        key: [one.get(key) for one in maps]
        for key in dict.fromkeys(key for one in known for key in one)
        if any(one.get(key) != known[0].get(key) for one in known)
    }


def _settings(spec: dict[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """A spec's values by path, and the paths of those that are not defaults."""
    given = spec
    if parsed := parsed_spec(spec):
        spec, given = parsed.to_dict(), parsed.model_dump(mode="json", exclude_defaults=True)
    paths = {path for path, _ in leaves(given)}
    items = Counter(path.partition("]")[0] for path in paths)
    names = {f"{item}].name" for item, fields in items.items() if fields > 1}
    return dict(leaves(spec)), paths - names - {*NOISE}


def _shipped_code(spec: dict[str, Any]) -> dict[str, str]:
    name = (spec.get("code") or {}).get("configMap") or ""
    if match := SHIPPED_CODE.fullmatch(name):
        return {"code": match[1]}
    return {}
