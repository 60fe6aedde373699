"""Reading an export, checking that its lines fit together, and storing what it holds."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast, get_args

from langchain_core.messages import BaseMessage
from pydantic import Field, TypeAdapter, ValidationError

from ..blocks.revisions import RevisionData
from ..calls.log import CallData, Setup
from ..checkpoints.save import save_update
from ..erasure.removers import record
from ..errors import InvalidInputError
from ..messages import OTHER, SUMMARY, mark_of, role_of
from ..owners import packed
from ..session import metadata
from ..storage.codec import Codec
from ..storage.sql import Transaction
from ..storage.tables import blocks, sessions, usage
from ..storage.tables.blocks import BlockName, BlockRevisionRow, EntryRow
from ..storage.tables.calls import CallRow
from ..storage.tables.nodes import ROOT, RevisionRow, SummaryRow
from ..storage.tables.usage import Account, Spent
from ..store.importing import ItemsReport
from ..store.ownership import Ownership
from ..times import to_micros
from ..tree.bodies import Body
from ..tree.citations import FACT_ID
from ..tree.recorder import Recorder
from ..tree.tree import Tree, pages
from ..tree.unit_of_work import Trees, Write
from ..tree.window import LoadedWindow, WindowItem
from ..view.tokens import number_of
from .learned import Learned, store_learned
from .lines import (
    FORMAT,
    BlockLine,
    CallLine,
    DocumentLine,
    FactLine,
    HeadLine,
    ItemLine,
    Line,
    MessageLine,
    PartLine,
    PrivateLine,
    ReadLine,
    SealsLine,
    SessionLine,
    Shared,
    Shown,
    StateLine,
    SummaryLine,
    UsageLine,
)
from .report import DivergedError, OwnerOf, Report
from .state import check_state, store_state
from .stores import exported_row

L = TypeVar("L", bound=Line)

MAX_LINE_MIB = 256
_PIECE = 2**20
_LINE: TypeAdapter[Line] = TypeAdapter(Annotated[Line, Field(discriminator="type")])


class Exported:
    """The lines of one session."""

    def __init__(self, session: SessionLine) -> None:
        self.session = session
        self.nodes: dict[int, MessageLine] = {}
        self._parts = {0}
        self._lines: dict[type, list[Any]] = defaultdict(list)

    def lines(self, kind: type[L]) -> list[L]:
        return self._lines[kind]

    def add(self, line: Line) -> None:
        """Add the session's next line. Raises `ValueError` if it does not fit those before it."""
        match line:
            case MessageLine():
                self._require(line.parent)
                if line.node <= next(reversed(self.nodes), 0):
                    raise ValueError(f"node {line.node} is repeated or out of order")
                if role_of(line.message) in (SUMMARY, OTHER):
                    raise ValueError("a summary or a removal cannot be a node")
                self.nodes[line.node] = line
            case SummaryLine():
                self._require(line.first, line.last)
                mark = mark_of(line.message)
                if not mark or (mark.first, mark.last) != (line.first, line.last):
                    raise ValueError("its message is not the summary of these nodes")
                if {type(mark.first), type(mark.last), type(mark.pinned)} != {int}:
                    raise ValueError("its message has node numbers that are not integers")
                self._require(mark.pinned)
            case PartLine():
                self._parts.add(line.digest)
            case CallLine():
                self._require(*line.messages)
                parts = {line.system, line.prompt, *(digest for _, digest in line.notes)}
                if line.base > len(self.lines(CallLine)) or not parts <= self._parts:
                    raise ValueError("it refers to a call or a part that is on no earlier line")
            case ReadLine() | FactLine():
                if self.session.user_id is None:
                    raise ValueError("only a session with a user has facts")
                said = line.messages if isinstance(line, ReadLine) else [s[0] for s in line.sources]
                self._require(*(item if isinstance(item, int) else item[0] for item in said))
            case PrivateLine():
                self._require(*(node for node, _, _ in line.nodes))
            case HeadLine():
                self._require(line.node, *line.window or ())
            case StateLine():
                self._require(line.node, *line.window or ())
                check_state(line)
            case BlockLine() | UsageLine() if (line.scope, line.owner) == (
                "session",
                self.session.id,
            ):
                pass
            case SessionLine() | BlockLine() | ItemLine() | DocumentLine() | UsageLine():
                raise ValueError(f"session {self.session.id!r} has had no 'head' line")
        self._lines[type(line)].append(line)

    def _require(self, *items: object) -> None:
        """Raise unless each of the items that is a node's number has had its line."""
        for seq in items:
            if isinstance(seq, int) and seq and seq not in self.nodes:
                raise ValueError(f"node {seq} is not among the session's earlier lines")


def read_export(path: Path, max_line_mib: int) -> Iterator[Exported | Shared]:
    """Each session once it is whole, and each line outside one. An error names the bad line."""
    current: Exported | None = None
    for number, data in _numbered(path, max_line_mib):
        try:
            line = _LINE.validate_python(json.loads(data.decode("utf-8-sig")))
            if current:
                current.add(line)
            elif isinstance(line, SessionLine):
                current = Exported(line)
            elif not isinstance(line, Shared) or getattr(line, "scope", None) == "session":
                raise ValueError("no 'session' line comes before it")
            elif isinstance(line, ItemLine):
                line.value.read()
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise InvalidInputError(f"Line {number} of {path} {_fault(error)}.") from error
        if current and isinstance(line, HeadLine):
            yield current
            current = None
        elif not current and isinstance(line, Shared):
            yield line
    if current:
        raise InvalidInputError(
            f"{path} is cut short: session {current.session.id!r} has no 'head' line."
        )


def restore(
    trees: Trees, read: Iterable[Exported | Shared], owner: OwnerOf | None, ownership: Ownership
) -> Iterator[Report | ItemsReport]:
    """Store what an export holds. A session or a block that already exists is left as it is."""
    report, of_items = Report(trees, "messages", owner), ItemsReport(trees)
    to_row = partial(exported_row, trees.codec, ownership)
    for kind, alike in groupby(read, type):
        if kind is ItemLine:
            of_items.add(cast(Iterable[ItemLine], alike), to_row)
            continue
        for item in alike:
            if isinstance(item, Exported):
                name, work = item.session.id, partial(_store_session, trees, item)
                report.attempt(name, partial(trees.database.write, name, work))
            elif isinstance(item, UsageLine):
                trees.database.write(None, partial(_store_usage, trees.codec, item))
            elif isinstance(item, BlockLine):
                is_here = trees.database.write(None, partial(_store_block, trees.codec, item))
                if not is_here:
                    of_owner = f" of {item.scope} {item.owner!r}" if item.owner else ""
                    report.diverged.append(f"Block {item.label!r}{of_owner}")
    yield report
    if of_items.count or of_items.failed:
        yield of_items


def _numbered(path: Path, max_mib: int) -> Iterator[tuple[int, bytes]]:
    """The file's lines with their numbers. One that is too long is refused before it is held."""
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
                    f"up to {FORMAT}: upgrade langchain-session-memory"
                )
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc'])) or 'the line'}: {first['msg']}"
    return f"is not as `session-memory export` writes it: {cause:.300}"


def _store_session(trees: Trees, item: Exported, tx: Transaction) -> int | None:
    """Store a session, and count its messages. None if it is already here."""
    line = item.session
    if (session := sessions.create(tx, line.id)) is None:
        session = sessions.lock_or_create(tx, line.id)
        is_same = session.created_at == to_micros(line.created_at)
        if not is_same or session.last_node < line.last_node:
            raise DivergedError
        return None
    trees.apply(Write(line.id, partial(_fill, item=item)), tx)
    return sum(node.type == "message" for node in item.nodes.values())


def _fill(tree: Tree, item: Exported) -> None:
    own, (head,), session = item.session, item.lines(HeadLine), tree.session
    session.last_node = max([own.last_node, *item.nodes])
    metadata.merge(tree, 0, own.metadata)
    _store_nodes(tree, item)
    for line in item.lines(SummaryLine):
        width, digest = tree.width(line.first, line.last), _kept(tree, line.message).digest
        time = to_micros(line.created_at)
        tree.summaries.add(SummaryRow(line.last, line.first, width, digest, time))
    for block in item.lines(BlockLine):
        _store_block(tree.codec, block, tree.tx)
    _store_calls(tree, item)
    for counted in item.lines(UsageLine):
        _store_usage(tree.codec, counted, tree.tx)
    session.is_counted = all(line.tag for line in item.lines(CallLine))
    states = {line.ns: line for line in item.lines(StateLine)}
    if "" not in states and any(node.type == "message" for node in item.nodes.values()):
        save_update(tree, _window(tree, head), keep_tasks=False)
    for ns in sorted(states):
        store_state(tree, states[ns], _window(tree, states[ns] if ns else head))
    if head.erased:
        record(tree, set(head.erased))
    # Saving the head gave the session a new time, so its own fields are set last.
    session.user_id, session.title_node = own.user_id, own.title_node
    session.group_values, session.failed = packed(own.groups), own.failed
    session.title = None if own.title is None else tree.codec.dump(own.title)
    session.created_at, session.updated_at = to_micros(own.created_at), to_micros(own.updated_at)
    store_learned(tree, (line for kind in get_args(Learned) for line in item.lines(kind)))


def _kept(tree: Tree, message: BaseMessage) -> Body:
    return tree.bodies.keep(tree.bodies.encode(message))


def _store_nodes(tree: Tree, item: Exported) -> None:
    rows = {0: ROOT}
    for page in pages(item.nodes.values()):
        for line in page:
            seq, latest, time = line.node, _kept(tree, line.message), to_micros(line.created_at)
            others = dict.fromkeys(_kept(tree, message).digest for message in line.revisions)
            first, *later = [*(d for d in others if d != latest.digest), latest.digest]
            row = rows[line.parent].child(seq, first, latest.id, time)
            rows[seq] = row._replace(latest=latest.digest, hidden=line.type == "hidden")
            tree.nodes.add_revisions(RevisionRow(seq, *pair) for pair in enumerate(later, 1))
        tree.nodes.add(rows[line.node] for line in page)
        tree.bodies.flush()
    for line in item.nodes.values():
        if line.metadata:
            metadata.merge(tree, line.node, line.metadata)


def _store_calls(tree: Tree, item: Exported) -> None:
    def stored_form(sent: Any) -> Any:
        if isinstance(sent, tuple):
            return list(sent)
        return _kept(tree, item.nodes[sent].message if isinstance(sent, int) else sent).digest

    parts: dict[int, Any] = {line.digest: line.value for line in item.lines(PartLine)}
    for line in item.lines(CallLine):
        fields = line.model_dump(mode="json", exclude={"messages"})
        setup = Setup(*(fields[name] for name in Setup._fields))
        parts[number_of(setup)] = list(setup)
        fields.update(setup=number_of(setup), bodies=list(map(stored_form, line.messages)))
        data = tree.codec.dump([fields[name] for name in CallData._fields])
        tree.session.last_call += 1
        tree.calls.add(CallRow(tree.session.last_call, to_micros(line.created_at), data))
    tree.calls.put_parts({d: tree.codec.dump(part) for d, part in parts.items()}, tree.secret)
    # The prompts show facts, and an erasure must find the session under those.
    tree.quotes.add({name for part in parts.values() for name in FACT_ID.findall(str(part))})
    for seals in item.lines(SealsLine):
        tree.calls.put_seals(dict(seals.seals), tree.secret)


def _store_usage(codec: Codec, line: UsageLine, tx: Transaction) -> None:
    calls = (Spent(to_micros(c.created_at), c.call, c.model, c.agent, c.report) for c in line.calls)
    usage.add(tx, codec, [Account(line.scope, line.owner)], calls)


def _window(tree: Tree, line: HeadLine | StateLine) -> LoadedWindow:
    leaf = tree.node(line.node)
    path = {item.seq: item for item in tree.latest(leaf.seq)}

    def item_of(shown: Shown) -> WindowItem:
        if isinstance(shown, BaseMessage):
            return WindowItem(_kept(tree, shown))
        seq = shown if isinstance(shown, int) else shown[0]
        if seq not in path:
            raise InvalidInputError(f"A window has node {seq}, which is not on its branch.")
        if isinstance(shown, int):
            return path[seq]
        return Recorder(tree).revise(tree.node(seq), _kept(tree, shown[1]), latest=False)

    return LoadedWindow.of(
        leaf, list(path.values() if line.window is None else map(item_of, line.window))
    )


def _store_block(codec: Codec, line: BlockLine, tx: Transaction) -> bool:
    """Store a block, unless it is here. False if the one here lacks some of these revisions."""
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
