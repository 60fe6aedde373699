"""Making an earlier checkpoint current again, with all of the graph's state."""

from langgraph.checkpoint.serde.types import ERROR, INTERRUPT

from langchain_session_memory.checkpoints import edits, subgraphs
from langchain_session_memory.checkpoints.load import checkpoint_at
from langchain_session_memory.checkpoints.save import Address
from langchain_session_memory.checkpoints.update import save_update
from langchain_session_memory.storage.tables import checkpoints, nodes
from langchain_session_memory.storage.tables.checkpoints import Link
from langchain_session_memory.storage.tables.nodes import NodeRow
from langchain_session_memory.storage.times import now
from langchain_session_memory.tree.tree import Tree
from langchain_session_memory.tree.window import LoadedWindow


def switch(tree: Tree, messages_key: str, node: NodeRow) -> None:
    """Go to the newest branch through the node. With no checkpoint left there, check it out."""
    leaf = _newest_leaf(tree, node)
    link = _last_state(checkpoints.links_at(tree.tx, tree.key, leaf.seq))
    if link is None:
        edits.checkout(tree, messages_key, leaf)
    elif link.id != tree.session.checkpoint:
        earlier = list(subgraphs.as_left(tree, link))
        _resume(tree, messages_key, link, edits.refreshed(tree, subgraphs.window(tree, link)))
        for newest, then in earlier:
            if then is None:
                subgraphs.set_messages(tree, messages_key, newest, None, leaf.seq)
            elif then != newest:
                _resume(tree, messages_key, then, subgraphs.window(tree, then))


def rewind(tree: Tree, messages_key: str, node: NodeRow) -> None:
    """Make the head a copy of the checkpoint that `config_at` gives, with its tasks."""
    link = checkpoint_at(tree, node)
    _copy(tree, messages_key, link, subgraphs.window(tree, link))
    for links in subgraphs.lasting(tree):
        if (then := subgraphs.before(links, link)) is None:
            subgraphs.set_messages(tree, messages_key, links[-1], None, node.seq)
        elif then != links[-1]:
            _copy(tree, messages_key, then, subgraphs.window(tree, then))


def _newest_leaf(tree: Tree, node: NodeRow) -> NodeRow:
    below = {node.seq}
    for row in nodes.between(tree.tx, tree.key, node.seq + 1, tree.session.last_node):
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


def _resume(tree: Tree, messages_key: str, link: Link, loaded: LoadedWindow) -> None:
    """A copy has other task ids, so it would lose a pause and run its finished tasks again."""
    if not checkpoints.writes_at(tree.tx, tree.key, link.ns, [link.id], [INTERRUPT, ERROR]):
        _copy(tree, messages_key, link, loaded)
        return
    session = tree.session
    session.era += 1
    checkpoints.set_era(tree.tx, tree.key, link.ns, link.id, session.era)
    if not link.ns:
        paused = subgraphs.window(tree, link)
        session.checkpoint, session.updated_at = link.id, now()
        tree.move_head(paused.window, paused.leaf.depth)


def _copy(tree: Tree, messages_key: str, link: Link, loaded: LoadedWindow) -> None:
    save_update(tree, messages_key, loaded, keep_tasks=True, parent=Address(link.ns, link.id))
