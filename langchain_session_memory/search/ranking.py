"""Ordering items by BM25 and, if there are vectors, by meaning."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from .index import ITEM, Segment
from .terms import Query

T = TypeVar("T")
Array = NDArray[Any]

ALL_TERMS, EXACT_TERMS, PHRASE = 1, 2, 1000
"""The tiers: an item has all of the query's terms, those of a phrase or a code, or a phrase."""

_K1, _B = 1.2, 0.5
_SHARES_BY_WORDS, _SHARES_BY_MEANING = (0.3, 0.3, 0.3), (0.5, 0.2, 0.3)
"""How much an item gets of the score of the previous item, of the next, and of those two away."""
_MEANING = 0.2
"""What one standard deviation of similarity is worth, where the best match of words has 1."""
_LENGTH, _LENGTH_CAP = 0.15, 400
"""A longer message more often holds a fact, but a tool's long output is no better than a short."""
_BEST = 1.5
"""The item that matches best by itself gets this, or its neighbours would often outrank it."""

_LONG_TERMS, _LONG_POWER = 30, -0.15
"""A message with more terms is discounted, as a long answer echoes what a short message stated."""


class Rank(NamedTuple):
    """An item's rank. No score, whether from neighbours or from a model, makes up for a tier."""

    tier: int
    """The sum of `ALL_TERMS`, `EXACT_TERMS` and `PHRASE`, as far as the item has them."""
    score: float
    corpus: int
    item: int
    cosine: float = math.nan
    """How close it is to the query in meaning, if that is known."""


class Found(NamedTuple, Generic[T]):
    """An item that was ranked and then read."""

    rank: Rank
    text: str
    value: T


class Ranking:
    """The items of some segments, as one query sees them.

    An item is known here by its position among all of them. Each corpus's items stand together,
    in order, so an item's parent is `to_parent` positions before it.
    """

    def __init__(
        self, query: Query, segments: Iterable[Segment], *, are_messages: bool = False
    ) -> None:
        # The terms are dropped as they arrive, so that a wide search never holds the whole index.
        scanned = [(s._replace(terms=b""), s.offsets(query.terms)) for s in segments]
        scanned.sort(key=lambda pair: pair[0][:2])
        self.query = query
        self.segments = [segment for segment, _ in scanned]
        self.items = np.frombuffer(b"".join(s.items for s in self.segments), ITEM)
        self.sizes = [len(s.items) // ITEM.itemsize for s in self.segments]
        self._starts = starts_of(self.sizes)
        self._allowed = self.items["chars"] > 0
        self._are_messages = are_messages
        self.total = int(np.count_nonzero(self._allowed))
        self.frequencies: dict[bytes, int] = {}
        """How many items have each term of the query, once they are ranked."""
        by_term = zip(*(offsets for _, offsets in scanned), strict=True)
        self._occurrences = [positions(self._starts, offsets) for offsets in by_term]

    def keep_within(self, times: range) -> None:
        created_at = self.items["created_at"]
        self._allowed &= (times.start <= created_at) & (created_at < times.stop)

    def leave_out(self, corpus: int, items: Collection[int]) -> None:
        for segment, start in zip(self.segments, self._starts, strict=True):
            if segment.corpus == corpus:
                own = (n for n in items if segment.first <= n <= segment.last)
                self._allowed[[start + n - segment.first for n in own]] = False

    def best(self, cosines: Array | None = None) -> Iterator[Rank]:
        """Yield the items that have a term of the query, or a cosine with it, best first."""
        words, tiers = self._by_words()
        if cosines is None:
            found = np.flatnonzero(words)
            whole = words + self._from_neighbours(words, *_SHARES_BY_WORDS)
            scores = self._discounted(whole)
            if len(found):
                # The best match stays first however long it is, for a query that quotes it.
                first = found[np.lexsort((whole[found], tiers[found]))[-1]]
                scores[first] = whole[first]
        else:
            embedded = self._allowed & ~np.isnan(cosines)
            found = np.flatnonzero(embedded | (words > 0))
            scores = self._with_meaning(words, cosines, embedded)
        # The sort is stable, so that of two equal items the newer comes first.
        order = np.argsort(scores[found] + tiers[found] * scores.max(initial=0), kind="stable")
        for position in found[order[::-1]]:
            index = self._starts.searchsorted(position, "right") - 1
            corpus, start = self.segments[index][:2]
            item = start + int(position - self._starts[index])
            cosine = math.nan if cosines is None else float(cosines[position])
            yield Rank(int(tiers[position]), float(scores[position]), corpus, item, cosine)

    def _by_words(self) -> tuple[Array, Array]:
        """Return each item's BM25 as a share of the best, and its tier."""
        lengths, scores = self.items["terms"], np.zeros(len(self.items))
        matches = [np.unique(at[self._allowed[at]], return_counts=True) for at in self._occurrences]

        self.frequencies = {self.query.terms[n]: len(at) for n, (at, _) in enumerate(matches)}

        def count_of(terms: Iterable[int]) -> Array:
            """How many of these terms each item has."""
            chosen = [np.zeros(0, int), *(matches[term][0] for term in terms)]
            return np.bincount(np.concatenate(chosen), minlength=len(lengths))

        matched = count_of(range(len(matches)))
        if not matched.any():
            return scores, matched
        average = lengths[matched > 0].mean() or 1
        for where, counts in matches:
            rarity = rarity_of(len(where), self.total)
            damping = _K1 * (1 - _B + _B * lengths[where] / average)
            scores[where] += rarity * counts * (_K1 + 1) / (counts + damping)
        tiers = ALL_TERMS * (matched == len(matches))
        for terms in self.query.exact_terms():
            tiers += EXACT_TERMS * (count_of(terms) == len(terms))
        return scores / scores.max(), tiers

    def _with_meaning(self, words: Array, cosines: Array, embedded: Array) -> Array:
        own = words.copy()
        if embedded.any():
            own[embedded] += _MEANING * standardised(cosines[embedded])
        scores = self._discounted(own + self._from_neighbours(own, *_SHARES_BY_MEANING))
        if self.items["to_parent"].any():
            scores += _LENGTH * np.log(np.clip(self.items["chars"], 1, _LENGTH_CAP))
        scores[own.argmax()] += _BEST
        scores += 1 - scores.min()
        return scores

    def _discounted(self, scores: Array) -> Array:
        power = _LONG_POWER if self._are_messages else 0
        result: Array = scores * np.maximum(self.items["terms"] / _LONG_TERMS, 1) ** power
        return result

    def _from_neighbours(self, own: Array, previous: float, later: float, two_away: float) -> Array:
        """An answer seldom repeats its question's words, so an item gains from those near it."""
        gained, here = np.zeros(len(own)), np.arange(len(own))
        parents = np.maximum(here - self.items["to_parent"], 0)
        children = np.flatnonzero(parents < here)
        grandchildren = children[parents[parents[children]] < parents[children]]
        for below, above, down, up in (
            (children, parents[children], previous, later),
            (grandchildren, parents[parents[grandchildren]], two_away, two_away),
        ):
            gained[below] += down * own[above]
            np.add.at(gained, above, up * own[below])  # An item gains from each of its branches.
        return gained


def starts_of(sizes: Sequence[int]) -> Array:
    """Return the position of each segment's first item."""
    return np.cumsum([0, *sizes])[:-1]


def rarity_of(count: int, total: int) -> float:
    """The weight of a term that so many of the items have."""
    return math.log(1 + (total - count + 0.5) / (count + 0.5))


def positions(starts: Array, offsets: Sequence[bytes]) -> Array:
    """Turn some offsets in each segment into positions."""
    shifts = np.repeat(starts, list(map(len, offsets)))
    found: Array = shifts + np.frombuffer(b"".join(offsets), np.uint8)
    return found


def best_first(found: Iterable[Found[T]]) -> list[Found[T]]:
    return sorted(found, key=lambda item: item.rank, reverse=True)


def scores_of(best: Sequence[Found[T]]) -> list[float]:
    """Return one number for each rank, in which a higher tier always counts for more."""
    step = max((found.rank.score for found in best), default=0)
    return [found.rank.score + step * found.rank.tier for found in best]


def standardised(values: Array) -> Array:
    result: Array = (values - values.mean()) / max(values.std(), 1e-6)
    return result
