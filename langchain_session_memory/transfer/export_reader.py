"""Reading an export, and checking that its lines fit together."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from langchain_core.messages import BaseMessage
from pydantic import ValidationError

from langchain_session_memory.errors import InvalidInputError
from langchain_session_memory.messages import OTHER, SUMMARY, mark_of, role_of
from langchain_session_memory.transfer import export_format
from langchain_session_memory.transfer.export_format import (
    BlockLine,
    CallLine,
    Line,
    Message,
    MessageLine,
    PartLine,
    SealsLine,
    SummaryLine,
)


@dataclass
class Exported:
    """One session of an export."""

    session: export_format.SessionLine
    messages: dict[int, tuple[MessageLine, BaseMessage]] = field(default_factory=dict)
    summaries: list[tuple[SummaryLine, BaseMessage]] = field(default_factory=list)
    blocks: list[BlockLine] = field(default_factory=list)
    calls: list[CallLine | PartLine | SealsLine] = field(default_factory=list)
    head: int = 0
    _parts: set[int] = field(default_factory=lambda: {0})
    _last_call: int = 0
    window: list[int | BaseMessage] | None = None

    def add(self, line: Line) -> None:
        if isinstance(line, MessageLine):
            self._require(line.parent)
            message = line.message.read()
            if line.node <= next(reversed(self.messages), 0):
                raise ValueError(f"node {line.node} is repeated or out of order")
            if role_of(message) in (SUMMARY, OTHER):
                raise ValueError("a summary or a removal cannot be a node")
            self.messages[line.node] = (line, message)
        elif isinstance(line, SummaryLine):
            self._require(line.first, line.last)
            mark = mark_of(message := line.message.read())
            if not mark or (mark.first, mark.last) != (line.first, line.last):
                raise ValueError("its message is not the summary of these nodes")
            self._require(mark.pinned)
            if {type(mark.first), type(mark.last), type(mark.pinned)} != {int}:
                raise ValueError("its message has node numbers that are not integers")
            self.summaries.append((line, message))
        elif isinstance(line, BlockLine) and line.owner == self.session.id:
            self.blocks.append(line)
        elif isinstance(line, CallLine | PartLine | SealsLine):
            self._add_to_calls(line)
        elif isinstance(line, export_format.HeadLine):
            self._require(line.node, *(n for n in line.window or () if isinstance(n, int)))
            self.head = line.node
            if line.window is not None:
                self.window = [n if isinstance(n, int) else n.read() for n in line.window]
        else:
            raise ValueError(f"session {self.session.id!r} has had no 'head' line")

    def _add_to_calls(self, line: CallLine | PartLine | SealsLine) -> None:
        held: list[object] = []
        if isinstance(line, PartLine):
            self._parts.add(line.digest)
            held = [line.value]
        elif isinstance(line, CallLine):
            self._require(*(item for item in line.messages if isinstance(item, int)))
            parts = {line.system, line.prompt, *(digest for _, digest in line.notes)}
            if line.base > self._last_call or not parts <= self._parts:
                raise ValueError("it refers to a call or a part that is on no earlier line")
            self._last_call, held = self._last_call + 1, [*line.messages]
        for message in held:
            if isinstance(message, Message):
                message.read()
        self.calls.append(line)

    def _require(self, *seqs: int) -> None:
        for seq in seqs:
            if seq and seq not in self.messages:
                raise ValueError(f"node {seq} is not among the session's earlier lines")


def read_export(path: Path) -> Iterator[Exported | BlockLine]:
    """Each session once it is whole, and each shared block. An error names the bad line."""
    current: Exported | None = None
    number = 0
    for number, text in _numbered(path):
        try:
            line = export_format.LINE.validate_python(json.loads(text))
            if current:
                current.add(line)
            elif isinstance(line, export_format.SessionLine):
                current = Exported(line)
            elif not isinstance(line, BlockLine) or line.scope == "session":
                raise ValueError("no 'session' line comes before it")
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise InvalidInputError(
                f"Line {number} of {path} is not as `session-memory export` writes it: "
                f"{_cause(error)}."
            ) from error
        if current and isinstance(line, export_format.HeadLine):
            yield current
            current = None
        elif not current and isinstance(line, BlockLine):
            yield line
    if not number:
        raise InvalidInputError(f"{path} is empty.")
    if current:
        raise InvalidInputError(
            f"{path} is cut short: session {current.session.id!r} has no 'head' line."
        )


def _numbered(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield from ((number, text) for number, text in enumerate(file, 1) if text.strip())
    except UnicodeDecodeError as error:
        raise InvalidInputError(
            f"{path} is neither a SQLite file nor UTF-8 text. If it is an export, save it as UTF-8."
        ) from error


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"it is not JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc'])) or 'the line'}: {first['msg']}"
    return str(error)
