"""Finds the earlier turn that a call continues, so that its sampled tokens are used as they are."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from rljob.task.agents.turns import Turn
from rljob.task.data.rows import Messages
from rljob.task.text.messages import Message, calls
from rljob.task.text.reasoning import split_thinking
from rljob.task.text.template import ToolSchemas

_canonical = msgspec.json.Encoder(order="sorted").encode


@dataclass
class HistoryNode:
    """A conversation up to some message."""

    children: dict[Hashable, "HistoryNode"] = field(default_factory=dict)
    turns: list[Turn] = field(default_factory=list)
    """Those that said its last message."""

    def after(self, key: Hashable) -> "HistoryNode":
        return self.children.get(key) or self.children.setdefault(key, HistoryNode())

    def record(self, turn: Turn) -> None:
        self.after(_key(turn.said)).turns.append(turn)


class ChatHistory:
    """An episode's chats, as a trie of what their messages mean."""

    def __init__(self) -> None:
        self._root = HistoryNode()

    def find(
        self, messages: Messages, tools: ToolSchemas
    ) -> tuple[Turn | None, Messages, HistoryNode]:
        """The last of our turns in a chat, the messages after it, and where its answer belongs."""
        node, found, known = self._root.after(_canonical(tools)), None, 0
        for count, message in enumerate(messages, 1):
            node = node.after(_key(message))
            if node.turns:
                found, known = node, count
        if not found:
            return None, messages, node
        echo = messages[known - 1]
        return max(found.turns, key=lambda turn: _likeness(turn, echo)), messages[known:], node


class TextHistory:
    """The same for plain text, which must repeat a turn exactly, with any token that ended it."""

    def __init__(self) -> None:
        self._after: dict[Turn | None, list[tuple[str, Turn]]] = {}

    def find(self, text: str) -> tuple[Turn | None, str]:
        turn, at = None, 0
        while fits := [one for one in self._after.get(turn, ()) if text.startswith(one[0], at)]:
            added, turn = max(fits, key=lambda one: (len(one[0]), one[1].continued))
            at += len(added)
        return turn, text[at:]

    def record(self, turn: Turn, added: str) -> None:
        """`added` is the text of the turn's context and of its own tokens."""
        self._after.setdefault(turn.start.parent, []).append((added, turn))


def _key(message: Message) -> Hashable:
    """What stays when a client trims a turn, drops its reasoning, or rewrites its calls."""
    role, content = message["role"], message["content"]
    if not isinstance(content, str):
        return role, _canonical(content)
    if role != "assistant":
        return role, content, message.get("name")
    made = [(call["function"]["name"], _arguments(call)) for call in calls(message)]
    return role, split_thinking(content)[1].strip(), *made


def _arguments(call: dict[str, Any]) -> bytes:
    given = call["function"]["arguments"]
    try:
        return _canonical(msgspec.json.decode(given or "{}") if isinstance(given, str) else given)
    except (msgspec.DecodeError, RecursionError):  # the model wrote them so
        return _canonical(given)


def _likeness(turn: Turn, echo: Message) -> tuple[bool, ...]:
    """Tells apart turns that mean the same. Failing all else, each is continued once."""
    said = turn.said
    return (
        [call["id"] for call in calls(said)] == [call["id"] for call in calls(echo)],
        said.get("reasoning_content") == echo.get("reasoning_content"),
        said["content"] == echo["content"],
        not turn.continued,
    )
