"""SQL for checkpoints and their pending writes."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import ormsgpack
from langgraph.checkpoint.base import WRITES_IDX_MAP
from langgraph.checkpoint.serde.types import INTERRUPT
from sqlalchemy import (
    ColumnElement,
    Integer,
    Select,
    Text,
    and_,
    bindparam,
    cast,
    delete,
    exists,
    func,
    literal_column,
    not_,
    select,
    true,
    update,
)

from ...errors import StorageError
from ...langgraph_compat import TRIGGERS
from ..codec import compress, decompress
from ..schema import checkpoints, sessions, writes
from ..sql import SessionTable, Transaction, among, matching, upsert
from .sessions import SessionRow

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")

_as_json = lru_cache(maxsize=256)(json.dumps)


class WriteRow(NamedTuple):
    # The first three fields are the order in which LangGraph applies a step's writes.
    task_path: str
    task_id: str
    idx: int
    ns: str
    checkpoint: str
    channel: str
    data: bytes


def pack_id(text: str) -> bytes:
    """A UUID as its 16 bytes. Ids sort as their text does, whatever their form."""
    return bytes.fromhex(text.replace("-", "")) if _UUID.fullmatch(text) else _pack_other(text)


@lru_cache(maxsize=256)
def _pack_other(text: str) -> bytes:
    """The last UUID that sorts before the text, then a NUL and the text."""
    number = 0
    for bit in reversed(range(128)):
        if unpack_id((number | 1 << bit).to_bytes(16)) <= text:
            number |= 1 << bit
    return number.to_bytes(16) + b"\x00" + text.encode(errors="surrogatepass")


def unpack_id(data: bytes) -> str:
    if len(data) > 16:
        return data[17:].decode(errors="surrogatepass")
    digits = data.hex()
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"


def pack_writes(session: int, writes: Iterable[WriteRow]) -> Iterator[dict[str, Any]]:
    """The rows of sm_task_writes: one for a task's output, and one for each special write."""
    for (ns, checkpoint, task_id, _), group in groupby(
        writes, lambda write: (write.ns, write.checkpoint, write.task_id, min(write.idx, 0))
    ):
        own = list(group)
        parts = [own[0].task_path, *((write.idx, write.channel, write.data) for write in own)]
        yield {
            "session": session,
            "ns": ns,
            "checkpoint": pack_id(checkpoint),
            "task_id": pack_id(task_id),
            "idx": own[-1].idx,
            "data": compress(ormsgpack.packb(parts), least=0),
        }


def unpack_writes(rows: Iterable[Any]) -> list[WriteRow]:
    """The writes of these rows, in order. Of two with one index, the first saved counts."""
    found: dict[tuple[str, bytes, bytes, int], WriteRow] = {}
    for ns, checkpoint, task, _, data in sorted(map(tuple, rows)):
        checkpoint_id, task_id = unpack_id(checkpoint), unpack_id(task)
        try:
            path, *parts = ormsgpack.unpackb(decompress(data))
            for idx, channel, value in parts:
                write = WriteRow(path, task_id, idx, ns, checkpoint_id, channel, value)
                found.setdefault((ns, checkpoint, task, idx), write)
        except Exception as error:
            where = f"row ({ns!r}, {checkpoint_id!r}, {task_id!r}) of sm_task_writes"
            raise StorageError(f"Cannot decode {where}: {error!r}. It is damaged.") from error
    return sorted(found.values())


class CheckpointRow(NamedTuple):
    ns: str
    id: str
    parent: str | None
    source: str | None
    run_id: str | None
    leaf: int
    overlays: bytes
    seeds: str
    """A JSON list of the channels that have a value here, from which a DeltaChannel can replay."""
    outside: bool
    """True if made outside the graph. The pending writes of its parent then do not apply to it."""
    pruned: bool
    """True if hidden from callers, and kept only because a DeltaChannel replays its writes."""
    data: bytes
    era: int = 0
    """Checkpoints are ordered by era, then by id. A new era starts where ids go back in time."""


class Link(NamedTuple):
    """A checkpoint's place among the others."""

    ns: str
    id: str
    parent: str | None
    source: str | None
    run_id: str | None
    leaf: int
    seeds: str
    outside: bool
    pruned: bool
    era: int

    @property
    def order(self) -> tuple[int, str]:
        return self.era, self.id


_c = checkpoints.c
_limit = bindparam("limit", type_=Integer)
_rows = select(*_c[CheckpointRow._fields]).where(*matching(checkpoints, "session", "ns"))
_links = select(*_c[Link._fields]).where(*matching(checkpoints, "session"))
_chosen = [_c.session == bindparam("of"), _c.ns == bindparam("within"), _c.id == bindparam("at")]
_PUT = upsert(checkpoints)
_GET = _rows.where(*matching(checkpoints, "id"))
# Most sessions never leave era 0, so only the later eras are indexed, and read apart.
_later = _c.era > literal_column("0")


def _newest_id(session: ColumnElement[int], ns: object) -> ColumnElement[Any]:
    c = checkpoints.alias().c
    ids = select(c.id).where(c.session == session, c.ns == ns, not_(c.pruned))
    tries = (ids.where(c.era > literal_column("0")).order_by(c.era.desc()), ids)
    last = (query.order_by(c.id.desc()).limit(1).correlate(sessions) for query in tries)
    return func.coalesce(*(query.scalar_subquery() for query in last))


def _with_session(wanted: ColumnElement[Any]) -> Select[Any]:
    at = (writes.c.session == _c.session, writes.c.ns == _c.ns, writes.c.checkpoint == _c.id)
    on = and_(_c.session == sessions.c.key, _c.ns == bindparam("ns"), _c.id == wanted)
    found = select(
        *_c[CheckpointRow._fields],
        select(writes.c.idx).where(*at).limit(1).scalar_subquery(),
        sessions,
    )
    return found.select_from(sessions.outerjoin(checkpoints, on)).where(
        sessions.c.id == bindparam("name")
    )


_NEWEST = _rows.where(_c.id == _newest_id(bindparam("session"), bindparam("ns")))
_GET_WITH_SESSION = _with_session(bindparam("id"))
_NEWEST_WITH_SESSION = _with_session(_newest_id(sessions.c.key, bindparam("ns")))
_LINKS = _links.order_by(_c.ns, _c.era, _c.id)
_LINKS_AT = _LINKS.where(*matching(checkpoints, "ns", "leaf"), not_(_c.pruned))
_SUBGRAPHS = select(_c.ns).where(*matching(checkpoints, "session"), _c.ns > "").distinct()
_SET_ERA = update(checkpoints).where(*_chosen).values(era=bindparam("to"))
_LINKS_FROM = (
    _links.where(*matching(checkpoints, "ns"), _c.id <= bindparam("id"))
    .order_by(_c.id.desc())
    .limit(_limit)
)
_OVERLAYS = select(_c.leaf, _c.overlays).where(*matching(checkpoints, "session")).distinct()
_DELETE = delete(checkpoints).where(*_chosen)
_MARK_PRUNED = update(checkpoints).where(*_chosen).values(pruned=true())
_OF_RUNS = (
    select(sessions.c.id).where(sessions.c.key == _c.session, among(_c.run_id, "runs")).distinct()
)

_w = writes.c
_writes = select(_w.ns, _w.checkpoint, _w.task_id, _w.idx, _w.data).where(
    *matching(writes, "session")
)
_at = matching(writes, "session", "ns", "checkpoint")
_task = [*_at, *matching(writes, "task_id")]
# A task's output is written once, but LangGraph may send it again with more writes at its end.
_ADD_OUTPUT = writes.insert().from_select(
    list(_w),
    select(*(cast(bindparam(c.name), Text) if c is _w.ns else bindparam(c.name) for c in _w)).where(
        ~exists().where(*_task, _w.idx >= bindparam("idx"))
    ),
)
_REPLACE_WRITES = upsert(writes)
_WRITES = _writes.where(
    *matching(writes, "ns"), _w.checkpoint.between(bindparam("low"), bindparam("high"))
)
_OF_TASK = _writes.where(*_task)
_DELETE_WRITES = delete(writes).where(*_at)
_DELETE_TASK = delete(writes).where(*_task)
_pause = _w.ns == "", _w.idx == WRITES_IDX_MAP[INTERRUPT]
_at_head = _w.session == sessions.c.key, _w.checkpoint == _newest_id(sessions.c.key, "")
IS_PAUSED = select(_w.idx).where(*_at_head, *_pause).limit(1).scalar_subquery().is_not(None)
"""Whether a session's head has a pending interrupt."""
_PAUSED = select(sessions.c.key).where(among(sessions.c.key, "keys"), IS_PAUSED)


def seeds_of(channels: Iterable[str]) -> str:
    return _as_json(tuple([name for name in channels if not name.startswith(TRIGGERS)]))


def pack_row(session: int, row: CheckpointRow) -> dict[str, Any]:
    parent = None if row.parent is None else pack_id(row.parent)
    return {**row._asdict(), "session": session, "id": pack_id(row.id), "parent": parent}


def _unpacked(row: Sequence[Any]) -> tuple[Any, ...]:
    return row[0], unpack_id(row[1]), row[2] and unpack_id(row[2]), *row[3:]


def with_session(
    tx: Transaction, session_id: str, ns: str, checkpoint_id: str | None
) -> tuple[SessionRow, CheckpointRow | None, bool]:
    """The session's row, what `get` gives, and whether that has writes, in one round trip."""
    statement = _GET_WITH_SESSION if checkpoint_id else _NEWEST_WITH_SESSION
    width = len(CheckpointRow._fields)
    for row in tx.rows(
        statement, name=session_id, ns=ns, id=checkpoint_id and pack_id(checkpoint_id)
    ):
        found = CheckpointRow(*_unpacked(row[:width])) if row[1] else None
        return SessionRow(*row[width + 1 :]), found, row[width] is not None
    return SessionRow(0, session_id), None, False


def addresses(
    tx: Transaction, equal: dict[str, Any], before_id: str | None, limit: int | None
) -> list[tuple[str, str, str]]:
    """(session id, namespace, id) of the checkpoints that match, newest first."""
    before = before_id and pack_id(before_id)
    equal = {name: pack_id(v) if name == "id" else v for name, v in equal.items()}
    columns: dict[str, Any] = {"session": sessions.c.id, "ns": _c.ns, "id": _c.id}
    query = select(*columns.values()).where(sessions.c.key == _c.session)
    query = query.where(*(columns[name] == v for name, v in equal.items() if name == "session"))
    era = 0
    if before:
        eras = query.with_only_columns(_c.era).where(_c.id == before)
        stored = tx.column(eras.where(_later)) or tx.column(eras.where(_c.ns == ""))
        if not stored and equal.get("ns"):
            # A run that replays a subgraph asks for what precedes a root checkpoint that it has
            # not saved yet. That will be in the current era.
            own = tx.column(eras.where(_c.ns == equal["ns"]))
            stored = own or tx.column(
                select(sessions.c.era).where(sessions.c.id == equal["session"])
            )
        era = max(stored, default=0)
    query = query.where(not_(_c.pruned), *(columns[name] == v for name, v in equal.items()))
    later, first = query.where(_later).order_by(_c.era.desc()), query.where(not_(_later))
    if before:
        later = later.where((_c.era < era) | ((_c.era == era) & (_c.id < before)))
        first = first if era else first.where(_c.id < before)
    found = (tx.rows(part.order_by(_c.id.desc()).limit(limit)) for part in (later, first))
    return [(name, ns, unpack_id(key)) for rows in found for name, ns, key in rows][:limit]


def sessions_of_runs(tx: Transaction, run_ids: list[str]) -> list[str]:
    return tx.column(_OF_RUNS, runs=run_ids)


def paused(tx: Transaction, keys: list[int]) -> set[int]:
    return set(tx.column(_PAUSED, keys=keys))


class Checkpoints(SessionTable):
    def put(self, row: CheckpointRow) -> None:
        self.tx.execute(_PUT, **pack_row(self.session, row))

    def is_paused(self) -> bool:
        """Whether the head waits at an interrupt."""
        return bool(paused(self.tx, [self.session]))

    def get(self, ns: str, checkpoint_id: str | None) -> CheckpointRow | None:
        """The checkpoint with that id, even if pruned; with no id, the newest."""
        wanted = checkpoint_id and pack_id(checkpoint_id)
        rows = self.rows(_GET if wanted else _NEWEST, ns=ns, id=wanted)
        return CheckpointRow(*_unpacked(rows[0])) if rows else None

    def links(self) -> list[Link]:
        """All of the session's checkpoints, oldest first within each namespace."""
        return [Link(*_unpacked(row)) for row in self.rows(_LINKS)]

    def links_at(self, leaf: int) -> list[Link]:
        """The root checkpoints that end at a node, oldest first."""
        return [Link(*_unpacked(row)) for row in self.rows(_LINKS_AT, ns="", leaf=leaf)]

    def links_from(self, ns: str, newest: str, limit: int) -> list[Link]:
        rows = self.rows(_LINKS_FROM, ns=ns, id=pack_id(newest), limit=limit)
        return [Link(*_unpacked(row)) for row in rows]

    def subgraphs(self) -> list[str]:
        """The namespaces other than the root's."""
        return self.column(_SUBGRAPHS)

    def set_era(self, ns: str, checkpoint_id: str, era: int) -> None:
        self.tx.execute(_SET_ERA, of=self.session, within=ns, at=pack_id(checkpoint_id), to=era)

    def windows(self) -> list[tuple[int, bytes]]:
        return [(leaf, overlays) for leaf, overlays in self.rows(_OVERLAYS)]

    def remove(self, ns: str, ids: list[str]) -> None:
        keys = list(map(pack_id, ids))
        self.tx.execute_many(
            _DELETE, ({"of": self.session, "within": ns, "at": key} for key in keys)
        )
        self.tx.execute_many(
            _DELETE_WRITES, ({"session": self.session, "ns": ns, "checkpoint": k} for k in keys)
        )

    def mark_pruned(self, ns: str, ids: list[str]) -> None:
        self.tx.execute_many(
            _MARK_PRUNED, ({"of": self.session, "within": ns, "at": pack_id(i)} for i in ids)
        )

    def add_writes(self, rows: list[WriteRow], *, replace: bool = False) -> None:
        """One task's writes. Its errors, interrupts and resume values replace those before."""
        if replace:
            task = next(pack_writes(self.session, rows))
            kept = {
                write.idx: write
                for write in (*unpack_writes(self.tx.rows(_OF_TASK, **task)), *rows)
            }
            rows = list(kept.values())
            self.tx.execute(_DELETE_TASK, **task)
        for packed in pack_writes(self.session, sorted(rows, key=lambda row: row.idx)):
            self.tx.execute(_ADD_OUTPUT if packed["idx"] >= 0 else _REPLACE_WRITES, **packed)

    def writes_at(
        self, ns: str, ids: list[str], channels: list[str] | None = None
    ) -> list[WriteRow]:
        """The writes of these checkpoints. Those of all that sort between them are fetched too."""
        if not (keys := set(map(pack_id, ids))):
            return []
        rows = self.rows(_WRITES, ns=ns, low=min(keys), high=max(keys))
        found = unpack_writes(row for row in rows if row[1] in keys)
        return found if channels is None else [row for row in found if row.channel in channels]

    def all_writes(self) -> list[WriteRow]:
        return unpack_writes(self.rows(_writes))
