"""Importing another checkpointer's threads, through its interface or from its tables."""

import json
import pkgutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from itertools import groupby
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

from langchain_session_memory.checkpoints.load import config_of
from langchain_session_memory.checkpoints.save import (
    Address,
    next_version,
    save_checkpoint,
    save_writes,
)
from langchain_session_memory.concurrency import resolved, sync_or_async
from langchain_session_memory.errors import InvalidInputError, StorageError
from langchain_session_memory.langgraph_compat import TranscriptRef
from langchain_session_memory.runs.context import user_in
from langchain_session_memory.storage.database import Database
from langchain_session_memory.storage.transaction import Transaction
from langchain_session_memory.times import now, to_micros
from langchain_session_memory.transfer.foreign_tables import SaverTables, Typed
from langchain_session_memory.transfer.report import DivergedError, Owner, Report
from langchain_session_memory.tree.tree import Tree
from langchain_session_memory.tree.unit_of_work import Progress, Trees
from langchain_session_memory.validation import Id, check_id

_BATCH = 32
"""Checkpoints in one transaction. Running agents get their turn between two batches."""

Place = tuple[str, str]
"""A checkpoint's id and namespace. Ids grow with time, so places sort oldest first."""


class Write(NamedTuple):
    task_path: str
    task_id: str
    channel: str
    value: Any


class Saved(NamedTuple):
    parent: Address
    checkpoint: Mapping[str, Any]
    metadata: Mapping[str, Any]
    writes: list[Write]
    """The pending writes, in the order in which LangGraph applies them."""


class Threads(Protocol):
    def ids(self) -> list[str]: ...

    def places(self, thread_id: str) -> list[Place]: ...

    def load(self, thread_id: str, place: Place) -> Saved | None:
        """The checkpoint, or None if it has been deleted since it was listed."""


class _Plan(NamedTuple):
    new: list[Place]
    latest: list[Place]
    """The last stored checkpoint of each namespace. The source may have more writes there now."""
    head: str | None


def import_threads(
    trees: Trees, source: Threads, owner: Owner | None = None, progress: Progress = iter
) -> Report:
    report = Report(trees, "checkpoints", owner)
    for thread_id in progress(source.ids()):
        report.attempt(thread_id, partial(_import_thread, trees, source, thread_id))
    return report


def _import_thread(trees: Trees, source: Threads, thread_id: str) -> int | None:
    # Sorted by id, a subgraph's checkpoints follow the root's, and so can reuse its nodes.
    places = sorted(source.places(check_id(thread_id, "thread id")))
    new, latest, head = trees.read(thread_id, partial(_plan, places=places))
    for place in latest:
        if saved := source.load(thread_id, place):
            work = partial(_add_writes, saved=saved, replace=bool(new))
            trees.write(thread_id, work, create=False)
    for start in range(0, len(new), _BATCH):
        batch = list(filter(None, (source.load(thread_id, p) for p in new[start : start + _BATCH])))
        head = trees.write(thread_id, partial(_add, batch=batch, head=head))
    return len(new) or None


def _plan(tree: Tree, places: list[Place]) -> _Plan:
    """Only checkpoints after the last imported one are new: older missing ones were pruned."""
    session = tree.session
    stored = {(link.id, link.ns) for link in tree.checkpoints.links()}
    shared = [place for place in places if place in stored]
    new = [place for place in places if not shared or place > shared[-1]]
    in_step = (session.checkpoint, "") in shared if session.checkpoint else not session.last_node
    if new and not in_step:
        raise DivergedError
    latest = {place[1]: place for place in shared} if in_step else {}
    return _Plan(new, list(latest.values()), session.checkpoint)


def _add(tree: Tree, batch: Sequence[Saved], head: str | None) -> str | None:
    """Save a batch, and return the head's checkpoint, which the next batch must find unchanged."""
    session = tree.session
    if (session.checkpoint or "") > max([head or "", *(s.checkpoint["id"] for s in batch)]):
        raise DivergedError
    for saved in batch:
        known, time = session.last_node, _time_of(saved.checkpoint)
        session.user_id = session.user_id or user_in(saved.metadata)
        save_checkpoint(tree, saved.parent, saved.checkpoint, saved.metadata)
        _add_writes(tree, saved)
        if session.last_node > known:
            tree.nodes.backdate(known, time)
        session.created_at, session.updated_at = min(session.created_at, time), time
    return session.checkpoint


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
    for (path, task), writes in groupby(wanted, lambda write: write[:2]):
        # Errors and interrupts have fixed indexes. Put last, they do not shift the other writes'.
        pairs = sorted((write[2:] for write in writes), key=lambda w: w[0] in WRITES_IDX_MAP)
        save_writes(tree, at, pairs, task, path)


def _time_of(checkpoint: Mapping[str, Any]) -> int:
    try:
        return to_micros(datetime.fromisoformat(checkpoint["ts"]))
    except (KeyError, TypeError, ValueError):
        return now()


class SaverThreads:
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
            Write(paths.setdefault(task, f"{len(paths):06}"), task, channel, value)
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


_IN_PYTHON = "call memory.import_checkpoints(saver) in your program"
_SENDS_ARE_A_CHANNEL_FROM = 4


class TableThreads:
    def __init__(self, database: Database, tables: SaverTables, serde: SerializerProtocol) -> None:
        self._database = database
        self._tables = tables
        self._serde = serde

    def ids(self) -> list[str]:
        return self._database.inspect(self._tables.threads)

    def places(self, thread_id: str) -> list[Place]:
        return self._database.inspect(lambda tx: self._tables.addresses(tx, thread_id))

    def load(self, thread_id: str, place: Place) -> Saved | None:
        with _classes_kept():
            return self._database.inspect(lambda tx: self._load(tx, thread_id, *place))

    def _load(self, tx: Transaction, thread_id: str, checkpoint_id: str, ns: str) -> Saved | None:
        tables = self._tables

        def decoded(value: Typed) -> Any:
            return self._decode(value, checkpoint_id)

        def writes_at(at: str) -> list[Write]:
            rows = tables.writes(tx, thread_id, ns, at)
            return [Write(path, task, channel, decoded(v)) for path, task, channel, v in rows]

        if (row := tables.row(tx, thread_id, ns, checkpoint_id)) is None:
            return None
        if isinstance(row.checkpoint, dict):
            checkpoint, metadata = row.checkpoint, row.metadata
            versions = checkpoint["channel_versions"]
            values = checkpoint["channel_values"] = checkpoint.get("channel_values") or {}
            for channel, blob in tables.blobs(tx, thread_id, ns, versions).items():
                values[channel] = decoded(blob)
            is_old = checkpoint["v"] < _SENDS_ARE_A_CHANNEL_FROM
            before = writes_at(row.parent) if is_old and row.parent else []
            if sends := [write.value for write in before if write.channel == TASKS]:
                values[TASKS] = sends
                versions[TASKS] = max(versions.values(), default=next_version(None))
        else:
            checkpoint = decoded((str(row.type), row.checkpoint))
            metadata = self._decode(("", row.metadata or b"{}"), checkpoint_id)
        if not (isinstance(checkpoint, dict) and checkpoint.keys() >= {"id", "channel_values"}):
            raise InvalidInputError(f"The row of checkpoint {checkpoint_id} holds no checkpoint.")
        return Saved(Address(ns, row.parent), checkpoint, metadata, writes_at(checkpoint_id))

    def _decode(self, value: Typed, checkpoint_id: str) -> Any:
        """A value with an empty type is plain JSON, as `SqliteSaver` stores metadata."""
        try:
            return self._serde.loads_typed(value) if value[0] else json.loads(value[1])
        except Exception as error:
            if "+" not in value[0]:
                raise InvalidInputError(
                    f"Checkpoint {checkpoint_id} cannot be decoded ({error!r}). If a serde of "
                    f"your own wrote it, {_IN_PYTHON}."
                ) from error
            state = "another" if isinstance(self._serde, EncryptedSerializer) else "a"
            raise StorageError(
                f"The source is encrypted with {state} key. Set LANGGRAPH_AES_KEY to that key, "
                f"or {_IN_PYTHON}."
            ) from error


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
