"""Appending, revising and rewinding from outside the graph."""

from collections import defaultdict

from langchain_core.messages import BaseMessage

from langchain_session_memory.checkpoints.updates import refuse_if_paused, save_update
from langchain_session_memory.ids import storable
from langchain_session_memory.storage import nodes
from langchain_session_memory.storage.nodes import NodeRow
from langchain_session_memory.tree.body import Body
from langchain_session_memory.tree.folding import contents_at
from langchain_session_memory.tree.recorder import Recorder
from langchain_session_memory.tree.tree import Tree
from langchain_session_memory.tree.window import Contents


def append(
    tree: Tree, messages_key: str, messages: list[BaseMessage], parent: NodeRow | None
) -> list[int]:
    """The node of each message, new or not. What can be no node has none."""
    refuse_if_paused(tree)
    contents = contents_at(tree, parent)
    bodies = [tree.bodies.encode(message) for message in messages]
    stored, on_branch = _known(tree, bodies, contents.leaf.seq, anywhere=parent is None)
    inserted = {entry.body.digest for entry in contents.entries if not entry.seq}

    new: dict[str, Body] = {}
    revised = False
    for body in bodies:
        if body.digest in stored or body.digest in inserted:
            continue
        if parent is None and (node := on_branch.get(storable(body.id or ""))):
            contents, revised = _revised(tree, contents, node, body), True
            stored[body.digest] = node.seq
        else:
            new[body.digest] = body
    extended = Recorder(tree).extend(contents, list(new.values()))
    added = extended.entries[len(contents.entries) :]
    stored.update((entry.body.digest, entry.seq) for entry in added)
    if revised or tree.spoken or (new and parent is None):
        save_update(tree, messages_key, extended, keep_tasks=parent is None)
    return [seq for body in bodies if (seq := stored.get(body.digest))]


def _known(
    tree: Tree, bodies: list[Body], leaf: int, *, anywhere: bool
) -> tuple[dict[str, int], dict[str | None, NodeRow]]:
    """The nodes that have these ids: by the digest of each revision, and on the branch by id."""
    rows = nodes.by_message_id(tree.tx, tree.key, {storable(body.id or "") for body in bodies})
    if not rows:
        return {}, {}
    path = tree.path(leaf, rows[0].seq)
    current = [row for row in rows if path.holds(row.seq)]
    digests = defaultdict(list)
    for seq, _, digest in nodes.revisions_of(tree.tx, tree.key, (row.seq for row in rows)):
        digests[seq].append(digest)
    candidates = [*rows, *current] if anywhere else current
    stored = {digest: row.seq for row in candidates for digest in (row.body, *digests[row.seq])}
    return stored, {row.message_id: row for row in current}


def fold(tree: Tree, messages_key: str, checkpoint_id: str | None) -> None:
    """Put the stored summary into the head, unless the session has gone on from the checkpoint."""
    if tree.session.checkpoint == checkpoint_id:
        contents = contents_at(tree, None)
        if contents.window != tree.head_window:
            save_update(tree, messages_key, contents, keep_tasks=True)


def update(tree: Tree, messages_key: str, node: NodeRow, message: BaseMessage) -> None:
    refuse_if_paused(tree)
    contents = _revised(tree, tree.head(), node, tree.bodies.encode(message))
    if contents.window != tree.head_window:
        save_update(tree, messages_key, contents, keep_tasks=True)


def _revised(tree: Tree, contents: Contents, node: NodeRow, body: Body) -> Contents:
    revision = Recorder(tree).revise(node, body)
    entries = [revision if entry.seq == node.seq else entry for entry in contents.entries]
    return Contents.of(contents.leaf, entries)
