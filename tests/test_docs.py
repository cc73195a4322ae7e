"""The API reference is current, and the docs' links lead somewhere."""

import pathlib
import re

import markdown_it
import pytest

from docs import make_api

ROOT = pathlib.Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


@pytest.fixture(scope="module")
def members():
    return make_api.public_members()


def test_every_public_name_has_a_docstring(members):
    bare = [x.path for each in members.values() for x in each if not x.docstring]

    assert bare == []


def test_the_reference_is_current(members):
    is_current = make_api.PAGE.read_text(encoding="utf-8") == make_api.render(members)

    assert is_current, "docs/api.md is stale. Run `make docs`."


def tokens(page):
    parser = markdown_it.MarkdownIt().enable("table")
    return parser.parse(page.read_text(encoding="utf-8"))


def anchors(page):
    """The headings as GitHub names them: in lower case, with hyphens for spaces."""
    found = tokens(page)
    titles = (found[i + 1] for i, x in enumerate(found) if x.type == "heading_open")
    return {re.sub(r"[^\w -]", "", x.content.lower()).replace(" ", "-") for x in titles}


def broken_links(page):
    for token in (child for x in tokens(page) for child in x.children or ()):
        link = token.attrGet("href") or token.attrGet("src")
        if link and "://" not in link:
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    assert list(broken_links(page)) == []


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "a.md"
    page.write_text(
        "# `f()`: a title\n\n[1](#f-a-title) [2](a.md#code) ![3](b.png)\n\n"
        "```sh\n# code [4](c.md)\n```\n"
    )

    assert list(broken_links(page)) == ["a.md#code", "b.png"]
