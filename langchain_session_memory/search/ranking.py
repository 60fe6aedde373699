"""BM25, plus a share of the neighbours' scores: an answer seldom repeats its question's words."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from langchain_session_memory.index.segment import Segment, first_of
from langchain_session_memory.search.query import Query

ALL_TERMS, EXACT_TERMS, PHRASE = 1, 2, 1000
"""The tiers: an item has all of the query's terms, those of a phrase or a code, or a phrase."""

_K1, _B = 1.2, 0.5
_NEIGHBOUR_SHARE = 0.3
_ALL_UP_TO = 5000
_PER_TERM = 1000
"""Past `_ALL_UP_TO` matches, only about this many of the newest are ranked for each term."""

Place = tuple[int, int]


class Scanned(NamedTuple):
    """A segment as one query sees it."""

    segment: Segment
    """Without its terms, so that a search over everyone does not hold the whole index."""
    offsets: list[bytes]
    """For each term of the query, where it occurs."""
    excluded: bytes
    """The offsets of the items that this search must not find."""


class Ranked(NamedTuple):
    """An item's rank. No score, whether from neighbours or from a model, makes up for a tier."""

    tier: int
    """The sum of `ALL_TERMS`, `EXACT_TERMS` and `PHRASE`, as far as the item has them."""
    score: float
    shelf: int
    item: int

    def lifted(self, phrases: int) -> "Ranked":
        """Return the rank of an item whose text turned out to hold so many of the phrases."""
        return self._replace(tier=self.tier + PHRASE * phrases)


def scan(query: Query, segment: Segment, excluded: bytes = b"") -> Scanned:
    offsets = [segment.offsets(term).translate(None, excluded) for term in query.terms]
    return Scanned(Segment(*segment[:4]), offsets, excluded)


def rarity(having: int, total: int) -> float:
    return math.log(1 + (total - having + 0.5) / (having + 0.5))


def saturated(count: Any, length: Any) -> Any:
    """BM25's weight for a term's count, at a length relative to the average. Arrays work too."""
    return count * (_K1 + 1) / (count + _K1 * (1 - _B + _B * length))


def by_words(query: Query, scanned: Sequence[Scanned]) -> list[Ranked]:
    """Return the items that have any of the query's terms, best first."""
    segments = {(s.segment.shelf, s.segment.first): s.segment for s in scanned}
    counts, having = _candidates(scanned, len(query.terms))
    if not counts:
        return []
    items = {place: segments[place[0], first_of(place[1])].item(place[1]) for place in counts}
    total = sum(segment.last - max(segment.first, 1) + 1 for segment in segments.values())
    weights = [rarity(n, total) for n in having]
    average = sum(item.terms for item in items.values()) / len(items)
    own = {
        place: sum(weights[t] * saturated(n, items[place].terms / average) for t, n in row.items())
        for place, row in counts.items()
    }

    scores = dict(own)
    for (shelf, number), item in items.items():
        parent = number - item.to_parent
        above = segments.get((shelf, first_of(parent)))
        grandparent = parent - above.item(parent).to_parent if above else parent
        for before in {parent, grandparent} - {number}:
            if (shelf, before) in own:
                scores[shelf, number] += _NEIGHBOUR_SHARE * own[shelf, before]
                scores[shelf, before] += _NEIGHBOUR_SHARE * own[shelf, number]

    phrases, ranked = query.exact_terms(), []
    for place, row in counts.items():
        tier = ALL_TERMS * (len(row) == len(weights))
        tier += EXACT_TERMS * sum(phrase <= row.keys() for phrase in phrases)
        ranked.append(Ranked(tier, scores[place], *place))
    return sorted(ranked, reverse=True)


def _candidates(
    scanned: Sequence[Scanned], terms: int
) -> tuple[dict[Place, dict[int, int]], list[int]]:
    """Return how often each item to rank has each term, and how many items have each term."""
    matching = [s for s in scanned if any(s.offsets)]
    few = sum(len(set(b"".join(s.offsets))) for s in matching) <= _ALL_UP_TO
    counts: dict[Place, dict[int, int]] = {}
    having, having_all = [0] * terms, 0
    for segment, offsets, _ in sorted(matching, key=lambda s: s.segment[:2], reverse=True):
        sets = list(map(set, offsets))
        chosen = set.intersection(*sets) if having_all < _PER_TERM else set()
        having_all += len(chosen)
        for term, found in enumerate(sets):
            if few or having[term] < _PER_TERM:
                chosen |= found
            having[term] += len(found)
        for term, found in enumerate(sets):
            for offset in found & chosen:
                row = counts.setdefault((segment.shelf, segment.first + offset), {})
                row[term] = offsets[term].count(offset)
    return counts, having
