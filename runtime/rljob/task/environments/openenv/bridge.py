"""Makes an `Environment` of a session with an OpenEnv server."""

import contextlib
import zlib
from dataclasses import replace
from typing import Any

from rljob.api.task import EnvironmentSettings
from rljob.core.inputs import data_url
from rljob.task.data.rows import Prompt, Row
from rljob.task.environment import Environment, Step
from rljob.task.environments import toolcalls
from rljob.task.environments.bridges import ToolLoop, extended
from rljob.task.environments.openenv.protocol import InvalidMessage, Server, Session
from rljob.task.environments.openenv.texts import ActionFormat, observation_text, tool_text
from rljob.task.text.reasoning import split_thinking


class OpenEnv(Environment):
    """One episode on the server, which is played by its tools if it has any."""

    def __init__(self, settings: EnvironmentSettings, row: Row) -> None:
        self._server, self._parser = Server(str(settings.url)), settings.tool_parser
        self._arguments = _reset_arguments(settings, row)
        self._stack = contextlib.ExitStack()

    def start(self, prompt: Prompt, row: dict[str, Any]) -> Prompt:
        session = self._stack.enter_context(self._server.session())
        first = session.reset(self._arguments)
        shown = observation_text(first.observation)
        if first.done:
            raise self._server.failure(f"ends the episode at its reset: {shown}")
        form = ActionFormat(self._server.action_schema())
        self._play: Environment
        if tools := self._list_tools(session, form):
            self._play, self.tools = ToolCalls(session, tools, self._parser), tools
            return _opening(prompt, shown)
        self._play = Actions(session, form)
        return _opening(prompt, shown, form.instruction)

    def step(self, text: str) -> Any:
        return self._play.step(text)

    def finish(self) -> Any:
        # With no score, an episode that never acted would be left out, and never trained against.
        return self._play.finish() | {"score": 0}

    def close(self) -> None:
        self._stack.close()

    def _list_tools(self, session: Session, form: ActionFormat) -> toolcalls.Schemas:
        """Its tools, for the chat template. Any other server might take the question for a move."""
        if form.fields.keys() - {"type"} and "tool_name" not in form.fields:
            return []
        try:
            listed = session.step({"type": "list_tools"}).observation
        except InvalidMessage:
            return []
        if "tools" in listed and not listed["tools"]:
            raise self._server.failure(f"lists no tools: {listed}")
        return [_tool_schema(tool) for tool in listed.get("tools", [])]


class Actions(Environment):
    """Sends each turn as an action. One that is refused costs its turn, and the policy is told."""

    def __init__(self, session: Session, form: ActionFormat) -> None:
        self._session, self._form, self._refused = session, form, 0

    def step(self, text: str) -> Step:
        try:
            outcome = self._session.step(self._form.read(split_thinking(text)[1]))
        except InvalidMessage as refusal:
            self._refused += 1
            return Step(f"Invalid action: {refusal}", done=refusal.ends_session)
        return Step(observation_text(outcome.observation), outcome.reward, outcome.done)

    def finish(self) -> dict[str, float]:
        return {"invalidActions": self._refused}


class ToolCalls(ToolLoop):
    """Sends each tool call as an action, until the server says that the episode is done."""

    def __init__(self, session: Session, tools: toolcalls.Schemas, parser: str) -> None:
        super().__init__(None, [], parser, lambda result: result)
        self._session, self.tools = session, tools
        self._reward, self._done = 0.0, False

    def step(self, text: str) -> Step:
        self._reward = 0.0
        step = super().step(text)
        return replace(step, reward=self._reward, done=step.done or self._done)

    def _run(self, call: toolcalls.Call) -> str:
        if self._done:
            return "Not run: the episode is over."
        self._counts["toolCalls"] += 1
        action = {"type": "call_tool", "tool_name": call["name"], "arguments": call["arguments"]}
        try:
            outcome = self._session.step(action)
        except InvalidMessage as refusal:
            self._done = refusal.ends_session
            return self._failed(str(refusal))
        self._reward += outcome.reward or 0
        self._done = outcome.done
        if error := outcome.observation.get("error"):
            return self._failed(str(error.get("message") if isinstance(error, dict) else error))
        return tool_text(outcome.observation)


def _reset_arguments(settings: EnvironmentSettings, row: Row) -> dict[str, Any]:
    """The row's values over `args`, over a seed with which all of a row's episodes start alike."""
    columns = row.columns(lambda image: data_url(image.data))
    seed = zlib.crc32(row.where.encode(errors="replace")) >> 1
    return {"seed": seed} | settings.args | {k: v for k, v in columns.items() if v is not None}


def _opening(prompt: Prompt, *texts: str) -> Prompt:
    """The row's prompt, with these paragraphs after it."""
    if not (more := "\n\n".join(filter(None, texts))):
        return prompt
    if isinstance(prompt, str) or prompt[-1]["role"] == "user":
        return extended(prompt, f"\n\n{more}")
    return [*prompt, {"role": "user", "content": more}]


def _tool_schema(tool: dict[str, Any]) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}} | tool["input_schema"]
    function = {"name": tool["name"], "description": tool["description"], "parameters": parameters}
    return {"type": "function", "function": function}
