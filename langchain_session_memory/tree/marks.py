"""Keeping the marks that facts go by true as the conversation changes.

Whether a source is on its current branch is stored, so that reading facts visits no session. Every
write keeps that up, also in a process that has no `Facts`. A session with no marks pays nothing.
"""

from collections.abc import Callable, Iterable
from contextvars import Context, copy_context
from functools import partial

from ..storage.tables import facts
from ..storage.tables.sessions import Privacy
from ..times import now
from .tree import Tree

Wake = Callable[[str, Context], None]
"""Tells the background that a user has unread messages, written in this context."""


def private_among(tree: Tree, seqs: Iterable[int], *, to_itself: bool = False) -> set[int]:
    """Those of the nodes that are private, or with `to_itself` hidden even from their session."""
    if tree.session.privacy == Privacy.WHOLE and not to_itself:
        return set(seqs)
    marks = tree.marks.private(seqs).values() if tree.session.privacy else ()
    return {mark.seq for mark in marks if mark.forgotten or not to_itself}


def keep_current(tree: Tree, wake: Wake | None) -> None:
    """The marks' part in a write. With `wake`, what it has added is queued to be read."""
    session, found = tree.session, tree.found
    if not session.user_id:
        return

    joined, has_left = _moved(tree)
    revised = {seq for seq, _ in tree.changed_nodes if seq <= found.last_node}
    returned = {seq for seq in joined if seq <= found.last_node}
    if found.is_read and found.user_id and found.owner != session.owner:
        _change_owner(tree, found.user_id)
    elif found.is_read and revised:
        _keep_readings(tree, revised)

    said = {seq for seq, body in tree.changed_nodes if body.role == "human"}
    if wake and session.privacy != Privacy.WHOLE and (unread := said | returned):
        tree.marks.enqueue(session.user_id, min(unread) - 1, now())
        tree.tx.on_success.append(partial(wake, session.user_id, copy_context()))
    # A copy or an import has just brought its marks along.
    if session.is_read and (has_left or revised or returned or not found.is_read):
        update_sources(tree)


def _moved(tree: Tree) -> tuple[list[int], bool]:
    """The nodes that have joined the current branch, and whether any have left it."""
    old, new, joined = tree.found.leaf, tree.session.leaf, []
    while new and new != old:
        if new > old:
            joined.append(new)
            new = tree.node(new).parent
        else:
            old = tree.node(old).parent
    return joined, new != tree.found.leaf


def _change_owner(tree: Tree, former: str) -> None:
    """A source counts only for the owner that it was read for, so the new one reads anew."""
    tree.marks.remove_readings(seq for seq, _ in tree.marks.readings())
    facts.changed(tree.tx, former)


def _keep_readings(tree: Tree, revised: set[int]) -> None:
    """A revision that leaves the text as it was said, such as one of its metadata, is not news."""
    read = tree.marks.readings(revised)
    for seq, old in read:
        if (seq, new := tree.node(seq).latest) not in read:
            bodies = tree.bodies.load([old, new])
            if bodies[old].message().text == bodies[new].message().text:
                tree.marks.rebind(seq, old, new)
                read.append((seq, new))


def update_sources(tree: Tree) -> None:
    """Work out which of the session's sources count, and tell the user's chats of a change."""
    sources = tree.marks.sources()
    rows = sorted(tree.nodes.get({source.seq for source in sources}))
    current = {(row.seq, row.latest) for row in tree.on_path(rows, tree.session.leaf)}
    wrong = [source for source in sources if source.live != ((source.seq, source.body) in current)]
    tree.marks.put_sources(source._replace(live=not source.live) for source in wrong)
    if wrong or (sources and not tree.found.is_read):
        facts.changed(tree.tx, str(tree.session.user_id))
