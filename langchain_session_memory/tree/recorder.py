"""Recording a message list in the tree, and what a resent or removed message means there.

docs/concepts.md lists the rules.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage

from ..messages import SUMMARY, content_text, mark_of, to_json
from ..storage.tables import nodes
from ..storage.tables.nodes import NodeRow, RevisionRow
from ..times import now
from .bodies import Body
from .private_copy import is_plain
from .summaries import stored_mark
from .tree import Tree, pages
from .window import LoadedWindow, Match, Window, WindowItem, align, bodies_of, shared_prefix

_ANSWERS = ("ai", "tool")
"""The roles of the messages that answer a question."""


class Author(Enum):
    """Who changed a message list."""

    NODE = auto()
    """A step of the graph."""
    CALLER = auto()
    """The graph's caller, through the input or `update_state`."""
    UNKNOWN = auto()
    """The list is not a change of the window before it, as when a subgraph starts."""


class ListChange(NamedTuple):
    """The roles of the messages that a list kept, dropped from its end, and added."""

    kept: Sequence[str]
    dropped: Sequence[str]
    added: Sequence[str]
    from_start: bool
    """The dropped messages began the branch."""


def takes_back(author: Author, change: ListChange, wrote_removal: Callable[[], bool]) -> bool:
    """Whether the newest messages, which a list dropped, leave the branch or are only hidden.

    `wrote_removal` reads the step's writes, so it is asked last.
    """
    kept, dropped, added, from_start = change
    questions = dropped.count("human")
    answered = any(role in _ANSWERS for role in dropped)
    if "human" in kept:
        # A node is a summariser if it drops several turns, or puts a note in the place of several
        # tool steps. A caller who does so is rewinding.
        turns = questions + (dropped[0] in _ANSWERS)
        sums_up_steps = dropped.count("ai") > 1 and bool(added) and "ai" not in added
        return not (author is Author.NODE and answered and (turns > 1 or sums_up_steps))
    # A list with no question left was usually trimmed or replaced, unless a guardrail refused one.
    if author is Author.UNKNOWN or questions != 1 or answered or not (from_start or kept):
        return False
    # With no reducer, a node that returns only its answer gives the list that a refusal gives.
    return author is Author.CALLER or "ai" not in added or wrote_removal()


class Appended(NamedTuple):
    """What the messages of an `append` are to the branch."""

    new: list[Body]
    edits: list[tuple[NodeRow, Body]]
    places: list[NodeRow | int]
    """Each message's node, or its index in `new`. One that the window inserts has neither."""


def appended(tree: Tree, loaded: LoadedWindow, bodies: list[Body], *, may_edit: bool) -> Appended:
    """Sort messages into new, changed and known ones. One from another branch counts as new."""
    inserted = {item.body.id: item.body for item in loaded.items if not item.seq}
    known = tree.on_branch((body.id for body in bodies), loaded.leaf.seq)
    revisions = defaultdict(list)
    seqs = (row.seq for rows in known.values() for row in rows)
    for seq, _, digest in tree.nodes.revisions_of(seqs):
        revisions[seq].append(digest)

    # A cached reply has the id of an earlier one, so whatever answers an open question is new.
    resends = any(body.role == "human" and body.id in known for body in bodies)
    is_open = not resends and any(item.body.role == "human" for item in loaded.items[-1:])
    new, edits, places = result = Appended([], [], [])
    index_of: dict[str, int] = {}
    previous = 0
    for body in bodies:
        shown = inserted.get(body.id)
        if shown and (shown.role == SUMMARY or repeats(body, shown)):
            is_open = False
            continue
        rows = known.get(body.id, [])
        same = [row for row in rows if holds(tree, row, body, revisions[row.seq])]
        # After a cached reply two nodes hold one message, and a resent history meets both in turn.
        options = (
            [row for row in same if row.seq > previous][:1] or same or (rows if may_edit else [])
        )
        # On its own, a changed answer is an edit even while a question is open.
        answers = is_open and body.role in _ANSWERS and bool(same or places)
        if options and not answers:
            places.append(node := options[-1])
            edits += [] if same else [(node, body)]
            previous, is_open = node.seq, body.role == "human" and node.seq == loaded.leaf.seq
            continue
        if body.digest not in index_of or (answers and new[-1].digest != body.digest):
            index_of[body.digest] = len(new)
            new.append(body)
            is_open = is_open or body.role == "human"
        places.append(index_of[body.digest])
    return result


def is_edit(tree: Tree, match: Match) -> bool:
    """A message that comes back with fewer fields edits nothing, so the fuller one stays."""
    body, item = match
    if not item or not match.is_edit or repeats(body, item.body):
        return False
    latest = tree.node(item.seq).latest
    return latest == item.body.digest or not _repeats_stored(tree, body, [latest])


def holds(tree: Tree, node: NodeRow, body: Body, revisions: Sequence[str] = ()) -> bool:
    """Whether the body repeats the node's first or latest message, or one of `revisions`."""
    digests = [node.latest, node.body, *revisions]
    if body.digest in digests:
        return True
    return node.id_hash == nodes.hash_of(body.id) and _repeats_stored(tree, body, digests)


def _repeats_stored(tree: Tree, body: Body, digests: list[str]) -> bool:
    return any(repeats(body, old) for old in tree.bodies.load(digests).values())


def repeats(new: Body, old: Body) -> bool:
    """Whether `new` is `old` sent again: the same id, role and text, and nothing that `old` lacks.

    A client that keeps messages as JSON sends them back without their usage, thinking or files.
    """
    if new.digest == old.digest:
        return True
    if new.id is None or (new.id, new.role) != (old.id, old.role) or not new.is_message:
        return False
    given, held = new.message(), old.message()
    fields = _fields(held)
    return _content_within(given, held) and all(
        name in fields and _same(value, fields[name]) for name, value in _fields(given).items()
    )


def _content_within(new: BaseMessage, old: BaseMessage) -> bool:
    # LangChain's converters join a message's text blocks with nothing or with a line break.
    if new.text != old.text and new.text != content_text(old.content):
        return _same(new.content, old.content)
    blocks = [] if isinstance(new.content, str) else new.content
    return all(
        isinstance(block, str)
        or block.keys() == {"type", "text"}
        or any(_same(block, held) for held in old.content)
        for block in blocks
    )


def _fields(message: BaseMessage) -> dict[Any, Any]:
    """The fields that say something. LangChain reads a dict's usage into `additional_kwargs`."""
    fields: dict[Any, Any] = {**message.additional_kwargs, **dict(message)}
    for name in ("content", "type", "additional_kwargs"):
        del fields[name]
    fields.update((("response", k), v) for k, v in fields.pop("response_metadata").items())
    if fields.get("status") == "success":
        del fields["status"]
    return {
        name: value
        for name, value in fields.items()
        if value is not None and (not isinstance(value, str | list | dict) or value)
    }


def _same(new: Any, old: Any) -> bool:
    """Equal, or equal once written as JSON, which has no tuples or dates."""
    return to_json(new) == to_json(old) or (is_plain(new) and is_plain(old) and new == old)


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
            return LoadedWindow(window, self._leaf, self._items)
        return LoadedWindow.of(self._leaf, self._items)

    def revise(self, node: NodeRow, body: Body, *, latest: bool = True) -> WindowItem:
        """The item that shows the node as `body`. With `latest`, the transcript shows it too."""
        tree = self._tree
        if self._mode is Mode.DRY:
            return WindowItem(body, node.seq, node.parent)
        numbers = {row.body: row.number for row in tree.nodes.revisions_of([node.seq])}
        numbers[node.body] = 0
        if body.digest not in numbers:
            numbers[body.digest] = len(numbers)
            row = RevisionRow(node.seq, numbers[body.digest], tree.bodies.keep(body).digest)
            tree.nodes.add_revisions([row])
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
        change = ListChange(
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
