"""The handles on all that is kept for one user, or for one group."""

import os
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from langchain_core.messages.ai import UsageMetadata

from ..blocks.block import is_function
from ..blocks.facts import Fact, Held, held_by
from ..blocks.revisions import head
from ..blocks.sources import Source
from ..calls.usage import By, usage_of
from ..concurrency import twin
from ..errors import InvalidInputError, NotFoundError
from ..owners import Groups, check_owner, packed, scope_of
from ..runs.context import RunContext
from ..runs.state import Caller
from ..search.corpus import Hit
from ..storage.tables import sessions
from ..storage.tables.usage import Account
from ..validation import Id, check_id, one_or_many
from .block_access import BlockAccess
from .parts import Parts
from .records import SessionInfo, Status, newest_sessions


class OwnerAccess(BlockAccess):
    """What a user and a group share. An owner is a key, and the value that it has."""

    def __init__(
        self, parts: Parts, key: str, value: str, export: Callable[[str, str, Path], int]
    ) -> None:
        self._parts, self._export = parts, export
        self._key, self._value, self._whose = key, value, {key: value}

    def sessions(
        self,
        *,
        limit: int = 50,
        before: SessionInfo | Id | datetime | None = None,
        metadata: Mapping[str, Any] | None = None,
        status: Status | None = None,
    ) -> list[SessionInfo]:
        """The sessions that changed last, as `SessionMemory.sessions` lists them."""
        return newest_sessions(self._parts.trees, self._whose, limit, before, metadata, status)

    def search(
        self,
        query: str,
        limit: int = 10,
        *,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> list[Hit]:
        """The best matches in the sessions. `until` is exclusive."""
        return self._parts.searcher.messages(self._whose, query, limit, since, until)

    def usage(
        self, since: datetime | None = None, until: datetime | None = None, by: By = "model"
    ) -> dict[str, UsageMetadata]:
        """The tokens that were reported, also in sessions that are gone. `until` is exclusive."""
        (account,) = Account.all_of(self._whose)
        return usage_of(self._parts.trees, account, Caller.of(self._whose), since, until, by)

    def export(self, path: str | os.PathLike[str]) -> int:
        """Write all that `delete` destroys as JSON Lines, and count the sessions."""
        if not isinstance(path, str | os.PathLike):
            raise InvalidInputError(f"Give the path of the file to write, not {path!r:.80}.")
        self._claim_items()
        return self._export(self._key, self._value, Path(path).expanduser())

    def erase(self, *, containing: str) -> None:
        """Erase every message that holds this exact text, in all of the sessions."""
        ids = self._parts.trees.database.read(partial(sessions.ids, whose=self._whose))
        self._parts.erasure.erase_text(ids, containing, Caller.of(self._whose))

    def delete(self) -> None:
        """Destroy the sessions, blocks, items and usage, and what blocks put into vector stores."""
        self._claim_items()
        self._parts.erasure.delete_owner(self._key, self._value)

    def _claim_items(self) -> None:
        for ownership in list(self._parts.ownerships.values()):
            ownership.claim(self._parts.trees.database, self._key, self._value)

    def _block(self, label: str, *, changes: bool = False) -> Source:
        block = self._parts.catalog.block(label)
        if is_function(block.provider) or block.scope == "session":
            raise InvalidInputError(f"Block {label!r} needs a session. Use memory.session().")
        if changes and block.scope == "global":
            raise InvalidInputError(
                f"Block {label!r} is shared by all users. Change it through memory.session()."
            )
        if block.scope not in ("global", scope_of(self._key)):
            handle = "user(id)" if block.scope == "user" else f"group({block.scope!r}, value)"
            raise InvalidInputError(
                f"Block {label!r} is kept per {block.scope}. Use memory.{handle}."
            )
        return self._parts.catalog.open(label, RunContext("", Caller.of(self._whose)), head)

    asessions = twin(sessions)
    asearch = twin(search)
    ausage = twin(usage)
    aexport = twin(export)
    aerase = twin(erase)
    adelete = twin(delete)


class User(OwnerAccess):
    """One user's sessions, blocks and items. Get it from `SessionMemory.user`.

    The block methods take the user's own blocks, and can also read global ones. Every method has
    an async twin with an `a` prefix.
    """

    @property
    def id(self) -> str:
        return self._value

    def __repr__(self) -> str:
        return f"User({self.id!r})"

    def facts(self, replaced: bool = False, groups: Groups | None = None) -> list[Fact]:
        """The facts that count now, oldest first. With `replaced`, also those that gave way.

        `groups` keeps those that a run with just these values is shown.
        """
        held = self._held(groups)
        return [fact.record() for fact in held if (fact.counts if replaced else fact.is_shown)]

    def learn(self) -> int:
        """Read now all that is unread, in old and imported chats too, and count the new facts.

        Raises `ProviderError` if the extractor fails. What it has read until then is kept.
        """
        return self._parts.learn(self._whose)

    def forget(
        self, facts: Fact | str | Iterable[Fact | str], groups: Groups | None = None
    ) -> None:
        """Destroy facts wherever they were shown, and keep private the turns that state them.

        Raises `NotFoundError`, and destroys nothing, if one is not this user's in `groups`.
        """
        listed = one_or_many(facts)
        ids = [check_id(f.id if isinstance(f, Fact) else f, "fact's id") for f in listed]
        if groups is not None and (others := set(ids) - {f.id for f in self._held(groups)}):
            raise NotFoundError(f"User {self.id!r} has no fact {min(others)!r} in these groups.")
        self._parts.erasure.forget(self.id, ids)

    def _held(self, groups: Groups | None) -> list[Held]:
        trees = self._parts.trees
        within = None if groups is None else packed(check_owner(groups, trees.access.groups))
        read = partial(held_by, codec=trees.codec, user_id=self.id, groups=within)
        return trees.database.read(read, snapshot=True)

    afacts = twin(facts)
    alearn = twin(learn)
    aforget = twin(forget)


class Group(OwnerAccess):
    """One group's sessions, blocks and items. Get it from `SessionMemory.group`.

    It has the methods of a `User`, but for those on facts.
    """

    @property
    def key(self) -> str:
        return self._key

    @property
    def value(self) -> str:
        return self._value

    def __repr__(self) -> str:
        return f"Group({self.key!r}, {self.value!r})"
