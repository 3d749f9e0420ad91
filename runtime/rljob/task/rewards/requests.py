"""What a grader or a judge is sent."""

import json
import re
from typing import Any

from rljob.api.task import Reward
from rljob.task.data.rows import Row, is_messages
from rljob.task.rewards.scores import Transcript
from rljob.task.text.messages import calls, whole_text

PLACEHOLDER = re.compile(r"\{(\{[A-Za-z_]\w*\}|[A-Za-z_]\w*)\}")
ALWAYS = ("prompt", "completion", "answer")


def unknown_placeholders(template: str, columns: tuple[str, ...]) -> list[str]:
    names = PLACEHOLDER.findall(template)
    return [name for name in names if name[0] != "{" and name not in (*ALWAYS, *columns)]


def request_body(reward: Reward, row: Row, transcript: Transcript) -> bytes:
    values = dict(zip(ALWAYS, (transcript.prompt, transcript.completion, row.answer), strict=True))
    body: dict[str, Any]
    if judge := reward.judge:
        known = row.columns() | values
        # One pass, so that braces in a completion are never taken for placeholders.
        text = PLACEHOLDER.sub(lambda m: _text(known.get(m[1], m[1])), judge.prompt)
        messages = [{"role": "user", "content": text}]
        body = {"temperature": 0} | reward.args | {"model": judge.model, "messages": messages}
    else:
        body = values | {"row": row.columns(), "args": reward.args}
    # JSON has no NaN, which is how tables often mark a missing number.
    finite = json.loads(json.dumps(body, default=str), parse_constant=lambda name: None)
    return json.dumps(finite).encode()


def _text(value: Any) -> str:
    if value and is_messages(value):
        if len(value) == 1 and not calls(value[0]):
            return whole_text(value[0])
        return "\n\n".join(f"{m['role']}: {whole_text(m)}{calls(m) or ''}" for m in value)
    return "" if value is None else str(value)
