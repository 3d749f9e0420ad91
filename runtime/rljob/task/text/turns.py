"""Writes a given turn of the assistant as the text that the policy would have to sample.

A template renders history, which is not quite that: it may drop reasoning, lack what the generation
prompt has, or go on after the token at which sampling stops. So each turn is rendered alone, as the
last of a short chat, and fitted to that chat's generation prompt.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from rljob.core.errors import Reason, SkipRow
from rljob.task.data.rows import Messages
from rljob.task.text import messages as forms
from rljob.task.text import reasoning
from rljob.task.text.messages import Message, calls, leaves
from rljob.task.text.omissions import has_words
from rljob.task.text.reasoning import THINK, THOUGHT, split_thinking
from rljob.task.text.template import TURN, ChatTemplate, ToolSchemas, calls_for, has_begun

MARK = "RLJobSaid7f3a"
"""Stands for a turn's text or reasoning, to show where the template puts it."""
PLAIN: Message = {"role": "assistant", "content": MARK}
REMEDY = "change the row in warmStart.dataset.transform"


@dataclass(frozen=True)
class Written:
    """A turn as text, with the end of the prompt that it answers."""

    head: str
    text: str


@dataclass(frozen=True)
class TurnWriter:
    """Writes the turns of one chat."""

    template: ChatTemplate
    system: Messages
    """The chat's system message, if any, which may turn thinking on or off."""
    tools: ToolSchemas
    stops: Collection[str]
    """The tokens at which sampling stops."""
    special: Collection[str]
    eos: str

    def write(self, before: Messages, turn: Message) -> Written:
        """The turn that follows these messages, up to and with the token that ends it.

        If the last message is a turn that has only begun, this is the rest of it.
        """
        try:
            turn, before = forms.standard(turn), list(map(forms.standard, before))
        except ValueError as error:
            raise _unfit(f"it {error}") from None
        thought, turn = reasoning.thought_of(turn), reasoning.without_thought(turn)
        inline, answer = split_thinking(turn["content"])
        if (thought or inline is not None) and not (answer.strip() or calls(turn)):
            raise _unfit(f"it has reasoning, but no answer after it; {REMEDY}")
        opening = self._opening(after_tool=bool(before) and before[-1]["role"] == "tool")
        if before and has_begun(before):
            rest = self._render(opening, turn | PLAIN).text.partition(MARK)[2]
            head, text = "", turn["content"] + rest
        else:
            head, text = self._whole(opening, turn, thought)
        text = self._ended(opening, turn, text)
        for what, part in _parts(turn, thought):
            if early := [one for one in self.stops if one in part.rstrip().removesuffix(one)]:
                raise _unfit(f"{early[0]} in its {what} would end it too early; {REMEDY}")
            if not has_words(part, text):
                raise _unfit(f"the chat template leaves out part of its {what}; {REMEDY}")
        return Written(head, text)

    def _opening(self, *, after_tool: bool) -> Messages:
        """A short chat that has the same generation prompt, and `TURN` as its last text."""
        asked = {"role": "user", "content": TURN}
        if not after_tool:
            return [*self.system, asked]
        answer = {"role": "tool", "name": "tool", "content": TURN}
        call = {"role": "assistant", "content": "", "tool_calls": calls_for([answer])}
        return [*self.system, asked, call, answer]

    def _render(self, opening: Messages, turn: Message, thought: str = "") -> Written:
        """What follows the opening's last text: in a prompt, and in a chat that has the turn."""
        turn = turn | dict.fromkeys(reasoning.THOUGHT_KEYS if thought else (), thought)
        fit = self.template.fit([opening], [turn], self.tools, None)
        if forms.text_before_calls in fit.rewrites and calls(turn) and turn["content"]:
            raise _unfit(f"the chat template has no place for text beside a tool call; {REMEDY}")
        if forms.calls_as_text in fit.rewrites and calls(turn) and self._has_calls():
            problem = "the chat template has no place for such tool calls, or so many in one turn"
            raise _unfit(f"{problem}; {REMEDY}")
        self.template.warn_of(fit.rewrites)
        head = self.template.fit([fit.messages[:-1]], [], self.tools, False).text
        return Written(head.rpartition(TURN)[2], fit.text.rpartition(TURN)[2])

    def _has_calls(self) -> bool:
        """Whether the template has a form of its own for a tool call."""
        *opening, call, _ = self._opening(after_tool=True)
        call = call | {"tool_calls": [forms.with_arguments(one, {}) for one in calls(call)]}
        fit = self.template.fit([opening], [call], self.tools, None)
        return forms.calls_as_text not in fit.rewrites

    def _whole(self, opening: Messages, turn: Message, thought: str) -> tuple[str, str]:
        """The end of the prompt, and all that the template writes for the turn after it."""
        given, said = self._render(opening, turn, thought), turn["content"]
        head, inline = given.head, THOUGHT in said and not thought
        if inline:
            within, answer = split_thinking(said)
            thought, turn = within or "", turn | {"content": answer}
        text = given.text.removeprefix(head)
        doubled = inline and given.text.count(THOUGHT) > said.count(THOUGHT)
        if given.text.startswith(head) and has_words(thought, text) and not doubled:
            return head, text
        # The prompt may open the reasoning, which the turn must then close, even if it has none.
        thinking = self._render(opening, turn, MARK).text
        if thinking.startswith(head) and MARK in thinking:
            return head, thinking.removeprefix(head).replace(MARK, thought)
        header = self._render(opening, PLAIN).text.partition(MARK)[0]
        text = self._render(opening, turn).text
        if head.startswith(header) and text.startswith(header):
            opened, text = head.removeprefix(header), text.removeprefix(header)
            if opened.rstrip().endswith(THINK):
                return head, f"{thought}\n{THOUGHT}\n\n{text}"
            if not thought:
                return head, text
            if inline and THOUGHT not in head:
                text = self._render(opening, turn | PLAIN).text.removeprefix(header)
                return head, text.replace(MARK, said)
        if not thought:
            problem = f"the chat template starts it with {given.text[: len(head)]!r:.120}"
            raise _unfit(f"{problem}, but a prompt ends in {head!r:.120}; use another template")
        if MARK in thinking or THOUGHT in head:
            problem = "it has reasoning, but the prompt turns thinking off"
            raise _unfit(f"{problem}; turn it on in model.chatTemplateArgs, or {REMEDY}")
        problem = "the chat template leaves out its reasoning"
        raise _unfit(f"{problem}; to drop it, or to put it in the content, {REMEDY}")

    def _ended(self, opening: Messages, turn: Message, text: str) -> str:
        """The text up to the token at which the policy would stop, or else should."""
        if ended := _through_first(self.stops, text):
            return ended
        # Some models, such as GLM, stop at the token that opens the next message.
        reply = {"role": "tool" if calls(turn) else "user", "content": "?"}
        gap = self.template.after_turn(opening, [reply], self.tools, ended=True).lstrip()
        if stop := next(filter(gap.startswith, self.stops), None):
            return text + stop
        # A base model has yet to learn the template's own token.
        closing = self._render(opening, PLAIN).text.partition(MARK)[2]
        own = [token for token in self.special if token in closing]
        return _through_first(own, text) or text.removesuffix(closing) + self.eos


def _parts(turn: Message, thought: str) -> Iterator[tuple[str, str]]:
    """All that a turn says, each with its name."""
    inline, said = split_thinking(turn["content"])
    yield from (("reasoning", thought), ("reasoning", inline or ""), ("text", said))
    for leaf in leaves([call["function"] for call in calls(turn)]):
        if isinstance(leaf, str):
            yield "tool calls", leaf


def _through_first(tokens: Collection[str], text: str) -> str:
    """The text up to and with the first of these tokens, or nothing if it has none."""
    return text[: min((text.index(one) + len(one) for one in tokens if one in text), default=0)]


def _unfit(problem: str) -> SkipRow:
    return SkipRow(Reason.TEMPLATE_FAILED, problem)
