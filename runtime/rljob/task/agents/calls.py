"""Answers one episode's calls of the model: from a prompt to tokens, and from tokens to turns."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

from rljob.core.errors import Reason, SkipRow
from rljob.core.notices import Notices
from rljob.core.types import Sampler, Transition
from rljob.task.agents.apis.base import ApiAnswer, ApiChoice, Call, Refused
from rljob.task.agents.history import ChatHistory, TextHistory
from rljob.task.agents.turns import Start, Turn, TurnTree
from rljob.task.data.parts import map_parts, source_of
from rljob.task.data.rows import Messages, Prompt
from rljob.task.episodes import Sampling
from rljob.task.text.client import TokenizerPool, too_many_bytes
from rljob.task.text.messages import Message, calls
from rljob.task.text.tokenizer import THOUGHT

WORTH_A_BRANCH = 0.1
"""The share of the context that a fresh prompt must save, once room for the answer is short."""


class ContextFull(Refused):
    def __init__(self, limit: int) -> None:
        # Clients know this error by its code, or by OpenAI's words.
        message = f"This model's maximum context length is {limit} tokens (model.maxLength)"
        super().__init__(f"{message}, and the prompt leaves none.", "context_length_exceeded")


@dataclass(frozen=True)
class Sampled:
    """A call's answer, which becomes part of the episode only once the agent gets it."""

    answer: ApiAnswer
    keep: Callable[[], None]


class Calls:
    def __init__(
        self,
        number: int,
        sampling: Sampling,
        sampler: Sampler,
        text: TokenizerPool,
        notices: Notices,
    ) -> None:
        """`number` is the episode's within its group."""
        self._sampling, self._sampler, self._text = sampling, sampler, text
        self._notices = notices
        self._streams = ((number, call) for call in itertools.count())
        self._chats, self._texts = ChatHistory(), TextHistory()
        self.tree = TurnTree()

    async def sample(self, call: Call) -> Sampled:
        if call.ignored:
            self._notices.warn(
                Reason.AGENT_OVERRULED,
                f"the agent asks for {call.ignored}, which is not enforced: training needs the "
                "model's free choices. Ask for it in the prompt too",
            )
        if isinstance(call.prompt, str):
            return await self._complete(call, call.prompt)
        return await self._chat(call, call.prompt)

    async def _chat(self, call: Call, messages: Messages) -> Sampled:
        parent, new, node = self._chats.find(messages, call.tools)
        try:
            start = await self._start(call, messages, parent, new)
        except (SkipRow, ValueError) as problem:
            raise Refused(getattr(problem, "message", str(problem))) from None
        sampled = await self._generate(call, start)
        turns = [start.turn(one, await self._parse(call, one)) for one in sampled]

        def keep() -> None:
            for turn in turns:
                self.tree.add(turn)
                node.record(turn)

        return Sampled(_answer(start, turns), keep)

    async def _start(
        self, call: Call, messages: Messages, parent: Turn | None, new: Messages
    ) -> Start:
        """Go on from `parent` if that can be done, and else render all the messages."""
        continued, limit = parent and await self._after(parent, new, call), self._text.max_length
        if continued and continued.length + self._most_tokens(call) <= limit:
            return continued
        messages = await self._load(messages)
        fresh = Start(None, await self._text.render(messages, call.tools), messages)
        # It is shorter if the client or the template has dropped earlier reasoning.
        if continued and continued.length < min(limit, fresh.length + WORTH_A_BRANCH * limit):
            return continued
        return fresh

    async def _after(self, parent: Turn, new: Messages, call: Call) -> Start | None:
        try:
            new = await self._load(new)
            context = await self._text.between_turns(parent.opening, parent.tokens, new, call.tools)
            return Start(parent, context, new)
        except SkipRow:
            return None

    async def _load(self, messages: Messages) -> Messages:
        decoded = map_parts(messages, lambda part: part | {"image": source_of(part)})
        self._check_size(decoded)
        loaded: Messages = (await self._text.images.load(decoded))[0]
        return loaded

    def _check_size(self, prompt: Prompt) -> None:
        if self._text.is_huge(prompt):
            raise ContextFull(self._text.max_length)

    async def _parse(self, call: Call, turn: Transition) -> Message:
        tools = call.tools if call.may_call_tools else None
        try:
            message = await self._sampler.parse(turn, tools, call.stop)
        except SkipRow as refusal:
            self._notices.warn(refusal.reason, f"a turn stays plain text: {refusal.message}")
            return await self._read(call, turn)
        thought = message.get("reasoning_content")
        if thought and not (message["content"] or calls(message)):
            # Qwen3's parser takes all for reasoning if the model, like a base model, opens none.
            (said,) = await self._text.read([turn], call.stop)
            if said.tagged.lstrip().startswith(thought.strip()) and THOUGHT not in said.tagged:
                return {"role": "assistant", "content": thought}
        return message

    async def _read(self, call: Call, turn: Transition) -> Message:
        (said,) = await self._text.read([turn], call.stop)
        end = min((said.text.index(one) for one in call.stop if one in said.text), default=None)
        return {"role": "assistant", "content": said.text[:end]}

    async def _complete(self, call: Call, text: str) -> Sampled:
        self._check_size(text)
        parent, new = self._texts.find(text)
        if parent:
            context = await self._text.between_turns("", None, new, None)
        else:
            context = await self._text.render(new)
        start = Start(parent, context, [{"role": "user", "content": new}])
        sampled = await self._generate(call, start)
        turns = [start.turn(one, await self._read(call, one)) for one in sampled]
        shown = [await self._text.show(turn.tokens) for turn in turns]

        def keep() -> None:
            for turn, own in zip(turns, shown, strict=True):
                self.tree.add(turn)
                self._texts.record(turn, new + own)

        return Sampled(_answer(start, turns), keep)

    def _most_tokens(self, call: Call) -> int:
        most = self._sampling.rollout.max_tokens
        return min(most, call.max_tokens or most)

    async def _generate(self, call: Call, start: Start) -> list[Transition]:
        prompt, limit = start.prompt(), self._text.max_length
        if len(prompt) >= limit:
            raise ContextFull(limit)
        if problem := too_many_bytes(prompt) if len(prompt) else "the prompt has no tokens":
            raise Refused(problem)
        request = self._sampling.request(prompt, limit, call.n, next(self._streams), start.routed)
        most = min(request.max_tokens, self._most_tokens(call))
        return await self._sampler.generate(
            replace(request, max_tokens=most, stop=request.stop + call.stop)
        )


def _answer(start: Start, turns: list[Turn]) -> ApiAnswer:
    choices = [ApiChoice(turn.said, len(turn.tokens), turn.cut_off) for turn in turns]
    return ApiAnswer(choices, start.length)
