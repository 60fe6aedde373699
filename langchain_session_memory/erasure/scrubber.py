"""Removing the copies of erased messages that checkpoints and writes hold outside the tree.

It moves a large result or question to a file of its own, and appends the messages that it
summarises to a history file, with their media beside it. With `offload_binary_content` it moves a
message's media to `blobs/`.

LangGraph's own channels hold tasks, interrupts, resume values and errors. None of these names a
message, so a copy is told from an equal text by its step: what that step read and what it added.
"""

import base64
import dataclasses
import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any

from langchain_core.messages import BaseMessage, get_buffer_string
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, RESUME, TASKS
from langgraph.types import Send
from pydantic import BaseModel

from langchain_session_memory.checkpoints.prune import all_checkpoints, drop_unused_values
from langchain_session_memory.checkpoints.values import (
    Packed,
    blob_of,
    digests_in,
    packed_write,
    skeleton_of,
    slots_of,
    with_skeleton,
)
from langchain_session_memory.erasure.finders import Trail, said_by
from langchain_session_memory.erasure.scan import Result, Scan, Step
from langchain_session_memory.langgraph_compat import (
    DEEP_EVICTED,
    DEEP_HISTORY,
    DEEP_RESULTS,
    DEEP_SUMMARY,
    EDITED_CALLS,
    RESPONSE,
)
from langchain_session_memory.messages import (
    ERASED,
    as_message,
    calls_of,
    content_text,
    id_of,
    is_dumped,
    to_json,
)
from langchain_session_memory.storage import schema, strays
from langchain_session_memory.storage.codec import digest_of
from langchain_session_memory.times import to_micros
from langchain_session_memory.tree.stand_ins import NO_TOOL, stand_in

_ELEMENT = re.compile(r'(<message type="[^"]*">)(.*?)</message>', re.DOTALL)
_ARGUMENTS = re.compile(r"<tool_call ([^>]*)>([^<]{0,20})[^<]*")
_MEDIA, _BLOBS = f"{DEEP_HISTORY}media/", "/blobs/"
"""Files in these folders are named by a hash, so messages with equal media share one."""
_NAME = re.compile(rf"(?:{DEEP_RESULTS}|{DEEP_HISTORY})[^\s<\"]+|{_BLOBS}[0-9a-f]{{64}}")


def paths_of(message: BaseMessage) -> Iterator[str]:
    """The names, below the agent's root, of the files that hold parts of this message."""
    yield from _NAME.findall(str(message.additional_kwargs.get(DEEP_EVICTED)))
    if call_id := getattr(message, "tool_call_id", None):
        hashed = hashlib.sha256(call_id.encode(errors="replace")).hexdigest()
        names = (
            DEEP_RESULTS + name for name in (re.sub(r"[./\\]", "_", call_id), f"call-{hashed}")
        )
        yield from (name for name in names if name in content_text(message.content))
    for block in () if isinstance(message.content, str) else message.content_blocks:
        data = block.get("base64") or str(block.get("url")).partition(";base64,")[2]
        with suppress(ValueError):
            if raw := base64.b64decode(str(data)):
                yield _MEDIA + hashlib.sha256(raw).hexdigest()[:16]
    for part in message.content:
        if isinstance(part, dict) and (hashed := part.get("deepagents_blob", "")):
            yield from (f"{_BLOBS}{hashed}", f"{_MEDIA}{hashed!s:.16}")


def marks_of(message: BaseMessage, *, whole: bool) -> Iterator[str]:
    """What identifies the message's copies in files, without giving its text away."""
    yield from paths_of(message) if whole else ()
    with suppress(ValueError):  # LangChain cannot write every class of message as XML.
        yield from map(_mark, _ELEMENT.finditer(get_buffer_string([message], format="xml")))


def reads_any(result: Result, marks: set[str]) -> bool:
    """Whether a tool's result was read from a file that holds an erased message."""
    return not marks.isdisjoint(_NAME.findall(str(result.args.get("file_path"))))


def _mark(element: re.Match[str]) -> str:
    """The history file has no ids. It may shorten a call's arguments and link to media."""
    words = re.sub(r"<[^>]*>", " ", _ARGUMENTS.sub(r"\1 \2", element[2])).split()
    return digest_of(ascii([element[1], words]).encode())


class Files:
    """Takes the copies of erased messages out of one session's files."""

    def __init__(self, scan: Scan, seqs: set[int], marks: set[str]) -> None:
        self._marks = set(marks)
        if shared := {mark for mark in marks if mark.startswith((_MEDIA, _BLOBS))}:
            staying = (seq for seq, row in scan.rows.items() if not (seq in seqs or row.hidden))
            for _, message in scan.read(scan.bodies_of(staying)):
                self._marks -= shared.intersection(paths_of(message))
        self._writers: dict[str, list[tuple[int, bool]]] = {}
        """For a result's file, when each result with that call id came, and if it is erased."""
        if any(mark.startswith(DEEP_RESULTS) for mark in marks):
            rows = (row for row in scan.rows.values() if scan.askers[row.seq] != row.seq)
            for row, body in scan.tree.with_bodies(rows):
                for path in marks.intersection(paths_of(body.message())):
                    self._writers.setdefault(path, []).append((row.created_at, row.seq in seqs))

    def holds(self, path: object) -> bool:
        """Whether this is the path of a file that the agent wrote of its own accord."""
        return isinstance(path, str) and bool(_NAME.search(path))

    def scrubbed(self, path: str, file: dict[str, Any]) -> dict[str, Any]:
        name, content = _NAME.findall(path)[-1], file["content"]
        if self._is_erased(name, file):
            return {**file, "content": ERASED, "encoding": "utf-8"}
        if name.startswith(DEEP_HISTORY) and isinstance(content, str):
            return {**file, "content": _ELEMENT.sub(self._element, content)}
        return file

    def _is_erased(self, name: str, file: dict[str, Any]) -> bool:
        if self._marks.isdisjoint([name, name.rpartition(".")[0]]):
            return False
        # Some models repeat call ids, so a version of the file is the next such result's.
        with suppress(KeyError, TypeError, ValueError):
            written = to_micros(datetime.fromisoformat(file["modified_at"]))
            return min(writer for writer in self._writers[name] if writer[0] >= written)[1]
        return True

    def _element(self, element: re.Match[str]) -> str:
        moved = (name.rstrip(".,") for name in _NAME.findall(element[2]) if "/media/" not in name)
        if _mark(element) in self._marks or any(name in self._marks for name in moved):
            return f"{element[1]}{ERASED}</message>"
        return element[0]


_WRITES = "writes"
"""The key, in the metadata of a checkpoint from LangGraph before 0.5, of its step's writes."""
_METADATA = "__metadata__"
_LANGGRAPHS = (TASKS, INTERRUPT, RESUME, ERROR, EDITED_CALLS, _METADATA)
_DISTINCT_CHARS = 4
"""A shorter text counts as a copy only where it is a whole value."""


class Scrubber:
    """Run it while the erased messages can still be read."""

    def __init__(self, scan: Scan, trail: Trail, messages: Mapping[str, BaseMessage]) -> None:
        self.scan, self.trail, self.messages = scan, trail, messages
        self.files = Files(scan, trail.nodes, trail.marks)
        self.by_id = {message.id: digest for digest, message in messages.items() if message.id}
        self.texts = {content_text(messages[d].content) for d in trail.whole} - {"", ERASED}
        self.said = {said_by(messages[digest]) for digest in trail.whole} - {None}
        self.known_ids = {label.message_id for label in scan.labels.values()} - {None}
        self.below = scan.below(trail.nodes)
        hidden = scan.bodies_of(seq for seq in trail.nodes if scan.rows[seq].hidden)
        self.subagents_calls = self.calls_in(hidden)
        self.call_ids = {call["id"] for call in self.calls_in(trail.whole)}
        self._clean: set[str] = set()

    def calls_in(self, digests: set[str]) -> list[Any]:
        """The erased calls among these bodies."""
        return [call for d in digests & self.trail.whole for call in calls_of(self.messages[d])]

    def run(self) -> None:
        tree, step = self.scan.tree, self.scan.step
        held = bool(self.call_ids)  # A task had the arguments.
        writes = [(w, packed_write(tree, w)) for w in tree.checkpoints.all_writes()]
        answers, wrote = set(self.scan.of_kind("ai")), defaultdict[str, set[str]](set)
        for write, value in writes:
            wrote[write.task_id] |= answers.intersection(digests_in(value))
        for write, value in writes:
            # A task that writes an answer also sends that answer's calls, not those that it read.
            own = wrote[write.task_id] if write.channel == TASKS else None
            new = self._packed(step(write.ns, write.checkpoint), write.channel, value, own)
            if write.channel == RESPONSE and wrote[write.task_id] & self.trail.whole:
                new = [None]
            if new:
                held, changed = True, write._replace(data=tree.codec.dump(new))
                tree.checkpoints.add_writes([changed], replace=True)
        responses: dict[tuple[str, str | None, Any], bool] = {}
        for row, data in all_checkpoints(tree):
            packed = ((name, v) for name, v in data.values.items() if not isinstance(v, str))
            values = {name: self._packed(step(row.ns, row.id), name, v) for name, v in packed}
            if RESPONSE in values:
                # A structured response was parsed from the answer at which its version first stood.
                version = data.fields["channel_versions"].get(RESPONSE)
                answer = self.scan.bodies_of([self.scan.askers[row.leaf]]) & answers
                erased = responses.get(
                    (row.ns, row.parent, version), bool(answer & self.trail.whole)
                )
                responses[row.ns, row.id, version] = erased
                values.update({RESPONSE: [None]} if erased else {})
            walk = _Walk(self, step(row.ns, row.id), _METADATA, None)
            if _WRITES in data.metadata:
                data.metadata[_WRITES] = walk.value(data.metadata[_WRITES])
            if walk.changed or any(values.values()):
                held = True
                data.values.update((name, new) for name, new in values.items() if new)
                tree.checkpoints.put(row._replace(data=tree.codec.dump(list(data))))
        drop_unused_values(tree)
        if held:
            strays.mark(tree.tx, schema.checkpoints, schema.writes)

    def _packed(
        self, step: Step, channel: str, packed: Packed, own: set[str] | None = None
    ) -> Packed | None:
        """The value without its copies, or None if it has none."""
        if channel == DEEP_SUMMARY:
            # With no summary, a deep agent reads its whole list and makes a new one.
            return None if self.trail.whole.isdisjoint(digests_in(packed)) else [None]
        blob = None if channel in _LANGGRAPHS else blob_of(packed)
        if blob in self._clean:
            return None
        walk = _Walk(self, step, channel, own)
        skeleton = walk.value(skeleton_of(self.scan.tree, packed))
        if walk.changed:
            return with_skeleton(self.scan.tree, skeleton, slots_of(packed))
        if blob:
            self._clean.add(blob)
        return None


class _Walk:
    """One value of one step."""

    def __init__(self, scrubber: Scrubber, step: Step, channel: str, own: set[str] | None) -> None:
        self.changed = False
        self._of, self._step, self._channel = scrubber, step, channel
        self._nearby = own or scrubber.scan.bodies_of([step.leaf, scrubber.scan.askers[step.leaf]])
        """The bodies that the step acts on: the last message, and the call that it answers."""

    def value(self, value: Any) -> Any:
        of, kind = self._of, type(value)
        if kind is str:
            return self._new(value, self._text(value)) if self._channel in _LANGGRAPHS else value
        is_message = isinstance(value, BaseMessage) or (kind is dict and "content" in value)
        is_message = is_message or is_dumped(value)
        if is_message and (digest := of.by_id.get(id_of(value) or "")):
            return self._new(value, of.trail.replacement(digest, value))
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
            if self._channel in _LANGGRAPHS and {"name", "args"} <= value.keys():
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
        of, said = self._of, said_by(message)
        if message.id in of.known_ids or said not in of.said:
            return False
        near = of.scan.read(self._nearby | of.scan.bodies_of(self._step.added))
        equal = {digest for digest, other in near if said_by(other) == said}
        return not equal or not equal.isdisjoint(of.trail.whole)

    def _task(self, task: Send) -> Send:
        """A task that holds an erased call's arguments, but no call to rename, loses its node."""
        inner = _Walk(self._of, self._step, self._channel, self._nearby)
        arg = inner.value(task.arg)
        if inner.changed:
            self.changed, task.arg = True, arg
            task.node = task.node if NO_TOOL in _leaves(arg) else NO_TOOL
        return task

    def _item(self, key: Any, value: Any) -> Any:
        if type(value) is dict and "content" in value and self._of.files.holds(key):
            return self._new(value, self._of.files.scrubbed(key, value))
        if self._channel == EDITED_CALLS and type(value) is dict and "args" in value:
            return self._call(value, key)
        return self.value(value)

    def _call(self, call: dict[str, Any], call_id: str | None) -> Any:
        """A task, a request for approval or a reviewer's edit. Only the last two may lack an id."""
        new = dict(call)
        if any(not call_id or call_id == erased["id"] for erased in self._calls):
            new.update(args={}, name=NO_TOOL)
        elif (args := self._of.trail.blocks.arguments(call)) != call["args"]:
            new.update(args=args)
        else:
            return call
        return self._new(call, {**new, "description": ERASED} if "description" in call else new)

    def _text(self, text: str) -> str:
        if self._channel == ERROR and self._nearby & self._of.messages.keys():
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
        calls = self._of.calls_in(self._nearby)
        return calls and calls + self._of.subagents_calls

    @cached_property
    def _edited(self) -> set[str]:
        """The erased calls whose edits the step may hold. Edits outlast the step that ran them."""
        of = self._of
        staying = of.scan.read(self._nearby - of.trail.whole)
        ids = of.call_ids if self._step.leaf in of.below or self._calls else set()
        return ids - {call["id"] for _, message in staying for call in calls_of(message)}

    @cached_property
    def _quotes(self) -> list[str]:
        """The erased texts that the step may have copied, longest first."""
        of, quotes = self._of, self._texts_of(self._step.added)
        if self._step.leaf in of.below or self._nearby & of.messages.keys():
            quotes |= of.texts
            for digest, message in of.scan.read(self._nearby - of.trail.whole):
                left = list(map(of.trail.blocks.arguments, calls_of(message)))
                # What a message that stays says too is that message's text.
                said = content_text(message.content) + to_json(left)
                if digest in of.messages:
                    quotes.update(_leaves([call["args"] for call in calls_of(message)]))
                quotes = {quote for quote in quotes if quote not in said}
        quotes.update(_leaves([call["args"] for call in self._calls]))
        escaped = {repr(quote)[1:-1] for quote in quotes}
        return sorted((quotes | escaped) - {"", ERASED}, key=len, reverse=True)

    def _texts_of(self, seqs: list[int]) -> set[str]:
        digests = self._of.scan.bodies_of(seqs) & self._of.trail.whole
        return {content_text(self._of.messages[digest].content) for digest in digests}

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
