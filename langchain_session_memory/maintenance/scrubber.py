"""Removing the copies of erased messages that checkpoints and writes hold outside the tree."""

import dataclasses
from collections.abc import Callable
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.types import INTERRUPT, RESUME, TASKS
from langgraph.types import Send
from pydantic import BaseModel

from langchain_session_memory.checkpoints.channel_values import (
    Packed,
    blob_of,
    skeleton_of,
    slots_of,
    with_skeleton,
)
from langchain_session_memory.checkpoints.format import packed_write
from langchain_session_memory.langgraph_compat import DEEP_SUMMARY
from langchain_session_memory.maintenance.prune import all_checkpoints, drop_unused_values
from langchain_session_memory.messages import ERASED, calls_of, content_text, id_of
from langchain_session_memory.storage.tables import checkpoints
from langchain_session_memory.tree.tree import Tree

_LANGGRAPHS = (TASKS, INTERRUPT, RESUME)
"""Channels that hold no state of the user's, so an equal text or call there is a copy."""


class Scrubber:
    def __init__(self, tree: Tree, stand_in: Callable[[Any], Any]) -> None:
        self._tree = tree
        self._stand_in = stand_in
        self._ids: set[str | None] = set()
        self._texts: set[str] = set()
        self._calls: list[tuple[str, Any]] = []
        self._clean: set[tuple[str | None, bool]] = set()
        self._changed = False

    def add(self, message: BaseMessage) -> None:
        self._ids.add(message.id)
        self._texts.add(content_text(message.content))
        self._calls += [(call["name"], call["args"]) for call in calls_of(message) if call["args"]]

    def run(self) -> None:
        tree = self._tree
        self._ids.discard(None)
        self._texts.discard("")
        for write in checkpoints.all_writes(tree.tx, tree.key):
            if new := self._packed(write.channel, packed_write(tree, write)):
                changed = write._replace(data=tree.codec.dump(new))
                checkpoints.add_writes(tree.tx, tree.key, [changed], replace=True)
        for row, data in all_checkpoints(tree):
            values = {n: self._packed(n, v) for n, v in data.values.items() if type(v) is list}
            if any(values.values()):
                data.values.update((name, new) for name, new in values.items() if new)
                checkpoints.put(tree.tx, tree.key, row._replace(data=tree.codec.dump(list(data))))
        drop_unused_values(tree)

    def _packed(self, channel: str, packed: Packed) -> Packed | None:
        """The value without its copies, or None if it has none."""
        if channel == DEEP_SUMMARY:
            return [None]  # With no summary, a deep agent reads its list and makes a new one.
        blob, by_text = blob_of(packed), channel in _LANGGRAPHS
        if blob and (blob, by_text) in self._clean:
            return None
        self._changed = False
        skeleton = self._value(skeleton_of(self._tree, packed), by_text)
        if self._changed:
            return with_skeleton(self._tree, skeleton, slots_of(packed))
        self._clean.add((blob, by_text))
        return None

    def _value(self, value: Any, by_text: bool) -> Any:
        kind = type(value)
        if kind is str and by_text and value in self._texts:
            self._changed = True
            return ERASED
        is_message = isinstance(value, BaseMessage) or (kind is dict and "content" in value)
        if is_message and id_of(value) in self._ids:
            self._changed = True
            return self._stand_in(value)
        if kind in (list, tuple):
            return kind(self._value(item, by_text) for item in value)
        if kind is dict:
            if by_text and (value.get("name"), value.get("args")) in self._calls:
                self._changed = True
                value.update(args={}, **({"description": ERASED} if "description" in value else {}))
                return value
            return {key: self._value(inner, by_text) for key, inner in value.items()}
        for name in _fields_of(value):
            object.__setattr__(value, name, self._value(getattr(value, name, None), by_text))
        return value


def _fields_of(value: Any) -> list[str]:
    if isinstance(value, Send):
        return ["arg"]
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)]
    is_state = isinstance(value, BaseModel) and not isinstance(value, BaseMessage)
    return list(vars(value)) if is_state else []
