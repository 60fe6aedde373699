"""Recording a message list in the tree, as a change from the window before it."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

from langchain_session_memory.messages import SUMMARY, mark_of
from langchain_session_memory.storage.tables import nodes, summaries
from langchain_session_memory.storage.tables.nodes import NodeRow, RevisionRow
from langchain_session_memory.storage.times import now
from langchain_session_memory.tree.align import Pair, align, bodies_of, shared_prefix
from langchain_session_memory.tree.body import Body
from langchain_session_memory.tree.tree import Tree, pages
from langchain_session_memory.tree.window import Contents, Entry, Window
from langchain_session_memory.validation import storable


class Mode(Enum):
    SPOKEN = auto()
    """The list is the conversation."""
    HIDDEN = auto()
    """Its new nodes stay hidden, until the conversation reaches the same messages."""
    DRY = auto()
    """Nothing is written. Messages that are not in the tree come back with no node."""


class Recorder:
    """Builds one window."""

    def __init__(self, tree: Tree, mode: Mode = Mode.SPOKEN) -> None:
        self._tree = tree
        self._mode = mode
        self._leaf = nodes.ROOT
        self._entries: list[Entry] = []
        self._new: list[NodeRow] = []
        self._off_tree = False
        self._repeats: dict[str, NodeRow] = {}

    def record(self, base: Contents, items: Sequence[Any], kept: int = 0) -> Contents:
        """The first `kept` items are known to be those of `base`."""
        shared = shared_prefix(base, items, kept)
        rest = base.entries[shared:]
        bodies = bodies_of(items[shared:], rest, self._tree.bodies.encode)
        if base.window.overlays and len(bodies) > len(rest) + 1:
            self._repeats = self._hidden_by(base, bodies)
        if not rest:
            return self.extend(base, bodies)
        pairs = [Pair(entry.body, entry) for entry in base.entries[:shared]] + align(rest, bodies)
        end = max((index + 1 for index, pair in enumerate(pairs) if pair.seq), default=0)

        fork = self._fork_point(base, pairs)
        self._leaf = fork or base.leaf
        edit = next((index for index, pair in enumerate(pairs) if pair.is_edit), None)
        if edit is not None and (fork or self._leaves_children_behind(pairs[end:])):
            end = edit
            self._leaf = self._tree.node(self._tree.node(pairs[edit].seq).parent)
        self._entries = [self._keep(pair) for pair in pairs[:end]]
        self._append([pair.body for pair in pairs[end:]], inserted=_inserted(pairs[end:]))
        return Contents.of(self._leaf, self._entries)

    def extend(self, base: Contents, bodies: Sequence[Body]) -> Contents:
        """The window with these at its end, as descendants of its leaf."""
        if not bodies:
            return base
        self._leaf, self._entries = base.leaf, list(base.entries)
        self._append(bodies)
        added = self._entries[-len(bodies) :]
        if all(entry.seq > base.leaf.seq and not entry.revision for entry in added):
            window = Window(self._leaf.seq, base.window.overlays)
            return Contents(window, self._leaf, self._entries, base.chunks.copy())
        return Contents.of(self._leaf, self._entries)

    def revise(self, node: NodeRow, body: Body, *, latest: bool = True) -> Entry:
        """The node, shown as `body`."""
        tree = self._tree
        if self._mode is Mode.DRY:
            return Entry(body, node.seq, node.parent)
        numbers = {
            row.body: row.number for row in nodes.revisions_of(tree.tx, tree.key, [node.seq])
        }
        numbers[node.body] = 0
        if body.digest not in numbers:
            numbers[body.digest] = len(numbers)
            row = RevisionRow(node.seq, numbers[body.digest], tree.bodies.keep(body).digest)
            nodes.add_revisions(tree.tx, tree.key, [row])
        if latest and self._mode is Mode.SPOKEN and (node.hidden or node.latest != body.digest):
            message_id = body.id and storable(body.id)
            tree.save_nodes(
                [node._replace(latest=body.digest, message_id=message_id, hidden=False)]
            )
            tree.spoken.append((node.seq, body))
        return Entry(body, node.seq, node.parent, numbers[body.digest])

    def _hidden_by(self, base: Contents, bodies: Sequence[Body]) -> dict[str, NodeRow]:
        """The nodes that the window hides and these repeat, as when a client resends it all."""
        tree, shown = self._tree, {entry.body.id for entry in base.entries}
        ids = {storable(str(b.id)) for b in bodies if b.has_own_id and b.id not in shown}
        rows = tree.on_path(nodes.by_message_id(tree.tx, tree.key, ids), base.leaf.seq)
        return {digest: row for row in rows for digest in (row.body, row.latest)}

    def _fork_point(self, base: Contents, pairs: list[Pair]) -> NodeRow | None:
        """Where the list branches off: it drops a suffix, and keeps a human message before it."""
        top = max((pair.seq for pair in pairs), default=0)
        if not any(pair.seq and pair.body.role == "human" for pair in pairs):
            return None
        if not any(entry.seq > top for entry in base.entries):
            return None
        for body, entry in pairs:
            if body.role == SUMMARY:
                if entry is None:
                    return None  # The suffix was summarised, not taken back.
                mark = mark_of(body.value)
                if mark and top < mark.last and self._is_ancestor(mark.last, base.leaf.seq):
                    top = mark.last
        return self._tree.node(top)

    def _leaves_children_behind(self, tail: list[Pair]) -> bool:
        following = {pair.body.digest for pair in tail}
        children = self._tree.children(self._leaf.seq)
        return any(not child.hidden and child.body not in following for child in children)

    def _keep(self, pair: Pair) -> Entry:
        body, entry = pair
        if entry is None or not 0 < entry.seq <= self._leaf.seq:
            return self._insertion(body)
        if body.digest == entry.body.digest:
            return entry
        # A raw form keeps the id that we gave it: LangGraph invents a new one at each replay.
        latest = pair.is_edit or entry.body.id is None
        return self.revise(self._tree.node(entry.seq), body, latest=latest)

    def _insertion(self, body: Body) -> Entry:
        return Entry(body if self._mode is Mode.DRY else self._tree.bodies.keep(body))

    def _append(self, bodies: Sequence[Body], inserted: frozenset[int] = frozenset()) -> None:
        pinned = None
        for index, body in enumerate(bodies):
            if pinned and body.digest in (pinned.body, pinned.latest):
                entry = self.revise(pinned, body, latest=False)
            elif (node := self._repeats.get(body.digest)) and node.seq <= self._leaf.seq:
                plain = Entry(body, node.seq, node.parent)
                entry = plain if body.digest == node.body else self.revise(node, body, latest=False)
            elif body.is_speech and index not in inserted and not self._off_tree:
                entry = self._child(body)
            else:
                entry = self._insertion(body)
            self._entries.append(entry)
            pinned = self._skip_range_of(body) if body.role == SUMMARY else None
        if self._new:
            nodes.add(self._tree.tx, self._tree.key, self._new)

    def _child(self, body: Body) -> Entry:
        tree, parent = self._tree, self._leaf
        for child in () if self._new else tree.children(parent.seq):
            if body.digest in (child.body, child.latest):
                self._leaf = child
                return self.revise(child, body, latest=child.hidden)
        if self._mode is Mode.DRY:
            self._off_tree = True
            return Entry(body)
        seq = tree.session.last_node = tree.session.last_node + 1
        self._leaf = parent.child(seq, tree.bodies.keep(body).digest, body.id, now())
        if self._mode is Mode.HIDDEN:
            self._leaf = self._leaf._replace(hidden=True)
        self._new.append(self._leaf)
        if self._mode is Mode.SPOKEN:
            tree.spoken.append((seq, body))
        return Entry(body, seq, parent.seq)

    def _skip_range_of(self, body: Body) -> NodeRow | None:
        """Move the leaf past a summary's range, which no checkpoint may have held.

        Returns the summary's pinned node, if any.
        """
        tree, mark = self._tree, mark_of(body.value)
        if mark is None or self._new:
            return None
        stored = summaries.ending_between(tree.tx, tree.key, mark.last, mark.last)
        if not any(row.body == body.digest for row in stored):
            return None
        if self._is_ancestor(self._leaf.seq, mark.last):
            if self._mode is Mode.SPOKEN:
                hidden = [row for row in tree.walk(mark.last, self._leaf.seq) if row.hidden]
                for page in pages(reversed(hidden)):
                    tree.save_nodes([row._replace(hidden=False) for row in page])
                    tree.spoken += [(row.seq, shown) for row, shown in tree.with_bodies(page)]
            self._leaf = tree.node(mark.last)
        elif not self._is_ancestor(mark.last, self._leaf.seq):
            return None
        return tree.node(mark.pinned) if mark.pinned else None

    def _is_ancestor(self, seq: int, leaf: int) -> bool:
        return seq == 0 or (seq <= leaf and self._tree.path(leaf, seq).holds(seq))


def _inserted(tail: list[Pair]) -> frozenset[int]:
    """The items that the window already showed without their being nodes. They stay that way."""
    return frozenset(index for index, pair in enumerate(tail) if pair.entry and not pair.seq)
