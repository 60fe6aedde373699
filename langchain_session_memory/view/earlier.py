"""What was worked out for a list, so that the next call need only look at what has joined it."""

from collections.abc import Hashable
from typing import Any

from langchain_session_memory.tree.cache import Cache

_MAX_MESSAGES = 50_000


class Earlier:
    def __init__(self) -> None:
        self._lists = Cache(_MAX_MESSAGES)

    def get(self, key: Hashable, digests: list[str]) -> Any:
        """What was put for a list that these bodies extend, or None."""
        known, found = self._lists.get((key, *digests[:1])) or ([], None)
        return found if digests[: len(known)] == known else None

    def put(self, key: Hashable, digests: list[str], found: Any) -> None:
        """`found` must hold no message, as this cache is not bounded in bytes."""
        self._lists.put((key, *digests[:1]), (digests, found), len(digests) + 10)
