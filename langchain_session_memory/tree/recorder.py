"""Recording a message list in the tree, as a change from the window before it."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any

from langchain_core.messages import BaseMessage

from langchain_session_memory.messages import SUMMARY, mark_of
from langchain_session_memory.storage.tables import nodes
from langchain_session_memory.storage.tables.nodes import NodeRow, RevisionRow
from langchain_session_memory.storage.times import now
from langchain_session_memory.tree.align import Match, align, bodies_of, shared_prefix
from langchain_session_memory.tree.body import Body
from langchain_session_memory.tree.rules import Author, Change, holds, is_edit, takes_back
from langchain_session_memory.tree.summaries import stored_mark
from langchain_session_memory.tree.tree import Tree, pages
from langchain_session_memory.tree.window import LoadedWindow, Window, WindowItem


class Mode(Enum):
    VISIBLE = auto()
    """The list is the conversation, so its new nodes join the transcript."""
    HIDDEN = auto()
    """New nodes stay hidden until a visible list holds the same messages."""
    DRY = auto()
    """Nothing is written. Messages that are not in the tree come back with no node."""


class Recorder:
    """Builds one window, and the nodes and revisions that it needs. Use a new one for each."""

    def __init__(
        self,
        tree: Tree,
        mode: Mode = Mode.VISIBLE,
        author: Author = Author.UNKNOWN,
        wrote_removal: Callable[[], bool] = lambda: True,
    ) -> None:
        self._tree = tree
        self._mode = mode
        self._author = author
        self._wrote_removal = wrote_removal
        self._leaf = nodes.ROOT
        self._items: list[WindowItem] = []
        self._new: list[NodeRow] = []
        self._off_tree = False
        self._resent: dict[str, NodeRow] = {}

    def record(self, base: LoadedWindow, values: Sequence[Any], kept: int = 0) -> LoadedWindow:
        """The window that shows `values`, of which the first `kept` are known to be `base`'s."""
        shared = shared_prefix(base, values, kept)
        rest = base.items[shared:]
        bodies = bodies_of(values[shared:], rest, self._tree.bodies.encode)
        if base.window.overlays and len(bodies) > len(rest) + 1:
            self._resent = self._hidden_by(base, bodies)
        if not rest:
            return self.extend(base, bodies)
        matches = [Match(item.body, item) for item in base.items[:shared]] + align(rest, bodies)
        end = max((index + 1 for index, match in enumerate(matches) if match.seq), default=0)

        fork = self._fork_point(base, matches)
        self._leaf = fork or base.leaf
        edit = next((i for i, match in enumerate(matches) if is_edit(self._tree, match)), None)
        if edit is not None and (fork or self._leaves_children_behind(matches[end:])):
            end = edit
            self._leaf = self._tree.node(self._tree.node(matches[edit].seq).parent)
        self._items = [self._keep(match) for match in matches[:end]]
        self._append([match.body for match in matches[end:]], inserted=_inserted(matches[end:]))
        return LoadedWindow.of(self._leaf, self._items)

    def extend(self, base: LoadedWindow, bodies: Sequence[Body]) -> LoadedWindow:
        """The window `base` with the bodies added at its end, as descendants of its leaf."""
        if not bodies:
            return base
        self._leaf, self._items = base.leaf, list(base.items)
        self._append(bodies)
        added = self._items[-len(bodies) :]
        if all(item.seq > base.leaf.seq and not item.revision for item in added):
            window = Window(self._leaf.seq, base.window.overlays)
            return LoadedWindow(window, self._leaf, self._items, base.chunks.copy())
        return LoadedWindow.of(self._leaf, self._items)

    def revise(self, node: NodeRow, body: Body, *, latest: bool = True) -> WindowItem:
        """The item that shows the node as `body`. With `latest`, the transcript shows it too."""
        tree = self._tree
        if self._mode is Mode.DRY:
            return WindowItem(body, node.seq, node.parent)
        numbers = {
            row.body: row.number for row in nodes.revisions_of(tree.tx, tree.key, [node.seq])
        }
        numbers[node.body] = 0
        if body.digest not in numbers:
            numbers[body.digest] = len(numbers)
            row = RevisionRow(node.seq, numbers[body.digest], tree.bodies.keep(body).digest)
            nodes.add_revisions(tree.tx, tree.key, [row])
        if latest and self._mode is Mode.VISIBLE and (node.hidden or node.latest != body.digest):
            tree.save_nodes(
                [node._replace(latest=body.digest, id_hash=nodes.hash_of(body.id), hidden=False)]
            )
            tree.changed_nodes.append((node.seq, body))
        return WindowItem(body, node.seq, node.parent, numbers[body.digest])

    def _hidden_by(self, base: LoadedWindow, bodies: Sequence[Body]) -> dict[str, NodeRow]:
        """The trimmed or summarised nodes that the bodies repeat, as when a client resends all."""
        tree, shown = self._tree, {item.body.id for item in base.items}
        # Equal raw forms get equal ids, so there an id does not show that a message is old.
        named = [b for b in bodies if b.has_own_id or isinstance(b.value, BaseMessage)]
        known = tree.on_branch((b.id for b in named if b.id not in shown), base.leaf.seq)
        return {
            body.digest: row
            for body in named
            for row in known.get(body.id, ())
            if holds(tree, row, body)
        }

    def _fork_point(self, base: LoadedWindow, matches: list[Match]) -> NodeRow | None:
        """The node to branch from, if the list takes back the newest nodes."""
        top = max((match.seq for match in matches), default=0)
        dropped = sorted((item for item in base.items if item.seq > top), key=lambda item: item.seq)
        if not dropped:
            return None
        fork = dropped[0].parent
        change = Change(
            kept=[match.body.role for match in matches if match.seq],
            dropped=[item.body.role for item in dropped],
            added=[match.body.role for match in matches if not match.item],
            from_start=not fork,
        )
        if not takes_back(self._author, change, self._wrote_removal):
            return None
        for body, item in matches:
            if body.role == SUMMARY:
                if item is None:
                    return None  # A new summary stands for the dropped nodes, so they stay.
                mark = mark_of(body.value)
                if mark and fork < mark.last and self._is_ancestor(mark.last, base.leaf.seq):
                    fork = mark.last
        return self._tree.node(fork)

    def _leaves_children_behind(self, tail: list[Match]) -> bool:
        following = {match.body.digest for match in tail}
        children = self._tree.children(self._leaf.seq)
        return any(not child.hidden and child.body not in following for child in children)

    def _keep(self, match: Match) -> WindowItem:
        body, item = match
        if item is None or not 0 < item.seq <= self._leaf.seq:
            return self._insertion(body)
        if body.digest == item.body.digest:
            return item
        # The transcript keeps the id that we gave a raw form, as LangGraph's changes on replay.
        latest = is_edit(self._tree, match) or item.body.id is None
        return self.revise(self._tree.node(item.seq), body, latest=latest)

    def _insertion(self, body: Body) -> WindowItem:
        return WindowItem(body if self._mode is Mode.DRY else self._tree.bodies.keep(body))

    def _append(self, bodies: Sequence[Body], inserted: frozenset[int] = frozenset()) -> None:
        pinned = None
        for index, body in enumerate(bodies):
            if pinned and holds(self._tree, pinned, body):
                item = self.revise(pinned, body, latest=False)
            elif (node := self._resent.get(body.digest)) and node.seq <= self._leaf.seq:
                plain = WindowItem(body, node.seq, node.parent)
                item = plain if body.digest == node.body else self.revise(node, body, latest=False)
            elif body.can_be_node and index not in inserted and not self._off_tree:
                item = self._child(body)
            else:
                item = self._insertion(body)
            self._items.append(item)
            pinned = self._skip_range_of(body) if body.role == SUMMARY else None
        if self._new:
            self._tree.add_nodes(self._new)

    def _child(self, body: Body) -> WindowItem:
        tree, parent = self._tree, self._leaf
        for child in () if self._new else tree.children(parent.seq):
            if holds(tree, child, body):
                self._leaf = child
                return self.revise(child, body, latest=child.hidden)
        if self._mode is Mode.DRY:
            self._off_tree = True
            return WindowItem(body)
        seq = tree.session.last_node = tree.session.last_node + 1
        self._leaf = parent.child(seq, tree.bodies.keep(body).digest, body.id, now())
        if self._mode is Mode.HIDDEN:
            self._leaf = self._leaf._replace(hidden=True)
        self._new.append(self._leaf)
        if self._mode is Mode.VISIBLE:
            tree.changed_nodes.append((seq, body))
        return WindowItem(body, seq, parent.seq)

    def _skip_range_of(self, body: Body) -> NodeRow | None:
        """Move the leaf past a summary's range, and return the summary's pinned node, if any.

        A run can summarise messages before any checkpoint holds them, so their nodes may be hidden.
        """
        tree = self._tree
        if self._new or not (mark := stored_mark(tree, body)):
            return None
        if self._is_ancestor(self._leaf.seq, mark.last):
            if self._mode is Mode.VISIBLE:
                hidden = [row for row in tree.walk(mark.last, self._leaf.seq) if row.hidden]
                for page in pages(reversed(hidden)):
                    tree.save_nodes([row._replace(hidden=False) for row in page])
                    tree.changed_nodes += [(row.seq, b) for row, b in tree.with_bodies(page)]
            self._leaf = tree.node(mark.last)
        elif not self._is_ancestor(mark.last, self._leaf.seq):
            return None
        return tree.node(mark.pinned) if mark.pinned else None

    def _is_ancestor(self, seq: int, leaf: int) -> bool:
        return seq == 0 or (seq <= leaf and self._tree.path(leaf, seq).holds(seq))


def _inserted(tail: list[Match]) -> frozenset[int]:
    """The places of messages that an overlay had inserted. Those do not become nodes later."""
    return frozenset(index for index, match in enumerate(tail) if match.item and not match.seq)
