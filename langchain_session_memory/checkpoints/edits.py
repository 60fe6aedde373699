"""Appending, revising and rewinding from outside the graph."""

from collections import defaultdict

from langchain_core.messages import BaseMessage

from langchain_session_memory.checkpoints.save import Address, window_of
from langchain_session_memory.checkpoints.update import (
    refuse_if_dispatched,
    refuse_if_paused,
    save_update,
)
from langchain_session_memory.storage.tables import checkpoints, nodes
from langchain_session_memory.storage.tables.nodes import NodeRow
from langchain_session_memory.tree.body import Body
from langchain_session_memory.tree.recorder import Recorder
from langchain_session_memory.tree.summaries import window_at, with_summary
from langchain_session_memory.tree.tree import Tree
from langchain_session_memory.tree.window import LoadedWindow
from langchain_session_memory.validation import storable


def append(
    tree: Tree, messages_key: str, messages: list[BaseMessage], parent: NodeRow | None
) -> list[int]:
    """Append the messages and return their node numbers, old or new. A summary has none."""
    refuse_if_paused(tree)
    if parent is None:
        refuse_if_dispatched(tree, messages)
    loaded = window_at(tree, parent)
    bodies = [tree.bodies.encode(message) for message in messages]
    stored, on_branch = _known(tree, bodies, loaded.leaf.seq, anywhere=parent is None)
    inserted = {item.body.digest for item in loaded.items if not item.seq}

    new: dict[str, Body] = {}
    revised = False
    for body in bodies:
        if body.digest in stored or body.digest in inserted:
            continue
        if parent is None and (node := on_branch.get(storable(body.id or ""))):
            loaded, revised = _revised(tree, loaded, node, body), True
            stored[body.digest] = node.seq
        else:
            new[body.digest] = body
    extended = Recorder(tree).extend(loaded, list(new.values()))
    added = extended.items[len(loaded.items) :]
    stored.update((item.body.digest, item.seq) for item in added)
    if revised or tree.changed_nodes or (new and parent is None):
        save_update(tree, messages_key, extended, keep_tasks=parent is None)
    return [seq for body in bodies if (seq := stored.get(body.digest))]


def _known(
    tree: Tree, bodies: list[Body], leaf: int, *, anywhere: bool
) -> tuple[dict[str, int], dict[str | None, NodeRow]]:
    """The nodes with the bodies' ids: by each revision's digest, and those on the branch by id."""
    rows = nodes.by_message_id(tree.tx, tree.key, {storable(body.id or "") for body in bodies})
    if not rows:
        return {}, {}
    current = tree.on_path(rows, leaf)
    digests = defaultdict(list)
    for seq, _, digest in nodes.revisions_of(tree.tx, tree.key, (row.seq for row in rows)):
        digests[seq].append(digest)
    candidates = [*rows, *current] if anywhere else current
    stored = {digest: row.seq for row in candidates for digest in (row.body, *digests[row.seq])}
    return stored, {row.message_id: row for row in current}


def checkout(tree: Tree, messages_key: str, leaf: NodeRow) -> None:
    """Make `leaf` the head's. What the graph had trimmed or summarised on its branch stays so."""
    on_path = tree.on_path([leaf], tree.session.leaf)
    loaded = (None if on_path else _as_left(tree, leaf)) or window_at(tree, leaf)
    save_update(tree, messages_key, loaded, keep_tasks=False)


def _as_left(tree: Tree, leaf: NodeRow) -> LoadedWindow | None:
    """The last window that ended at the node, with the revisions and summaries made since."""
    links = checkpoints.links_at(tree.tx, tree.key, leaf.seq)
    left = window_of(tree, Address("", links[-1].id)) if links else None
    if not left or not left.items or left.items[-1].seq != leaf.seq:
        return None
    rows = nodes.get(tree.tx, tree.key, (item.seq for item in left.items))
    revised = {r.seq: tree.latest(r.seq, r.seq - 1)[0] for r in rows if r.latest != r.body}
    left = LoadedWindow.of(leaf, [revised.get(item.seq, item) for item in left.items])
    return LoadedWindow.of(leaf, with_summary(tree, left))


def fold(tree: Tree, messages_key: str, checkpoint_id: str | None) -> None:
    """Put the stored summary into the head, unless the session has gone on from the checkpoint."""
    if tree.session.checkpoint == checkpoint_id:
        loaded = window_at(tree, None)
        if loaded.window != tree.head_window:
            save_update(tree, messages_key, loaded, keep_tasks=True)


def update(tree: Tree, messages_key: str, node: NodeRow, message: BaseMessage) -> None:
    refuse_if_paused(tree)
    refuse_if_dispatched(tree, [message])
    loaded = _revised(tree, tree.head(), node, tree.bodies.encode(message))
    if loaded.window != tree.head_window:
        save_update(tree, messages_key, loaded, keep_tasks=True)


def _revised(tree: Tree, loaded: LoadedWindow, node: NodeRow, body: Body) -> LoadedWindow:
    revision = Recorder(tree).revise(node, body)
    items = [revision if item.seq == node.seq else item for item in loaded.items]
    return LoadedWindow.of(loaded.leaf, items)
