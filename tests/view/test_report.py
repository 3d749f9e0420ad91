"""The report, in a real browser."""

import shutil
import subprocess

import pytest
import pytest_asyncio
import yaml
from playwright.async_api import async_playwright

from rljob.core.text import plain
from rljob.task.data.parts import for_people
from rljob.task.images.worker import read_image
from rljob.telemetry import excerpts
from rljob.view import report
from tests.view.runs import HOSTILE, hostile, made, sample, steps, train
from tests.vision import encoded, picture

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")


def without_network(folder):
    """A command for Chromium, in a network namespace of its own where one may be made."""
    isolate = "unshare --map-root-user --net"
    allowed = subprocess.run(f"{isolate} true", shell=True, capture_output=True).returncode == 0
    command = folder / "chromium"
    command.write_text(f'#!/bin/sh\nexec {isolate if allowed else ""} "{CHROMIUM}" "$@"\n')
    command.chmod(0o755)
    return command


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser(tmp_path_factory):
    if not CHROMIUM:
        pytest.skip("needs chromium or google-chrome on PATH")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=without_network(tmp_path_factory.mktemp("browser")),
            args=["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-quic"],
        )
        yield browser
        await browser.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a run's report from a file. The page may fetch nothing else, and log no error."""
    fetched, errors, file = set(), [], tmp_path / "report.html"

    async def show(run, **options):
        file.write_text(report.page(run))
        page = await browser.new_page(offline=True, **options)
        page.on("request", lambda request: fetched.add(request.url))
        page.on("console", lambda message: errors.append(message.text))
        await page.goto(file.as_uri())
        return page

    yield show
    assert (fetched, errors) == ({file.as_uri()}, [])


async def test_shows_curves_evaluation_samples_and_the_spec(show):
    run = await train()
    page = await show(run, viewport={"width": 375, "height": 700})
    assert await page.locator("h1").inner_text() == "job Succeeded"

    dots = await page.get_by_role("img", name="Reward by step").locator(".c0 circle").all()
    heights = [-(await dot.bounding_box())["y"] for dot in dots]
    by_height = sorted(zip(heights, [line["reward"] for line in run.steps], strict=True))
    rewards = [reward for _, reward in by_height]
    assert rewards == pytest.approx(sorted(rewards), abs=0.001)

    rows = await page.locator("#evaluation tr").all_inner_texts()
    assert [row.split()[:2] for row in rows[1:]] == [["held-out", step] for step in "024"]
    best = max(run.samples, key=lambda sample: sample.reward)
    assert best.prompt in await page.locator("article").first.inner_text()
    assert yaml.safe_load(await page.locator("#spec pre").inner_text()) == run.spec
    assert await page.evaluate("document.documentElement.scrollWidth") <= 375


async def test_untrusted_text_stays_text_even_without_the_content_policy(show):
    page = await show(hostile(), bypass_csp=True)
    assert await page.evaluate("window.ran") is None
    assert await page.locator("body :is(script, img, style)").count() == 0
    for place in ("h1", "[role=status]", "figcaption", "td", "article b", "article dd"):
        assert plain(HOSTILE) in await page.locator(place).first.text_content(), place
    spec = yaml.safe_load(await page.locator("#spec pre").text_content())
    assert spec == {"dataset": {"systemPrompt": HOSTILE}}


async def test_a_run_of_no_steps_and_one_of_very_many(show):
    assert "No step has been made yet" in await (await show(made())).inner_text("#curves")
    page = await show(made(steps([0.5] * 100_000)))
    assert await page.get_by_role("img", name="Reward by step").locator("circle").count() == 400


async def test_pictures_are_shown_and_nothing_else_becomes_one(show):
    image = read_image(encoded(picture(size=(640, 320))))
    parts = [{"type": "image", "image": image}] * 6 + [{"type": "text", "text": "x" * 20_000}]
    prompt = excerpts.shortened(for_people([{"role": "user", "content": parts}]))
    urls = ("http://127.0.0.1:9/a.jpg", "data:image/svg+xml;base64,AAAA", HOSTILE)
    reply = [{"role": "user", "content": [{"type": "image", "thumbnail": url} for url in urls]}]
    page = await show(made(samples=[sample(prompt=prompt, completion=reply)]))
    images = page.locator("article").first.locator("img")
    assert await images.evaluate_all("all => all.map(one => one.naturalWidth)") == [160] * 4
    assert (await page.locator("article dd").first.inner_text()).count("[picture]") == 6
