"""The report and its controls, in a real browser."""

import json
import re

import pytest
import yaml
from playwright.async_api import expect

from rljob.core.text import UNSAFE, plain
from rljob.task.data.parts import for_people
from rljob.task.images.worker import read_image
from tests.view.report.browser import drawn
from tests.view.report.folders import WARNING, group, learning, write
from tests.view.runs import HOSTILE, hostile_files, own_rig, sample, steps
from tests.vision import encoded, picture

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]


def chart(page, title):
    return page.locator("figure", has=page.get_by_role("heading", name=title, exact=True))


async def corners(path):
    """A path's points, with up as positive."""
    pairs = re.findall(r"([\d.]+),([\d.]+)", await path.get_attribute("d"))
    return [(float(x), -float(y)) for x, y in pairs]


async def place(figure, share, height=0.5):
    """Where on the screen a share of the steps is."""
    await figure.scroll_into_view_if_needed()
    line = await figure.locator(".tick line").first.bounding_box()
    frame = await figure.locator("svg").bounding_box()
    return line["x"] + share * line["width"], frame["y"] + (1 - height) * frame["height"]


async def hovered(page, figure, share, height=0.5):
    await page.mouse.move(*await place(figure, share, height))
    return " ".join((await page.get_by_role("tooltip").inner_text()).split())


async def colours(figure):
    return await figure.locator(".curve").evaluate_all("a => a.map(c => getComputedStyle(c).color)")


async def completions(page):
    return await page.locator("article dt:text-is('completion') + dd").all_inner_texts()


async def test_shows_what_a_coordinator_wrote_on_a_narrow_screen(show):
    async with own_rig() as rig:
        held_out = {"everySteps": 2, "datasets": [{"name": "held-out", "source": "x.jsonl"}]}
        rig.set(training={"steps": 4}, evaluation=held_out)
        await rig.replica()
        await rig.trainer().succeeds()
        page = await show(rig.output, viewport={"width": 375, "height": 700})
        spec = json.loads((rig.output / "spec.json").read_text())
    assert (await page.locator("h1").inner_text()).endswith(" Succeeded")
    rows = await page.locator("#evaluation tr").all_inner_texts()
    assert [row.split()[:2] for row in rows[1:]] == [["held-out", step] for step in "420"]
    for title in ("Reward", "Entropy", "Standard deviation", "Range of lengths", "Tokens a second"):
        await expect(chart(page, title).locator(".curve").first).to_be_attached()
    await page.get_by_label("Dataset").select_option("training")
    await expect(page.locator("article").first).to_contain_text(re.compile("step 4.*advantage"))
    assert yaml.safe_load(await page.locator("#spec pre").inner_text()) == spec
    await hovered(page, chart(page, "Reward"), 0.5)
    assert await page.evaluate("document.documentElement.scrollWidth") <= 375


async def test_values_smoothing_zoom_and_warnings(show, tmp_path):
    page = await show(learning(tmp_path / "run", warnings=[WARNING]))
    reward, line = chart(page, "Reward"), chart(page, "Reward").locator(".line").first
    await expect(page.locator("#warnings")).to_contain_text(f"step 10: {WARNING['message']}")
    assert await hovered(page, reward, 0.5) == (
        "step 10 training 0.6 test 0.4 ± 0.05 EntropyCollapsed at step 10"
    )
    assert await hovered(page, reward, 0.15) == "step 3 training 0.15 test 0 ± 0.05 at step 0"
    await reward.locator("svg").press("ArrowRight")
    await expect(page.get_by_role("tooltip")).to_contain_text("step 4")
    raw = await corners(line)
    assert float(await reward.locator(".mark line").get_attribute("x1")) == pytest.approx(
        raw[9][0], abs=0.1
    )
    heights = [y for _, y in raw]
    assert heights[-1] > heights[0] and heights != sorted(heights)

    await page.get_by_label("Smoothing").fill("1")
    await drawn(page)
    assert "training 0.6 smoothed 0.533" in await hovered(page, reward, 0.5)
    assert (heights := [y for _, y in await corners(line)]) == sorted(heights)
    assert (await corners(reward.locator(".raw")))[:20] == raw

    await page.mouse.move(*await place(reward, 0.6))
    await page.mouse.down()
    await page.mouse.move(*await place(reward, 1))
    await page.mouse.up()
    await drawn(page)
    assert (await hovered(page, chart(page, "Entropy"), 0)).startswith("step 12 trainer 0.08333")
    await expect(reward.locator(".mark")).to_have_count(0)
    await page.get_by_role("button", name="Samples of these steps").click()
    assert {text.split("-")[0] for text in await completions(page)} == {"20"}
    await page.get_by_role("button", name="All steps").click()
    await expect(reward.locator(".mark")).to_have_count(1)

    await reward.get_by_role("button", name="test").click()
    await expect(reward.locator(".curve")).to_have_count(1)
    await chart(page, "Entropy").get_by_role("button", name="log").click()
    await expect(chart(page, "Entropy").locator(".tick")).to_have_text(["0.01", "0.1", "1"])
    await page.locator("#warnings").get_by_role("button").click()
    assert {text.split("-")[0] for text in await completions(page)} == {"10"}


async def test_samples_are_filtered_and_ordered(show, tmp_path):
    page = await show(learning(tmp_path / "run"))
    assert len(await completions(page)) == 18
    await page.get_by_label("Dataset").select_option("held-out test")
    await page.get_by_label("Least reward").fill("1")
    assert await completions(page) == ["20-7-0", "10-7-0"]
    await page.get_by_label("Dataset").select_option("training code")
    await page.get_by_label("Which reward").select_option("format")
    await page.get_by_label("Last step", exact=True).fill("10")
    assert await completions(page) == ["10-10-1", "1-1-1"]
    await page.get_by_label("First step", exact=True).fill("2")
    assert await completions(page) == ["10-10-1"]
    text = " ".join((await page.locator("article").inner_text()).split())
    assert "reward 0 advantage -0.25 11 tokens correct 0 format 1" in text and "Answer 10" in text

    await page.get_by_role("button", name="Whole group").click()
    assert await completions(page) == ["10-10-0", "10-10-1"]
    await page.get_by_role("button", name="Back to all samples").click()
    assert await completions(page) == ["10-10-1"]

    await page.get_by_role("button", name="Clear").click()
    await expect(page.locator("article")).to_have_count(18)
    await page.get_by_label("Text").fill("question 20")
    await page.get_by_label("Order").select_option("best")
    assert await page.locator(".total b").all_inner_texts() == ["1", "0.5", "0", "0"]
    await page.get_by_label("Text").fill(".*")
    await expect(page.locator("#matches")).to_have_text("0 of the 18 samples on this page")


async def test_runs_are_overlaid_switched_and_followed(show, tmp_path):
    slow, fast = learning(tmp_path / "slow", 0.0005), learning(tmp_path / "fast", 0.001, [WARNING])
    other = learning(tmp_path / "other", 0.001, source="other.jsonl")
    page = await show(slow, fast, other, color_scheme="dark")
    rows = [" ".join(row.split()) for row in await page.locator("#summary tr").all_inner_texts()]
    assert rows[1].startswith("slow 0.0005 test.jsonl 20/20 Succeeded 0.4 ± 0.05")
    differences = (await page.locator("#differences").inner_text()).split()
    assert differences[4:8] == ["training.learningRate", "0.0005", "0.001", "0.001"]
    reward = chart(page, "Reward: training")
    assert await hovered(page, reward, 0.25) == "step 5 slow 0.125 fast 0.25 other 0.25"
    each = await colours(reward)
    assert len(set(each)) == 3 and await colours(chart(page, "Reward: test")) == each

    await expect(page.locator("article")).to_have_count(20)
    await page.get_by_role("button", name="Show more").click()
    await expect(page.locator("article")).to_have_count(40)
    await page.get_by_role("button", name="Whole group").last.click()
    await page.get_by_role("button", name="Back to all samples").click()
    await expect(page.locator("article").nth(39)).to_be_in_viewport()
    await page.get_by_label("Run", exact=True).select_option("fast")
    await page.get_by_label("Text").fill("20-7-0")
    await page.get_by_role("button", name="Follow prompt").click()
    assert await completions(page) == ["0-7-0", "0-7-0", "10-7-0", "10-7-0", "20-7-0", "20-7-0"]
    followed = chart(page, "Mean reward of this prompt")
    assert await hovered(page, followed, 0.5) == "step 10 slow 1 fast 1"  # `other` has other rows

    await page.locator("#summary").get_by_label("fast").uncheck()
    await drawn(page)
    await expect(page.locator("#curves form").get_by_label("fast")).not_to_be_checked()
    assert await colours(reward) == [each[0], each[2]]
    await expect(reward.locator(".mark")).to_have_count(0)
    await expect(page.locator("#warnings p")).to_be_hidden()
    assert "fast" not in await page.locator("#evaluation").inner_text()
    assert await completions(page) == ["0-7-0", "10-7-0", "20-7-0"]


async def test_no_two_curves_share_a_colour_in_the_light_or_the_dark(show, tmp_path):
    def parts(count):
        return {"rewards": {f"reward {n}": n for n in range(count)}}

    line = steps([0.5])[0] | parts(60) | {"datasets": {"few": parts(8)}}
    page = await show(write(tmp_path / "run", {"metrics.jsonl": [line]}))
    found = []
    for scheme in ("light", "dark"):
        await page.emulate_media(color_scheme=scheme)
        found += [await colours(chart(page, one)) for one in ("Each reward", "Each reward on few")]
    assert [len(set(one)) for one in found] == [60, 8, 60, 8] and found[:2] != found[2:]


async def test_a_spike_of_one_step_among_very_many_is_drawn_and_named(show, tmp_path):
    rewards = [900 if step == 61_237 else 1 for step in range(1, 100_001)]
    page = await show(write(tmp_path / "run", {"metrics.jsonl": steps(rewards)}))
    reward = chart(page, "Reward")
    assert await reward.locator(".tick").last.text_content() == "1,000"
    points = await corners(reward.locator(".raw"))
    heights = sorted(y for _, y in points)
    assert len(points) < 1000 and heights[-1] - heights[-2] > 100
    assert re.fullmatch(
        r"steps 61,201 to 61,250 training 18.98 smoothed \S+ 1 to 900, peak at step 61,237",
        await hovered(page, reward, 0.61, height=0.9),
    )
    await expect(page.locator("#curves")).to_contain_text("the mean of up to 50 steps")
    assert (tmp_path / "report.html").stat().st_size < 500_000


async def test_a_run_of_no_steps_says_so(show, tmp_path):
    page = await show(write(tmp_path / "run", {}))
    assert "No step has been made yet" in await page.inner_text("#curves")


@pytest.mark.parametrize("count", [1, 2])
async def test_untrusted_text_stays_text_even_without_the_content_policy(show, tmp_path, count):
    name, files = HOSTILE.replace("/", "") + "\udcff", hostile_files()
    spec = {"dataset": {"systemPrompt": f"{HOSTILE}\ud800<!--<script>"}}
    folders = [write(tmp_path / name, files | {"spec.json": [spec]}), write(tmp_path / "b", files)]
    page = await show(*folders[:count], bypass_csp=True)
    await hovered(page, page.locator("figure").first, 1)
    assert await page.evaluate("window.ran") is None
    assert await page.locator("body :is(script, img, style)").count() == 2  # its data and its own
    assert not UNSAFE.search((tmp_path / "report.html").read_text())
    assert not UNSAFE.search(await page.locator("body").text_content())
    assert plain(name) in await page.locator("#summary" if count > 1 else "h1").text_content()
    places = ("[role=status]", "#warnings", "figure", "#evaluation td", "option", "article dt")
    for part in (*places, ".place", ".figures", ".speaker", ".call", ".error", "article dd"):
        assert plain(HOSTILE) in "".join(await page.locator(part).all_text_contents()), part
    assert yaml.safe_load(await page.locator("#spec pre").first.text_content()) == spec


async def test_the_content_policy_allows_no_other_script_and_no_request(browser, show, tmp_path):
    await show(learning(tmp_path / "run"))
    file, page = tmp_path / "changed.html", await browser.new_page(offline=True)
    added = "<script>window.ran = 1</script><img src='other.png'></body>"
    file.write_text((tmp_path / "report.html").read_text().replace("</body>", added))
    (tmp_path / "other.png").write_bytes(encoded(picture()))
    await page.goto(file.as_uri())
    assert await page.evaluate("[window.ran, document.images[0].naturalWidth]") == [None, 0]
    await page.close()


async def test_an_episode_is_shown_whole_and_only_a_thumbnail_becomes_a_picture(show, tmp_path):
    image = read_image(encoded(picture(size=(640, 320))))
    parts = [{"type": "image", "image": image}] * 2 + [{"type": "text", "text": "x" * 20_000}]
    urls = ("http://127.0.0.1:9/a.jpg", "data:image/svg+xml;base64,AAAA", HOSTILE)
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    exchange = [
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "name": "add", "content": "2", "tool_call_id": "1"},
        {"role": "user", "content": [{"type": "image", "thumbnail": url} for url in urls]},
        {"role": "assistant", "content": "Two", "branch": 1},
    ]
    prompt = for_people([{"role": "user", "content": parts}])
    episode = sample(
        prompt=prompt, completion=exchange, extra={"judge": ["terse"]}, lastWords="bye"
    )
    files = {"samples.jsonl": [episode], "rollouts/step-000000.jsonl": group(0, 0, [1])}
    page = await show(write(tmp_path / "run", files))
    card = page.locator("article").first
    assert await card.locator("img").evaluate_all("a => a.map(i => i.naturalWidth)") == [160] * 2
    assert " ".join((await card.locator("dl").inner_text()).split()) == (
        f"prompt user {'x' * 20_000} completion "
        'assistant Hm. add({"a": 1}) tool (add) 2 user [picture] [picture] [picture] '
        'assistant, branch 1 Two last words bye judge ["terse"]'
    )
    await card.get_by_role("button", name="Whole group").click()
    await expect(page.locator("#focus")).to_contain_text("kept only these samples")
