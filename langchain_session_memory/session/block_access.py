"""The methods on blocks that a session and a user share."""

from abc import ABC, abstractmethod

from ..blocks.revisions import Action, BlockRevision, Change
from ..blocks.sources import Entry, Source, StoredEntries
from ..concurrency import twin
from ..errors import InvalidInputError, RefusedError
from ..validation import check_count, check_id
from .parts import Parts


class BlockAccess(ABC):
    _parts: Parts

    @abstractmethod
    def _block(self, label: str, *, changes: bool = False) -> Source: ...

    def read_block(self, label: str) -> str:
        """A block's text now, which a frozen prompt may not show yet."""
        return self._block(label).get()

    def block_history(self, label: str, limit: int | None = None) -> list[BlockRevision]:
        """The writes to a block, on any branch, oldest first. `limit` keeps the newest."""
        if limit is not None:
            check_count(limit, "limit", 0)
        return self._block(label).history(limit)

    def write_block(
        self,
        label: str,
        content: str | None = None,
        action: Action = "replace",
        old: str | None = None,
        key: str | None = None,
        description: str | None = None,
        *,
        expected: str | None = None,
    ) -> None:
        """Write as `set_context` does, on every branch. Raises `RefusedError` where it refuses.

        Only `action="delete"` needs no content. With `expected`, the write is refused unless that
        is the text of the block, or of the entry, so that an editor loses nobody else's change.
        """
        if content is None and action != "delete":
            raise RefusedError("Nothing was written. Give the `content`, which must be text.")
        change = Change("" if content is None else content, action, old, key, description, expected)
        self._parts.erasure.write_block(self._block(label, changes=True), change)

    def entries(
        self, label: str, limit: int | None = None, after: Entry | str | None = None
    ) -> list[Entry]:
        """A database block's entries, by key. For the next page, pass the last one as `after`."""
        if not isinstance(source := self._block(label), StoredEntries):
            raise InvalidInputError(
                f"Block {label!r} keeps no entries in the database. Use read_block()."
            )
        if limit is not None:
            check_count(limit, "limit", 0)
        key = after.key if isinstance(after, Entry) else after
        return source.entries(limit, "" if key in (None, "") else check_id(key, "key"))

    def erase_block(self, label: str, key: str | None = None) -> None:
        """Destroy a block's text, or one entry, with its history and its copies.

        Those are in stored prompts and notes, and in the calls and results of block tools. What a
        provider keeps stays, except for the documents that we put into a vector store. The turns
        that wrote the text or repeat it become private.
        """
        source = self._block(label, changes=True)
        if key is not None and not source.can.is_keyed:
            raise InvalidInputError(f"Block {label!r} is one text. Leave `key` out.")
        self._parts.erasure.erase_block(source, None if key is None else check_id(key, "key"))

    aread_block = twin(read_block)
    ablock_history = twin(block_history)
    awrite_block = twin(write_block)
    aentries = twin(entries)
    aerase_block = twin(erase_block)
