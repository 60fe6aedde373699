"""The quotes of the recall notes that a session's messages carry, as they are stored."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from .tree import Tree


class Quote(NamedTuple):
    source: str
    """The quoted message, by the name that `source_of` gives it."""
    node_id: str
    line: str


def load(tree: Tree, names: Iterable[int] | None = None) -> dict[int, list[Quote]]:
    """The notes with these names, or all. An empty one says that nothing was close."""
    hidden = None if names is None else map(tree.secret.hide, names)
    return {
        tree.secret.reveal(name): [Quote(*q) for q in tree.codec.load(data, "a row of sm_notes")]
        for name, data in tree.notes.get(hidden).items()
    }


def save(tree: Tree, notes: Mapping[int, list[Quote]]) -> None:
    """Store notes, and list the session under their sources, so that an erasure finds it."""
    hide, dump = tree.secret.hide, tree.codec.dump
    tree.notes.put({hide(name): dump([*map(list, notes[name])]) for name in notes})
    names = (name for note in notes.values() for q in note for name in (q.source, q.node_id))
    tree.quotes.add(filter(None, names))
