"""What a process remembers of the tree, bounded in bytes.

Only committed and immutable things are kept, under the session's key and epoch. Both are read
from the database in every operation, so a stale item is never found.
"""

import threading
from collections.abc import Hashable
from typing import Any

from cachetools import LRUCache

from langchain_session_memory.concurrency import told_of_forks


class Cache:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self.reset()
        _caches.add(self)

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._items: LRUCache[Hashable, tuple[Any, int]] = LRUCache(
            self._max_bytes, getsizeof=lambda item: item[1]
        )

    def get(self, key: Hashable) -> Any:
        with self._lock:
            item = self._items.get(key)
        return item and item[0]

    def put(self, key: Hashable, value: Any, size: int) -> None:
        with self._lock:
            self._items.pop(key, None)
            if size <= self._max_bytes:
                self._items[key] = (value, size)


# A thread of the parent may have held a cache's lock at the moment of the fork.
_caches = told_of_forks(after=Cache.reset)
