"""The process that runs one reward: a built-in, or a function written for TRL or verl."""

import asyncio
import contextlib
import inspect
import pickle
import re
from collections import defaultdict
from copy import deepcopy
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from pydantic import ValidationError, validate_call

from rljob.api.task import Reward
from rljob.core.errors import Reason, TransientError
from rljob.core.inputs import Image
from rljob.core.workspace import Workspace, accepted, explain, find, parameters
from rljob.task.data.parts import with_pil
from rljob.task.data.rows import Row
from rljob.task.rewards.builtin import BUILTINS, NEED_ANSWER, Builtin
from rljob.task.rewards.requests import IMAGES, request_body, unknown_placeholders
from rljob.task.rewards.scores import (
    Score,
    Transcript,
    as_completion,
    cell,
    invalid,
    numbers,
    to_score,
)
from rljob.task.text.messages import whole_text

TRL_NAMES = {"prompts", "completions", "completion_ids", "environments"}
VERL_NAME = "solution_str"


@dataclass(frozen=True)
class RewardContext:
    """What rewards are told about the job."""

    steps: int
    max_tokens: int
    has_environment: bool


class RewardWorker:
    """Loads one reward, and calls it in the way that its parameters ask for."""

    def __init__(self, reward: Reward, context: RewardContext, workspace: Workspace) -> None:
        self._reward, self._context, self._args = reward, context, dict(reward.args)
        # One loop for the process's life: async clients are tied to the loop that first used them.
        self._runner = asyncio.Runner()
        self._extract = self._compiled("extract", reward.extract)
        self._compiled("judge.pattern", reward.judge.pattern if reward.judge else None)
        self._is_verl = False
        if reward.builtin:
            self._builtin = self._load_builtin(reward.builtin)
        elif reward.function:
            workspace.enter()
            self._function = self._load_function(reward.function)
            self._is_verl = VERL_NAME in parameters(self._function)[0]

    def _compiled(self, field: str, pattern: str | None) -> re.Pattern[str] | None:
        try:
            return re.compile(pattern, re.DOTALL) if pattern else None
        except re.error as error:
            raise invalid(self._reward, f"{field} is not a regular expression: {error}") from None

    def _load_builtin(self, name: str) -> Builtin:
        defaults = {"limit": self._context.max_tokens} if name == "length" else {}
        try:
            return validate_call(BUILTINS[name])(**defaults | self._args)
        except ValidationError as error:
            first, known = error.errors()[0], sorted(parameters(BUILTINS[name])[0])
            takes = f"{name} takes {', '.join(known) or 'none'}"
            problem = f"args.{first['loc'][0]}: {first['msg']}; {takes}"
        except (ValueError, re.error) as error:
            problem = f"args: {error}"
        raise invalid(self._reward, problem)

    def _load_function(self, reference: str) -> Any:
        function = find(reference, Reason.INVALID_REWARD, f"reward {self._reward.name}")
        named, takes_any = parameters(function)
        if inspect.isclass(function) or not (takes_any or named & {*TRL_NAMES, VERL_NAME}):
            # A class, or a function that makes the reward, as several of TRL's do.
            hint = f"{reference} takes neither `completions` (TRL) nor `{VERL_NAME}` (verl)"
            try:
                function, self._args = function(**self._args), {}
            except Exception as error:
                problem = f"{hint}, and calling it with args failed: {explain(error)}"
                raise invalid(self._reward, problem) from None
            if not callable(function):
                raise invalid(self._reward, f"{hint}, and does not return a function that does")
            named, takes_any = parameters(function)
        if not takes_any and (unknown := sorted(self._args.keys() - named)):
            raise invalid(self._reward, f"args.{unknown[0]}: {reference} has no such parameter")
        return function

    def check(self, columns: tuple[str, ...]) -> None:
        """Refuse a reward that needs a column which is not among these."""
        judge, listed = self._reward.judge, ", ".join(columns)
        if judge and (unknown := unknown_placeholders(judge.prompt, columns)):
            problem = f"judge.prompt has {{{unknown[0]}}}, but the columns are {listed}"
            raise invalid(self._reward, f"{problem}. Double its braces if it is meant as text")
        if not self._reward.function:
            return
        row = Row("", "", None, pickle.dumps({}), columns)
        offered = self._verl_arguments(row, "") if self._is_verl else self._trl_arguments(row, [])
        try:
            inspect.signature(self._function).bind(**self._keywords(offered))
        except TypeError as error:
            problem = f"cannot call {self._reward.function}: {error}. The columns are {listed}"
            raise invalid(self._reward, problem) from None

    def is_serial(self) -> bool:
        """Whether a group's samples would be scored one after another, by a call for each."""
        return self._is_verl and not inspect.iscoroutinefunction(self._function)

    def request_bodies(self, row: Row, transcripts: list[Transcript]) -> list[bytes | None]:
        narrowed = map(self._narrow, transcripts)
        return [request_body(self._reward, row, one) if one else None for one in narrowed]

    def _narrow(self, transcript: Transcript) -> Transcript | None:
        """Narrow a transcript to the last match of `extract`. None means that there is none."""
        if self._extract is None or transcript.extracted:
            return transcript
        if not (matches := list(self._extract.finditer(transcript.text))):
            return None
        text = next((group for group in matches[-1].groups() if group is not None), matches[-1][0])
        chat = not isinstance(transcript.completion, str)
        return replace(transcript, text=text, completion=as_completion(text, chat))

    def score(self, row: Row, transcripts: list[Transcript]) -> list[Score]:
        """Score each episode. Raises TransientError if a call that took them all at once fails."""
        if self._reward.builtin in NEED_ANSWER and row.answer is None:
            return [Score()] * len(transcripts)
        narrowed = list(map(self._narrow, transcripts))
        found = [transcript for transcript in narrowed if transcript]
        try:
            if self._reward.builtin:
                scores = [self._score_builtin(row, transcript) for transcript in found]
            elif self._is_verl:
                scores = self._score_verl(row, found)
            else:
                scores = self._score_trl(row, found) if found else []
        except Exception as error:
            raise TransientError(Reason.REWARD_FAILED, explain(error)) from None
        remaining = iter(scores)
        return [next(remaining) if transcript else Score(0.0) for transcript in narrowed]

    def _score_builtin(self, row: Row, one: Transcript) -> Score:
        answers = row.answer if isinstance(row.answer, list) and row.answer else [row.answer]
        return Score(max(self._builtin(one.text, len(one.tokens), answer) for answer in answers))

    def _keywords(self, offered: dict[str, Any]) -> dict[str, Any]:
        return accepted(self._function, offered) | self._args

    def _await_all(self, results: list[Any]) -> list[Any]:
        """Await, side by side, those results that need it."""

        async def awaited(result: Any) -> Any:
            return await result if inspect.isawaitable(result) else result

        async def gathered() -> list[Any]:
            return await asyncio.gather(*map(awaited, results), return_exceptions=True)

        waits = any(map(inspect.isawaitable, results))
        return self._runner.run(gathered()) if waits else results

    def _wants_images(self, pictures: bool) -> bool:
        """Whether to give `images`. One that takes any keyword gets them only if there are some."""
        return pictures or IMAGES in parameters(self._function)[0]

    def _verl_arguments(
        self, row: Row, text: str, images: tuple[Image, ...] = ()
    ) -> dict[str, Any]:
        columns = row.columns()
        shown = {IMAGES: [image.open() for image in images]}
        return (shown if self._wants_images(bool(images)) else {}) | {
            "data_source": columns.get("data_source"),
            "solution_str": text,
            "ground_truth": deepcopy(row.answer),
            "extra_info": columns.get("extra_info") or {},
        }

    def _score_verl(self, row: Row, transcripts: list[Transcript]) -> list[Score]:
        results = []
        for transcript in transcripts:
            turns = transcript.completion
            text = turns if isinstance(turns, str) else "\n".join(map(whole_text, turns))
            try:
                offered = self._verl_arguments(row, text, transcript.images)
                results.append(self._function(**self._keywords(offered)))
            except Exception as error:
                results.append(error)
        return [
            Score(error=explain(result)) if isinstance(result, BaseException) else to_score(result)
            for result in self._await_all(results)
        ]

    def _trl_arguments(self, row: Row, transcripts: list[Transcript]) -> dict[str, Any]:
        self._logged: dict[str, Any] = {}
        self._extra: defaultdict[str, list[Any]] = defaultdict(list)
        copies = [row.columns() for _ in transcripts]
        step = min((transcript.version for transcript in transcripts), default=0)
        arguments: dict[str, Any] = {name: [copy[name] for copy in copies] for name in row.names}
        arguments.pop("prompt", None)
        pictures = any(one.images for one in transcripts)
        if IMAGES not in arguments and self._wants_images(pictures):
            arguments[IMAGES] = [[image.open() for image in one.images] for one in transcripts]
        if self._context.has_environment:
            arguments["environments"] = [_unpickled(one.environment) for one in transcripts]
        return arguments | {
            "prompts": [with_pil(deepcopy(transcript.prompt)) for transcript in transcripts],
            "completions": [with_pil(transcript.completion) for transcript in transcripts],
            "completion_ids": [transcript.tokens.tolist() for transcript in transcripts],
            "trainer_state": SimpleNamespace(global_step=step, max_steps=self._context.steps),
            "log_metric": lambda name, value: self._logged.update({name: value}),
            "log_extra": self._log_extra,
        }

    def _log_extra(self, column: object, values: Any) -> None:
        """Add to a column. As in TRL, it may come in several calls."""
        values = values.tolist() if hasattr(values, "tolist") else values
        several = isinstance(values, list | tuple)
        self._extra[str(column)] += map(cell, values if several else [values])

    def _score_trl(self, row: Row, transcripts: list[Transcript]) -> list[Score]:
        keywords = self._keywords(self._trl_arguments(row, transcripts))
        (results,) = self._await_all([self._function(**keywords)])
        if isinstance(results, BaseException):
            raise RuntimeError("cancelled") if not isinstance(results, Exception) else results
        if hasattr(results, "tolist"):
            results = results.tolist()
        if not isinstance(results, list | tuple) or len(results) != len(transcripts):
            problem = f"returned {results!r:.80}, not a list of {len(transcripts)} numbers"
            return [Score(error=problem)] * len(transcripts)
        logged = numbers(self._logged)
        # With a cell too many or too few, none could be matched to its completion.
        extra = {name: cells for name, cells in self._extra.items() if len(cells) == len(results)}
        return [
            replace(one, metrics=logged | one.metrics, extra={n: c[i] for n, c in extra.items()})
            for i, one in enumerate(map(to_score, results))
        ]


def _unpickled(copy: bytes) -> Any:
    """An environment's copy, or None if it will not load: the reward may never look at it."""
    with contextlib.suppress(Exception):
        return pickle.loads(copy)
    return None
