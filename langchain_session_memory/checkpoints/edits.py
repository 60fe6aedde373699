"""Changing the conversation from outside the graph: append, revise, check out, switch, rewind.

A *lasting* subgraph (`checkpointer=True`) has its own memory, and goes on from its own newest
checkpoint. So a change of branch must reach it too.
"""

from collections.abc import Callable, Iterator
from itertools import takewhile

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.base.id import uuid6
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT

from ..errors import NoCheckpointError, SessionBusyError
from ..langgraph_compat import NS_END
from ..storage.tables.checkpoints import Link
from ..storage.tables.nodes import NodeRow
from ..tree.bodies import Body
from ..tree.recorder import Recorder, appended
from ..tree.summaries import as_state, state_at
from ..tree.tree import Tree
from ..tree.window import EMPTY, LoadedWindow
from .load import checkpoint_at
from .save import (
    Address,
    make_newest,
    refuse_if_dispatched,
    refuse_if_paused,
    save_update,
    window_of,
)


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
    loaded, left = state_at(tree, parent), tree.session.leaf
    bodies = [tree.bodies.encode(message) for message in messages]
    new, edits, places = appended(tree, loaded, bodies, may_edit=parent is None)
    for node, body in edits:
        loaded = _revised(tree, loaded, node, body)
    last = tree.session.last_node
    extended = Recorder(tree).extend(loaded, new)
    if created_at is not None:
        tree.backdate(last, created_at)
    if edits or tree.changed_nodes or (new and parent is None):
        save_update(tree, extended, keep_tasks=parent is None)
        if parent and parent.seq != left:
            _rewind_subgraph_messages(tree, parent.seq)
    added = extended.items[len(loaded.items) :]
    seqs = ((added[place] if isinstance(place, int) else place).seq for place in places)
    return list(filter(None, seqs))


def checkout(tree: Tree, leaf: NodeRow) -> None:
    """Make `leaf` the head's. What the graph had trimmed or summarised on its branch stays so."""
    on_path = tree.on_path([leaf], tree.session.leaf)
    loaded = (None if on_path else _as_left(tree, leaf)) or state_at(tree, leaf)
    save_update(tree, loaded, keep_tasks=False)
    _rewind_subgraph_messages(tree, leaf.seq)


def _as_left(tree: Tree, leaf: NodeRow) -> LoadedWindow | None:
    """The last window that ended at the node."""
    links = tree.checkpoints.links_at(leaf.seq)
    left = _window(tree, links[-1]) if links else None
    return refreshed(tree, left) if left and left.items and left.items[-1].seq == leaf.seq else None


def refreshed(tree: Tree, left: LoadedWindow) -> LoadedWindow:
    """An earlier window, with the revisions and summaries made since."""
    return as_state(tree, revised(tree, left))


def revised(tree: Tree, left: LoadedWindow) -> LoadedWindow:
    """An earlier window, with the revisions made since."""
    rows = tree.nodes.get(item.seq for item in left.items)
    latest = {r.seq: tree.latest(r.seq, r.seq - 1)[0] for r in rows if r.latest != r.body}
    return LoadedWindow.of(left.leaf, [latest.get(item.seq, item) for item in left.items])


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


def rewind_to(tree: Tree, node: NodeRow, *, or_checkout: bool) -> Callable[[Tree], None]:
    """Make the head a copy of the checkpoint that `config_at` gives, with its tasks.

    With `or_checkout`, a node that has no checkpoint is checked out. That leaves no task, so it
    suits only a caller who will give the graph an input.
    Returns the work that moves the head back, unless a message or a pause has come since.
    """
    left, left_leaf = tree.session.checkpoint, tree.session.leaf
    try:
        target = checkpoint_at(tree, node)
    except NoCheckpointError:
        if not or_checkout:
            raise
        checkout(tree, node)
    else:
        _copy(tree, target, _window(tree, target))
        rewind_subgraphs(tree, target.id)
    start = tree.node(tree.session.leaf)

    def undo(tree: Tree) -> None:
        leaf = tree.node(tree.session.leaf)
        if tree.checkpoints.is_paused() or (leaf.seq, leaf.latest) != (start.seq, start.latest):
            return
        if link := _link(tree, left):
            _return_to(tree, link)
        else:
            checkout(tree, tree.node(left_leaf))

    return undo


def start_from(tree: Tree, checkpoint_id: str) -> None:
    """Before a run from an old checkpoint. LangGraph rewinds only the subgraphs that it replays."""
    row = tree.checkpoints.get("", checkpoint_id)
    if row and any(lasting_subgraphs(tree)):
        # A hidden copy marks when the head's branch was left, so that `switch` can return to it.
        mark = row._replace(id=str(uuid6()), outside=True, pruned=True, era=tree.session.era)
        tree.checkpoints.put(mark)
        rewind_subgraphs(tree, checkpoint_id)


def rewind_subgraphs(tree: Tree, checkpoint_id: str) -> None:
    """Give each subgraph with its own memory the state that it had at a root checkpoint."""
    if not (link := _link(tree, checkpoint_id)):
        return
    for links in lasting_subgraphs(tree):
        if (then := _subgraph_as_found(tree, links, link)) is None:
            _set_subgraph_messages(tree, links[-1], None, link.leaf)
        elif then != links[-1]:
            _copy(tree, then, _window(tree, then))


def _link(tree: Tree, checkpoint_id: str | None) -> Link | None:
    found = tree.checkpoints.links_from("", checkpoint_id, 1) if checkpoint_id else ()
    return next((link for link in found if link.id == checkpoint_id and not link.pruned), None)


def _return_to(tree: Tree, link: Link) -> None:
    """Make a former head current, with the subgraphs as they were when it was left."""
    if link.id == tree.session.checkpoint:
        return
    earlier = list(_subgraphs_as_left(tree, link))
    _resume(tree, link, refreshed(tree, _window(tree, link)))
    for newest, then in earlier:
        if then is None:
            _set_subgraph_messages(tree, newest, None, link.leaf)
        elif then != newest:
            _resume(tree, then, _window(tree, then))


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
    """Make an earlier checkpoint the newest: a copy of it, or itself if its step is unfinished."""
    # A copy has other task ids, so it would lose a pause and run its finished tasks again.
    if not tree.checkpoints.writes_at(link.ns, [link.id], [INTERRUPT, ERROR]):
        _copy(tree, link, loaded)
        return
    make_newest(tree, link.ns, link.id)
    if not link.ns:
        paused = _window(tree, link)
        if revised(tree, paused).window != paused.window:
            raise SessionBusyError(
                f"That branch of session {tree.session.id!r} is halfway through a step, which "
                "would go on without a later change to one of its messages. Abandon the step "
                "with session.checkout() of the branch's last message."
            )
        tree.move_head(link.id, paused.leaf, paused.window.overlays)


def _copy(tree: Tree, link: Link, loaded: LoadedWindow) -> None:
    save_update(tree, loaded, keep_tasks=True, parent=Address(link.ns, link.id))


def is_lasting(ns: str) -> bool:
    """Whether a subgraph with its own memory has this namespace. The others' hold a task id."""
    return bool(ns) and NS_END not in ns


def lasting_subgraphs(tree: Tree) -> Iterator[list[Link]]:
    """The checkpoints of each subgraph that has its own memory, oldest first."""
    names = list(filter(is_lasting, tree.checkpoints.subgraphs()))
    links = tree.checkpoints.links() if names else []
    for ns in names:
        if own := [link for link in links if link.ns == ns and not link.pruned]:
            yield own


def _window(tree: Tree, link: Link) -> LoadedWindow:
    return window_of(tree, Address(link.ns, link.id)) or EMPTY


def _before(links: list[Link], moment: Link) -> Link | None:
    """The subgraph's newest checkpoint at the time of one of the root's."""
    return next((link for link in reversed(links) if link.order < moment.order), None)


def _subgraph_as_found(tree: Tree, links: list[Link], root: Link) -> Link | None:
    """The subgraph's checkpoint that a run from `root` starts with.

    Where `root` changed the branch, that is the one that rewound the subgraph right after it.
    """
    first = next((link for link in _until_next(tree, links, root) if link.order > root.order), None)
    return first if first and first.outside else _before(links, root)


def _subgraphs_as_left(tree: Tree, root: Link) -> Iterator[tuple[Link, Link | None]]:
    """Each lasting subgraph's newest checkpoint, and its newest while `root` was the head."""
    for links in lasting_subgraphs(tree):
        yield links[-1], next(reversed(_until_next(tree, links, root)), None)


def _until_next(tree: Tree, links: list[Link], root: Link) -> list[Link]:
    """Those of a subgraph's checkpoints that precede the root's next one after `root`."""
    roots = (link for link in tree.checkpoints.links() if not link.ns)
    following = next((link for link in roots if link.order > root.order), None)
    return [link for link in links if not following or link.order < following.order]


def _rewind_subgraph_messages(tree: Tree, leaf: int) -> None:
    """Give each lasting subgraph the messages that it had when the graph first reached `leaf`."""
    for links in lasting_subgraphs(tree):
        reached = (k for k in tree.checkpoints.links_at(leaf) if not k.outside)
        moment = next(reached, None)
        _set_subgraph_messages(tree, links[-1], moment and _before(links, moment), leaf)


def _set_subgraph_messages(tree: Tree, newest: Link, to: Link | None, leaf: int) -> None:
    """Give a subgraph the messages that it had at `to`, or with None those on `leaf`'s branch."""
    current = _window(tree, newest)
    loaded = _window(tree, to) if to else _cut(tree, current, leaf)
    if loaded.window != current.window:
        parent = Address(newest.ns, newest.id)
        save_update(tree, loaded, keep_tasks=False, parent=parent)


def _cut(tree: Tree, loaded: LoadedWindow, leaf: int) -> LoadedWindow:
    ids = [item.body.id for item in loaded.items]
    abandoned = tree.with_ids(ids).keys() - tree.on_branch(ids, leaf).keys()
    # Nodes are numbered as they are said, so a private one above `leaf` came after it.
    items = list(takewhile(lambda i: i.seq <= leaf and i.body.id not in abandoned, loaded.items))
    if len(items) == len(loaded.items):
        return loaded
    return LoadedWindow.of(tree.node(max((item.seq for item in items), default=0)), items)
