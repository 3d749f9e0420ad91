"""Judges how an agent's episode has ended, and makes it ready for the rewards."""

import contextlib
import json
import re
import signal
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rljob.api.agent import AGENT_COUNTS, Outcome
from rljob.core.text import clip
from rljob.task.agents.calls import ContextFull
from rljob.task.agents.episode import AgentEpisode
from rljob.task.agents.sandboxes import Exit
from rljob.task.data.parts import for_people, images_in
from rljob.task.data.rows import Messages, Prompt
from rljob.task.episodes import PlayedEpisode
from rljob.task.rewards.scores import Score, Transcript, to_score
from rljob.task.text.messages import Message, calls, standard

AGENT = "agent"
"""The name of the agent's own reward."""
FRAME = re.compile(r'^  File ".*\n(?:  .*\n)*', re.MULTILINE)
GROUP_MARGIN = re.compile(r"^ +(\| ?|\+-.*)", re.MULTILINE)
"""What Python draws around the tracebacks of an exception group."""


@dataclass(frozen=True)
class Ending:
    outcome: Outcome
    score: Score
    """It has an error if the episode is to be left unscored."""
    words: str


def judge(episode: AgentEpisode, exit: Exit, *, command: bool, timed_out: bool = False) -> Ending:
    """An episode that runs into a limit is still scored, or nothing would teach it not to."""

    def failed(outcome: Outcome, problem: str) -> Ending:
        last = _last_words(exit)
        said = f". Its last words: {clip(last, 400)}" if last else ""
        return Ending(outcome, Score(error=problem + said), exit.words)

    score = None if exit.code or timed_out else _score(exit.result, command)
    if episode.at_limit:
        full = isinstance(episode.refusal, ContextFull)
        outcome = Outcome.CONTEXT_FULL if full else Outcome.MAX_CALLS
        if not episode.tree.turns:
            return failed(outcome, str(episode.refusal))
        return Ending(outcome, score if score and not score.error else Score(0.0), exit.words)
    if timed_out:
        return failed(Outcome.TIMED_OUT, "it used up agent.timeoutSeconds")
    cut_off = any(turn.cut_off for turn in episode.tree.turns[-1:])
    if cut_off and (not score or score.error) and exit.code >= 0:  # no answer causes a kill
        return Ending(Outcome.CUT_OFF, Score(0.0), exit.words)
    if not score:
        return failed(Outcome.CRASHED, f"it {_describe(exit.code, command)}")
    if not episode.tree.turns:
        problem = f"its call was refused: {episode.refusal}" if episode.refusal else ""
        where = "OPENAI_BASE_URL and OPENAI_API_KEY" if command else "base_url and api_key"
        return failed(Outcome.NO_CALLS, problem or f"it never called the model with its {where}")
    if score.error:
        return failed(Outcome.CRASHED, f"it {score.error}")
    return Ending(Outcome.FINISHED, score, exit.words)


def _last_words(exit: Exit) -> str:
    """The last line, or the whole error that ended a Python program: notes may follow its name."""
    *frames, error = FRAME.split(GROUP_MARGIN.sub("", exit.words))
    if frames and exit.code == 1:
        return " ".join(error.split())
    return exit.words.strip().rpartition("\n")[2]


def _describe(code: int, command: bool) -> str:
    if code < 0:
        return f"was ended by signal {-code} ({signal.strsignal(-code % signal.NSIG or 1)})"
    return f"exited with {code}" if command or code != 1 else "raised an error"


def _score(result: str, command: bool) -> Score:
    try:
        value = json.loads(result)
    except (ValueError, RecursionError):
        return Score() if command else Score(error="exited before its function returned")
    if command and not (isinstance(value, dict) and "score" in value):
        return Score()
    return to_score(value)


def played(episode: AgentEpisode, ending: Ending, prompt: Prompt, newest: int) -> PlayedEpisode:
    """With no turns, it has the row's `prompt`, and the version `newest` of its group."""
    turns, samples = episode.tree.turns, episode.tree.samples()
    prompt = _for_rewards(turns[0].start.heard) if turns else prompt
    completion = _for_rewards(episode.tree.exchange())
    transcript = Transcript(
        prompt,
        completion,
        turns[-1].said["content"] if turns else "",
        np.concatenate([np.zeros(0, np.int32), *(turn.tokens for turn in turns)]),
        min((turn.version for turn in turns), default=newest),
        images=images_in(prompt, completion),
    )
    made = sum(len(calls(turn.said)) for turn in turns)
    counts = dict(zip(AGENT_COUNTS, (len(turns), made, len(samples)), strict=True))
    shares = {one.value: one is ending.outcome for one in Outcome}
    metrics = ending.score.metrics | {name: float(n) for name, n in (counts | shares).items()}
    details: dict[str, Any] = {"prompt": for_people(prompt), "outcome": ending.outcome.value}
    if ending.outcome is not Outcome.FINISHED:
        details["lastWords"] = ending.words
    return PlayedEpisode(
        transcript,
        samples,
        episode.at_limit or any(turn.cut_off for turn in turns[-1:]),
        ending.score.error and f"{AGENT}: {ending.score.error}",
        {AGENT: replace(ending.score, metrics=metrics, error=None)},
        details,
    )


def _for_rewards(messages: Messages) -> Messages:
    """With the arguments of tool calls parsed, as in TRL."""

    def parsed(message: Message) -> Message:
        with contextlib.suppress(ValueError):
            return message | {"tool_calls": standard(message)["tool_calls"]}
        return message

    return [parsed(message) if calls(message) else message for message in messages]
