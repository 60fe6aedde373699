"""Writes to the index inside a save, so that a failing index never fails the save."""

import logging
from collections.abc import Callable, Iterable
from typing import TypeVar

from langchain_session_memory.errors import StorageError
from langchain_session_memory.index.backends import Index, damaged
from langchain_session_memory.storage.database import Database
from langchain_session_memory.storage.transaction import Transaction

T = TypeVar("T")
logger = logging.getLogger(__name__)


class Indexer:
    def __init__(self, *, enabled: bool) -> None:
        self.enabled = enabled
        self.used = False

    def put(
        self, tx: Transaction, index: Index, shelf: int, texts: Iterable[tuple[int, str]]
    ) -> bool:
        """Index the texts, and return False if indexing is off."""
        if self._use():
            index.put(tx, shelf, texts)
        return self.enabled

    def clear(self, tx: Transaction, index: Index, shelf: int) -> None:
        if self._use():
            index.clear(tx, shelf)

    def purge(self, tx: Transaction, index: Index) -> None:
        if self._use():
            index.purge(tx)

    def _use(self) -> bool:
        self.used = self.enabled
        return self.enabled


def write_with_index(
    database: Database,
    line: str | None,
    work: Callable[[Transaction, Indexer], T],
    *,
    enabled: bool,
) -> T:
    """Run the work, and if it fails after touching the index, run it again without.

    Unlike a savepoint this costs nothing while the index is sound, and it also covers FTS5,
    which does its writing at the commit.
    """
    indexer = Indexer(enabled=enabled)
    try:
        return database.write(line, lambda tx: work(tx, indexer))
    except StorageError as error:
        if not indexer.used:
            raise
        result = database.write(line, lambda tx: work(tx, Indexer(enabled=False)))
        logger.warning("%s", damaged(error))
        return result
