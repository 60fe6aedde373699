"""Waiting until a session changes, in this process or in another."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from ..concurrency import call_soon, in_worker
from ..errors import InvalidInputError
from ..storage.database import Database
from ..storage.sql import Transaction
from ..storage.tables import checkpoints, leases
from ..tree.stand_ins import hashed
from ..tree.unit_of_work import Trees
from ..validation import check_seconds
from .context import RunContext
from .rounds import Polled, Rounds

_NOT_STORED = hashed(None)


class _Watcher(Polled):
    def __init__(
        self, database: Database, session_id: str, version: str, wake: Callable[[], None]
    ) -> None:
        super().__init__(database, session_id)
        self.version, self.wake = version, wake


def _versions(session_ids: list[str], tx: Transaction) -> dict[str, str]:
    """A lease, its end and a pause leave the row's version as it is, so they count beside it."""
    rows = leases.versions(tx, session_ids)
    paused = checkpoints.paused(tx, [key for _, key, *_ in rows])
    return {name: hashed((key, key in paused, *rest)) for name, key, *rest in rows}


def _attend(database: Database, watchers: list[_Watcher]) -> None:
    found = database.read(partial(_versions, list({watcher.session_id for watcher in watchers})))
    for watcher in watchers:
        if found.get(watcher.session_id, _NOT_STORED) != watcher.version:
            watcher.wake()


def _pause(watchers: int) -> float:
    """A round takes longer with more watchers, so there are fewer rounds."""
    return min(0.1 + watchers / 2500, 1)


_rounds = Rounds(_attend, _pause, "Sessions were not checked for changes")


def _version(trees: Trees, handle: RunContext) -> str:
    name = handle.session_id
    found = trees.read(name, lambda tree: _versions([name], tree.tx), handle.caller)
    return found.get(name, _NOT_STORED)


def _check(version: object, timeout: object) -> None:
    if not isinstance(version, str | None):
        raise InvalidInputError(
            f"version is what wait_for_change returned, or None, not {version!r:.80}."
        )
    check_seconds(timeout, "timeout")


@contextmanager
def _watching(watcher: _Watcher) -> Iterator[None]:
    _rounds.add(id(watcher), watcher)
    try:
        yield
    finally:
        _rounds.remove(id(watcher))


def wait(trees: Trees, handle: RunContext, version: str | None, timeout: float) -> str:
    _check(version, timeout)
    if (found := _version(trees, handle)) != version:
        return found
    changed = threading.Event()
    with _watching(_Watcher(trees.database, handle.session_id, found, changed.set)):
        changed.wait(min(timeout, threading.TIMEOUT_MAX))
    return _version(trees, handle)


async def await_(trees: Trees, handle: RunContext, version: str | None, timeout: float) -> str:
    _check(version, timeout)
    read = partial(in_worker, partial(_version, trees, handle), session=handle.session_id)
    if (found := await read()) != version:
        return found
    changed = asyncio.Event()
    wake = partial(call_soon, asyncio.get_running_loop(), changed.set)
    with (
        _watching(_Watcher(trees.database, handle.session_id, found, wake)),
        suppress(TimeoutError),
    ):
        async with asyncio.timeout(timeout):
            await changed.wait()
    return await read()
