import pytest
import pytest_asyncio
from playwright.async_api import expect

from tests.view.report.browser import CHROMIUM, chromium, drawn
from tests.view.report.folders import write_report

expect.set_options(timeout=30_000)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    if not CHROMIUM:
        pytest.skip("THE REPORT IS NOT TESTED: it needs chromium or google-chrome on PATH")
    async with chromium() as browser:
        yield browser


@pytest_asyncio.fixture(loop_scope="module")
async def show(browser, tmp_path):
    """Opens the report of some folders from a file. It may fetch nothing else, and log no error."""
    fetched, errors, pages, file = set(), [], [], tmp_path / "report.html"

    async def show(*folders, **options):
        write_report(folders, file)
        pages.append(page := await browser.new_page(offline=True, **options))
        page.on("request", lambda request: fetched.add(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error.stack))
        await page.goto(file.as_uri())
        await drawn(page)
        return page

    yield show
    for page in pages:
        await page.close()
    assert (fetched, errors) == ({file.as_uri()}, [])
