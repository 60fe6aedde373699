"""Keeping a subgraph that has its own memory (`checkpointer=True`) on the session's branch.

Such a subgraph goes on from its own newest checkpoint, so a change of branch must reach it too.
"""

from collections.abc import Iterator
from itertools import takewhile

from langchain_session_memory.checkpoints.save import Address, save_update, window_of
from langchain_session_memory.langgraph_compat import NS_END
from langchain_session_memory.storage.tables.checkpoints import Link
from langchain_session_memory.tree.tree import Tree
from langchain_session_memory.tree.window import EMPTY, LoadedWindow


def is_lasting(ns: str) -> bool:
    """Whether the namespace is such a subgraph's. Other subgraphs' names hold a task id."""
    return bool(ns) and NS_END not in ns


def lasting(tree: Tree) -> Iterator[list[Link]]:
    """Each such subgraph's checkpoints, oldest first."""
    names = list(filter(is_lasting, tree.checkpoints.subgraphs()))
    links = tree.checkpoints.links() if names else []
    for ns in names:
        if own := [link for link in links if link.ns == ns and not link.pruned]:
            yield own


def window(tree: Tree, link: Link) -> LoadedWindow:
    return window_of(tree, Address(link.ns, link.id)) or EMPTY


def before(links: list[Link], moment: Link) -> Link | None:
    """The subgraph's newest checkpoint at the time of one of the root's."""
    return next((link for link in reversed(links) if link.order < moment.order), None)


def as_found(tree: Tree, links: list[Link], root: Link) -> Link | None:
    """The subgraph's checkpoint that a run from `root` starts with.

    Where `root` changed the branch, that is the one that rewound the subgraph right after it.
    """
    first = next((link for link in _until_next(tree, links, root) if link.order > root.order), None)
    return first if first and first.outside else before(links, root)


def as_left(tree: Tree, root: Link) -> Iterator[tuple[Link, Link | None]]:
    """Each such subgraph's newest checkpoint, and its newest while `root` was the head."""
    for links in lasting(tree):
        yield links[-1], next(reversed(_until_next(tree, links, root)), None)


def _until_next(tree: Tree, links: list[Link], root: Link) -> list[Link]:
    """Those of a subgraph's checkpoints that precede the root's next one after `root`."""
    roots = (link for link in tree.checkpoints.links() if not link.ns)
    following = next((link for link in roots if link.order > root.order), None)
    return [link for link in links if not following or link.order < following.order]


def rewind(tree: Tree, leaf: int) -> None:
    """Give each such subgraph the messages that it had when the graph first reached `leaf`."""
    for links in lasting(tree):
        reached = (k for k in tree.checkpoints.links_at(leaf) if not k.outside)
        moment = next(reached, None)
        set_messages(tree, links[-1], moment and before(links, moment), leaf)


def set_messages(tree: Tree, newest: Link, to: Link | None, leaf: int) -> None:
    """With no checkpoint to take them from, cut the messages where they leave `leaf`'s branch."""
    current = window(tree, newest)
    loaded = window(tree, to) if to else _cut(tree, current, leaf)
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
