from dataclasses import replace

import pytest

from langchain_session_memory import Compaction
from langchain_session_memory.compaction.settings import sized_for


@pytest.mark.parametrize(
    ("given", "limit", "after", "tail"),
    [
        ({}, None, 100_000, 20_000),
        ({}, 128_000, 100_000, 20_000),
        ({}, 8000, 6400, 1280),
        ({"tail_tokens": 500}, 8000, 6400, 500),
        ({"tail_tokens": 30_000}, 8000, 6400, 3200),
        ({"after_tokens": 100_000}, 8000, 100_000, 20_000),
        ({"after_tokens": 2000}, None, 2000, 400),
        ({"tail_tokens": 20_000}, 8000, 6400, 3200),
    ],
)
def test_only_a_threshold_that_was_left_out_follows_the_model(given, limit, after, tail):
    found = sized_for(replace(Compaction(str, **given), protect_head=1), limit)
    assert (found.after_tokens, found.tail_tokens) == (after, tail)
