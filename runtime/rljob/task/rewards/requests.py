"""What a grader or a judge is sent."""

import json
import re
from typing import Any

from rljob.api.task import Reward
from rljob.core.inputs import Image, data_url
from rljob.task.data.parts import map_parts
from rljob.task.data.rows import Row, is_messages
from rljob.task.rewards.scores import Transcript
from rljob.task.text.messages import calls, whole_text

PLACEHOLDER = re.compile(r"\{(\{[A-Za-z_]\w*\}|[A-Za-z_]\w*)\}")
ALWAYS = ("prompt", "completion", "answer")
IMAGES = "images"


def unknown_placeholders(template: str, columns: tuple[str, ...]) -> list[str]:
    names = PLACEHOLDER.findall(template)
    return [name for name in names if name[0] != "{" and name not in (*ALWAYS, IMAGES, *columns)]


def request_body(reward: Reward, row: Row, transcript: Transcript) -> bytes:
    values = dict(zip(ALWAYS, (transcript.prompt, transcript.completion, row.answer), strict=True))
    body: dict[str, Any]
    if judge := reward.judge:
        known = {IMAGES: None} | row.columns(lambda _: "") | values
        shown = transcript.images if IMAGES in PLACEHOLDER.findall(judge.prompt) else ()
        known |= {IMAGES: None} if shown else {}
        # One pass, so that braces in a completion are never taken for placeholders.
        text = PLACEHOLDER.sub(lambda m: _text(known.get(m[1], m[1])), judge.prompt)
        content = [*map(_as_part, shown), {"type": "text", "text": text}] if shown else text
        messages = [{"role": "user", "content": content}]
        body = {"temperature": 0} | reward.args | {"model": judge.model, "messages": messages}
    else:
        for name in ("prompt", "completion"):
            values[name] = map_parts(values[name], lambda part: _as_part(part["image"]))
        body = values | {"row": row.columns(lambda one: data_url(one.data)), "args": reward.args}
        if transcript.images:
            body[IMAGES] = [data_url(image.data) for image in transcript.images]
    # JSON has no NaN, which is how tables often mark a missing number.
    finite = json.loads(json.dumps(body, default=str), parse_constant=lambda name: None)
    return json.dumps(finite).encode()


def _as_part(image: Image) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": data_url(image.data)}}


def _text(value: Any) -> str:
    if value and is_messages(value):
        if len(value) == 1 and not calls(value[0]):
            return whole_text(value[0])
        return "\n\n".join(f"{m['role']}: {whole_text(m)}{calls(m) or ''}" for m in value)
    return "" if value is None else str(value)
