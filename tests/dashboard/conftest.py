import shutil
from contextlib import asynccontextmanager

import pytest
from playwright.async_api import async_playwright, expect

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
expect.set_options(timeout=90_000)


@asynccontextmanager
async def browser_page(executable=CHROMIUM, **options):
    """Fails the test if the page throws, breaks its CSP, opens a dialog or asks another host for anything."""
    if not CHROMIUM:
        pytest.skip("chromium is not on the PATH: apt-get install chromium")
    async with async_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--no-proxy-server", "--disable-background-networking"]
        browser = await playwright.chromium.launch(executable_path=executable, args=flags)
        page = await browser.new_page(**options)
        faults, hosts = [], set()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        page.on("console", lambda line: "Failed to load" in line.text or faults.append(line.text))
        page.on("request", lambda request: hosts.add(request.url.split("/")[2]))
        yield page
        await browser.close()
    assert not faults
    assert len(hosts) == 1


@pytest.fixture
async def page():
    async with browser_page(permissions=["clipboard-read", "clipboard-write"]) as page:
        yield page
