"""What a write does to a text, and when it is refused."""

import pytest

from langchain_session_memory import Block, RefusedError
from langchain_session_memory.blocks.revisions import Change, checked


def words(text):
    return len(text.split())


@pytest.mark.parametrize(
    ("before", "change", "after"),
    [
        ("tea", Change("jam"), "jam"),
        ("", Change("jam", "append"), "jam"),
        ("tea", Change("jam", "append"), "tea\njam"),
        ("tea\n", Change("jam", "append"), "tea\njam"),
        ("tea", Change("\njam", "append"), "tea\njam"),
        ("tea", Change("", "append"), "tea"),
        ("tea and jam", Change("milk", "edit", "tea"), "milk and jam"),
        ("a.c abc", Change("", "edit", "a.c "), "abc"),
    ],
)
def test_each_action_gives_its_text(before, change, after):
    assert change.applied_to(before) == after


@pytest.mark.parametrize(("text", "count"), [("jam", 0), ("aa aa aa", 3), ("aaa", 2)])
def test_an_edit_that_does_not_match_once_is_refused_with_the_count_and_the_text(text, count):
    with pytest.raises(RefusedError, match=f"(?s)matches {count} times.*{text}$"):
        Change("x", "edit", "aa").applied_to(text)


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ({"content": "x", "action": "prepend"}, "not 'prepend'"),
        ({"content": 1}, "must be text"),
        ({"content": "x", "key": 1}, "must be text"),
        ({"content": "x", "action": "edit"}, "needs `old`"),
        ({"content": "x", "old": "y"}, "goes with action='edit'"),
    ],
)
def test_arguments_that_make_no_sense_are_refused(arguments, why):
    with pytest.raises(RefusedError, match=why):
        Change(**arguments)


@pytest.mark.parametrize("change", [Change("a b c d e"), Change("c d e", "append")])
def test_a_write_past_the_budget_is_refused_with_the_excess_and_the_text(change):
    with pytest.raises(RefusedError, match=r"(?s)2 over its limit of 3.*a b$"):
        checked(Block("notes", max_tokens=3), change, "a b", words)


def test_a_text_over_a_lowered_budget_may_shrink_but_not_grow():
    block, text = Block("notes", max_tokens=2), "a b c d"
    for allowed in ("a b c", "a b c e"):
        assert checked(block, Change(allowed), text, words) == allowed
    for grown in ("a b c d e", "a b c longer"):
        with pytest.raises(RefusedError):
            checked(block, Change(grown), text, words)
