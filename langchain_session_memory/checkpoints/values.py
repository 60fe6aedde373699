"""What a checkpoint's row and a write's row hold: the values of channels, as stored.

The messages in a value are taken out and stored as bodies. What is left is its *skeleton*, which is
serialized, and is inline when small and a blob otherwise. The stored form is `[skeleton]` or
`[skeleton, digest, slots]`. A *slot* is a path into the skeleton, and what belongs there:

- a body's digest;
- a list of digests, which may start with `[leaf, overlays, count]`, the first messages of a window;
- `{"args_of": digest}`, for the large arguments of a tool call that this message made.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage
from langgraph.types import Command, Overwrite, Send
from pydantic import BaseModel

from ..errors import InvalidInputError
from ..langgraph_compat import TRIGGERS, DeltaSnapshot, TranscriptRef, TranscriptWrite
from ..messages import calls_of
from ..storage.tables.checkpoints import CheckpointRow, WriteRow
from ..tree.bodies import Body, has_large_args
from ..tree.private_copy import collector_paused, matches, pattern_of
from ..tree.tree import Tree
from ..tree.window import Window, bodies_of, shared_prefix

Packed = list[Any]
Path = list[str | int]

_MAX_DEPTH = 5
_SHARE_FROM = 8
"""A list of this many messages is worth comparing with the window."""

AS_LIST, AS_SNAPSHOT = "list", "snapshot"
"""Stored in place of a packed value when the channel holds the checkpoint's window."""


class Packer:
    def __init__(self, tree: Tree, ns: str, messages_key: str, salt: str) -> None:
        self._tree = tree
        self._ns = ns
        self._messages_key = messages_key
        self._salt = salt
        self._slots: list[list[Any]] = []

    def pack(self, channel: str, value: Any) -> Packed:
        if value is None or type(value) in (bool, float):
            return [value]
        self._slots = []
        skeleton = self._strip(value, [], channel == self._messages_key)
        return with_skeleton(self._tree, skeleton, self._slots, channel)

    def _strip(self, value: Any, path: Path, raw: bool) -> Any:
        """The value without its messages. Where `raw`, a string or a dict is a message too."""
        if isinstance(value, list) and value:
            kinds = set(map(type, value))
            if raw or any(issubclass(kind, BaseMessage) for kind in kinds):
                self._slots.append([path, self._references(value)])
                return []
            if Send in kinds or Command in kinds or (path and _is_call(value[0])):
                return [self._strip(item, [*path, i], False) for i, item in enumerate(value)]
            return value
        if isinstance(value, BaseMessage) or (raw and value and type(value) in (str, tuple, dict)):
            if type(value) is tuple and isinstance(value[0], BaseMessage):
                return self._strip(list(value), path, raw)
            if not (type(value) is dict and "content" not in value):
                self._slots.append([path, self._references([value])[0]])
                return None
        if _is_call(value) and has_large_args(value) and (caller := self._caller_of(value)):
            self._slots.append([[*path, "args"], {"args_of": caller.digest}])
            return {**value, "args": {}}
        if len(path) >= _MAX_DEPTH:
            return value
        if type(value) is dict:
            return {
                key: self._strip(inner, [*path, key], raw or key == self._messages_key)
                if type(key) is str
                else inner
                for key, inner in value.items()
            }
        return self._strip_fields(value, path, raw)

    def _strip_fields(self, value: Any, path: Path, raw: bool) -> Any:
        if isinstance(value, DeltaSnapshot):
            # A tuple cannot be assigned to, so only what is filled in place may be taken out.
            fillable = isinstance(value.value, list | dict)
            return (
                DeltaSnapshot(self._strip(value.value, [*path, "value"], raw))
                if fillable
                else value
            )
        names: Iterable[str] = ()
        if isinstance(value, Send | Overwrite | Command):
            names = (name for name in ("arg", "value", "update") if hasattr(value, name))
        elif isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
            # A state object only ever loses a list's items, so that its fields keep their types.
            field = getattr(value, "__dict__", {}).get(self._messages_key)
            names = (
                [self._messages_key] if isinstance(field, list) and _is_inert(type(value)) else []
            )
        for name in names:
            count = len(self._slots)
            inner = self._strip(
                getattr(value, name), [*path, name], raw or name == self._messages_key
            )
            if len(self._slots) > count:
                value = copy.copy(value)
                object.__setattr__(value, name, inner)
        return value

    def _caller_of(self, call: dict[str, Any]) -> Body | None:
        """The stored message that made this very call. A task that runs it holds a copy."""
        last = [item.body for item in self._tree.cached(self._ns).items[-1:]]
        for body in filter(None, [self._tree.bodies.caller_of(call["id"]), *last]):
            if body.role == "ai" and matches(pattern_of(_args_in(body, call["id"])), call["args"]):
                return body
        return None

    def _references(self, items: list[Any]) -> list[Any]:
        tree = self._tree
        references: list[Any] = []
        near = None
        if len(items) >= _SHARE_FROM:
            # A subgraph returns the whole conversation at each turn, so a list that starts like
            # the window is stored as a reference to it.
            near = tree.cached(self._ns)
            near = near if self._ns and near.items else tree.head()
            if count := shared_prefix(near, items):
                references.append([near.window.leaf, near.window.overlays.hex(), count])
                items = items[count:]
        places = iter(range(len(items)))
        bodies = bodies_of(
            items,
            near.items if near else (),
            lambda item: tree.bodies.encode(item, f"{self._salt} {next(places)}"),
        )
        return references + [tree.bodies.keep(body).digest for body in bodies]


def _is_call(value: Any) -> bool:
    return type(value) is dict and type(value.get("id")) is str and "args" in value


def _args_in(body: Body, call_id: str) -> Any:
    return next((call["args"] for call in calls_of(body.message()) if call["id"] == call_id), {})


def _is_inert(cls: type) -> bool:
    """Whether building the class runs no code of the user's, which would see the emptied list."""
    if not issubclass(cls, BaseModel):
        return not hasattr(cls, "__post_init__") and not hasattr(cls, "__pydantic_validator__")
    hooks = cls.__pydantic_decorators__
    marks = (mark for field in cls.model_fields.values() for mark in field.metadata)
    return not (
        cls.__pydantic_custom_init__
        or cls.__pydantic_post_init__
        or any(getattr(hooks, kind.name) for kind in dataclasses.fields(hooks))
        or any(hasattr(mark, "__get_pydantic_core_schema__") for mark in marks)
    )


def with_skeleton(
    tree: Tree, skeleton: Any, slots: list[Any], channel: str | None = None
) -> Packed:
    if skeleton is not None and (type(skeleton) is not list or skeleton):
        skeleton = tree.bodies.keep_value(skeleton, channel)
        if isinstance(skeleton, str):
            return [None, skeleton, slots]
    return [skeleton, None, slots] if slots else [skeleton]


def blob_of(packed: Packed) -> str | None:
    return packed[1] if len(packed) > 1 else None


def slots_of(packed: Packed) -> list[Any]:
    return packed[2] if len(packed) > 1 else []


def skeleton_of(tree: Tree, packed: Packed) -> Any:
    if digest := blob_of(packed):
        return tree.bodies.load_value(digest)
    if not isinstance(packed[0], bytes):
        return packed[0]
    return tree.codec.load(packed[0], f"a value of session {tree.session.id!r}", compressed=False)


def unpack(
    tree: Tree, ns: str, values: Sequence[Packed], read: Callable[[Body], Any] = Body.copy
) -> list[Any]:
    """The values with their messages put back. An empty list in `values` is filled in place."""
    digests = {digest for packed in values for digest in digests_in(packed)}
    known = (item.body for item in tree.cached(ns).items)
    bodies = tree.bodies.load(digests, known) if digests else {}

    def messages(references: list[Any]) -> Iterator[Any]:
        for reference in references:
            if isinstance(reference, str):
                yield read(bodies[reference])
            else:
                leaf, overlays, count = reference
                items = tree.open(Window(leaf, bytes.fromhex(overlays)), ns).items
                yield from (read(item.body) for item in items[:count])

    result = []
    for packed in values:
        holder = [skeleton_of(tree, packed)]
        for path, references in slots_of(packed):
            route: Path = [0, *path]
            *steps, last = route
            parent: Any = holder
            for step in steps:
                parent = _get(parent, step)
            if isinstance(references, dict):
                parent[last] = _args_in(bodies[references["args_of"]], parent["id"])
            elif not isinstance(references, str):
                _get(parent, last).extend(messages(references))
            elif type(parent) in (list, dict):
                parent[last] = read(bodies[references])
            else:
                object.__setattr__(parent, str(last), read(bodies[references]))
        result.append(holder[0])
    return result


def _get(parent: Any, step: Any) -> Any:
    # The serializer may give an object back as a dict, when it is not allowed to build it.
    return parent[step] if isinstance(parent, list | dict) else getattr(parent, step)


def digests_in(packed: Packed) -> Iterator[str]:
    for _, references in slots_of(packed):
        if isinstance(references, dict):
            references = references["args_of"]
        listed = [references] if isinstance(references, str) else references
        yield from (reference for reference in listed if isinstance(reference, str))


class CheckpointData(NamedTuple):
    fields: dict[str, Any]
    """The checkpoint, without its id and its channel values."""
    metadata: dict[str, Any]
    values: dict[str, Packed | str]

    @property
    def has_tasks(self) -> bool:
        """Whether a node may be due to run from here."""
        return any(name.startswith(TRIGGERS) and v != [[]] for name, v in self.values.items())


def data_of(tree: Tree, row: CheckpointRow) -> CheckpointData:
    where = f"row ({tree.key}, {row.ns!r}, {row.id!r}) of sm_checkpoints"
    return CheckpointData(*tree.codec.load(row.data, where))


def packed_write(tree: Tree, row: WriteRow) -> Packed:
    where = f"row ({tree.key}, {row.ns!r}, {row.checkpoint!r}, {row.task_id!r}) of sm_task_writes"
    packed: Packed = tree.codec.load(row.data, where)
    return packed


def channel_values(
    tree: Tree, row: CheckpointRow, values: dict[str, Packed | str], *, remember: bool
) -> dict[str, Any]:
    result: dict[str, Any] = dict.fromkeys(values)
    packed = {}
    for name, value in values.items():
        if isinstance(value, str):
            loaded = tree.open(Window(row.leaf, row.overlays), row.ns)
            with collector_paused():
                messages = [item.body.copy() for item in loaded.items]
            if remember:
                tree.remember(row.ns, loaded, messages)
            result[name] = messages if value == AS_LIST else DeltaSnapshot(messages)
        else:
            packed[name] = value
    result.update(zip(packed, unpack(tree, row.ns, list(packed.values())), strict=True))
    return result


def expanded(
    tree: Tree, ns: str, parent_id: str | None, channels: Mapping[str, Any]
) -> Mapping[str, Any]:
    """The channels' values, with a list in place of each write to a `TranscriptChannel`.

    The tree already stores each message once. A channel that loads a list behaves like
    `add_messages` from then on, and so needs no `get_transcript`.
    """
    writes = {n: v for n, v in channels.items() if type(v) in (TranscriptWrite, TranscriptRef)}
    if not writes:
        return channels
    row = tree.checkpoints.get(ns, parent_id) if parent_id else None
    stored = {n: v for n, v in data_of(tree, row).values.items() if n in writes} if row else {}
    before = channel_values(tree, row, stored, remember=False) if row else {}
    return {**channels, **{n: _whole(n, before.get(n) or [], v) for n, v in writes.items()}}


def _whole(name: str, before: list[Any], write: TranscriptWrite | TranscriptRef) -> list[Any]:
    added = [entry.value for entry in write.entries] if isinstance(write, TranscriptWrite) else []
    kept = write.head - len(added)
    if kept > len(before):
        raise InvalidInputError(
            f"The TranscriptChannel {name!r} builds on {kept} messages that its parent checkpoint "
            "does not hold. That checkpoint may have been pruned during the run."
        )
    return [*before[:kept], *added]
