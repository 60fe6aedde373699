"""`Retention`: pruning in the background, by one worker at a time, and never under a run."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from itertools import count

from langgraph.checkpoint.serde.types import RESUME
from sqlalchemy import and_

from ..checkpoints import prune
from ..checkpoints.values import channel_values, data_of
from ..concurrency import finishes, require_wanted, reset_after_fork
from ..erasure.erasure import Erasure, idle_since
from ..errors import InvalidInputError, SessionMemoryError, UnavailableError
from ..langgraph_compat import NULL_TASK_ID, TRIGGERS, has_tasks
from ..runs import lease
from ..search.backlog import Backlog
from ..storage import inventory
from ..storage.locks import SharedLock
from ..storage.tables import sessions
from ..times import to_micros
from ..tree.tree import Tree
from ..tree.unit_of_work import Trees
from ..validation import check_count
from .records import STATUS_IS, info_of

logger = logging.getLogger(__name__)

_FIRST_SECONDS, _ROUND_SECONDS, _LOCK_SECONDS = 1, 15, 20
_STEP = 200
"""How many checkpoints one transaction drops."""
_LOCKED_SECONDS, _DAMAGED_SECONDS = 60, 3600
"""How long a session that could not be pruned is left alone."""
_LONGEST_STEP = timedelta(hours=1)
"""A run with no lease whose step began longer ago is taken to have died."""


Job = tuple[str, Callable[[str], Iterator[None]]]
"""A session's id, and a function that prunes it and yields between its transactions."""


@dataclass(frozen=True)
class Retention:
    """What a memory prunes by itself. A session that is running is left for later.

    Args:
        keep_checkpoints: How many of each session's newest checkpoints stay. Messages always do.
        idle_for: A session with no run or change of its messages for so long is destroyed, unless
            its status is "paused".
    """

    keep_checkpoints: int | None = None
    idle_for: timedelta | None = None

    def __post_init__(self) -> None:
        if self.keep_checkpoints is not None:
            check_count(self.keep_checkpoints, "keep_checkpoints")
        idle = self.idle_for
        if idle is not None and not (isinstance(idle, timedelta) and idle > timedelta(0)):
            raise InvalidInputError(f"idle_for must be a timedelta above 0, not {idle!r:.80}.")


class Pruner:
    def __init__(self, trees: Trees, erasure: Erasure, settings: Retention) -> None:
        self._trees, self._erasure, self._settings = trees, erasure, settings
        self._backlog: Backlog[None, None] = Backlog(self._round, _ROUND_SECONDS, "Retention")
        self._resting: dict[str, float] = {}
        self._is_closed = False
        self._start()
        reset_after_fork(self, Pruner._start)  # A server may fork its workers, and then sit idle.

    def close(self) -> None:
        self._is_closed = True
        self._backlog.stop()

    def _start(self) -> None:
        if not self._is_closed:
            self._backlog.add(None, None, _FIRST_SECONDS)

    def _round(self, _kind: None, _keys: list[None]) -> None:
        database = self._trees.database
        jobs = self._due() if inventory.is_current(database) else []
        lock = SharedLock(database, "retention", "", _LOCK_SECONDS)
        if jobs and lock.hold():
            try:
                self._work_off(jobs, lock)
            finally:
                lock.release()
        require_wanted()
        self._backlog.add(None, None)

    def _due(self) -> list[Job]:
        keep, idle_for = self._settings.keep_checkpoints, self._settings.idle_for
        read, now = self._trees.database.read, time.monotonic()
        self._resting = {name: until for name, until in self._resting.items() if until > now}
        idle = []
        if idle_for:
            where = sessions.unchanged_since(idle_since(idle_for)), ~and_(*STATUS_IS["paused"])
            idle = read(partial(sessions.ids, where=where))
        grown = read(partial(sessions.holding_more, checkpoints=keep)) if keep else []
        jobs: list[Job] = [(name, self._delete) for name in idle]
        jobs += [(name, partial(self._trim, keep)) for name in grown if keep]
        return [job for job in jobs if job[0] not in self._resting]

    def _work_off(self, jobs: list[Job], lock: SharedLock) -> None:
        for name, steps in jobs:
            began = time.monotonic()
            for _ in self._unless_failing(name, steps(name)):
                # Turns get at least half of the time, and on SQLite of the write lock.
                finishes(Future(), min(time.monotonic() - began, 1))
                if not lock.hold():
                    return
                began = time.monotonic()

    def _unless_failing(self, name: str, steps: Iterator[None]) -> Iterator[None]:
        """A session that is damaged or locked holds up no other."""
        try:
            yield from steps
        except SessionMemoryError as error:
            rest = _LOCKED_SECONDS if isinstance(error, UnavailableError) else _DAMAGED_SECONDS
            logger.warning("Session %r is not pruned for %d seconds. %s", name, rest, error)
            self._resting[name] = time.monotonic() + rest
        yield

    def _delete(self, name: str) -> Iterator[None]:
        since = idle_since(self._settings.idle_for)

        def is_due(tree: Tree) -> bool:
            is_old = tree.session.updated_at < since
            return is_old and info_of(tree).status != "paused" and not _is_running(tree)

        if self._erasure.delete_if(name, is_due):
            yield
            self._trees.database.empty_log()

    def _trim(self, keep: int, name: str) -> Iterator[None]:
        """Plan with no lock, and then drop a page at a time while the head stays where it was."""

        def plan(tree: Tree) -> tuple[str | None, list[prune.Drop] | None]:
            drops = None if _is_running(tree) else prune.all_but_newest(tree, keep)
            return tree.session.checkpoint, drops

        head, drops = self._trees.read(name, plan, snapshot=True)
        if drops is None:
            return

        def step(page: list[prune.Drop], is_last: bool, tree: Tree) -> bool:
            if tree.session.checkpoint != head or _is_running(tree):
                return False
            prune.carry_out(tree, page)
            if is_last:
                prune.drop_unused_values(tree)
                tree.session.most_kept = min(keep, tree.session.most_kept)
            return not is_last

        for end in count(_STEP, _STEP):
            work = partial(step, drops[end - _STEP : end], end >= len(drops))
            if not self._trees.write(name, work, create=False):
                return
            yield


def _is_running(tree: Tree) -> bool:
    """Whether a run has the lease, or one with no lease seems to be in the middle of a step."""
    if lease.is_live(tree):
        return True
    if tree.session.failed or not (row := tree.checkpoints.get("", None)):
        return False
    fields, _, values = data_of(tree, row)
    triggers = {name: value for name, value in values.items() if name.startswith(TRIGGERS)}
    is_due = has_tasks(channel_values(tree, row, triggers, remember=False))
    # An answer is stored as a run takes it up, and again for its task if that pauses once more.
    answers = {write.task_id for write in tree.checkpoints.writes_at("", [row.id], [RESUME])}
    if not is_due or (tree.checkpoints.is_paused() and answers != {NULL_TASK_ID}):
        return False
    began = max(to_micros(datetime.fromisoformat(fields["ts"])), tree.session.updated_at)
    return began > idle_since(_LONGEST_STEP)
