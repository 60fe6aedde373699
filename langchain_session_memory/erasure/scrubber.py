"""Removing the copies of erased messages that checkpoints and writes hold outside the tree.

LangGraph's own channels hold tasks, interrupts, resume values and errors. None of these names a
message, so a copy is told from an equal text by its step: what that step read and what it added.
"""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, RESUME, TASKS
from langgraph.types import Send
from pydantic import BaseModel

from ..checkpoints.prune import all_checkpoints, drop_unused_values
from ..checkpoints.values import (
    Packed,
    blob_of,
    digests_in,
    packed_write,
    skeleton_of,
    slots_of,
    with_skeleton,
)
from ..langgraph_compat import DEEP_SUMMARY, EDITED_CALLS, RESPONSE
from ..messages import ERASED, as_message, calls_of, content_text, id_of, is_dumped, to_json
from ..storage import schema, strays
from ..tree.stand_ins import NO_TOOL, said_by, stand_in
from .deep_files import Files, is_file
from .trail import Step, Trail

_WRITES = "writes"
"""The key, in the metadata of a checkpoint from LangGraph before 0.5, of its step's writes."""
_METADATA = "__metadata__"
_OWN_CHANNELS = (TASKS, INTERRUPT, RESUME, ERROR, EDITED_CALLS, _METADATA)
"""LangGraph's and LangChain's channels. In the graph's others, only messages and files go."""
_DISTINCT_CHARS = 4
"""A shorter text counts as a copy only where it is a whole value."""


def scrub_checkpoints(trail: Trail) -> None:
    scrubber, tree = _Scrubber(trail), trail.tree
    scrubber.scrub_writes()
    scrubber.scrub_checkpoints()
    drop_unused_values(tree)
    # A task held an erased call's arguments, even if its row has been replaced since.
    if scrubber.changed or scrubber.call_ids:
        strays.mark(tree.tx, schema.checkpoints, schema.writes)


class _Scrubber:
    """What all the steps of a session are compared with."""

    def __init__(self, trail: Trail) -> None:
        scan, erased = trail.scan, trail.erased().values()
        self.tree, self.scan, self.trail, self.files = trail.tree, scan, trail, Files(trail)
        self.changed = False
        self.by_id = {m.id: digest for digest, m in trail.messages.items() if m.id}
        self.texts = {content_text(message.content) for message in erased} - {"", ERASED}
        self.said = set(map(said_by, erased)) - {None}
        self.known_ids = {label.message_id for label in scan.labels.values()} - {None}
        self.below = scan.below(trail.nodes)
        self.subagents_calls = self.calls_in(scan.bodies_of(trail.nodes - scan.visible))
        self.call_ids = {call["id"] for call in self.calls_in(trail.whole)}
        self._answers = set(scan.of_kind("ai"))
        self._clean: set[str] = set()
        """The digests of the large values that were found to hold no copy."""

    def calls_in(self, digests: set[str]) -> list[Any]:
        """The erased calls among these bodies."""
        trail = self.trail
        return [call for d in digests & trail.whole for call in calls_of(trail.messages[d])]

    def scrub_writes(self) -> None:
        tree, answers_of = self.tree, defaultdict[str, set[str]](set)
        writes = [(write, packed_write(tree, write)) for write in tree.checkpoints.all_writes()]
        for write, value in writes:
            answers_of[write.task_id] |= self._answers.intersection(digests_in(value))
        for write, value in writes:
            # A task that writes an answer also sends that answer's calls, not those that it read.
            own = answers_of[write.task_id] if write.channel == TASKS else None
            step = self.scan.step(write.ns, write.checkpoint)
            new = self._packed(step, write.channel, value, own)
            if write.channel == RESPONSE and answers_of[write.task_id] & self.trail.whole:
                new = [None]
            if new:
                self.changed, data = True, tree.codec.dump(new)
                tree.checkpoints.add_writes([write._replace(data=data)], replace=True)

    def scrub_checkpoints(self) -> None:
        tree, scan = self.tree, self.scan
        responses: dict[tuple[str, str | None, Any], bool] = {}
        """By checkpoint and version, whether a structured response came from an erased answer."""
        for row, data in all_checkpoints(tree):
            step = scan.step(row.ns, row.id)
            packed = ((name, v) for name, v in data.values.items() if not isinstance(v, str))
            values = {name: self._packed(step, name, v) for name, v in packed}
            if RESPONSE in values:
                # A response was parsed from the last answer of the first checkpoint that has it.
                version = data.fields["channel_versions"].get(RESPONSE)
                answer = scan.bodies_of([scan.askers[row.leaf]]) & self._answers
                erased = responses.get(
                    (row.ns, row.parent, version), bool(answer & self.trail.whole)
                )
                responses[row.ns, row.id, version] = erased
                if erased:
                    values[RESPONSE] = [None]
            walk = _Walk(self, step, _METADATA, None)
            if _WRITES in data.metadata:
                data.metadata[_WRITES] = walk.value(data.metadata[_WRITES])
            if walk.changed or any(values.values()):
                self.changed = True
                data.values.update((name, new) for name, new in values.items() if new)
                tree.checkpoints.put(row._replace(data=tree.codec.dump(list(data))))

    def _packed(
        self, step: Step, channel: str, packed: Packed, own: set[str] | None = None
    ) -> Packed | None:
        """The value without its copies, or None if it has none."""
        if channel == DEEP_SUMMARY:
            # With no summary, a deep agent reads its whole list and makes a new one.
            return None if self.trail.whole.isdisjoint(digests_in(packed)) else [None]
        blob = None if channel in _OWN_CHANNELS else blob_of(packed)
        if blob in self._clean:
            return None
        walk = _Walk(self, step, channel, own)
        skeleton = walk.value(skeleton_of(self.tree, packed))
        if walk.changed:
            return with_skeleton(self.tree, skeleton, slots_of(packed))
        if blob:
            self._clean.add(blob)
        return None


class _Walk:
    """Goes through one value of one step, and gives it back without its copies."""

    def __init__(self, scrubber: _Scrubber, step: Step, channel: str, own: set[str] | None) -> None:
        self.changed = False
        self._scrubber, self._scan, self._trail = scrubber, scrubber.scan, scrubber.trail
        self._step, self._channel = step, channel
        self._nearby = own or self._scan.bodies_of([step.leaf, self._scan.askers[step.leaf]])
        """The bodies that the step acts on: the last message, and the call that it answers."""

    def value(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            return self._new(value, self._text(value)) if self._channel in _OWN_CHANNELS else value
        is_message = isinstance(value, BaseMessage) or (kind is dict and "content" in value)
        is_message = is_message or is_dumped(value)
        if is_message and (digest := self._scrubber.by_id.get(id_of(value) or "")):
            return self._new(value, self._trail.replacement(digest, value))
        may_be_one = self._channel == _METADATA and (is_message or _is_pair(value))
        if may_be_one and (message := as_message(value)):
            return self._new(value, stand_in(value) if self._is_copy(message) else value)
        if kind is Send and self._calls:
            return self._task(value)
        if kind in (list, tuple):
            return kind(map(self.value, value))
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return value._make(map(self.value, value))
        if kind is dict:
            if self._channel in _OWN_CHANNELS and {"name", "args"} <= value.keys():
                return self._call(value, value.get("id") or value.get("tool_call_id"))
            if self._channel == EDITED_CALLS:
                # A reviewer's edit names its tool, and so would make an erased call run after all.
                value = self._new(value, {k: v for k, v in value.items() if k not in self._edited})
            return {key: self._item(key, inner) for key, inner in value.items()}
        for name in _fields_of(value):
            object.__setattr__(value, name, self.value(getattr(value, name, None)))
        return value

    def _is_copy(self, message: BaseMessage) -> bool:
        """Whether a message that had no id yet became an erased one, and not an equal one."""
        said = said_by(message)
        if message.id in self._scrubber.known_ids or said not in self._scrubber.said:
            return False
        near = self._scan.read(self._nearby | self._scan.bodies_of(self._step.added))
        equal = {digest for digest, other in near if said_by(other) == said}
        return not equal or not equal.isdisjoint(self._trail.whole)

    def _task(self, task: Send) -> Send:
        """A task with an erased call's bare arguments must not run, so it is sent to no node."""
        inner = _Walk(self._scrubber, self._step, self._channel, self._nearby)
        arg = inner.value(task.arg)
        if inner.changed:
            self.changed, task.arg = True, arg
            task.node = task.node if NO_TOOL in _leaves(arg) else NO_TOOL
        return task

    def _item(self, key: Any, value: Any) -> Any:
        if type(value) is dict and "content" in value and is_file(key):
            return self._new(value, self._scrubber.files.scrubbed(key, value))
        if self._channel == EDITED_CALLS and type(value) is dict and "args" in value:
            return self._call(value, key)
        return self.value(value)

    def _call(self, call: dict[str, Any], call_id: str | None) -> Any:
        """A task, a request for approval or a reviewer's edit. Only the last two may lack an id."""
        new = dict(call)
        if any(not call_id or call_id == erased["id"] for erased in self._calls):
            new.update(args={}, name=NO_TOOL)
        elif (args := self._trail.arguments_left(call)) != call["args"]:
            new.update(args=args)
        else:
            return call
        return self._new(call, {**new, "description": ERASED} if "description" in call else new)

    def _text(self, text: str) -> str:
        if self._channel == ERROR and self._nearby & self._trail.messages.keys():
            # An error can quote its input in any form, so only its class is kept.
            kind = re.match(r"\w+(?=\()", text)
            return f"{kind[0]}({ERASED!r})" if kind else ERASED
        if self._channel == RESUME:
            # A resume value copies nothing, but the message that its step added may be made of it.
            made = self._texts_of(self._step.added)
            whole = len(text) < _DISTINCT_CHARS
            return ERASED if any(text == t if whole else text in t for t in made) else text
        for quote in self._quotes:
            if text == quote:
                return ERASED
            if len(quote) >= _DISTINCT_CHARS and quote in text:
                text = re.sub(rf"(?<![0-9A-Za-z]){re.escape(quote)}(?![0-9A-Za-z])", ERASED, text)
        return text

    @cached_property
    def _calls(self) -> list[Any]:
        """The erased calls that the step acts on. A subagent's pause is stored in it too."""
        calls = self._scrubber.calls_in(self._nearby)
        return calls and calls + self._scrubber.subagents_calls

    @cached_property
    def _edited(self) -> set[str]:
        """The erased calls whose edits the step may hold. Edits outlast the step that ran them."""
        staying = self._scan.read(self._nearby - self._trail.whole)
        ids = (
            self._scrubber.call_ids
            if self._step.leaf in self._scrubber.below or self._calls
            else set()
        )
        return ids - {call["id"] for _, message in staying for call in calls_of(message)}

    @cached_property
    def _quotes(self) -> list[str]:
        """The erased texts that the step may have copied, longest first."""
        quotes = self._texts_of(self._step.added)
        if self._step.leaf in self._scrubber.below or self._nearby & self._trail.messages.keys():
            quotes |= self._scrubber.texts
            for digest, message in self._scan.read(self._nearby - self._trail.whole):
                left = list(map(self._trail.arguments_left, calls_of(message)))
                # If a message that stays has the same text, the step copied it from there.
                said = content_text(message.content) + to_json(left)
                if digest in self._trail.messages:
                    quotes.update(_leaves([call["args"] for call in calls_of(message)]))
                quotes = {quote for quote in quotes if quote not in said}
        quotes.update(_leaves([call["args"] for call in self._calls]))
        escaped = {repr(quote)[1:-1] for quote in quotes}
        return sorted((quotes | escaped) - {"", ERASED}, key=len, reverse=True)

    def _texts_of(self, seqs: list[int]) -> set[str]:
        digests = self._scan.bodies_of(seqs) & self._trail.whole
        return {content_text(self._trail.messages[digest].content) for digest in digests}

    def _new(self, old: Any, new: Any) -> Any:
        self.changed = self.changed or new != old
        return new


def _is_pair(value: Any) -> bool:
    """Whether the value may be a message in the form `("user", text)`."""
    return type(value) in (list, tuple) and len(value) == 2 and type(value[0]) is str


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _leaves(inner)
    elif isinstance(value, str) or type(value) in (int, float):
        yield str(value)


def _fields_of(value: Any) -> list[str]:
    if isinstance(value, Send):
        return ["arg"]
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)]
    is_state = isinstance(value, BaseModel) and not isinstance(value, BaseMessage)
    return list(vars(value)) if is_state else []
