"""A block whose content a provider keeps, outside the database."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from ..backoff import Backoff, Fault, fault_of
from ..concurrency import polling, resolved, within
from ..errors import NotFoundError, OwnershipError, ProviderError, RefusedError
from ..runs.context import PlacedMessages
from ..storage.locks import SharedLock
from ..storage.tables import blocks, sessions
from ..storage.tables.blocks import BlockName, BlockRow
from ..tree.tree import Tree
from . import revisions
from .block import Block, Can, accepts, is_function
from .providers.vector_store import VectorStoreSearch
from .revisions import BlockRevision, Change, KeptBy
from .sources import Source, Written, may_be_cut, search_skills

_RETRY_SECONDS = 60
_OF_ONE_USER = (Fault.UNKNOWN, Fault.TEXT)


class Outage:
    """One block's back-off, which all sessions share.

    The session that failed last asks again in each of its turns, and the others wait.
    """

    def __init__(self, block: Block) -> None:
        self._block = block
        self._backoff = Backoff()
        self._failed: tuple[str, str, float] | None = None
        """The session and the turn that failed last, and when that turn may ask again."""

    def skips(self, session_id: str, turn: str) -> bool:
        if (failed := self._failed) and failed[0] == session_id:
            return failed[1] == turn and time.monotonic() < failed[2]
        return self._backoff.skips()

    @contextmanager
    def watching(self, session_id: str, turn: str) -> Iterator[None]:
        """Note whether the read of the block that is made inside this `with` fails."""
        try:
            yield
        except ProviderError as error:
            self._failed = session_id, turn, time.monotonic() + _RETRY_SECONDS
            cause = error.__cause__ or TimeoutError()
            # A function may fail for one user alone, as with a KeyError, and must serve the rest.
            if not (is_function(self._block.provider) and fault_of(cause) in _OF_ONE_USER):
                self._backoff.failed(cause)
            raise
        self._backoff.succeeded()
        self._failed = None


def turn_of(placed: PlacedMessages) -> str:
    """Names the turn by its human message. Empty if there is none."""
    humans = (item.body for item in reversed(placed.items) if item.body.role == "human")
    return next((human.id or f"{placed.leaf} {human.digest}" for human in humans), "")


def called(label: str, timeout: float, function: Callable[..., Any], *arguments: object) -> Any:
    """The answer of a provider's method. Raises `ProviderError`, naming the block."""
    answer = within(timeout, lambda: resolved(function(*arguments)), label)
    if answer is None:
        raise ProviderError(
            f"The provider of block {label!r} did not answer in {timeout:g} seconds."
        )
    error = answer.exception()
    if isinstance(error, Exception) and not isinstance(error, RefusedError | OwnershipError):
        cause = str(error) if isinstance(error, ProviderError) else repr(error)
        raise ProviderError(f"The provider of block {label!r} failed: {cause}") from error
    return answer.result()


@dataclass
class External(Source):
    provider: Any
    timeout: float

    @property
    def lists_skills(self) -> bool:
        return may_be_cut(self.provider)

    @property
    def vectors(self) -> VectorStoreSearch | None:
        return self.provider if isinstance(self.provider, VectorStoreSearch) else None

    @property
    def log(self) -> BlockName:
        """Where the revisions are kept.

        A function may give each tenant a text of their own, and we cannot tell who shares which.
        So the revisions of its global block are kept with the user who wrote them, or in a group
        with the session, since a user may be in several.
        """
        if self.name.scope != "global" or not is_function(self.block.provider):
            return self.name
        user, label = None if self.run.caller.groups else self.run.user_id, self.name.label
        return BlockName("user" if user else "session", user or self.run.session_id, label)

    def history(self, limit: int | None = None) -> list[BlockRevision]:
        if self.log == self.name:
            return super().history(limit)

        def is_own(tree: Tree, session_id: str) -> bool:
            row = sessions.find(tree.tx, session_id) if self.run.user_id else None
            return row.owner == self.run.caller.owner if row else session_id == self.run.session_id

        # Before schema version 3, all users' revisions were kept together.
        old = super().history()
        found = self._read(lambda tree, _: [r for r in old if is_own(tree, r.session_id)])
        found += Source.history(replace(self, name=self.log), limit)
        return found if limit is None else found[max(len(found) - limit, 0) :]

    def call(self, method: Callable[..., Any], *arguments: object) -> Any:
        return called(self.block.label, self.timeout, method, *arguments)

    def get(self) -> str:
        if isinstance(self.provider, str):
            return self.provider
        if isinstance(self.provider, PathLike):
            return self._text(Path(self.provider).read_text, "utf-8-sig") or ""
        return self._text(self.provider.get) or ""

    def search(self, query: str) -> str | None:
        if Can.SEARCH in self.can:
            return self._text(self.provider.search, query)
        skills = self.call(self.provider.described)
        return search_skills(self.searcher, skills, query)

    def load(self, key: str) -> str | None:
        return self._text(self.provider.load, key)

    def _apply(self, change: Change) -> Written | None:
        if change.action == "delete":
            raise RefusedError(f"The entries of {self.block.label!r} cannot be deleted from here.")
        # An entry that cannot be loaded is only ever replaced, so its writers need not queue.
        with nullcontext() if self.can == Can.WRITE | Can.SEARCH else self._locked():
            log = replace(self, name=self.log)
            if log._read(lambda t, row: row and blocks.has_call(t.tx, row.key, change.write_id)):
                return None
            before = self._before(change)
            if writer := self.writer:
                compared = "" if self.can.is_keyed else before
                self._write(partial(writer.check, change=change, text=compared, may_drift=True))
            text = self._checked(change, before)
            arguments: list[object] = [change.key, text] if self.can.is_keyed else [text]
            if Can.LOAD in self.can and accepts(self.provider.set, *arguments, None):
                arguments.append(change.description or None)
            self.call(self.provider.set, *arguments)
            try:
                log._write(partial(self._record, change=change, before=before, text=text))
            except NotFoundError:  # The session was deleted meanwhile, perhaps with its user.
                if self.vectors:
                    self.call(self.vectors.remove, change.key)
                raise
        return Written(before, text)

    def _record(self, tree: Tree, log: BlockRow, change: Change, before: str, text: str) -> None:
        kept_by: KeptBy = "vector store" if self.vectors else "provider"
        kept = "" if self.can.is_keyed else text
        row, number = log, revisions.add(tree, log.key, change, before, kept, kept_by=kept_by)
        if self.log != self.name:  # The new version makes open chats look for a change.
            row = blocks.lock_or_create(tree.tx, self.name)
            number = revisions.mark(tree, row.key)
        self._wrote(tree, row, number, change, text)

    def _before(self, change: Change) -> str:
        needs_text = change.action != "replace" or change.expected is not None
        if not (needs_text or self.writer or self.block.max_tokens):
            return ""
        if not self.can.is_keyed:
            return self.get()
        if Can.LOAD in self.can:
            # A model is only told what it has replaced, which is no reason to fail its write.
            with nullcontext() if needs_text or self.block.max_tokens else suppress(ProviderError):
                return self.load(change.key or "") or ""
        if needs_text:
            raise RefusedError(
                f"An entry of {self.block.label!r} can only be replaced. Send its whole text."
            )
        return ""

    def _text(self, method: Callable[..., Any], *arguments: object) -> str | None:
        answer = self.call(method, *arguments)
        if not isinstance(answer, str | None):
            raise ProviderError(
                f"The provider of block {self.block.label!r} returned {type(answer).__name__}, "
                "not text or None."
            )
        return answer

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Make a provider's get and set atomic across processes, with no transaction held.

        One lock serves the label, since we cannot tell which sessions share a provider's text.
        """
        seconds = 2 * self.timeout + 5
        lock = SharedLock(self.trees.database, "", self.block.label, seconds)
        if not any(lock.hold() for _ in polling(0.02, 2 * seconds)):
            raise ProviderError(f"Block {self.block.label!r} is busy with other writes.")
        try:
            yield
        finally:
            lock.release()
