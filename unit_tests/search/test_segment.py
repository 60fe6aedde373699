import struct

import numpy as np

from langchain_session_memory.search.index import ITEM, Segment, Text
from langchain_session_memory.search.terms import terms

TEXTS = [Text(128, "red kettle, red", 100, 7), Text(130, "a kettle", 128, 8), Text(255, "Kettles")]


def test_a_segment_knows_where_each_term_occurs_and_how_often():
    segment = Segment(1, 128).extended(TEXTS, 255)
    assert list(map(list, segment.offsets(terms("red kettle blue")))) == [[0, 0], [0, 2, 127], []]
    assert np.frombuffer(segment.items, ITEM)[1:3].tolist() == [(0, 0, 0, 0), (2, 8, 1, 8)]
    assert segment.items[40:60] == struct.pack("<iqii", 2, 8, 1, 8)  # The stored form.


def test_a_segment_that_grew_equals_one_built_at_once():
    grown = Segment(1, 128).extended(TEXTS[:1], 129)
    assert grown.last == 129
    whole, grown = Segment(1, 128).extended(TEXTS, 255), grown.extended(TEXTS[1:], 255)
    assert (grown.items, grown.terms) == (whole.items, whole.terms)
