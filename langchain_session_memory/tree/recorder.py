"""Recording a message list in the tree, as a change from the window before it."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

from langchain_session_memory.messages import SUMMARY, mark_of
from langchain_session_memory.storage.tables import nodes, summaries
from langchain_session_memory.storage.tables.nodes import NodeRow, RevisionRow
from langchain_session_memory.storage.times import now
from langchain_session_memory.tree.align import Match, align, bodies_of, shared_prefix
from langchain_session_memory.tree.body import Body
from langchain_session_memory.tree.tree import Tree, pages
from langchain_session_memory.tree.window import LoadedWindow, Window, WindowItem
from langchain_session_memory.validation import storable


class Mode(Enum):
    VISIBLE = auto()
    """The list is the conversation."""
    HIDDEN = auto()
    """Its new nodes stay hidden, until the conversation reaches the same messages."""
    DRY = auto()
    """Nothing is written. Messages that are not in the tree come back with no node."""


class Recorder:
    """Builds one window."""

    def __init__(self, tree: Tree, mode: Mode = Mode.VISIBLE) -> None:
        self._tree = tree
        self._mode = mode
        self._leaf = nodes.ROOT
        self._entries: list[WindowItem] = []
        self._new: list[NodeRow] = []
        self._off_tree = False
        self._repeats: dict[str, NodeRow] = {}

    def record(self, base: LoadedWindow, values: Sequence[Any], kept: int = 0) -> LoadedWindow:
        """The first `kept` items are known to be those of `base`."""
        shared = shared_prefix(base, values, kept)
        rest = base.items[shared:]
        bodies = bodies_of(values[shared:], rest, self._tree.bodies.encode)
        if base.window.overlays and len(bodies) > len(rest) + 1:
            self._repeats = self._hidden_by(base, bodies)
        if not rest:
            return self.extend(base, bodies)
        matches = [Match(item.body, item) for item in base.items[:shared]] + align(rest, bodies)
        end = max((index + 1 for index, match in enumerate(matches) if match.seq), default=0)

        fork = self._fork_point(base, matches)
        self._leaf = fork or base.leaf
        edit = next((index for index, match in enumerate(matches) if match.is_edit), None)
        if edit is not None and (fork or self._leaves_children_behind(matches[end:])):
            end = edit
            self._leaf = self._tree.node(self._tree.node(matches[edit].seq).parent)
        self._entries = [self._keep(match) for match in matches[:end]]
        self._append([match.body for match in matches[end:]], inserted=_inserted(matches[end:]))
        return LoadedWindow.of(self._leaf, self._entries)

    def extend(self, base: LoadedWindow, bodies: Sequence[Body]) -> LoadedWindow:
        """The window with these at its end, as descendants of its leaf."""
        if not bodies:
            return base
        self._leaf, self._entries = base.leaf, list(base.items)
        self._append(bodies)
        added = self._entries[-len(bodies) :]
        if all(item.seq > base.leaf.seq and not item.revision for item in added):
            window = Window(self._leaf.seq, base.window.overlays)
            return LoadedWindow(window, self._leaf, self._entries, base.chunks.copy())
        return LoadedWindow.of(self._leaf, self._entries)

    def revise(self, node: NodeRow, body: Body, *, latest: bool = True) -> WindowItem:
        """The node, shown as `body`."""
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
            message_id = body.id and storable(body.id)
            tree.save_nodes(
                [node._replace(latest=body.digest, message_id=message_id, hidden=False)]
            )
            tree.changed_nodes.append((node.seq, body))
        return WindowItem(body, node.seq, node.parent, numbers[body.digest])

    def _hidden_by(self, base: LoadedWindow, bodies: Sequence[Body]) -> dict[str, NodeRow]:
        """The nodes that the window hides and these repeat, as when a client resends it all."""
        tree, shown = self._tree, {item.body.id for item in base.items}
        ids = {storable(str(b.id)) for b in bodies if b.has_own_id and b.id not in shown}
        rows = tree.on_path(nodes.by_message_id(tree.tx, tree.key, ids), base.leaf.seq)
        return {digest: row for row in rows for digest in (row.body, row.latest)}

    def _fork_point(self, base: LoadedWindow, matches: list[Match]) -> NodeRow | None:
        """Where the list branches off: it drops a suffix, and keeps a human message before it."""
        top = max((match.seq for match in matches), default=0)
        if not any(match.seq and match.body.role == "human" for match in matches):
            return None
        if not any(item.seq > top for item in base.items):
            return None
        for body, item in matches:
            if body.role == SUMMARY:
                if item is None:
                    return None  # The suffix was summarised, not taken back.
                mark = mark_of(body.value)
                if mark and top < mark.last and self._is_ancestor(mark.last, base.leaf.seq):
                    top = mark.last
        return self._tree.node(top)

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
        # A raw form keeps the id that we gave it: LangGraph invents a new one at each replay.
        latest = match.is_edit or item.body.id is None
        return self.revise(self._tree.node(item.seq), body, latest=latest)

    def _insertion(self, body: Body) -> WindowItem:
        return WindowItem(body if self._mode is Mode.DRY else self._tree.bodies.keep(body))

    def _append(self, bodies: Sequence[Body], inserted: frozenset[int] = frozenset()) -> None:
        pinned = None
        for index, body in enumerate(bodies):
            if pinned and body.digest in (pinned.body, pinned.latest):
                item = self.revise(pinned, body, latest=False)
            elif (node := self._repeats.get(body.digest)) and node.seq <= self._leaf.seq:
                plain = WindowItem(body, node.seq, node.parent)
                item = plain if body.digest == node.body else self.revise(node, body, latest=False)
            elif body.can_be_node and index not in inserted and not self._off_tree:
                item = self._child(body)
            else:
                item = self._insertion(body)
            self._entries.append(item)
            pinned = self._skip_range_of(body) if body.role == SUMMARY else None
        if self._new:
            nodes.add(self._tree.tx, self._tree.key, self._new)

    def _child(self, body: Body) -> WindowItem:
        tree, parent = self._tree, self._leaf
        for child in () if self._new else tree.children(parent.seq):
            if body.digest in (child.body, child.latest):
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
            if self._mode is Mode.VISIBLE:
                hidden = [row for row in tree.walk(mark.last, self._leaf.seq) if row.hidden]
                for page in pages(reversed(hidden)):
                    tree.save_nodes([row._replace(hidden=False) for row in page])
                    tree.changed_nodes += [
                        (row.seq, shown) for row, shown in tree.with_bodies(page)
                    ]
            self._leaf = tree.node(mark.last)
        elif not self._is_ancestor(mark.last, self._leaf.seq):
            return None
        return tree.node(mark.pinned) if mark.pinned else None

    def _is_ancestor(self, seq: int, leaf: int) -> bool:
        return seq == 0 or (seq <= leaf and self._tree.path(leaf, seq).holds(seq))


def _inserted(tail: list[Match]) -> frozenset[int]:
    """The items that the window already showed without their being nodes. They stay that way."""
    return frozenset(index for index, match in enumerate(tail) if match.item and not match.seq)
