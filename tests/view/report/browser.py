"""The system's Chromium, kept off the network."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from playwright.async_api import async_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
OFFLINE = (
    "--disable-background-networking",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND",
)


def without_network(folder):
    """A command for Chromium, in a network namespace of its own where one may be made."""
    isolate = "unshare --map-current-user --net"
    allowed = subprocess.run(f"{isolate} true", shell=True, capture_output=True).returncode == 0
    command = folder / "chromium"
    command.write_text(f'#!/bin/sh\nexec {isolate if allowed else ""} "{CHROMIUM}" "$@"\n')
    command.chmod(0o755)
    return command


@contextlib.asynccontextmanager
async def chromium():
    with tempfile.TemporaryDirectory() as folder:
        async with async_playwright() as playwright:
            browser = await playwright.chromium.launch(
                executable_path=without_network(Path(folder)),
                args=OFFLINE,
                chromium_sandbox=os.geteuid() != 0,  # it refuses to start as root otherwise
            )
            yield browser
            await browser.close()


async def drawn(page):
    """Wait until no chart is left to draw."""
    await page.locator("#curves[aria-busy=true]").wait_for(state="detached")
