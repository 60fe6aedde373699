"""Changing the conversation from outside the graph: append, revise, check out, switch, rewind."""

from collections.abc import Callable

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.base.id import uuid6
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT

from langchain_session_memory.checkpoints import subgraphs
from langchain_session_memory.checkpoints.load import checkpoint_at
from langchain_session_memory.checkpoints.save import (
    Address,
    make_newest,
    refuse_if_dispatched,
    refuse_if_paused,
    save_update,
)
from langchain_session_memory.errors import SessionBusyError
from langchain_session_memory.storage.tables import checkpoints
from langchain_session_memory.storage.tables.checkpoints import Link
from langchain_session_memory.storage.tables.nodes import NodeRow
from langchain_session_memory.tree.bodies import Body
from langchain_session_memory.tree.recorder import Recorder, appended
from langchain_session_memory.tree.summaries import window_at, with_summary
from langchain_session_memory.tree.tree import Tree
from langchain_session_memory.tree.window import LoadedWindow


def append(
    tree: Tree,
    messages: list[BaseMessage],
    parent: NodeRow | None,
    created_at: int | None = None,
    *,
    inside: bool = False,
) -> list[int]:
    """Append the messages and return their node numbers, old or new. A summary has none.

    `inside` says that a node of the running graph is calling, which may be resuming a pause.
    """
    if not inside:
        refuse_if_paused(tree)
    if parent is None:
        refuse_if_dispatched(tree, messages)
    loaded, left = window_at(tree, parent), tree.session.leaf
    bodies = [tree.bodies.encode(message) for message in messages]
    new, edits, places = appended(tree, loaded, bodies, may_edit=parent is None)
    for node, body in edits:
        loaded = _revised(tree, loaded, node, body)
    last = tree.session.last_node
    extended = Recorder(tree).extend(loaded, new)
    if created_at is not None:
        tree.nodes.backdate(last, created_at)
    if edits or tree.changed_nodes or (new and parent is None):
        save_update(tree, extended, keep_tasks=parent is None)
        if parent and parent.seq != left:
            subgraphs.rewind(tree, parent.seq)
    added = extended.items[len(loaded.items) :]
    seqs = ((added[place] if isinstance(place, int) else place).seq for place in places)
    return list(filter(None, seqs))


def checkout(tree: Tree, leaf: NodeRow) -> None:
    """Make `leaf` the head's. What the graph had trimmed or summarised on its branch stays so."""
    on_path = tree.on_path([leaf], tree.session.leaf)
    loaded = (None if on_path else _as_left(tree, leaf)) or window_at(tree, leaf)
    save_update(tree, loaded, keep_tasks=False)
    subgraphs.rewind(tree, leaf.seq)


def _as_left(tree: Tree, leaf: NodeRow) -> LoadedWindow | None:
    """The last window that ended at the node."""
    links = tree.checkpoints.links_at(leaf.seq)
    left = subgraphs.window(tree, links[-1]) if links else None
    return refreshed(tree, left) if left and left.items and left.items[-1].seq == leaf.seq else None


def refreshed(tree: Tree, left: LoadedWindow) -> LoadedWindow:
    """An earlier window, with the revisions and summaries made since."""
    return LoadedWindow.of(left.leaf, with_summary(tree, revised(tree, left)))


def revised(tree: Tree, left: LoadedWindow) -> LoadedWindow:
    """An earlier window, with the revisions made since."""
    rows = tree.nodes.get(item.seq for item in left.items)
    latest = {r.seq: tree.latest(r.seq, r.seq - 1)[0] for r in rows if r.latest != r.body}
    return LoadedWindow.of(left.leaf, [latest.get(item.seq, item) for item in left.items])


def store_fold(tree: Tree, checkpoint_id: str | None) -> None:
    """Put the stored summary into the head, unless the session has gone on from the checkpoint."""
    if tree.session.checkpoint == checkpoint_id:
        loaded = window_at(tree, None)
        if loaded.window != tree.head_window:
            save_update(tree, loaded, keep_tasks=True)


def update(tree: Tree, node: NodeRow, message: BaseMessage, *, inside: bool = False) -> None:
    if not inside:
        refuse_if_paused(tree)
    refuse_if_dispatched(tree, [message])
    loaded = _revised(tree, tree.head(), node, tree.bodies.encode(message))
    if loaded.window != tree.head_window:
        save_update(tree, loaded, keep_tasks=True)


def _revised(tree: Tree, loaded: LoadedWindow, node: NodeRow, body: Body) -> LoadedWindow:
    revision = Recorder(tree).revise(node, body)
    items = [revision if item.seq == node.seq else item for item in loaded.items]
    return LoadedWindow.of(loaded.leaf, items)


def switch(tree: Tree, node: NodeRow) -> None:
    """Go to the newest branch through the node. With no checkpoint left there, check it out."""
    leaf = _newest_leaf(tree, node)
    link = _last_state(tree.checkpoints.links_at(leaf.seq))
    if link is None:
        checkout(tree, leaf)
    else:
        _return_to(tree, link)


def rewind_to(tree: Tree, node: NodeRow) -> Callable[[Tree], None]:
    """Make the head a copy of the checkpoint that `config_at` gives, with its tasks.

    Returns the work that moves the head back, unless a message or a pause has come since.
    """
    left, target = tree.session.checkpoint, checkpoint_at(tree, node)
    _copy(tree, target, subgraphs.window(tree, target))
    rewind_subgraphs(tree, target.id)
    start = tree.node(tree.session.leaf)

    def undo(tree: Tree) -> None:
        leaf = tree.node(tree.session.leaf)
        is_idle = not checkpoints.heads_with_write(tree.tx, [tree.key], INTERRUPT)
        is_unchanged = (leaf.seq, leaf.latest) == (start.seq, start.latest)
        if is_idle and is_unchanged and (link := _link(tree, left)):
            _return_to(tree, link)

    return undo


def start_from(tree: Tree, checkpoint_id: str) -> None:
    """Before a run from an old checkpoint. LangGraph rewinds only the subgraphs that it replays."""
    row = tree.checkpoints.get("", checkpoint_id)
    if row and any(subgraphs.lasting(tree)):
        # A hidden copy marks when the head's branch was left, so that `switch` can return to it.
        mark = row._replace(id=str(uuid6()), outside=True, pruned=True, era=tree.session.era)
        tree.checkpoints.put(mark)
        rewind_subgraphs(tree, checkpoint_id)


def rewind_subgraphs(tree: Tree, checkpoint_id: str) -> None:
    """Give each subgraph with its own memory the state that it had at a root checkpoint."""
    if not (link := _link(tree, checkpoint_id)):
        return
    for links in subgraphs.lasting(tree):
        if (then := subgraphs.as_found(tree, links, link)) is None:
            subgraphs.set_messages(tree, links[-1], None, link.leaf)
        elif then != links[-1]:
            _copy(tree, then, subgraphs.window(tree, then))


def _link(tree: Tree, checkpoint_id: str | None) -> Link | None:
    found = tree.checkpoints.links_from("", checkpoint_id, 1) if checkpoint_id else ()
    return next((link for link in found if link.id == checkpoint_id and not link.pruned), None)


def _return_to(tree: Tree, link: Link) -> None:
    """Make a former head current, with the subgraphs as they were when it was left."""
    if link.id == tree.session.checkpoint:
        return
    earlier = list(subgraphs.as_left(tree, link))
    _resume(tree, link, refreshed(tree, subgraphs.window(tree, link)))
    for newest, then in earlier:
        if then is None:
            subgraphs.set_messages(tree, newest, None, link.leaf)
        elif then != newest:
            _resume(tree, then, subgraphs.window(tree, then))


def _newest_leaf(tree: Tree, node: NodeRow) -> NodeRow:
    below = {node.seq}
    for row in tree.nodes.between(node.seq + 1, tree.session.last_node):
        if row.parent in below and not row.hidden:
            below.add(row.seq)
            node = row
    return node


def _last_state(links: list[Link]) -> Link | None:
    """Of the checkpoints at a leaf, the last that was not checked out from another branch."""
    chosen = None
    for link in links:
        follows = chosen is None or not link.outside or link.parent == chosen.id
        if follows and link.source != "input":
            chosen = link
    return chosen


def _resume(tree: Tree, link: Link, loaded: LoadedWindow) -> None:
    """A copy has other task ids, so it would lose a pause and run its finished tasks again."""
    if not tree.checkpoints.writes_at(link.ns, [link.id], [INTERRUPT, ERROR]):
        _copy(tree, link, loaded)
        return
    make_newest(tree, link.ns, link.id)
    if not link.ns:
        paused = subgraphs.window(tree, link)
        if revised(tree, paused).window != paused.window:
            raise SessionBusyError(
                f"That branch of session {tree.session.id!r} is halfway through a step, which "
                "would go on without a later change to one of its messages. Abandon the step "
                "with session.checkout() of the branch's last message."
            )
        tree.move_head(link.id, paused.leaf, paused.window.overlays)


def _copy(tree: Tree, link: Link, loaded: LoadedWindow) -> None:
    save_update(tree, loaded, keep_tasks=True, parent=Address(link.ns, link.id))
