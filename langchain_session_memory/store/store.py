"""LangGraph's store interface."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice, takewhile
from typing import Any, cast

from langchain_core.runnables.config import var_child_runnable_config
from langgraph.store.base import (
    BaseStore,
    GetOp,
    IndexConfig,
    Item,
    ListNamespacesOp,
    MatchCondition,
    Op,
    PutOp,
    Result,
    SearchItem,
    SearchOp,
    TTLConfig,
)

from ..concurrency import twin
from ..errors import InvalidInputError
from ..owners import USER, Owner, disagree
from ..runs.context import RunContext, named_in, require_user
from ..search.searcher import Searcher
from ..storage.tables import items
from ..storage.tables.items import ALL, ItemRow, Namespace, labels_of, name_of
from ..times import SECOND, now
from ..tracing import SEARCH, span
from ..tree.unit_of_work import Trees
from ..validation import check_count, check_id
from . import filters
from .batch import Batch, Place
from .importing import ItemsReport, copied_row, items_of
from .ownership import Ownership
from .ranking import Ranker, Scored
from .rows import (
    MINUTE,
    Content,
    checked_key,
    checked_name,
    checked_paths,
    fields_of,
    micros,
    new_row,
)

_SWEEP_MINUTES = 5


class Store(BaseStore):
    """Items in the memory's database, for sync and async graphs. Get it from `SessionMemory.store`.

    In a run, the items of any user or group that the run does not name do not exist.
    """

    supports_ttl = True

    def __init__(
        self,
        trees: Trees,
        searcher: Searcher,
        ownership: Ownership,
        index: IndexConfig | None,
        ttl: TTLConfig | None,
    ) -> None:
        if not isinstance(ttl, Mapping | None) or set(ttl or ()) - TTLConfig.__optional_keys__:
            raise InvalidInputError(
                f"ttl is a dict with any of {sorted(TTLConfig.__optional_keys__)}, not {ttl!r:.80}."
            )
        self._trees, self._ownership = trees, ownership
        self._ranker = Ranker(trees, searcher, index)
        self.index_config, self.ttl_config = index, ttl
        self._default_ttl = micros((ttl or {}).get("default_ttl"), "default_ttl")
        interval = micros((ttl or {}).get("sweep_interval_minutes"), "sweep_interval_minutes")
        seconds = (interval or _SWEEP_MINUTES * MINUTE) / SECOND
        self._sweeps = searcher.backlog(self._sweep, seconds, "Sweeping a store's expired items")
        if ttl:
            self._sweeps.add(None, None)

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        """Run the operations in order, each seeing the puts before it. All are stored, or none."""
        owner, run = _caller(self._trees)
        batch = Batch(self._trees, self._ownership, owner)
        results = [self._run(batch, op, number) for number, op in enumerate(ops)]
        if batch.puts and run and run.caller.run_state and run.caller.run_state.seen:
            # Under the session's lock, so that a run whose owner was deleted stores nothing more.
            # Items are no part of the conversation, so they need no lease.
            name, caller = run.session_id, replace(run.caller, lease=0)
            self._trees.write(name, lambda tree: batch.write(tree.tx), caller, create=False)
        elif first := next(iter(batch.puts or batch.refreshed), None):
            self._trees.database.write(repr(first), batch.write)
        for place in (place for place, row in batch.puts.items() if row):
            self._ranker.written(place)
        self._sweeps.add(None, None)
        return results

    def import_from(self, other: BaseStore) -> int:
        """Copy another store's items, with their times, and count them.

        It can be run again: an item that is newer here stays. If an item cannot be stored,
        `InvalidInputError` is raised once the others are.
        """
        if not isinstance(other, BaseStore):
            raise InvalidInputError(
                f"A {type(other).__name__} is not a store. Pass an open one, or give a path or a "
                "URL to `session-memory import`."
            )
        report = ItemsReport(self._trees, self._ranker.written)
        to_row = partial(copied_row, self._trees.codec, self._ownership, ttl=self._default_ttl)
        report.add(items_of(other), to_row)
        report.raise_if_failed()
        return report.count

    def sweep_ttl(self) -> int:
        """Delete the expired items now, and count them. It also happens by itself."""
        database, count = self._trees.database, 0
        while (database.read(items.next_expiry) or ALL) <= now():
            if not (swept := database.write("sweep", lambda tx: items.remove_expired(tx, now()))):
                break  # Another worker is at them.
            count += swept
        return count

    def _sweep(self, _kind: None, _keys: list[None]) -> None:
        self.sweep_ttl()
        if self._trees.database.read(items.next_expiry):
            self._sweeps.add(None, None)

    def _run(self, batch: Batch, op: Op, number: int) -> Result:
        codec = self._trees.codec
        if isinstance(op, GetOp):
            if not (row := batch.get((checked_name(op.namespace), checked_key(op.key)))):
                return None
            if op.refresh_ttl:
                batch.refresh(row)
            return Item(**fields_of(codec, row))
        if isinstance(op, PutOp):
            place = checked_name(op.namespace), checked_key(op.key)
            # Each put of a batch is a microsecond later, so that they are listed in their order.
            batch.put(place, None if op.value is None else self._row(op, place, batch.now + number))
            return None
        if isinstance(op, SearchOp):
            found = self._search(batch, op)
            for row, _ in found if op.refresh_ttl else ():
                batch.refresh(row)
            return [SearchItem(**fields_of(codec, row), score=score) for row, score in found]
        if isinstance(op, ListNamespacesOp):
            return _namespaces(batch, op)
        raise InvalidInputError(f"{op!r:.80} is not an operation of a store.")

    def _row(self, op: PutOp, place: Place, time: int) -> ItemRow:
        fields = None if op.index is None else checked_paths(op.index or [], "index")
        content, owner = Content(cast(Any, op.value), fields), self._ownership.of(place[0])
        return new_row(self._trees.codec, *place, content, owner, time, micros(op.ttl, "ttl"))

    @span(SEARCH)
    def _search(self, batch: Batch, op: SearchOp) -> list[Scored]:
        prefix, page = checked_name(op.namespace_prefix), _page(op)
        test = None if op.filter in (None, {}) else filters.test_of(op.filter)
        if not isinstance(op.query, str | None):
            raise InvalidInputError(f"A query is text, not {type(op.query).__name__}.")
        if op.query and op.query.strip():
            return self._ranker.best(batch, prefix, op.query, test, page.stop)[page]
        if test is None:
            return [(row, None) for _, row in batch.rows(batch.newest(prefix, page.stop)[page])]
        passed = (row for _, (row, held) in batch.loaded(batch.newest(prefix)) if test(held.value))
        return [(row, None) for row in islice(passed, page.start, page.stop)]

    abatch = twin(batch)
    aimport_from = twin(import_from)
    asweep_ttl = twin(sweep_ttl)


def _caller(trees: Trees) -> tuple[Owner, RunContext | None]:
    """Whom the calling run acts for, and where it stands if it has a session."""
    config = var_child_runnable_config.get()
    if config is None:
        return named_in({}, trees.access.groups), None
    configurable = config.get("configurable") or {}
    has_session = any(configurable.get(k) for k in ("thread_id", "session_id", "message_history"))
    if run := RunContext.of(config, trees) if has_session else None:
        owner = run.caller.owner
    else:
        require_user(trees, owner := named_in(config, trees.access.groups))
    keys = {USER, *trees.access.groups}
    if run and owner.keys() < keys:  # What the run does not name is its session's.
        owner = {**trees.read(run.session_id, lambda tree: tree.session.owner, run.caller), **owner}
    # A runnable that a node calls with a config of its own loses the outer run's names, but it
    # inherits that run's thread id as metadata.
    outer = str((config.get("metadata") or {}).get("thread_id") or "")
    if outer and owner.keys() < keys and not (run and run.session_id == outer):
        stored = trees.read(check_id(outer, "thread_id"), lambda tree: tree.session.owner)
        owner = owner if disagree(stored, owner) else {**stored, **owner}
    return owner, run


def _page(op: SearchOp | ListNamespacesOp) -> slice:
    check_count(op.limit, "limit", 0)
    check_count(op.offset, "offset", 0)
    return slice(op.offset, op.offset + op.limit)


def _namespaces(batch: Batch, op: ListNamespacesOp) -> list[Namespace]:
    page, conditions, prefix = _page(op), op.match_conditions or (), name_of(())
    if op.max_depth is not None:
        check_count(op.max_depth, "max_depth", 0)
    for kind, path in conditions:
        checked_name(path)
        if kind not in ("prefix", "suffix"):
            raise InvalidInputError(f"A match type is 'prefix' or 'suffix', not {kind!r:.80}.")
        if kind == "prefix":
            prefix = name_of(list(takewhile(lambda label: label != "*", path)))
    found = map(labels_of, batch.namespaces(prefix))
    wanted = (labels for labels in found if all(_matches(labels, c) for c in conditions))
    return sorted({labels[: op.max_depth] for labels in wanted})[page]


def _matches(labels: Namespace, condition: MatchCondition) -> bool:
    step = 1 if condition.match_type == "prefix" else -1
    pairs = zip(condition.path[::step], labels[::step], strict=False)
    return len(labels) >= len(condition.path) and all(want in ("*", got) for want, got in pairs)
