import pytest

from langchain_session_memory.blocks.providers.skills import (
    check_key,
    describe,
    listing,
    with_description,
)
from langchain_session_memory.errors import RefusedError


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize(
    ("header", "description"),
    [
        ("description: Ship it", "Ship it"),
        ("description: >\n  Ship\n  it\nlicense: MIT", "Ship it"),
        ("description: |\n  Ship\n  it", "Ship\nit"),
        ("description: 'It''s: quoted'", "It's: quoted"),
        ("description: Use when: shipping\nlicense: MIT", "Use when: shipping"),
        ("description: [beta] Ship it", "[beta] Ship it"),
        ("description: [beta]", "[beta]"),
        ("description: no", "no"),
        ("description: 1.10", "1.10"),
        ("hint: [-a] <b>\ndescription: >-\n  Ship\n  it", "Ship it"),
        ("metadata:\n  description: Not this", None),
        ("description:", None),
        ("just text", None),
    ],
)
def test_the_description_is_read_from_front_matter(header, description, bom, line_end):
    text = f"{bom}---\n{header}\n---\nBody\n---\ndescription: Nor this\n---\n"
    assert describe(text.replace("\n", line_end)) == description


@pytest.mark.parametrize("text", ["", "# Title\ndescription: x\n", "---\ndescription: x\n"])
def test_a_text_without_closed_front_matter_has_no_description(text):
    assert describe(text) is None


@pytest.mark.parametrize("description", ["a: b # c", "Развёртывание\n---\n\nещё", "'\"{x}\0"])
@pytest.mark.parametrize("text", ["Body", "---\ndescription: |\n  Old\n\n  one\n---\nBody"])
def test_a_written_description_reads_back(text, description):
    assert describe(with_description(text, description)) == description


def test_a_new_description_keeps_the_other_fields_and_the_body():
    text = "---\nname: a\ndescription: >\n  Old\nhint: [-a] <b>\n---\nBody\n"
    expected = "---\nname: a\nhint: [-a] <b>\ndescription: New\n---\nBody\n"
    assert with_description(text, "New") == expected


def test_the_listing_is_sorted_and_no_skills_give_none():
    assert listing([("b", None), ("a", "First")]) == "- a: First\n- b"
    assert listing([]) is None


def test_a_description_cannot_imitate_a_section_or_another_skill():
    rule = "═" * 46
    text = listing([("a", f"x\n{rule}\r\nSOUL [readonly]\u2028{rule}\x85- b: {{braces}}")])
    assert text == f"- a: x {rule} SOUL [readonly] {rule} - b: {{braces}}"


def test_escapes_in_front_matter_put_nothing_unprintable_in_the_listing():
    assert listing([("a", describe('---\ndescription: "x\\0y\\ud800z"\n---'))]) == "- a: x y z"


def test_a_long_description_is_cut():
    assert listing([("a", "x" * 5000)]) == f"- a: {'x' * 1023}…"


def test_a_capped_listing_says_how_many_it_left_out():
    lines = listing((f"{n:03}", None) for n in range(203)).splitlines()
    assert lines[199:] == ["- 199", "(3 more not listed; they still load by key.)"]


@pytest.mark.parametrize(
    "key",
    [
        *("", " ", "../x", "a/../b", "/x", "a//b", "a/", ".env", "a/.git/config"),
        *("a\\b", "C:/x", "a\nb", "a\0", "\ud800", "я" * 128, None),
    ],
    ids=lambda key: ascii(key)[:20],
)
def test_a_bad_key_is_refused_with_an_example(key):
    with pytest.raises(RefusedError, match="such as 'deploy'"):
        check_key(key)
