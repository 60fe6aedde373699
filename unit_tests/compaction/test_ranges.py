"""Which messages a compaction summarises. Each message costs ten tokens here."""

from types import SimpleNamespace

import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage

from langchain_session_memory import Compaction
from langchain_session_memory.compaction.compactor import Range, choose, saves_enough
from langchain_session_memory.messages import SUMMARY, SummaryMark
from langchain_session_memory.view.tool_pairs import cuts


def view_of(letters):
    """s: system, h: human, a: answer, a digit: that many calls, t: a result, S: a summary."""
    messages, open_calls = [], []
    for index, letter in enumerate(letters):
        if letter.isdigit():
            open_calls = [f"{index}-{n}" for n in range(int(letter))]
            calls = [{"name": "work", "args": {}, "id": name} for name in open_calls]
            messages.append(AIMessage("", tool_calls=calls))
        elif letter == "t":
            messages.append(ToolMessage("", tool_call_id=open_calls.pop(0)))
        else:
            messages.append({"s": SystemMessage, "a": AIMessage}.get(letter, HumanMessage)(""))
    roles = [message.type for message in messages]
    summary, costs = None, [10] * len(letters)
    if (at := letters.find("S")) >= 0:
        roles[at], summary = SUMMARY, (at, SummaryMark(at + 1, at + 1, 0, 0, []))
    items = [SimpleNamespace(seq=index + 1) for index in range(len(letters))]
    return SimpleNamespace(
        roles=roles,
        cuts=lambda: cuts(messages, roles),
        tokens=sum(costs),
        counts=costs,
        full_counts=costs,
        leading=len(letters) - len(letters.lstrip("s")),
        placed=SimpleNamespace(summary=summary, items=items),
    )


def chosen(letters, head=0, tail=0, tail_tokens=0):
    settings = Compaction(str, protect_head=head, min_tail_messages=tail, tail_tokens=tail_tokens)
    return choose(view_of(letters), settings)


@pytest.mark.parametrize(("tail_tokens", "stop"), [(0, 8), (39, 7), (40, 6)])
def test_the_tail_is_what_fits_its_tokens_and_at_least_its_messages(tail_tokens, stop):
    assert chosen("ha" * 5, 2, 2, tail_tokens)[:2] == (2, stop)


@pytest.mark.parametrize("head", range(8))
@pytest.mark.parametrize("tail", range(8))
def test_a_call_and_its_results_stay_together_at_both_edges(head, tail):
    letters = "h" + "3ttt" * 5
    start, stop, *_ = chosen(letters, head, tail)
    assert head <= start < stop <= len(letters) - tail
    assert "t" not in letters[start] + letters[stop : stop + 1]


def test_a_call_that_may_still_be_running_is_not_summarised():
    assert chosen("haha2t").stop == 4


def test_leading_system_messages_are_never_summarised():
    assert chosen("sshaha", tail=2).start == 2


def test_the_latest_question_is_pinned_and_saves_nothing():
    assert chosen("hah1t1t1t", tail=2) == Range(0, 7, pinned=2, fresh_tokens=60)


def test_a_range_starts_at_the_previous_summary_and_needs_something_new():
    assert chosen("haShaha", tail=2) == Range(2, 5, pinned=None, fresh_tokens=20)
    assert chosen("haSha", tail=2) is None


def test_nothing_is_chosen_when_head_and_tail_meet():
    assert chosen("haha", head=2, tail=2) is None


@pytest.mark.parametrize(("fresh", "worth"), [(30, False), (40, True)])
def test_a_protected_part_above_the_threshold_needs_a_large_saving(fresh, worth):
    settings = Compaction(str, after_tokens=50)
    assert saves_enough(Range(0, 0, None, fresh), view_of("ha" * 6), 0, settings) is worth
