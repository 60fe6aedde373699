"""The docs' links lead somewhere, and their reference pages leave nothing out."""

import inspect
import re
from pathlib import Path

import pytest

import langchain_session_memory as package
from langchain_session_memory.storage import schema

ROOT = Path(__file__).parents[1]
DOCS = sorted(ROOT.glob("docs/*.md"))
FENCED = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def links(page):
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub("`[^`\n]*`", "", prose(page))):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def quoted_words(text):
    return set(re.findall(r"\w+", " ".join(re.findall("`([^`]+)`", text))))


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *DOCS], ids=lambda page: page.name)
def test_relative_links_lead_to_a_file_and_a_heading(page):
    broken = [
        f"{path.name}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_the_readme_links_every_page_and_every_recipe():
    linked = {path for path, _ in links(ROOT / "README.md")}
    assert {*DOCS, *ROOT.glob("cookbook/*.py")} - linked == set()


def test_the_api_page_has_every_public_name_method_and_setting():
    names = {*package.__all__, *inspect.signature(package.SessionMemory).parameters}
    for members in map(vars, (package.SessionMemory, package.Session)):
        twins = {f"a{name}" for name in members}
        names |= {name for name in members if name[0] != "_" and name not in twins}
    assert names - quoted_words(prose(ROOT / "docs/api.md")) == set()


@pytest.mark.parametrize("table", schema.metadata.tables.values(), ids=lambda table: table.name)
def test_the_schema_page_has_exactly_the_columns_of_each_table(table):
    section = prose(ROOT / "docs/schema.md").split(f"## {table.name}\n")[1].split("\n#")[0]
    first_cells = re.findall(r"^\|([^|]*)", section, re.MULTILINE)
    assert quoted_words(" ".join(first_cells)) == {column.name for column in table.c}
