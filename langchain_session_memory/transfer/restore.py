"""Reading an export, checking that its lines fit together, and storing what it holds."""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from langchain_core.messages import BaseMessage
from pydantic import ValidationError

from langchain_session_memory.blocks.revisions import RevisionData
from langchain_session_memory.checkpoints.save import save_update
from langchain_session_memory.erasure.finders import Trail, record
from langchain_session_memory.errors import InvalidInputError
from langchain_session_memory.messages import OTHER, SUMMARY, mark_of, role_of
from langchain_session_memory.session import metadata
from langchain_session_memory.storage.codec import Codec
from langchain_session_memory.storage.tables import blocks, sessions
from langchain_session_memory.storage.tables.blocks import BlockName, BlockRevisionRow, EntryRow
from langchain_session_memory.storage.tables.nodes import ROOT
from langchain_session_memory.storage.tables.summaries import SummaryRow
from langchain_session_memory.storage.transaction import Transaction
from langchain_session_memory.times import to_micros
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
    store_calls,
)
from langchain_session_memory.transfer.report import DivergedError, Owner, Report
from langchain_session_memory.tree.bodies import Body
from langchain_session_memory.tree.tree import Tree, pages
from langchain_session_memory.tree.unit_of_work import Trees, Write
from langchain_session_memory.tree.window import LoadedWindow, WindowItem

MAX_LINE_MIB = 256
_PIECE = 2**20
_OUR_START = re.compile(rb'\s*\{.*?"type"\s*:\s*"(session|block)"')
_OTHER_FILES = {
    rb"\x1f\x8b": "a gzip file. Unpack it first",
    rb"PK\x03\x04": "a zip file. Unpack it first",
    rb"\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d": "a compressed file. Unpack it first",
    rb"\xff\xfe|\xfe\xff": "UTF-16 text. If it is an export, save it as UTF-8",
    rb"PGDMP|--|PRAGMA|BEGIN": "a SQL dump. Restore it, and import from that database",
    rb"\x80[\x02-\x05]": "a Python pickle, as `langgraph dev` keeps",
    rb"(?i)\s*<(!doctype )?html": "an HTML page. Export with --format jsonl",
    rb'(?s)\s*[\[{].*?"(mapping|current_node)"\s*:': "a ChatGPT export",
    rb'(?s)\s*[\[{].*?"chat_messages"\s*:': "a Claude export",
    rb"\s*[\[{]": "JSON of another kind",
    rb"": "of an unknown kind",
}
"""What a file is, by how it starts. The first match counts."""


@dataclass
class Exported:
    """One session of an export."""

    session: export_format.SessionLine
    messages: dict[int, tuple[MessageLine, BaseMessage]] = field(default_factory=dict)
    summaries: list[tuple[SummaryLine, BaseMessage]] = field(default_factory=list)
    blocks: list[BlockLine] = field(default_factory=list)
    calls: list[CallLine | PartLine | SealsLine] = field(default_factory=list)
    head: int = 0
    erased: set[str] = field(default_factory=set)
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
            self.head, self.erased = line.node, set(line.erased)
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


def read_export(path: Path, max_line_mib: int) -> Iterator[Exported | BlockLine]:
    """Each session once it is whole, and each shared block. An error names the bad line."""
    current: Exported | None = None
    _require_export(path)
    for number, data in _numbered(path, max_line_mib):
        try:
            line = export_format.LINE.validate_python(json.loads(data.decode("utf-8-sig")))
            if current:
                current.add(line)
            elif isinstance(line, export_format.SessionLine):
                current = Exported(line)
            elif not isinstance(line, BlockLine) or line.scope == "session":
                raise ValueError("no 'session' line comes before it")
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise InvalidInputError(f"Line {number} of {path} {_fault(error)}.") from error
        if current and isinstance(line, export_format.HeadLine):
            yield current
            current = None
        elif not current and isinstance(line, BlockLine):
            yield line
    if current:
        raise InvalidInputError(
            f"{path} is cut short: session {current.session.id!r} has no 'head' line."
        )


def _require_export(path: Path) -> None:
    """Say what any other file is, from no more than its start."""
    with path.open("rb") as file:
        start = file.read(_PIECE).removeprefix(BOM_UTF8)
    if not start.strip():
        raise InvalidInputError(f"{path} is empty.")
    if not _OUR_START.match(start):
        kind = next(kind for pattern, kind in _OTHER_FILES.items() if re.match(pattern, start))
        raise InvalidInputError(
            f"{path} is {kind}. The only files that can be imported are the JSON Lines that "
            "`session-memory export` writes, and SQLite databases. For conversations in any other "
            "form, pass their messages to Session.append."
        )


def _numbered(path: Path, max_mib: int) -> Iterator[tuple[int, bytes]]:
    """A long line is measured a piece at a time, so that refusing it takes little memory."""
    with path.open("rb") as file:
        for number, data in enumerate(iter(partial(file.readline, _PIECE), b""), 1):
            start, piece = file.tell() - len(data), data
            while piece and not piece.endswith(b"\n"):
                piece = file.readline(_PIECE)
                if file.tell() - start > max_mib * 2**20:
                    raise InvalidInputError(
                        f"Line {number} of {path} is longer than {max_mib:,} MiB. If it is as "
                        "`session-memory export` wrote it, raise --max-line-mib."
                    )
            if piece is not data:
                file.seek(start)
                data = file.readline()
            if data.strip():
                yield number, data


def _fault(error: Exception) -> str:
    cause = str(error)
    if isinstance(error, UnicodeDecodeError):
        cause = "it is not UTF-8"
    elif isinstance(error, json.JSONDecodeError):
        cause = f"it is not JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    elif isinstance(error, ValidationError):
        for found in error.errors():
            if found["loc"] == ("session", "format") and found["type"] == "less_than_equal":
                return (
                    f"is in format {found['input']}, from a newer release. This one reads formats "
                    f"up to {export_format.FORMAT}: upgrade langchain-session-memory"
                )
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc'])) or 'the line'}: {first['msg']}"
    return f"is not as `session-memory export` writes it: {cause:.300}"


def restore(trees: Trees, items: Iterable[Exported | BlockLine], owner: Owner | None) -> Report:
    """Store the sessions and blocks. One that already exists is left as it is."""
    report = Report(trees, "messages", owner)
    for item in items:
        if isinstance(item, BlockLine):
            if not trees.database.write(None, partial(_block, codec=trees.codec, line=item)):
                of_user = f" of user {item.owner!r}" if item.owner else ""
                report.diverged.append(f"Block {item.label!r}{of_user}")
        else:
            name, work = item.session.id, partial(_session, trees=trees, item=item)
            report.attempt(name, partial(trees.database.write, name, work))
    return report


def _session(tx: Transaction, trees: Trees, item: Exported) -> int | None:
    line = item.session
    if (session := sessions.create(tx, line.id)) is None:
        session = sessions.lock_or_create(tx, line.id)
        is_same = session.created_at == to_micros(line.created_at)
        if not is_same or session.last_node < line.last_node:
            raise DivergedError
        return None
    trees.apply(Write(line.id, partial(_fill, item=item)), tx)
    return len(item.messages)


def _fill(tree: Tree, item: Exported) -> None:
    line, session = item.session, tree.session
    session.last_node = max([line.last_node, *item.messages])
    _nodes(tree, item)
    noted = {seq: pair[0].metadata for seq, pair in item.messages.items() if pair[0].metadata}
    for seq, values in {0: line.metadata, **noted}.items():
        metadata.merge(tree, seq, values)
    for summary, message in item.summaries:
        width = tree.width(summary.first, summary.last)
        digest, time = _kept(tree, message).digest, to_micros(summary.created_at)
        tree.summaries.add(SummaryRow(summary.last, summary.first, width, digest, time))
    for block in item.blocks:
        _block(tree.tx, tree.codec, block)
    store_calls(tree, item.calls, {seq: pair[1] for seq, pair in item.messages.items()})
    if item.messages:
        save_update(tree, _head(tree, item), keep_tasks=False)
    if item.erased:
        record(tree, item.erased, Trail(), set(), set())
        session.erased = True
    session.user_id, session.title_node = line.user_id, line.title_node
    session.title = None if line.title is None else tree.codec.dump(line.title)
    session.created_at, session.updated_at = to_micros(line.created_at), to_micros(line.updated_at)


def _kept(tree: Tree, message: BaseMessage) -> Body:
    return tree.bodies.keep(tree.bodies.encode(message))


def _nodes(tree: Tree, item: Exported) -> None:
    rows = {0: ROOT}
    for page in pages(item.messages.values()):
        for line, message in page:
            seq, parent, body = line.node, rows[line.parent], _kept(tree, message)
            rows[seq] = parent.child(seq, body.digest, body.id, to_micros(line.created_at))
        tree.nodes.add((rows[line.node] for line, _ in page))
        tree.bodies.flush()


def _head(tree: Tree, item: Exported) -> LoadedWindow:
    leaf = tree.node(item.head)
    if item.window is None:
        return LoadedWindow.of(leaf, tree.latest(leaf.seq))
    items = [
        WindowItem(_kept(tree, item.messages[shown][1]), shown, item.messages[shown][0].parent)
        if isinstance(shown, int)
        else WindowItem(_kept(tree, shown))
        for shown in item.window
    ]
    return LoadedWindow.of(leaf, items)


def _block(tx: Transaction, codec: Codec, line: BlockLine) -> bool:
    """False if the block is already here, and lacks some of the line's revisions."""
    block = blocks.lock_or_create(tx, BlockName(line.scope, line.owner, line.label))
    if blocks.next_revision(tx, block.key) > 1:
        known = {revision.created_at for revision in blocks.revisions(tx, block.key)}
        return known.issuperset(to_micros(revision.created_at) for revision in line.revisions)
    revisions = (
        BlockRevisionRow(
            number,
            revision.call,
            revision.message_id,
            revision.anchor,
            codec.dump([getattr(revision, name) for name in RevisionData._fields]),
            to_micros(revision.created_at),
        )
        for number, revision in enumerate(line.revisions, 1)
    )
    blocks.add_revisions(tx, block.key, revisions)
    for number, entry in enumerate(line.entries, 1):
        row = EntryRow(number, entry.key, codec.dump(entry.description), codec.dump(entry.content))
        blocks.put_entry(tx, block.key, row)
    return True
