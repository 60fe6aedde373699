"""Running a search over the store."""

from langchain_session_memory.index.backends import MESSAGES, damaged, require_index
from langchain_session_memory.search.hits import Hit, hits
from langchain_session_memory.search.query import Query
from langchain_session_memory.search.ranking import rank
from langchain_session_memory.storage.tables import sessions
from langchain_session_memory.storage.tables.sessions import Owner
from langchain_session_memory.storage.transaction import Transaction
from langchain_session_memory.store import Store
from langchain_session_memory.tree.tree import Tree
from langchain_session_memory.validation import check_count


def _parse(store: Store, text: str, limit: int) -> Query:
    check_count(limit, "limit", 0)
    require_index(store.codec)
    return Query.parse(text)


def search_session(
    store: Store, tree: Tree, text: str, limit: int, *, current_only: bool = False
) -> list[Hit]:
    query = _parse(store, text, limit)
    if tree.session.unindexed:
        raise damaged(f"it lacks messages of session {tree.session.id!r}")
    ranked = rank(query, MESSAGES.find(tree.tx, query.terms, tree.key), tree.session.last_node)
    return hits(query, ranked, lambda _: tree, limit, current_only=current_only)


def search_sessions(
    store: Store, tx: Transaction, owner: Owner, text: str, limit: int, current_only: bool = False
) -> list[Hit]:
    query = _parse(store, text, limit)
    total, unindexed = sessions.totals(tx, owner)
    if unindexed:
        raise damaged("it lacks some messages")

    def tree_of(key: int) -> Tree | None:
        row = sessions.by_key(tx, key)
        return store.tree(tx, row) if row else None

    ranked = rank(query, MESSAGES.find(tx, query.terms, owner), total)
    return hits(query, ranked, tree_of, limit, current_only=current_only)
