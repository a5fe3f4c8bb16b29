"""Open a report in Chromium."""

import base64
import os
import shutil
from contextlib import contextmanager
from xml.etree import ElementTree

import pytest
from playwright.sync_api import sync_playwright


@contextmanager
def open_page(path, width=1280):
    """The page, offline. It must load no other file, and raise no error or dialog."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        if "CI" not in os.environ:
            pytest.skip("chromium is not on the PATH")
        pytest.fail("CI must have chromium on the PATH")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium) as browser,
    ):
        page = browser.new_page(offline=True, viewport={"width": width, "height": 800})
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda message: errors.append(message))
        page.goto(path.as_uri())
        yield page
        assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
        assert not errors
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def get_figure_titles(page):
    return page.locator("figure h3").all_inner_texts()


def get_figure_texts(page):
    sources = page.evaluate("[...document.images].map(image => image.src)")
    documents = (ElementTree.fromstring(base64.b64decode(s.partition(",")[2])) for s in sources)
    return {text.strip() for drawing in documents for text in drawing.itertext()}
