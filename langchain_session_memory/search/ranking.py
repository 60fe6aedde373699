"""BM25, plus a share of the neighbours' scores: an answer seldom repeats its question's words."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from langchain_session_memory.index.backends import Candidate
from langchain_session_memory.search.query import Query

_K1, _B = 1.2, 0.5
_NEIGHBOUR_SHARE = 0.3
_TERM_CHARS = 9

Place = tuple[int, int]


class Ranked(NamedTuple):
    score: float
    shelf: int
    item: int


def rank(query: Query, candidates: Sequence[Candidate], total: int) -> list[Ranked]:
    """Return the candidates, best first. `total` is the number of texts that were searched."""
    if not candidates:
        return []
    counts = [[c.terms.count(term) for term in query.terms] for c in candidates]
    total = max(total, len(candidates))
    having = [len(column) - column.count(0) for column in zip(*counts, strict=True)]
    weights = [math.log(1 + (total - n + 0.5) / (n + 0.5)) for n in having]
    average = sum(len(c.terms) for c in candidates) / len(candidates)

    own: dict[Place, float] = {}
    for candidate, row in zip(candidates, counts, strict=True):
        damping = _K1 * (1 - _B + _B * max(len(candidate.terms), _TERM_CHARS) / average)
        parts = (w * n * (_K1 + 1) / (n + damping) for w, n in zip(weights, row, strict=True) if n)
        own[candidate[:2]] = sum(parts)

    scores = defaultdict(float, own)
    for shelf, item, _, parent, stretch in candidates:
        # The grandparent is known without a lookup when it is in the same stretch.
        for before in (parent, parent - 1 if stretch < parent else 0):
            if (shelf, before) in own:
                scores[shelf, item] += _NEIGHBOUR_SHARE * own[shelf, before]
                scores[shelf, before] += _NEIGHBOUR_SHARE * own[shelf, item]

    # Whatever its neighbours add, a text with some of the words stays behind one with all.
    step = max(scores.values())
    phrases = query.phrase_terms()
    for candidate, row in zip(candidates, counts, strict=True):
        found = sum(phrase in f" {candidate.terms} " for phrase in phrases)
        scores[candidate[:2]] += step * (all(row) + 2 * found)
    return sorted((Ranked(score, *place) for place, score in scores.items()), reverse=True)
