"""Deleting a session's messages, a whole session, or all that belongs to a user."""

import logging
from collections.abc import Callable

from langchain_session_memory.erasure.erase import with_quotes
from langchain_session_memory.erasure.quotes import Quoted, quoted_from
from langchain_session_memory.runs.state import OPERATOR, Caller
from langchain_session_memory.search.index import ENTRIES, MESSAGES
from langchain_session_memory.storage.tables import blocks, sessions
from langchain_session_memory.storage.tables.nodes import ROOT
from langchain_session_memory.storage.transaction import Transaction
from langchain_session_memory.tree.tree import Tree
from langchain_session_memory.tree.unit_of_work import Trees

logger = logging.getLogger(__name__)


def destroy(
    trees: Trees, session_id: str, work: Callable[[Tree], None], caller: Caller = OPERATOR
) -> None:
    """Clear or delete a session, with what its owner's other sessions recalled from it."""
    destroy_if(trees, session_id, work, lambda _: True, caller)
    trees.database.empty_log()


def destroy_if(
    trees: Trees,
    session_id: str,
    work: Callable[[Tree], None],
    is_due: Callable[[Tree], bool],
    caller: Caller = OPERATOR,
) -> bool:
    """False if the session is not stored or not due. The caller empties SQLite's log."""
    done = False

    def run(tree: Tree, quoted: Quoted) -> None:
        nonlocal done
        if done := is_due(tree):
            quoted.sources |= quoted_from(trees, tree)
            work(tree)

    for failure in with_quotes(trees, session_id, run, caller) or ():
        logger.warning("%s", failure)
    return done


def clear(tree: Tree) -> None:
    """Empty a session. Node numbers are not reset, so an old node id never names a new node."""
    session = tree.session
    sessions.empty(tree.tx, tree.key)
    session.last_call = 0
    MESSAGES.erase(tree.tx, tree.key)
    for block in blocks.owned_by(tree.tx, "session", session.id):
        blocks.remove_following(tree.tx, block.key)
    tree.move_head(None, ROOT, b"")
    if session.title_node:
        session.title, session.title_node = None, 0
    # A run under way sees either change at its next read or write, and fails.
    session.clears, session.lease = session.clears + 1, 0
    session.invalidate_caches()


def delete_session(tree: Tree) -> None:
    clear(tree)
    _delete_blocks(tree.tx, "session", tree.session.id)
    tree.erasures.remove()
    tree.metadata.set_tags(())
    sessions.remove(tree.tx, tree.session)


def delete_user(trees: Trees, user_id: str) -> None:
    # A session may be forked before its turn comes.
    while ids := trees.database.read(lambda tx: sessions.ids(tx, user_id)):
        for session_id in reversed(ids):  # Newer ones quote older ones, and need no erasing then.
            destroy_if(trees, session_id, delete_session, lambda t: t.session.user_id == user_id)
    trees.database.write(None, lambda tx: _delete_blocks(tx, "user", user_id))
    trees.database.wipe()


def _delete_blocks(tx: Transaction, scope: str, owner: str) -> None:
    for block in blocks.owned_by(tx, scope, owner):
        blocks.remove(tx, block.key)
        ENTRIES.erase(tx, block.key)
