"""What a process remembers of its sessions, bounded in bytes.

Only committed things are kept, under the session's key and epoch. Both are checked against the
database in every operation, so nothing that was erased or deleted is ever found.
"""

import gc
import sys
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Hashable, Sequence
from itertools import compress
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from ..concurrency import reset_after_fork
from ..storage.tables.sessions import SessionRow

ENTRY_BYTES = 1500
"""What an entry takes besides its value: its key, its place in the cache, and its `Streak`."""
_ROW_BYTES = 1000
_CODE = (type, ModuleType, FunctionType, BuiltinFunctionType)


def bytes_in(*values: object) -> int:
    """The memory that these values and their parts take, often many times their stored size."""
    total, seen, rest = 0, set(), list(values)
    while rest:
        value = rest.pop()
        if id(value) in seen or isinstance(value, _CODE):
            continue
        seen.add(id(value))
        total += sys.getsizeof(value)
        if type(value) is not str:
            rest += gc.get_referents(value)
            if isinstance(value, dict):
                rest += value  # `get_referents` leaves out keys that are strings.
        elif not value.isascii():
            # Python keeps a text's UTF-8 form too, once a serializer has asked for it.
            total += len(value.encode(errors="surrogatepass"))
    return total


class Cache:
    """Drops what was used least recently."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self.reset()
        # A thread of the parent may hold the lock at the moment of a fork.
        reset_after_fork(self, Cache.reset)

    def reset(self) -> None:
        self._lock, self.size = threading.Lock(), 0
        self._items: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._oversized: dict[Hashable, tuple[Any, weakref.ref[Any]]] = {}

    def get(self, key: Hashable) -> Any:
        with self._lock:
            if found := self._items.get(key):
                self._items.move_to_end(key)
            item = found or self._oversized.get(key)
        return item and item[0]

    def get_each(self, keys: Sequence[Hashable]) -> list[Any]:
        """`get` for many small values, which have no `holder`."""
        with self._lock:
            found = list(map(self._items.get, keys))
            for key in compress(keys, found):
                self._items.move_to_end(key)
        return [item and item[0] for item in found]

    def put(self, key: Hashable, value: Any, size: int, holder: object = None) -> None:
        """Keep a value. One that is larger than the cache stays only while its `holder` lives."""
        with self._lock:
            self.size -= self._items.pop(key, (None, 0))[1]
            _, held = self._oversized.pop(key, (None, None))
            if holder is None and held:
                holder = held()
            if size <= self._max_bytes:
                self._items[key], self.size = (value, size), self.size + size
                while self.size > self._max_bytes:
                    self.size -= self._items.popitem(last=False)[1][1]
            elif holder is not None:
                # The callback takes no lock: the collector may call it on a thread that has it.
                held = weakref.ref(holder, lambda _: self._oversized.pop(key, None))
                self._oversized[key] = (value, held)


class Streak:
    """A series of versions of a session, each but the first written by this process.

    Within a streak, all that the process has cached is still stored. Across two it may not be: a
    standby that was promoted without the last commits gives their node numbers out again.
    """

    def __init__(self, row: SessionRow) -> None:
        self._key = row.key
        self.versions = deque([row.version], maxlen=8)
        self.ended = False

    def holds(self, row: SessionRow, *, locked: bool) -> bool:
        """Whether the row is in this streak. One that is not locked may lag behind our writes."""
        versions = [self.versions[-1]] if locked else list(self.versions)
        return not self.ended and row.key == self._key and row.version in versions


class Caches:
    def __init__(self, max_bytes: int) -> None:
        """Each kind of thing has its own share, so that a wide search evicts no live chat."""
        self.windows = Cache(max_bytes // 2)
        """The last window of each namespace, and the last large value of each channel."""
        self.search = Cache(max_bytes // 4)
        """Segments of the index, vectors, and the items of a store that searches have read."""
        self.views = Cache(max_bytes // 8)
        """Token counts, seals and parts of summaries, which spare the next model call work."""
        self.recent = Cache(max_bytes // 16)
        """Bodies that were just saved, by message id and by digest."""
        self.streaks = Cache(max_bytes // 16)
        """By session id: its streak, and its row as it was last committed or read."""

    def streak(self, row: SessionRow, *, locked: bool) -> Streak:
        """The streak that the row is in, which is a new one after another process's write."""
        streak: Streak | None
        known: Any
        streak, known = self.streaks.get(row.id) or (None, None)
        if not (streak and streak.holds(row, locked=locked)):
            self._put(streak := Streak(row), row.copy())
        elif not locked and row.version == known.version:
            self._put(streak, row.copy())
        return streak

    def row(self, session_id: str) -> SessionRow | None:
        """The session's row as it was last committed or read. It must not be changed."""
        row: SessionRow | None = (self.streaks.get(session_id) or (None, None))[1]
        return row

    def committed(self, streak: Streak, row: SessionRow) -> None:
        if (known := self.streaks.get(row.id)) and known[0] is streak:
            self._put(streak, row)

    def _put(self, streak: Streak, row: SessionRow) -> None:
        size = ENTRY_BYTES + _ROW_BYTES + len(row.overlays) + len(row.metadata or b"")
        self.streaks.put(row.id, (streak, row), size)
