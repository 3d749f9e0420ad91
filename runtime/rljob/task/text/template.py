"""Applies a chat template, and proves that what each message says is in the result.

Templates drop what they do not expect without a word. So each chat is rendered twice: once with a
unique mark in place of every text, which shows whether the template has a place for it, and once as
it is. If anything is missing, the chat is written another way and tried again.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import product, takewhile
from typing import Any

from rljob.api.training import Model
from rljob.core.errors import JobError, Reason, SkipRow
from rljob.task.data.rows import Messages
from rljob.task.text import messages as forms
from rljob.task.text import omissions
from rljob.task.text.messages import calls
from rljob.task.text.omissions import PRINTED, TAG

ToolSchemas = list[dict[str, Any]] | None
Rewrite = Callable[[Messages], Messages]

TURN = "RLJobSampledTurn7f3a"
"""Stands for the sampled text while the template renders what follows it."""

REWRITES: tuple[tuple[Rewrite, ...], ...] = (
    (forms.calls_as_text,),
    (forms.tool_as_user,),
    (forms.system_as_user,),
    (forms.text_before_calls,),
    (forms.numbered_calls,),
    (forms.arguments_as_text,),
    (forms.content_as_text, forms.content_as_parts),
)
"""At most one of each row is used. Later rows change less, and are tried sooner."""
WARNINGS: dict[Rewrite, str] = {
    forms.calls_as_text: "has no place for a tool call, which is written into the text",
    forms.tool_as_user: "has no place for a tool's reply, which is given as the user's",
    forms.system_as_user: "has no place for a system message, which is given as the user's",
    forms.text_before_calls: "has no place for text beside a tool call, which gets its own turn",
}


@dataclass(frozen=True)
class Fit:
    """A way to write a chat under which all of it is rendered."""

    messages: Messages
    text: str
    rewrites: list[Rewrite]


class ChatTemplate:
    def __init__(self, tokenizer: Any, model: Model, source: str | None = None) -> None:
        """`source` is a template to use in place of the tokenizer's."""
        self._tokenizer, self._model, self._source = tokenizer, model, source
        self._warned: set[str] = set()
        self._tools_seen = False

    def render(self, messages: Messages, tools: ToolSchemas) -> str:
        """The prompt for the assistant's next turn, or for the rest of one that has begun."""
        fit = self.fit(
            [[]], _standard(messages), tools, has_begun(messages), omissions.image_mark(messages)
        )
        self.warn_of(fit.rewrites)
        if tools and not self._tools_seen:
            self._tools_seen = True
            if fit.text == self.apply(fit.messages, None, has_begun(messages)):
                self._warn("does not show the model its tools; describe them in the prompt")
        return fit.text

    def after_turn(
        self, history: Messages, reply: Messages, tools: ToolSchemas, *, ended: bool
    ) -> str:
        """The text from the end of a sampled turn, with the mark that ends it, to the next turn.

        With no reply, a turn that was cut off goes on, and one that `ended` is followed by another.
        """
        mark = omissions.image_mark(reply)
        history, reply = _standard(history[: -1 if has_begun(history) else None]), _standard(reply)
        turns: Messages = [{"role": "assistant", "content": TURN}]
        # Some templates show a tool's reply only after a call of that tool.
        if answers := list(takewhile(lambda message: message["role"] == "tool", reply)):
            turns.append({"role": "assistant", "content": "", "tool_calls": calls_for(answers)})
        begun = has_begun(reply) if reply else not ended
        fit = self.fit([[*history, turn] for turn in turns], reply, tools, begun, mark)
        self.warn_of(fit.rewrites)
        rest = fit.text.rpartition(TURN)[2]
        at = next(at for at, message in enumerate(fit.messages) if TURN in str(message))
        if not calls(fit.messages[at]):
            return rest
        closing = self.apply(fit.messages[: at + 1], tools, None).rpartition(TURN)[2]
        return _without_call(rest, closing)

    def other_ending(self, mark: str) -> str:
        """What a history has at the end of a turn whose sampling stopped at `mark`.

        Cohere ends a turn with two tags. gpt-oss ends the last turn with a tag of its own, and the
        earlier ones as it ends the user's.
        """
        after_user, after_last = self._closings
        before, found, _ = after_last.partition(mark)
        if found and not before and (tag := TAG.match(after_user)):
            return tag[0]
        return before + mark if found else mark

    def fit(
        self,
        openings: list[Messages],
        said: Messages,
        tools: ToolSchemas,
        begun: bool | None,
        mark: str = "",
    ) -> Fit:
        """Render `said` after one of the openings, each of which is empty or ends in `TURN`.

        `begun` is as for `apply`. `mark` is what the template must write for each picture.
        """
        if not (self._source or self._tokenizer.chat_template):
            problem = f"{self._model.name} has no chat template: set dataset.format to Raw"
            raise JobError(Reason.INVALID_MODEL, problem)
        marks: dict[str, str] = {}
        marked = [
            omissions.with_marks(message, number, marks) for number, message in enumerate(said, 1)
        ]
        failure = missing = ""
        for opening, rewrites, probe in _attempts(openings, marked):
            try:
                shown = _after(opening, self.apply(omissions.with_leaks(probe), tools, begun))
                if not (
                    lost := omissions.lost_mark(marks, shown)
                    or omissions.lost_image(said, mark, shown)
                ):
                    messages = _rewritten(opening + said, rewrites)
                    text = self.apply(messages, tools, begun)
                    lost = omissions.lost_text(said, _after(opening, text))
            except Exception as error:  # a template may raise anything
                failure = failure or f"failed: {error!s:.200}"
                continue
            if not lost:
                return Fit(messages, text, rewrites)
            missing = missing if lost == PRINTED and missing else f"leaves out {lost}"
        remedy = "rewrite the messages as the template expects, or use a model with another one"
        raise SkipRow(Reason.TEMPLATE_FAILED, f"the chat template {missing or failure}; {remedy}")

    def apply(self, messages: Messages, tools: ToolSchemas, begun: bool | None) -> str:
        """Go on with the last turn if it has `begun`, or open a new one. None does neither."""
        return str(
            self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                tokenize=False,
                add_generation_prompt=begun is False,
                continue_final_message=begun is True,
                **{"chat_template": self._source} | self._model.chat_template_args,
            )
        )

    @cached_property
    def _closings(self) -> list[str]:
        """What follows the text of a chat's last message: the user's, and the assistant's."""
        asked, said = ({"role": role, "content": TURN} for role in ("user", "assistant"))
        chats = [asked], [asked, said]
        return [_after(chat, self.fit([chat], [], None, None).text).lstrip() for chat in chats]

    def warn_of(self, rewrites: list[Rewrite]) -> None:
        for rewrite in WARNINGS.keys() & rewrites:
            self._warn(WARNINGS[rewrite])

    def _warn(self, problem: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            print(f"warning: the chat template of {self._model.name} {problem}", file=sys.stderr)


def _standard(messages: Messages) -> Messages:
    result = []
    for number, message in enumerate(messages, 1):
        try:
            result.append(forms.standard(message))
        except ValueError as error:
            raise SkipRow(Reason.TEMPLATE_FAILED, f"message {number} {error}") from None
    return result


def has_begun(messages: Messages) -> bool:
    return messages[-1]["role"] == "assistant" and not calls(messages[-1])


def _attempts(
    openings: list[Messages], said: Messages
) -> Iterator[tuple[Messages, list[Rewrite], Messages]]:
    """Each different way to write the chat: its opening, the rewrites, and their result."""
    tried = []
    for choice in product(*((None, *row) for row in REWRITES)):
        rewrites = [rewrite for rewrite in choice if rewrite]
        for opening in openings:
            if (messages := _rewritten(opening + said, rewrites)) not in tried:
                tried.append(messages)
                yield opening, rewrites, messages


def _rewritten(messages: Messages, rewrites: list[Rewrite]) -> Messages:
    return reduce(lambda result, rewrite: rewrite(result), rewrites, messages)


def _after(opening: Messages, text: str) -> str:
    if opening and TURN not in text:
        raise ValueError("it leaves out the assistant's turn")
    return text.rpartition(TURN)[2] if opening else text


def calls_for(answers: Messages) -> list[dict[str, Any]]:
    """The calls that these replies answer. The last one's argument is `TURN`."""
    return [
        {"type": "function", "function": {"name": m.get("name", "tool"), "arguments": {"x": TURN}}}
        | ({"id": m["tool_call_id"]} if m.get("tool_call_id") else {})
        for m in answers
    ]


def _without_call(rest: str, closing: str) -> str:
    """Drop from `rest` the end of a call, which the model writes, but keep the turn's last tag.

    `closing` is what follows the call's argument when nothing follows the turn.
    """
    pieces = TAG.split(rest)
    pairs = zip(pieces, TAG.split(closing.rstrip()), strict=False)
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    tags = range(1, shared, 2)
    return "".join(pieces[tags[-1] if tags else shared :])
