"""A lock that all processes share, and that expires. It is a row of `sm_blocks` with no content."""

import secrets

from ..times import SECOND, now
from .database import Database
from .sql import Transaction
from .tables import blocks
from .tables.blocks import BlockName

LOCK_SCOPE = "lease"


class SharedLock:
    def __init__(self, database: Database, owner: str, label: str, seconds: float) -> None:
        self._database, self._name = database, BlockName(LOCK_SCOPE, owner, label)
        self._lasts = int(seconds * SECOND)
        self._until = 0
        """While it is held, when it expires. That time also tells one holder from another."""

    def hold(self) -> bool:
        """Take the lock, or renew it once half of its time is up. False if another has it."""
        if self._until - now() > self._lasts // 2:
            return True
        return self._swap(now() + self._lasts + secrets.randbelow(SECOND))

    def release(self) -> None:
        if self._until:
            self._swap(0)

    def _swap(self, until: int) -> bool:
        def work(tx: Transaction) -> bool:
            row = blocks.lock_or_create(tx, self._name)
            if is_free := row.leased_until in (self._until, until) or row.leased_until < now():
                blocks.save(tx, row._replace(leased_until=until))
            return is_free

        is_held = self._database.write(repr(self._name), work)
        self._until = until if is_held else 0
        return is_held
