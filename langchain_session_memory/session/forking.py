"""Forking a session: one of its branches, with the block writes that were made on that branch."""

from langchain_session_memory.blocks.branch import Branch
from langchain_session_memory.maintenance.copy import copy_branch
from langchain_session_memory.run import RunContext
from langchain_session_memory.storage.tables.sessions import SessionRow
from langchain_session_memory.store import LockedTree, Store


def fork(store: Store, source: RunContext, target_id: str, at: str | None) -> None:
    def work(tree: LockedTree) -> bool:
        leaf = None if at is None else tree.find(at)
        branch = Branch(leaf.seq if leaf else tree.session.leaf)
        copy_branch(
            store,
            tree,
            target_id,
            leaf,
            lambda row: branch.counts(tree, row.message_id, row.anchor),
            source.user_id,
        )
        return True

    # A fork only reads its source, so it must not create that session or give it an owner.
    if not store.write_existing(source.session_id, work, source.caller):
        empty = SessionRow(0, source.session_id)
        store.database.write(target_id, lambda tx: work(LockedTree(tx, empty, store)))
