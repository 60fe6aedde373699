"""BM25, plus a share of the neighbours' scores: an answer seldom repeats its question's words."""

import math
from bisect import bisect
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, reduce
from itertools import accumulate, islice
from typing import Any, NamedTuple

from langchain_session_memory.search.index import ITEM, Segment
from langchain_session_memory.search.terms import Query

ALL_TERMS, EXACT_TERMS, PHRASE = 1, 2, 1000
"""The tiers: an item has all of the query's terms, those of a phrase or a code, or a phrase."""

_K1, _B = 1.2, 0.5
_NEIGHBOUR_SHARE = 0.3
_ALL_UP_TO = 5000
_PER_TERM = 1000
"""Past `_ALL_UP_TO` matches, only this many of the newest are ranked for each term."""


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
    offsets = segment.offsets(query.terms)
    if excluded:
        offsets = [found.translate(None, excluded) for found in offsets]
    return Scanned(Segment(*segment[:4]), offsets, excluded)


def rarity(having: int, total: int) -> float:
    return math.log(1 + (total - having + 0.5) / (having + 0.5))


def saturated(count: Any, length: Any) -> Any:
    """BM25's weight for a term's count, at a length relative to the average. Arrays work too."""
    return count * (_K1 + 1) / (count + _K1 * (1 - _B + _B * length))


def by_words(query: Query, scanned: Sequence[Scanned]) -> Iterator[Ranked]:
    """Return the items that have any of the query's terms, best first.

    The segments must be in order of shelf and number. An item is known here by its position among
    all their items, so its parent is `to_parent` positions before it.
    """
    segments = [s.segment for s in scanned]
    items = b"".join(segment.items for segment in segments)
    starts = starts_of(segments)
    counts = [_counts(scanned, starts, term) for term in range(len(query.terms))]
    if not any(counts):
        return iter(())
    having_all, chosen = _having(counts), set[int]().union(*counts)
    exact = [
        _having([counts[n] for n in terms]) if terms else None for terms in query.exact_terms()
    ]
    if len(chosen) > _ALL_UP_TO:
        newest = (islice(reversed(having), _PER_TERM) for having in counts)
        may_quote = (sorted(having)[-_ALL_UP_TO:] for having in exact if having)
        chosen = set(sorted(having_all)[-_PER_TERM:]).union(*newest, *may_quote)

    facts = {position: ITEM.unpack_from(items, position * ITEM.size) for position in chosen}
    average = sum(terms for _, _, terms, _ in facts.values()) / len(facts)
    # Few items differ in both their count and their length, so each weight is worked out once.
    weight_of = cache(lambda count, terms: saturated(count, terms / average))
    total = starts[-1] - sum(segment.first == 0 for segment in segments)  # No item is number 0.
    own = dict.fromkeys(chosen, 0.0)
    for having in counts:
        weight = rarity(len(having), total)
        for position in having.keys() & chosen:
            own[position] += weight * weight_of(having[position], facts[position][2])

    scores = dict(own)
    for position, (to_parent, _, _, _) in facts.items():
        if not 0 < to_parent <= position:
            continue
        parent = position - to_parent
        step = (facts.get(parent) or ITEM.unpack_from(items, parent * ITEM.size))[0]
        for before in (parent, parent - step) if step else (parent,):
            if before in own:
                scores[position] += _NEIGHBOUR_SHARE * own[before]
                scores[before] += _NEIGHBOUR_SHARE * own[position]

    tiers = dict.fromkeys(having_all, ALL_TERMS)
    for matches in exact:  # Any item may hold a phrase of only common words.
        for position in chosen if matches is None else matches & chosen:
            tiers[position] = tiers.get(position, 0) + EXACT_TERMS
    order = [(tiers.get(position, 0), score, position) for position, score in scores.items()]
    return located(sorted(order, reverse=True), segments, starts)


def starts_of(segments: Sequence[Segment]) -> list[int]:
    """Return each segment's first position among all their items, and where the last ends."""
    return list(accumulate((len(segment.items) // ITEM.size for segment in segments), initial=0))


def located(
    order: Iterable[tuple[int, float, int]], segments: Sequence[Segment], starts: list[int]
) -> Iterator[Ranked]:
    """Turn each tier, score and position into a rank, only as far as they are asked for."""
    for tier, score, position in order:
        shelf, first = segments[index := bisect(starts, position) - 1][:2]
        yield Ranked(int(tier), float(score), shelf, first + int(position) - starts[index])


def _counts(scanned: Sequence[Scanned], starts: list[int], term: int) -> Counter[int]:
    """Return how often a term occurs in each item that has it, oldest item first."""
    found = zip(starts, (s.offsets[term] for s in scanned), strict=False)
    return Counter([start + offset for start, offsets in found for offset in offsets])


def _having(counts: Sequence[Counter[int]]) -> set[int]:
    """Return the items that have all of these terms."""
    rarest, *others = sorted(counts, key=len)
    return reduce(lambda found, having: having.keys() & found, others, set(rarest))
