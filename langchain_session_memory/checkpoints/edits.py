"""Appending, revising and rewinding from outside the graph."""

from collections import defaultdict

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.types import TASKS

from langchain_session_memory.checkpoints.format import record_of
from langchain_session_memory.checkpoints.save import Address, contents_of
from langchain_session_memory.checkpoints.update import refuse_if_paused, save_update
from langchain_session_memory.errors import SessionBusyError
from langchain_session_memory.messages import calls_of
from langchain_session_memory.storage.tables import checkpoints, nodes
from langchain_session_memory.storage.tables.nodes import NodeRow
from langchain_session_memory.tree.body import Body
from langchain_session_memory.tree.recorder import Recorder
from langchain_session_memory.tree.summaries import contents_at, folded
from langchain_session_memory.tree.tree import Tree
from langchain_session_memory.tree.window import Contents
from langchain_session_memory.validation import storable


def append(
    tree: Tree, messages_key: str, messages: list[BaseMessage], parent: NodeRow | None
) -> list[int]:
    """The node of each message, new or not. What can be no node has none."""
    refuse_if_paused(tree)
    if parent is None:
        _refuse_if_dispatched(tree, messages)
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
    current = tree.on_path(rows, leaf)
    digests = defaultdict(list)
    for seq, _, digest in nodes.revisions_of(tree.tx, tree.key, (row.seq for row in rows)):
        digests[seq].append(digest)
    candidates = [*rows, *current] if anywhere else current
    stored = {digest: row.seq for row in candidates for digest in (row.body, *digests[row.seq])}
    return stored, {row.message_id: row for row in current}


def _refuse_if_dispatched(tree: Tree, messages: list[BaseMessage]) -> None:
    """A pending task has its own copy of its tool call, which no change here would reach."""
    entries = tree.head().entries
    if not entries or entries[-1].body.role != "ai" or not tree.session.checkpoint:
        return
    asking = entries[-1].body.message()
    ids = {call.get("id") for call in calls_of(asking)}
    edits = any(m.id == asking.id and calls_of(m) != calls_of(asking) for m in messages)
    if ids and (edits or any(getattr(m, "tool_call_id", "") in ids for m in messages)):
        row = checkpoints.get(tree.tx, tree.key, "", tree.session.checkpoint)
        if row and record_of(tree, row).values.get(TASKS, [[]]) != [[]]:
            raise SessionBusyError(
                f"The tool calls of session {tree.session.id!r} are about to run as they stand. "
                "Change them with the graph's update_state(), or drop them with session.checkout()."
            )


def checkout(tree: Tree, messages_key: str, leaf: NodeRow) -> None:
    """Back on another branch, what the graph had trimmed or summarised there stays so."""
    on_path = tree.on_path([leaf], tree.session.leaf)
    contents = (None if on_path else _as_left(tree, leaf)) or contents_at(tree, leaf)
    save_update(tree, messages_key, contents, keep_tasks=False)


def _as_left(tree: Tree, leaf: NodeRow) -> Contents | None:
    """The last window that ended at the node, with the revisions and summaries made since."""
    links = checkpoints.links_at(tree.tx, tree.key, leaf.seq)
    left = contents_of(tree, Address("", links[-1].id)) if links else None
    if not left or not left.entries or left.entries[-1].seq != leaf.seq:
        return None
    rows = nodes.get(tree.tx, tree.key, (entry.seq for entry in left.entries))
    revised = {r.seq: tree.latest(r.seq, r.seq - 1)[0] for r in rows if r.latest != r.body}
    left = Contents.of(leaf, [revised.get(entry.seq, entry) for entry in left.entries])
    return Contents.of(leaf, folded(tree, left))


def fold(tree: Tree, messages_key: str, checkpoint_id: str | None) -> None:
    """Put the stored summary into the head, unless the session has gone on from the checkpoint."""
    if tree.session.checkpoint == checkpoint_id:
        contents = contents_at(tree, None)
        if contents.window != tree.head_window:
            save_update(tree, messages_key, contents, keep_tasks=True)


def update(tree: Tree, messages_key: str, node: NodeRow, message: BaseMessage) -> None:
    refuse_if_paused(tree)
    _refuse_if_dispatched(tree, [message])
    contents = _revised(tree, tree.head(), node, tree.bodies.encode(message))
    if contents.window != tree.head_window:
        save_update(tree, messages_key, contents, keep_tasks=True)


def _revised(tree: Tree, contents: Contents, node: NodeRow, body: Body) -> Contents:
    revision = Recorder(tree).revise(node, body)
    entries = [revision if entry.seq == node.seq else entry for entry in contents.entries]
    return Contents.of(contents.leaf, entries)
