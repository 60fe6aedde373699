"""Searching the messages of one session or of many."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from langchain_core.messages import BaseMessage

from langchain_session_memory.index.text import searchable_text
from langchain_session_memory.search.query import Query
from langchain_session_memory.search.ranking import Ranked
from langchain_session_memory.storage.tables import nodes
from langchain_session_memory.tree.tree import Path, Tree

_PHRASE_CHECKS = 200


@dataclass(frozen=True)
class Hit:
    """A message that a search found."""

    session_id: str
    node_id: str
    message: BaseMessage
    snippet: str
    score: float
    """Higher is better. Comparable only within one search."""
    on_branch: bool
    """Whether the message is on its session's current branch."""


def hits(
    query: Query,
    ranked: list[Ranked],
    tree_of: Callable[[int], Tree | None],
    limit: int,
    *,
    current_only: bool,
) -> list[Hit]:
    branches: dict[int, tuple[Tree, Path] | None] = {}

    def placed() -> Iterator[tuple[Ranked, Tree, bool]]:
        for place in ranked:
            if place.shelf not in branches:
                tree = tree_of(place.shelf)
                branches[place.shelf] = (tree, tree.path(tree.session.leaf)) if tree else None
            if branch := branches[place.shelf]:
                on_branch = branch[1].holds(place.item)
                if on_branch or not current_only:
                    yield place, branch[0], on_branch

    # The index has no stop words, so only a message's text tells an exact phrase from a near one.
    chosen = list(islice(placed(), max(limit, _PHRASE_CHECKS) if query.phrases else limit))
    bodies = {}
    for tree in {tree for _, tree, _ in chosen}:
        rows = nodes.get(tree.tx, tree.key, (p.item for p, other, _ in chosen if other is tree))
        bodies.update({(tree.key, row.seq): body for row, body in tree.with_bodies(rows)})
    found = []
    for (score, shelf, seq), tree, on_branch in chosen:
        if body := bodies.get((shelf, seq)):
            text = searchable_text(body)
            score += ranked[0].score * query.exact_matches(text)
            hit = Hit(tree.session.id, tree.node_id(seq), body.message(), text, score, on_branch)
            found.append(hit)
    found.sort(key=lambda hit: -hit.score)
    return [replace(hit, snippet=query.snippet(hit.snippet)) for hit in found[:limit]]
