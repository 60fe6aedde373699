"""Deleting a session's messages, a whole session, or all that belongs to a user."""

import logging
from collections.abc import Callable, Iterable
from functools import partial

from langchain_session_memory.index.tables import ENTRIES, MESSAGES
from langchain_session_memory.maintenance.erase import erase_quotes
from langchain_session_memory.maintenance.quotes import Quoted, sources_in
from langchain_session_memory.storage.caller import OPERATOR, Caller
from langchain_session_memory.storage.tables import blocks, metadata, sessions
from langchain_session_memory.storage.times import now
from langchain_session_memory.storage.transaction import Transaction
from langchain_session_memory.store import LockedTree, Store
from langchain_session_memory.tree.window import EMPTY

logger = logging.getLogger(__name__)


def destroy(
    store: Store,
    session_ids: Iterable[str],
    work: Callable[[LockedTree], None],
    caller: Caller = OPERATOR,
    idle_since: int | None = None,
) -> list[str]:
    """Clear or delete sessions, then erase what their owners' other sessions recalled from them.

    With `idle_since`, a session that was used since then stays. Returns the ids of the rest.
    """
    gone: dict[str, dict[str, str]] = {}

    def run(tree: LockedTree) -> bool:
        if idle_since is not None and tree.session.updated_at >= idle_since:
            return False
        if owner := tree.session.user_id:
            gone.setdefault(owner, {}).update(sources_in(tree))
        work(tree)
        return True

    done = [name for name in session_ids if store.write_existing(name, run, caller)]
    for owner, sources in gone.items():
        # A message that a fork still holds is not gone, so its quotes stay.
        for name in store.database.read(partial(sessions.ids, owner=owner)):
            for source in store.read(name, sources_in):
                sources.pop(source, None)
        for failure in erase_quotes(store, owner, Quoted(set(sources), set(sources.values()))):
            logger.warning("%s", failure)
    if done:
        store.database.empty_log()
    return done


def clear(tree: LockedTree) -> None:
    """Empty a session. Node numbers are not reset, so an old node id never names a new node."""
    session = tree.session
    sessions.empty(tree.tx, tree.key)
    session.last_call = 0
    MESSAGES.erase(tree.tx, tree.key)
    for block in blocks.owned_by(tree.tx, "session", session.id):
        blocks.remove_following(tree.tx, block.key)
    tree.move_head(EMPTY.window, 0)
    session.checkpoint, session.updated_at = None, now()
    if session.title_node:
        session.title, session.title_node = None, 0
    # A run under way sees either change at its next read or write, and fails.
    session.clears, session.lease = session.clears + 1, 0
    session.invalidate_caches()


def delete_session(tree: LockedTree) -> None:
    clear(tree)
    _delete_blocks(tree.tx, "session", tree.session.id)
    metadata.set_tags(tree.tx, tree.key, ())
    sessions.remove(tree.tx, tree.session)


def delete_user(store: Store, user_id: str) -> None:
    for session_id in store.database.read(lambda tx: sessions.ids(tx, user_id)):
        store.write_existing(session_id, delete_session, Caller(user_id))
    store.database.write(None, lambda tx: _delete_blocks(tx, "user", user_id))
    store.database.wipe()


def _delete_blocks(tx: Transaction, scope: str, owner: str) -> None:
    for block in blocks.owned_by(tx, scope, owner):
        blocks.remove(tx, block.key)
        ENTRIES.erase(tx, block.key)
