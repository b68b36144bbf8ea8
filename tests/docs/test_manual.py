"""The manual's links lead somewhere, and its generated page is current."""

import re
from pathlib import Path
from urllib.parse import urlsplit

import flags_page
import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
FOLDERS = ("bench", "docs", "examples", "tests")
PAGES = [ROOT / "README.md", *(page for one in FOLDERS for page in (ROOT / one).rglob("*.md"))]


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def links(page):
    """Each link within the repository, as a path and an anchor."""
    children = [child for token in parse(page) for child in token.children or ()]
    urls = [urlsplit(one.attrs.get("href") or one.attrs.get("src") or "http:") for one in children]
    local = [url for url in urls if not url.scheme]
    return [
        ((page.parent / url.path).resolve() if url.path else page, url.fragment) for url in local
    ]


def anchors(page):
    """As GitHub derives them from headings."""
    tokens = parse(page)
    titles = [tokens[i + 1].content for i, one in enumerate(tokens) if one.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), target


def test_the_readme_links_every_page():
    linked = {target for target, _ in links(ROOT / "README.md")}
    assert set((ROOT / "docs").rglob("*.md")) - linked == set()


def test_the_flag_reference_is_current():
    assert (ROOT / "docs/reference/flags.md").read_text() == flags_page.page(), "run ./run flags"
