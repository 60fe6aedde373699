"""The handle on all that is kept for one user."""

import os
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from langchain_core.messages.ai import UsageMetadata

from ..blocks.block import is_function
from ..blocks.revisions import head
from ..blocks.sources import Source
from ..calls.reports import summed, usage_of
from ..concurrency import twin
from ..errors import InvalidInputError
from ..runs.context import RunContext
from ..runs.state import Caller
from ..search.corpus import Hit
from ..storage.tables import sessions
from ..times import time_range
from ..validation import Id, check_id
from .block_access import BlockAccess
from .parts import Parts
from .records import SessionInfo, newest_sessions


class User(BlockAccess):
    """One user's sessions and blocks. Get it from `SessionMemory.user`.

    The block methods take the user's own blocks, and can also read global ones. Every method has
    an async twin with an `a` prefix.
    """

    def __init__(self, parts: Parts, user_id: Id, export: Callable[[str, Path], int]) -> None:
        self.id = check_id(user_id, "user id")
        self._parts = parts
        self._export = export

    def __repr__(self) -> str:
        return f"User({self.id!r})"

    def sessions(
        self,
        *,
        limit: int = 50,
        before: SessionInfo | Id | datetime | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> list[SessionInfo]:
        """The user's sessions that changed last, as `SessionMemory.sessions` lists them."""
        return newest_sessions(self._parts.trees, self.id, limit, before, metadata)

    def search(
        self,
        query: str,
        limit: int = 10,
        *,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> list[Hit]:
        """The best matches in the user's sessions. `until` is exclusive."""
        return self._parts.searcher.messages(self.id, query, limit, since, until)

    def usage(
        self, since: datetime | None = None, until: datetime | None = None
    ) -> dict[str, UsageMetadata]:
        """The tokens that each model reported for the user's sessions. `until` is exclusive."""
        trees, during = self._parts.trees, time_range(since, until)
        ids = trees.database.read(partial(sessions.ids, owner=self.id))
        found = (trees.read(name, lambda tree: list(usage_of(tree, during))) for name in ids)
        return summed(chain.from_iterable(found))

    def export(self, path: str | os.PathLike[str]) -> int:
        """Write the user's sessions and blocks as JSON Lines, and count the sessions."""
        if not isinstance(path, str | os.PathLike):
            raise InvalidInputError(f"Give the path of the file to write, not {path!r:.80}.")
        return self._export(self.id, Path(path).expanduser())

    def erase(self, *, containing: str) -> None:
        """Erase every message that holds this exact text, in all of the user's sessions."""
        ids = self._parts.trees.database.read(partial(sessions.ids, owner=self.id))
        self._parts.erasure.erase_text(ids, containing, Caller(self.id))

    def delete(self) -> None:
        """Destroy the user's sessions and blocks, and what these put into vector stores."""
        self._parts.erasure.delete_user(self.id)

    def _block(self, label: str, *, changes: bool = False) -> Source:
        block = self._parts.catalog.block(label)
        if is_function(block.provider) or block.scope == "session":
            raise InvalidInputError(f"Block {label!r} needs a session. Use memory.session().")
        if changes and block.scope == "global":
            raise InvalidInputError(
                f"Block {label!r} is shared by all users. Change it through memory.session()."
            )
        return self._parts.catalog.open(label, RunContext("", Caller(self.id)), head)

    asessions = twin(sessions)
    asearch = twin(search)
    ausage = twin(usage)
    aexport = twin(export)
    aerase = twin(erase)
    adelete = twin(delete)
