"""Forking a session: one of its branches, with the block writes that were made on that branch."""

from langchain_session_memory.blocks.branch import Branch
from langchain_session_memory.maintenance.copy import copy_branch
from langchain_session_memory.run import RunContext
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

    # `write` alone would make the caller the owner of an ownerless source.
    if not store.write_existing(source.session_id, work, source.caller):
        store.write(source.session_id, work, source.caller)
