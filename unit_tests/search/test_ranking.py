import pytest

from langchain_session_memory.search.index import Segment, Text
from langchain_session_memory.search.ranking import Ranking
from langchain_session_memory.search.terms import Query


def ranked(text, messages):
    """The positions of the messages of one unbranched session that match, best first."""
    query = Query.parse(text)
    said = (Text(seq, message, seq - 1) for seq, message in enumerate(messages, 1))
    segment = Segment(1, 0).extended(said, len(messages))
    return [rank.item - 1 for rank in Ranking(query, [segment]).best()]


def test_a_rare_word_counts_for_more_than_a_common_one():
    assert ranked("kettle tea", ["kettle", "x", "x", "tea", "x", "x", "tea"])[0] == 0


def test_a_short_message_comes_before_a_long_one_with_the_same_words():
    assert ranked("kettle", ["kettle", "x", "x", "kettle among many unrelated words"]) == [0, 3]


def test_a_matching_neighbour_lifts_a_message():
    assert ranked("kettle red", ["red", "kettle", "x", "x", "kettle"])[1:] == [1, 4]


@pytest.mark.parametrize(
    ("word", "is_code"),
    [("A48151", True), ("4815", True), ("e42", True), ("2024", False), ("10am", False)],
)
def test_a_code_comes_before_any_number_of_other_words(word, is_code):
    messages = [f"{word} is among many other things", "x", "x", "the order was late"]
    assert ranked(f"was order {word} late?", messages)[0] == (0 if is_code else 3)


def test_a_message_with_all_the_words_comes_before_those_that_neighbours_lift():
    messages = ["deploy"] * 5 + ["x"] * 3 + ["friday deploy"] + ["x", "x", "friday"] * 9
    assert ranked("deploy friday", messages)[0] == 8


def test_of_equal_messages_the_newest_comes_first():
    assert ranked("kettle", ["kettle", "x", "x"] * 20) == list(range(57, -1, -3))
