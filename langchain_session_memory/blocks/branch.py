"""Which branch a run is on, and which revisions of a block count there."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from langchain_session_memory.storage.tables import nodes
from langchain_session_memory.tree.tree import Tree


class Branch(NamedTuple):
    leaf: int
    at_hand: Collection[str | None] = ()
    """The ids of a run's messages. The newest may have no node yet."""
    is_guess: bool = False
    """A subgraph's, when nothing tells where its root stands."""

    def counts(self, tree: Tree, message_id: str | None, anchor: int | None) -> bool:
        if anchor is None:
            return True
        rows = nodes.by_message_id(tree.tx, tree.key, [message_id]) if message_id else []
        seqs = [row.seq for row in rows]
        if len(seqs) > 1:
            # An edited message is a sibling with the same id. The author is the first from then on.
            seqs = [seq for seq in seqs if seq >= anchor][:1] or seqs
        elif message_id and message_id in self.at_hand:
            return True
        # A subagent's message never joins the tree, so it counts from where the tree then stood.
        seqs = seqs or [anchor]
        return any(map(tree.path(self.leaf, min(seqs)).holds, seqs))

    def anchor(self, tree: Tree) -> int:
        """0 is on every branch."""
        if self.is_guess:
            return 0
        return next((row.seq for row in tree.walk(self.leaf) if not row.hidden), 0)


Locate = Callable[[Tree], Branch]
"""A write finds its branch once it holds the lock, since the head may move until then."""


def head(tree: Tree) -> Branch:
    return Branch(tree.session.leaf)
