"""Where a block's content is kept, as one run sees it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from langchain_session_memory.checkpoints.run import Run
from langchain_session_memory.checkpoints.store import Store
from langchain_session_memory.context import revisions
from langchain_session_memory.context.blocks import Block, Can
from langchain_session_memory.context.branch import Branch
from langchain_session_memory.context.changes import Change, checked
from langchain_session_memory.context.revisions import BlockRevision, Dependency
from langchain_session_memory.search.indexer import Indexer
from langchain_session_memory.storage import blocks, sessions
from langchain_session_memory.storage.blocks import BlockName, BlockRow
from langchain_session_memory.storage.sessions import SessionRow
from langchain_session_memory.storage.transaction import Transaction
from langchain_session_memory.tree.tree import Tree

T = TypeVar("T")


@dataclass
class Source(ABC):
    """A block's tools check `can` before they search, load or write."""

    block: Block
    can: Can
    name: BlockName
    store: Store
    run: Run
    branch: Branch
    count: Callable[[str], int]
    dependencies: list[Dependency] = field(default_factory=list, init=False)
    """What the last `get` took from the branch."""

    @abstractmethod
    def get(self) -> str:
        """What the prompt shows."""

    @abstractmethod
    def write(self, change: Change) -> str | None:
        """The new text, or None if this change was made before."""

    def history(self) -> list[BlockRevision]:
        return self._read(
            lambda tree, row: revisions.history(tree, row.key, self.branch) if row else []
        )

    def _read(self, work: Callable[[Tree, BlockRow | None], T]) -> T:
        return self.store.read(
            self.run.session_id,
            lambda tree: work(tree, blocks.find(tree.tx, self.name)),
            self.run.user_id,
        )

    def _write(self, work: Callable[[Tree, BlockRow, Indexer], T]) -> T:
        """Runs with the block locked. A shared block neither locks nor creates the session."""
        store, session_id = self.store, self.run.session_id

        def shared(tx: Transaction, indexer: Indexer) -> T:
            tree = store.tree(tx, sessions.find(tx, session_id) or SessionRow(0, session_id))
            return work(tree, blocks.lock_or_create(tx, self.name), indexer)

        if self.name.scope != "session":
            return store.transaction(repr(self.name), shared)
        return store.write(
            session_id,
            lambda tree: work(tree, blocks.lock_or_create(tree.tx, self.name), tree.indexer),
            self.run.user_id,
        )


class StoredText(Source):
    """Writable text in the database."""

    def get(self) -> str:
        text, self.dependencies = self._read(
            lambda tree, row: revisions.current(tree, row.key, self.branch) if row else ("", [])
        )
        return text

    def write(self, change: Change) -> str | None:
        def work(tree: Tree, row: BlockRow, _: Indexer) -> str | None:
            if blocks.has_call(tree.tx, row.key, change.call):
                return None
            before, dependencies = revisions.current(tree, row.key, self.branch)
            text = checked(self.block, change, before, self.count)
            follows = change.message_id is not None and self.name.scope == "session"
            anchor = self.branch.anchor(tree) if follows else None
            replay = not follows and change.action != "replace" and bool(dependencies)
            revisions.add(tree, row.key, change, text, anchor, replay=replay)
            return text

        return self._write(work)
