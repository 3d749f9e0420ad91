"""Pictures, from datasets and environments to the sampler's requests and the rewards."""

import base64
import functools
import http.server
import io
import json
import math
import threading

import datasets
import fsspec
import numpy as np
import PIL.Image
import pyarrow
import pyarrow.parquet
import pytest
import transformers
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from rljob.api import limits
from rljob.core.errors import JobError, SkipRow
from rljob.core.inputs import ModelInput
from rljob.replicas import completions
from rljob.task.data.parts import image_parts, source_of
from rljob.task.environments.bridges import plain_messages
from rljob.task.images import client
from rljob.task.images.worker import read_image
from rljob.task.trajectory import Trajectory
from tests.models import tiny_model
from tests.task.helpers import END, Says, rewards, write
from tests.vision import encoded, picture

PNG, OTHER = encoded(picture(0)), encoded(picture(1))
BASE64 = base64.b64encode(PNG).decode()
URL = f"data:image/png;base64,{BASE64}"
HI = {"type": "text", "text": "Hi"}
SHOWN = [{"type": "image", "image": PNG}, HI]


def user(*parts):
    return [{"role": "user", "content": [*parts]}]


def parquet(*rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([*rows]), file := io.BytesIO())
    return file.getvalue()


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), "gemma3")


@pytest.fixture
def start(start, model):
    return functools.partial(start, model={"name": str(model)})


@pytest.fixture
def read(read):
    return functools.partial(read, answers="none")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Hi", "image": URL},
        {"prompt": "Hi", "Image": f" {URL} "},
        {"prompt": "<image>Hi", "images": [URL]},
        {"prompt": [{"role": "user", "content": "<image>Hi"}], "images": [{"image": URL}]},
        {"prompt": user({"type": "image"}, HI), "image": {"bytes": None, "path": URL}},
        {"prompt": user({"type": "image", "index": 0, "text": ""}, HI), "images": [URL, math.nan]},
        {"prompt": user({"type": "image", "image": URL}, HI)},
        {"prompt": user({"type": "image", "url": URL}, HI)},
        {"prompt": user({"type": "image", "base64": BASE64}, HI)},
        {"prompt": user({"type": "image_url", "image_url": {"url": URL, "detail": "low"}}, HI)},
        {"prompt": user({"type": "input_image", "image_url": URL}, HI)},
        {"prompt": user({"type": "image", "source": {"type": "base64", "data": BASE64}}, HI)},
        {"prompt": user({"type": "image", "data": BASE64, "mimeType": "image/png"}, HI)},
    ],
)
def test_every_way_to_write_a_picture_gives_the_same_prompt(read, row):
    assert read({"data.jsonl": [row]})[0].prompt == user(*SHOWN)


def test_verls_parquet_puts_each_picture_at_its_placeholder(read):
    prompt = [{"role": "user", "content": "A <image> B <image>"}]
    images = [{"bytes": PNG, "path": None}, {"bytes": OTHER, "path": "gone.png"}]
    (row,) = read({"data.parquet": parquet({"prompt": prompt, "images": images})})
    assert [part.get("text") or part["image"] for part in row.prompt[0]["content"]] == [
        *("A ", PNG, " B ", OTHER)
    ]
    assert PNG not in row.packed


def test_a_saved_dataset_keeps_its_files_as_they_are(read, tmp_path):
    jpeg = encoded(picture(0), "JPEG")
    features = datasets.Features(prompt=datasets.Value("string"), photo=datasets.Image())
    table = datasets.Dataset.from_list([{"prompt": "Hi", "photo": {"bytes": jpeg}}], features)
    table.save_to_disk(tmp_path / "code/saved")
    (row,) = read({}, "saved", imageColumn="photo")
    assert image_parts(row.prompt)[0]["image"] == jpeg


def test_a_path_starts_beside_the_data_or_at_the_code(read, tmp_path):
    rows = [{"prompt": "Hi", "images": ["a.png", "top/b.png"]}]
    files = dict.fromkeys(("data/train/a.png", "data/a.png", "a.png", "top/b.png"), PNG)
    (row,) = read({"data/train/rows.jsonl": rows} | files, "data")
    found = [part["image"] for part in image_parts(row.prompt)]
    assert found == [str(tmp_path / "code/data/train/a.png"), str(tmp_path / "code/top/b.png")]

    fsspec.filesystem("memory").pipe("/set/rows.jsonl", json.dumps(rows[0]).encode())
    (row,) = read({"data/rows.jsonl": rows}, "memory://set/rows.jsonl")
    assert image_parts(row.prompt)[0]["image"] == str(tmp_path / "code/a.png")
    (tmp_path / "code/a.png").unlink()
    (row,) = read({}, "memory://set/rows.jsonl")
    assert image_parts(row.prompt)[0]["image"] == "memory://set/a.png"


@pytest.mark.parametrize(
    ("row", "fields", "words"),
    [
        ({"prompt": "<image><image>", "images": [URL]}, {}, "2 places .* column images has 1"),
        ({"prompt": user({"type": "image"}, HI)}, {}, "1 place .* no column has any"),
        ({"prompt": "<image>", "images": None}, {}, "1 place .* column images has 0"),
        ({"prompt": "<image>", "image": {"file_name": "a"}}, {}, "a picture is a path"),
        ({"prompt": "Hi", "photo": 7}, {"imageColumn": "photo"}, "a picture is a path"),
        ({"prompt": "Hi", "image": "data:image/png;base64,A"}, {}, "not base64"),
        ({"prompt": "Hi"}, {"imageColumn": "photo"}, "column 'photo'.*dataset.imageColumn"),
        ({"prompt": "<image>", "image": URL}, {"format": "Raw"}, "would not see: .* Chat"),
        ({"prompt": "<image>", "image": URL}, {"blind": "no eyes"}, "line 1: .*not see: no eyes"),
        ({"prompt": user({"type": "image", "url": URL})}, {"blind": "no eyes"}, "no eyes"),
    ],
)
def test_a_picture_that_would_be_lost_is_refused(read, row, fields, words):
    with pytest.raises(JobError, match=words):
        read({"data.jsonl": [row]}, **fields)


def test_a_column_that_the_prompt_does_not_need_is_left_alone(read):
    for row, fields in (
        ({"prompt": "Fix <image>", "image": "python:3.12"}, {"blind": "no eyes"}),
        ({"prompt": "Hi", "image": URL}, {"imageColumn": ""}),
    ):
        rows = read({"data.jsonl": [row]}, **fields)
        assert (rows[0].prompt, rows[0].columns(), rows.summary.notes) == (row["prompt"], row, ())
    rows = read({"data.jsonl": [{"prompt": "Hi", "image": [["a.png", 7]]}]}, blind="no eyes")
    assert rows[0].prompt == "Hi"
    assert "does not see the column image: no eyes" in rows.summary.notes[0]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": "<image>Hi", "figure": "a.png"}, "has <image>, but no picture"),
        ({"prompt": "Hi", "image": "figures/17"}, "not shown the column image"),
        ({"prompt": "Hi", "photo": {"bytes": None, "path": "a"}}, "not shown the column photo"),
    ],
)
def test_a_row_that_may_have_lost_its_picture_is_warned_of(read, row, words):
    (note,) = read({"data.jsonl": [row]}).summary.notes
    assert words in note


def test_a_pil_image_is_encoded_anew_only_if_it_was_changed():
    image = read_image(encoded(picture(), "JPEG"))
    untouched, decoded, painted = image.open(), image.open(), image.open()
    decoded.load()
    painted.putpixel((0, 0), (1, 2, 3))
    assert source_of(untouched) == source_of(decoded) == image.data
    assert read_image(source_of(painted)).open().getpixel((0, 0)) == (1, 2, 3)
    deep = PIL.Image.new("I;16", (4, 4), 0x8000)
    assert read_image(source_of(deep)).open().getpixel((0, 0)) == (128, 128, 128)


@pytest.mark.parametrize("as_list", [list, tuple])
def test_a_tools_picture_is_shown_or_refused_and_its_data_is_left_alone(as_list):
    def content(result):
        return plain_messages([{"role": "tool", "content": result}])[0]["content"]

    shown = {"type": "image", "image": source_of(picture())}
    assert content(as_list(["Hi", picture()])) == [HI, shown]
    assert content({"type": "image", "image": picture()}) == [shown]
    for nested in ({"shot": picture()}, as_list([picture(), {"n": 1}])):
        with pytest.raises(TypeError, match="would be lost"):
            content(nested)
    data = [HI | {"score": 0.9}, {"type": "image", "path": "gone.png"}]
    assert content(data) == data
    assert not image_parts([{"role": "tool", "content": data}])


def test_a_file_becomes_upright_rgb_and_a_plain_one_stays_as_it_is():
    for file in (PNG, encoded(picture(), "JPEG")):
        assert read_image(file).data == file
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    turned = read_image(encoded(picture(), exif=exif)).open()
    assert np.array_equal(turned, picture().rotate(-90, expand=True))
    clear = read_image(encoded(PIL.Image.new("RGBA", (4, 4)))).open()
    assert (clear.mode, clear.getpixel((0, 0))) == ("RGB", (255, 255, 255))
    deep = read_image(encoded(PIL.Image.new("I;16", (4, 4), 0x8000))).open()
    assert deep.getpixel((0, 0)) == (128, 128, 128)
    assert (
        read_image(encoded(picture(), "WEBP", lossless=True)).open().tobytes()
        == picture().tobytes()
    )


async def test_the_prompt_is_what_the_models_own_processor_makes(start, model):
    messages = user(HI, {"type": "image", "image": URL}, {"type": "image", "image": "b.png"})
    task = await start({"data.jsonl": [{"prompt": messages, "answer": "4"}], "b.png": OTHER})
    group = await task.rollout(0, says := Says("4", "5"))

    processor = transformers.AutoProcessor.from_pretrained(model)
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    (request,) = says.requests
    expected = processor(text=text, images=[picture(0), picture(1)])["input_ids"][0]
    assert request.prompt.tolist() == expected
    assert request.unexpanded.tolist() == processor.tokenizer.encode(text)
    assert [placed.image.data for placed in request.images] == [PNG, OTHER]
    for placed in request.images:
        assert request.prompt[placed.start : placed.end].tolist() == [266] * 4
    assert rewards(group) == [1, 0]
    assert all(episode.samples[0].images == request.images for episode in group.episodes)
    assert len(json.dumps(group.prompt)) < 10_000


async def test_a_template_that_drops_pictures_is_refused_unless_the_processor_has_one(
    start, tmp_path
):
    model = tiny_model(tmp_path / "model", "idefics3")
    good = (model / "chat_template.jinja").read_text()
    write(model, {"chat_template.jinja": good.replace("<image>", "")})
    files = {"data.jsonl": [{"prompt": "Hi", "image": URL, "answer": "4"}]}
    with pytest.raises(JobError, match="the chat template leaves out a picture"):
        await start(files, model={"name": str(model)})
    write(model, {"chat_template.json": json.dumps({"chat_template": good})})
    task = await start(files, model={"name": str(model)})
    await task.rollout(0, says := Says("4", "4"))
    assert len(says.requests[0].images) == 1


async def test_a_bad_picture_costs_its_row_and_names_the_cause(start, monkeypatch):
    cases = {
        "gone.png": "gone.png.*No such file",
        "text.png": "none of PNG, JPEG",
        "cut.png": "truncated",
        "large.png": "larger than 32 MiB, which is the limit",
        "bomb.png": "more than 40,000,000 pixels",
        "worse.png": "more than 40,000,000 pixels",
    }
    files = {"good.png": PNG, "text.png": "Hi", "cut.png": PNG[:-100]}
    files |= {"large.png": PNG + bytes(limits.IMAGE_BYTES)}
    files |= {"bomb.png": encoded(PIL.Image.new("1", (7000, 7000)))}
    files |= {"worse.png": encoded(PIL.Image.new("1", (14_000, 14_000)))}
    rows = [{"prompt": "Hi", "image": name, "answer": "4"} for name in ("good.png", *cases)]
    rows.append({"prompt": "<start_of_image>", "image": "good.png", "answer": "4"})
    task = await start(files | {"data.jsonl": rows})
    for row, words in enumerate([*cases.values(), "the model's own token for a picture"], 1):
        with pytest.raises(SkipRow, match=f"line {row + 1}: .*{words}") as raised:
            await task.rollout(row, Says("4", "4"))
        assert raised.value.reason == "ImageFailed"
    monkeypatch.setattr(limits, "PROMPT_IMAGE_BYTES", 10)
    with pytest.raises(SkipRow, match="pictures are larger than"):
        await task.rollout(0, Says("4", "4"))


async def test_a_url_is_fetched_through_an_outage_and_an_endless_one_is_cut_off(start, monkeypatch):
    asked = []

    class Server(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(404 if "gone" in self.path else 503 if len(asked) < 3 else 200)
            self.end_headers()
            self.wfile.write(PNG)
            while "endless" in self.path:
                self.wfile.write(bytes(1 << 20))

        def log_message(self, *_):
            pass

    monkeypatch.setattr(client, "PAUSE_SECONDS", 0.01)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        urls = (
            f"http://127.0.0.1:{server.server_port}/{n}" for n in ("a", "gone?key=xyz", "endless")
        )
        rows = [{"prompt": "<image>", "image": url, "answer": "4"} for url in urls]
        task = await start({"data.jsonl": rows})
        await task.rollout(0, says := Says("4", "4"))
        assert says.requests[0].images[0].image.data == PNG
        with pytest.raises(SkipRow, match="404") as raised:
            await task.rollout(1, says)
        assert "xyz" not in raised.value.message
        with pytest.raises(SkipRow, match="larger than 32 MiB"):
            await task.rollout(2, says)
        server.shutdown()


REWARDS = """
    def trl(prompts, completions, image, images, **_):
        assert (prompts, completions) == (["Hi"] * 2, ["4"] * 2)
        assert [[one.size] for one in image] == [[one.size for one in own] for own in images]
        return [one.getpixel((0, 0))[0] for one in image]

    def verl(solution_str, images):
        return images[0].width
"""


async def test_rewards_get_the_pictures(start):
    files = {"data.jsonl": [{"prompt": "Hi", "image": URL}], "rewards.py": REWARDS}
    functions = [{"name": name, "function": f"rewards:{name}"} for name in ("trl", "verl")]
    task = await start(files, rewards=functions, all_processes=True)
    group = await task.rollout(0, Says("4", "4"))
    assert group.episodes[0].rewards == {"trl": picture().getpixel((0, 0))[0], "verl": 96}
    assert image_parts(group.prompt) == []  # it has thumbnails, and not sources
    assert group.prompt[0]["content"][0]["thumbnail"].startswith("data:image/jpeg;base64,")


ENVIRONMENTS = '''
    from PIL import Image
    from rljob.task.environment import Environment, Step

    class Screen(Environment):
        def start(self, prompt, row):
            assert prompt[0]["content"][0]["image"].size == row["image"].size == (96, 64)

        def step(self, text):
            if text == "broken":
                return Step([{"role": "user", "content": [{"type": "image", "image": b"no"}]}])
            return Step(Image.new("RGB", (8, 8), text), done=text == "black")

    def paint(colour: str):
        """Paint.

        Args:
            colour: Which.
        """
        return ["Done:", Image.new("RGB", (8, 8), colour)]

    TOOLS = [paint]

    def count(completions, images, **_):
        assert isinstance(completions[0][1]["content"][-1]["image"], Image.Image)
        return [len(own) for own in images]
'''


async def play(start, factory, *scripts):
    files = {"data.jsonl": [{"prompt": "Hi", "image": URL}], "game.py": ENVIRONMENTS}
    reward = {"name": "count", "function": "game:count"}
    task = await start(files, environment={"factory": factory}, rewards=[reward])
    return await task.rollout(0, says := Says(*scripts)), says.requests


def colours(images):
    return [placed.image.open().getpixel((0, 0)) for placed in images[1:]]


async def test_an_environments_pictures_join_one_sample(start):
    group, requests = await play(start, "game:Screen", ["red", "blue", "black"], ["broken"])
    (sample,), broken = group.episodes[0].samples, group.episodes[1]
    assert colours(sample.images) == [(255, 0, 0), (0, 0, 255)]
    assert bytes(sample.tokens[sample.trained & (sample.tokens != END)].tolist()) == b"redblueblack"
    assert np.flatnonzero(sample.tokens == 266).tolist() == [
        at for placed in sample.images for at in range(placed.start, placed.end)
    ]
    assert requests[-1].images == sample.images
    assert requests[-1].unexpanded.tolist().count(264) == 3
    assert "environment: a picture cannot be used" in broken.error
    json.dumps(group.episodes[0].completion)


async def test_a_tool_may_answer_with_a_picture(start):
    call = '<tool_call>{"name": "paint", "arguments": {"colour": "red"}}</tool_call>'
    group, _ = await play(start, "game:TOOLS", *[[call, "Done"]] * 2)
    assert rewards(group) == [2, 2]
    assert colours(group.episodes[0].samples[0].images) == [(255, 0, 0)]


async def test_a_turn_after_another_picture_does_not_extend_the_sample(start):
    task = await start({"data.jsonl": [{"prompt": "Hi", "answer": "4"}]})
    first, second = [
        await task.text.render(user({"type": "image", "image": f})) for f in (PNG, OTHER)
    ]
    assert np.array_equal(first.tokens, second.tokens)
    assert first != second
    said = ModelInput(np.int32([65, END]))
    for follower, samples in ((first, 1), (second, 2)):
        trajectory = Trajectory()
        for prompt in (first, follower + said):
            trajectory.add(
                Says().turn(task.training[0].sampling.request(prompt, 99, 1), "A"), prompt
            )
        assert len(trajectory.samples()) == samples


async def test_graders_get_the_pictures_and_judges_if_they_ask(start):
    bodies = []

    async def handle(request):
        bodies.append(await request.json())
        choice = {"message": {"content": "1"}, "finish_reason": "stop"}
        return web.json_response({"score": 1, "choices": [choice]})

    app = web.Application()
    app.router.add_post("/{path:.*}", handle)
    part = {"type": "image_url", "image_url": {"url": URL}}
    async with Server(app, host="127.0.0.1") as server:
        url = str(server.make_url(""))

        async def body(**reward):
            files = {"data.jsonl": [{"prompt": user({"type": "image"}, HI), "image": URL}]}
            task = await start(files, rewards=[{"name": "r", **reward}])
            assert rewards(await task.rollout(0, Says("4", "4"))) == [1, 1]
            return bodies[-1]

        async def question(prompt):
            judge = {"baseURL": url, "model": "m", "prompt": prompt}
            return (await body(judge=judge))["messages"][0]["content"]

        sent = await body(url=url)
        assert (sent["prompt"], sent["row"]["image"], sent["images"]) == (
            user(part, HI),
            URL,
            [URL],
        )
        assert await question("{prompt} {completion}") == "Hi 4"
        assert await question("{images}{completion}") == [part, {"type": "text", "text": "4"}]


def test_a_row_is_skipped_if_vllm_makes_other_tokens_of_its_pictures():
    answer = {"choices": [], "prompt_token_ids": [1, 2, 2]}
    assert completions.parse(json.dumps(answer).encode(), np.int32([1, 2, 2])) == []
    for other in (answer | {"prompt_token_ids": [1, 2]}, {"choices": []}):
        with pytest.raises(SkipRow, match="other tokens for vLLM"):
            completions.parse(json.dumps(other).encode(), np.int32([1, 2, 2]))


async def test_no_picture_follows_a_mark_that_the_policy_sampled(start):
    """vLLM would put it there. Only that episode is lost."""
    group, _ = await play(start, "game:Screen", ["red", "black"], [[264, *b"red", END], "black"])
    assert rewards(group) == [3, None]
    assert "own token for a picture (<start_of_image>)" in group.episodes[1].error
