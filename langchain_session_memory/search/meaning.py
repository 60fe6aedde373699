"""Ranking by words and by meaning together, over every item of a scope."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from langchain_session_memory.search import ranking
from langchain_session_memory.search.query import Query
from langchain_session_memory.search.ranking import Ranked, Scanned, located, starts_of

_MEANING = 0.2
"""What one standard deviation of similarity is worth, where the best match of words has 1."""
_PREVIOUS, _NEXT, _TWO_AWAY = 0.5, 0.2, 0.3
_LENGTH, _LENGTH_CAP = 0.15, 400
"""A longer message more often holds a fact, but a tool's long output is no better than a short."""
_BEST = 1.5
"""The item that matches best by itself gets this, or its neighbours would often outrank it."""

_ITEM = np.dtype([("to_parent", "<i4"), ("created_at", "<i8"), ("terms", "<i4"), ("chars", "<i4")])

Array = NDArray[Any]


def positions(starts: list[int], offsets: Sequence[bytes]) -> Array:
    """Turn each segment's offsets into positions in the array of all items."""
    shifts = np.repeat(starts[:-1], list(map(len, offsets)))
    found: Array = shifts + np.frombuffer(b"".join(offsets), np.uint8)
    return found


def by_meaning(query: Query, scanned: Sequence[Scanned], cosines: Array) -> Iterator[Ranked]:
    """Return the items, best first. Each shelf's segments must stand together, in order."""
    segments = [s.segment for s in scanned]
    starts, items = starts_of(segments), np.frombuffer(b"".join(s.items for s in segments), _ITEM)
    allowed = items["chars"] > 0
    allowed[positions(starts, [s.excluded for s in scanned])] = False
    words, tiers = _words(query, scanned, starts, items["terms"])
    embedded = allowed & ~np.isnan(cosines)
    own = words.copy()
    if embedded.any():
        similar = cosines[embedded]
        own[embedded] += _MEANING * (similar - similar.mean()) / max(similar.std(), 1e-6)
    scores = own + _from_neighbours(own, items["to_parent"])
    if items["to_parent"].any():
        scores += _LENGTH * np.log(np.clip(items["chars"], 1, _LENGTH_CAP))

    scores[own.argmax()] += _BEST

    found = np.flatnonzero(embedded | (words > 0))
    scores += 1 - scores.min()
    order = found[np.argsort(-(scores[found] + tiers[found] * scores.max()))]
    return located(zip(tiers[order], scores[order], order, strict=True), segments, starts)


def _words(
    query: Query, scanned: Sequence[Scanned], starts: list[int], lengths: Array
) -> tuple[Array, Array]:
    """Return each item's BM25 as a share of the best, and its tier."""
    scores, matches = np.zeros(len(lengths)), []
    for term in range(len(query.terms)):
        found = positions(starts, [s.offsets[term] for s in scanned])
        firsts = np.flatnonzero(np.diff(found, prepend=-1))
        matches.append((found[firsts], np.diff(firsts, append=len(found))))

    def having(terms: Any) -> Array:
        chosen = [np.zeros(0, int), *(matches[term][0] for term in terms)]
        return np.bincount(np.concatenate(chosen), minlength=len(lengths))

    every = having(range(len(matches)))
    if not every.any():
        return scores, every
    average = lengths[every > 0].mean()
    for where, counts in matches:
        weight = ranking.rarity(len(where), len(lengths))
        scores[where] += weight * ranking.saturated(counts, lengths[where] / average)
    tiers = ranking.ALL_TERMS * (every == len(matches))
    for terms in query.exact_terms():
        tiers += ranking.EXACT_TERMS * (having(terms) == len(terms))
    return scores / scores.max(), tiers


def _from_neighbours(own: Array, to_parent: Array) -> Array:
    """An answer seldom repeats its question's words, so each item gets a share of those near it."""
    gained, here = np.zeros(len(own)), np.arange(len(own))
    parents = np.maximum(here - to_parent, 0)
    children = np.flatnonzero(parents < here)
    grandchildren = children[parents[parents[children]] < parents[children]]
    for below, above, down, up in (
        (children, parents[children], _PREVIOUS, _NEXT),
        (grandchildren, parents[parents[grandchildren]], _TWO_AWAY, _TWO_AWAY),
    ):
        gained[below] += down * own[above]
        gained[above] += up * own[below]  # Of several branches, only the newest counts.
    return gained
