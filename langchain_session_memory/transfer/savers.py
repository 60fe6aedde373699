"""Importing another checkpointer's threads, through its interface or from its tables."""

import json
import pkgutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple, Protocol

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    CheckpointTuple,
    get_checkpoint_id,
)
from langgraph.checkpoint.serde import event_hooks
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.types import TASKS
from sqlalchemy import Table, literal, select

from ..checkpoints.load import config_of
from ..checkpoints.save import Address, next_version, save_checkpoint, save_imported_writes
from ..concurrency import resolved, sync_or_async
from ..errors import InvalidInputError, StorageError
from ..langgraph_compat import TranscriptRef
from ..owners import USER, disagree, groups_in
from ..runs.context import owner_in
from ..storage.database import Database
from ..storage.sql import Transaction, matching
from ..times import now, to_micros
from ..tree.tree import Tree
from ..tree.unit_of_work import Progress, Trees
from ..validation import Id, check_id
from .report import DivergedError, OwnerOf, Report, refuse_if_taken

_BATCH = 32
"""Checkpoints in one transaction. Running agents get their turn between two batches."""
_IN_PYTHON = "call memory.import_checkpoints(saver) in your program"
_SENDS_ARE_A_CHANNEL_FROM = 4
"""The first version of a checkpoint that holds its own `Send`s, and not its parent's writes."""
_ADDRESS = ("thread_id", "checkpoint_ns", "checkpoint_id")

Place = tuple[str, str]
"""A checkpoint's id and namespace. Ids grow with time, so places sort oldest first."""


class PendingWrite(NamedTuple):
    task_path: str
    task_id: str
    channel: str
    value: Any


class Saved(NamedTuple):
    parent: Address
    checkpoint: Mapping[str, Any]
    metadata: Mapping[str, Any]
    writes: list[PendingWrite]
    """The pending writes, in the order in which LangGraph applies them."""


class Threads(Protocol):
    def ids(self) -> list[str]: ...

    def places(self, thread_id: str) -> list[Place]: ...

    def load(self, thread_id: str, place: Place) -> Saved | None:
        """The checkpoint, or None if it has been deleted since it was listed."""


class SaverThreads:
    """The threads of any checkpointer, read through its interface."""

    def __init__(self, saver: BaseCheckpointSaver[Any], thread_ids: Iterable[Id] | None) -> None:
        if not isinstance(saver, BaseCheckpointSaver):
            raise InvalidInputError(
                f"A {type(saver).__name__} is not a checkpointer. Pass an open one, or give a "
                "path or a URL to `session-memory import`."
            )
        self._saver = saver
        self._places: dict[str, list[Place]] = {}
        self._given_as: dict[str, Any] = {}
        # Listing is finished before anything is loaded: SqliteSaver holds its lock while it lists.
        if thread_ids is None:
            self._list(None)
        for thread_id in [thread_ids] if isinstance(thread_ids, Id) else thread_ids or ():
            self._list({"configurable": {"thread_id": thread_id}})

    def ids(self) -> list[str]:
        return sorted(self._places)

    def places(self, thread_id: str) -> list[Place]:
        return self._places[thread_id]

    def load(self, thread_id: str, place: Place) -> Saved | None:
        checkpoint_id, ns = place
        config = config_of(self._given_as[thread_id], ns, checkpoint_id)
        item: CheckpointTuple | None = sync_or_async(self._saver, "get_tuple", config)
        if item is None:
            return None
        values = item.checkpoint["channel_values"]
        for name, value in values.items():
            if isinstance(value, TranscriptRef):
                entries = sync_or_async(
                    self._saver, "get_transcript", config=config, ref=value
                ).entries
                values[name] = [entry.value for entry in entries]
        # A saver gives writes in order but with no task paths, so made-up paths keep that order.
        paths: dict[str, str] = {}
        writes = [
            PendingWrite(paths.setdefault(task, f"{len(paths):06}"), task, channel, value)
            for task, channel, value in item.pending_writes or ()
        ]
        parent = get_checkpoint_id(item.parent_config) if item.parent_config else None
        return Saved(Address(ns, parent), item.checkpoint, item.metadata, writes)

    def _list(self, config: RunnableConfig | None) -> None:
        async def list_async() -> None:
            async for item in self._saver.alist(config):
                self._note(item)

        try:
            for item in self._saver.list(config):
                self._note(item)
        except NotImplementedError:
            resolved(list_async())  # type: ignore[arg-type]

    def _note(self, item: CheckpointTuple) -> None:
        at = item.config["configurable"]
        name = str(at["thread_id"])
        self._given_as[name] = at["thread_id"]
        self._places.setdefault(name, []).append((at["checkpoint_id"], at.get("checkpoint_ns", "")))


class TableThreads:
    """The threads in the tables of a `SqliteSaver` or a `PostgresSaver`."""

    def __init__(
        self, source: Database, tables: dict[str, Table], serde: SerializerProtocol
    ) -> None:
        self._source, self._serde = source, serde
        checkpoints, blobs = tables["checkpoints"], tables.get("checkpoint_blobs")
        writes = tables["checkpoint_writes" if "checkpoint_writes" in tables else "writes"]
        c, w = checkpoints.c, writes.c
        self._ids = select(c.thread_id).distinct()
        self._places = select(c.checkpoint_id, c.checkpoint_ns).where(
            *matching(checkpoints, "thread_id")
        )
        self._row = select(c.parent_checkpoint_id, c.type, c.checkpoint, c["metadata"]).where(
            *matching(checkpoints, *_ADDRESS)
        )
        path = w.get("task_path", literal(""))  # Older savers lack this column.
        value = w.value if blobs is None else w.blob
        self._writes = select(path, w.task_id, w.idx, w.channel, w.type, value).where(
            *matching(writes, *_ADDRESS)
        )
        self._blob = None
        if blobs is not None:
            self._blob = select(blobs.c.type, blobs.c.blob).where(
                *matching(blobs, "thread_id", "checkpoint_ns", "channel", "version")
            )

    def ids(self) -> list[str]:
        return sorted(self._source.inspect(lambda tx: tx.column(self._ids)))

    def places(self, thread_id: str) -> list[Place]:
        rows = self._source.inspect(lambda tx: tx.rows(self._places, thread_id=thread_id))
        return list(map(tuple, rows))

    def load(self, thread_id: str, place: Place) -> Saved | None:
        with _classes_kept():
            return self._source.inspect(lambda tx: self._load(tx, thread_id, *place))

    def _load(self, tx: Transaction, thread_id: str, checkpoint_id: str, ns: str) -> Saved | None:
        thread = {"thread_id": thread_id, "checkpoint_ns": ns}
        decode = partial(self._decode, checkpoint_id)

        def writes_at(at: str) -> list[PendingWrite]:
            rows = tx.rows(self._writes, **thread, checkpoint_id=at)
            return [
                PendingWrite(path, task, channel, decode(kind, data))
                for path, task, _, channel, kind, data in sorted(rows, key=lambda r: tuple(r[:3]))
            ]

        def blobs_of(versions: dict[str, Any]) -> Iterator[tuple[str, Any]]:
            if self._blob is not None:
                for channel, version in versions.items():
                    rows = tx.rows(self._blob, **thread, channel=channel, version=str(version))
                    yield from ((channel, decode(*row)) for row in rows if row[0] != "empty")

        if not (rows := tx.rows(self._row, **thread, checkpoint_id=checkpoint_id)):
            return None
        parent, kind, checkpoint, metadata = rows[0]
        if isinstance(checkpoint, dict):
            # On PostgreSQL a checkpoint is JSON, and its larger values are in another table.
            versions = checkpoint["channel_versions"]
            values = checkpoint["channel_values"] = checkpoint.get("channel_values") or {}
            values.update(blobs_of(versions))
            is_old = checkpoint["v"] < _SENDS_ARE_A_CHANNEL_FROM
            before = writes_at(parent) if is_old and parent else []
            if sends := [write.value for write in before if write.channel == TASKS]:
                values[TASKS] = sends
                versions[TASKS] = max(versions.values(), default=next_version(None))
        else:
            checkpoint, metadata = decode(str(kind), checkpoint), decode("", metadata or b"{}")
        if not (isinstance(checkpoint, dict) and checkpoint.keys() >= {"id", "channel_values"}):
            raise InvalidInputError(f"The row of checkpoint {checkpoint_id} holds no checkpoint.")
        return Saved(Address(ns, parent), checkpoint, metadata, writes_at(checkpoint_id))

    def _decode(self, checkpoint_id: str, kind: str, data: bytes) -> Any:
        """A value with an empty type is plain JSON, as `SqliteSaver` stores metadata."""
        try:
            return self._serde.loads_typed((kind, data)) if kind else json.loads(data)
        except Exception as error:
            if "+" not in kind:
                raise InvalidInputError(
                    f"Checkpoint {checkpoint_id} cannot be decoded ({error!r}). If a serde of "
                    f"your own wrote it, {_IN_PYTHON}."
                ) from error
            state = "another" if isinstance(self._serde, EncryptedSerializer) else "a"
            raise StorageError(
                f"The source is encrypted with {state} key. Set LANGGRAPH_AES_KEY to that key, "
                f"or {_IN_PYTHON}."
            ) from error


class _Plan(NamedTuple):
    new: list[Place]
    latest: list[Place]
    """The last stored checkpoint of each namespace. The source may have more writes there now."""
    head: str | None


def import_threads(
    trees: Trees, source: Threads, owner: OwnerOf | None = None, progress: Progress = iter
) -> Report:
    report = Report(trees, "checkpoints", owner)
    for thread_id in progress(source.ids()):
        report.attempt(thread_id, partial(_import_thread, trees, source, thread_id))
    return report


def has_saver(tables: dict[str, Table]) -> bool:
    """Whether `TableThreads` can read these tables."""
    columns = set(tables["checkpoints"].c.keys() if "checkpoints" in tables else ())
    if "thread_ts" in columns:
        raise InvalidInputError(
            "The source has the layout of a saver from before LangGraph 0.2, with the column "
            "thread_ts. LangGraph itself no longer reads it. With the release that wrote it, "
            "read each thread's messages, and pass them to Session.append."
        )
    return columns.issuperset(_ADDRESS) and ("checkpoint_writes" in tables or "writes" in tables)


def _import_thread(trees: Trees, source: Threads, thread_id: str) -> int | None:
    # Sorted by id, a subgraph's checkpoints follow the root's, and so can reuse its nodes.
    places = sorted(source.places(check_id(thread_id, "thread id")))
    new, latest, head = trees.read(thread_id, partial(_plan, places=places))
    for place in latest:
        if saved := source.load(thread_id, place):
            work = partial(_catch_up, saved, bool(new), trees.access.groups)
            trees.write(thread_id, work, create=False)
    for start in range(0, len(new), _BATCH):
        batch = list(filter(None, (source.load(thread_id, p) for p in new[start : start + _BATCH])))
        head = trees.write(
            thread_id, partial(_add, batch=batch, head=head, groups=trees.access.groups)
        )
    return len(new) or None


def _plan(tree: Tree, places: list[Place]) -> _Plan:
    """What is left to import. Missing checkpoints before the last imported one were pruned."""
    session = tree.session
    stored = {(link.id, link.ns) for link in tree.checkpoints.links()}
    shared = [place for place in places if place in stored]
    new = [place for place in places if not shared or place > shared[-1]]
    in_step = (session.checkpoint, "") in shared if session.checkpoint else not session.last_node
    if new and not in_step:
        raise DivergedError
    latest = {place[1]: place for place in shared} if in_step else {}
    return _Plan(new, list(latest.values()), session.checkpoint)


def _add(tree: Tree, batch: Sequence[Saved], head: str | None, groups: Sequence[str]) -> str | None:
    """Save a batch, and return the head's checkpoint, which the next batch must find unchanged."""
    session = tree.session
    if (session.checkpoint or "") > max([head or "", *(s.checkpoint["id"] for s in batch)]):
        raise DivergedError
    for saved in batch:
        known, time = session.last_node, _time_of(saved.checkpoint)
        named = owner_in(saved.metadata, groups)
        refuse_if_taken(session, named)
        session.claim(named.get(USER), groups_in(named))
        save_checkpoint(tree, saved.parent, saved.checkpoint, saved.metadata)
        _add_writes(tree, saved)
        if session.last_node > known:
            tree.backdate(known, time)
        session.created_at, session.updated_at = min(session.created_at, time), time
    return session.checkpoint


def _catch_up(saved: Saved, replace: bool, groups: Sequence[str], tree: Tree) -> None:
    """Take from a checkpoint that is already here its later writes, and any group that is new."""
    if not disagree(tree.session.owner, named := owner_in(saved.metadata, groups)):
        tree.session.claim(None, groups_in(named))
    _add_writes(tree, saved, replace)


def _add_writes(tree: Tree, saved: Saved, replace: bool = True) -> None:
    """Errors, interrupts and resume values replace the stored ones only if `replace` is set."""
    at = Address(saved.parent.ns, saved.checkpoint["id"])
    rows = tree.checkpoints.writes_at(at.ns, [saved.checkpoint["id"]])
    stored = {(row.task_id, row.channel) for row in rows}
    wanted = (
        write
        for write in saved.writes
        if (write.task_id, write.channel) not in stored
        or (replace and write.channel in WRITES_IDX_MAP)
    )
    save_imported_writes(tree, at, wanted)


def _time_of(checkpoint: Mapping[str, Any]) -> int:
    try:
        return to_micros(datetime.fromisoformat(checkpoint["ts"]))
    except (KeyError, TypeError, ValueError):
        return now()


@contextmanager
def _classes_kept() -> Iterator[None]:
    """Refuse an object whose class cannot be loaded: the serde would silently make it a dict."""
    events: list[event_hooks.SerdeEvent] = []
    unregister = event_hooks.register_serde_event_listener(events.append)
    try:
        yield
    finally:
        unregister()
    for kind, name in {(event["kind"], f"{event['module']}:{event['name']}") for event in events}:
        if "blocked" in kind or not _is_importable(name):
            raise InvalidInputError(
                f"It holds an object of the class {name}, which cannot be loaded here. Put its "
                f"module on PYTHONPATH, with LANGGRAPH_STRICT_MSGPACK unset, or {_IN_PYTHON}."
            )


def _is_importable(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except Exception:
        return False
    return True
