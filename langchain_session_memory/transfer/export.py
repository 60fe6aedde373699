"""The lines of an export, which docs/cli.md describes, and writing sessions and blocks as lines.

Each field that a later format added has a default, so the same classes read every format. A new
kind of line is a class in `Line`, written in `_session_lines` and stored in `restore._fill`.
"""

import base64
import json
import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from langchain_core.messages import BaseMessage, messages_from_dict
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from pydantic import AfterValidator, AwareDatetime, BaseModel, ConfigDict, Field, PlainValidator

from ..blocks.revisions import Action, KeptBy, RevisionData
from ..calls.log import CallLog, PrefixChange, Purpose
from ..errors import InvalidInputError
from ..files import is_sqlite_file, replace_file
from ..search.terms import entry_content
from ..session import metadata
from ..session.records import info_of
from ..storage.codec import Codec
from ..storage.sql import Transaction
from ..storage.tables import blocks, sessions
from ..storage.tables.blocks import BlockRow
from ..times import to_datetime
from ..tree.summaries import conversation
from ..tree.tree import Tree
from ..tree.unit_of_work import Trees
from ..validation import check_id, check_text

FORMAT = 3

# An export may come from anywhere, so only LangGraph's list of safe classes is ever built from it.
_serde = JsonPlusSerializer(allowed_msgpack_modules=None)
_TYPES = ("human", "ai", "tool", "system")
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")

Name = Annotated[str, AfterValidator(lambda value: check_id(value, "name"))]
Text = Annotated[str, AfterValidator(lambda value: check_text(value, "text"))]
Metadata = Annotated[Any, AfterValidator(metadata.checked)]
Number = Annotated[int, Field(ge=0, lt=2**31 - 1)]
Digest = Annotated[int, Field(ge=0, lt=2**63)]
Node = Annotated[Number, Field(ge=1)]
"""A node's number in its session. Summaries and block revisions refer to nodes by it."""


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _MessageRecord(_Strict):
    type: str
    data: dict[str, Any]
    exact: str | None = None
    """The serialized message, where JSON would change it: bytes or dates in an artifact."""

    @classmethod
    def of(cls, message: BaseMessage) -> Self:
        # An import could not read a subclass's own type, so take that of its LangChain class.
        stock = next(c for c in type(message).__mro__ if c.__module__.startswith("langchain_core."))
        default = getattr(stock, "model_fields", {})["type"].default
        kind = default if isinstance(default, str) else message.type
        record = cls(type=kind, data=json.loads(dumps(message.model_dump() | {"type": kind})))
        if kind not in _TYPES or record.read() != message:
            record.exact = base64.b64encode(_serde.dumps_typed(message)[1]).decode()
        return record

    def read(self) -> BaseMessage:
        exact = self.exact and _serde.loads_typed(("msgpack", base64.b64decode(self.exact)))
        if isinstance(exact, BaseMessage):
            return exact
        return messages_from_dict([{"type": self.type, "data": self.data}])[0]


def _to_message(value: object) -> BaseMessage:
    return value if isinstance(value, BaseMessage) else _MessageRecord.model_validate(value).read()


Message = Annotated[BaseMessage, PlainValidator(_to_message)]
"""A line holds the message itself, and the file its `_MessageRecord`."""


class SessionLine(_Strict):
    type: Literal["session"] = "session"
    format: Annotated[int, Field(ge=1, le=FORMAT)] = FORMAT
    id: Name
    user_id: Name | None
    title: str | None
    title_node: Number
    last_node: Number
    created_at: AwareDatetime
    updated_at: AwareDatetime
    metadata: Metadata = {}


class MessageLine(_Strict):
    type: Literal["message"] = "message"
    node: Node
    parent: Number
    created_at: AwareDatetime
    message: Message
    metadata: Metadata = {}


class SummaryLine(_Strict):
    type: Literal["summary"] = "summary"
    first: Node
    last: Node
    created_at: AwareDatetime
    message: Message


class Revision(_Strict):
    text: str | None
    action: Action
    key: str | None
    session_id: str
    replay: Annotated[list[str | None], Field(min_length=2, max_length=2)] | None
    basis: str | None = None
    kept_by: KeptBy = None
    call: Text
    message_id: Text | None
    anchor: Number | None
    created_at: AwareDatetime


class Entry(_Strict):
    key: Text
    description: str | None
    content: str


class BlockLine(_Strict):
    type: Literal["block"] = "block"
    scope: Literal["session", "user", "global"]
    owner: Text
    label: Name
    revisions: list[Revision]
    entries: list[Entry]


class PartLine(_Strict):
    """A system message, a prompt or a note that calls refer to."""

    type: Literal["part"] = "part"
    digest: Digest
    value: Message | str | list[str | list[Number]]


class CallLine(_Strict):
    """One model call. The fields are those of `calls.log.Setup` and `CallData`."""

    type: Literal["call"] = "call"
    created_at: AwareDatetime
    purpose: Purpose
    asked: str | None
    model: str | None
    message_id: str | None
    usage_shape: dict[str, Any] | None
    usage: list[Any]
    tokens: Annotated[list[int], Field(min_length=4, max_length=4)]
    prefix_change: PrefixChange | None
    tools: Digest
    system: Digest
    prompt: Digest
    notes: list[tuple[Number, Digest]]
    style: tuple[int, int, int, bool, int, bool, bool, bool] | None
    line: Digest
    base: Number
    messages: list[Node | Message | tuple[Number, Number]]
    same_forms: Number
    forms: Annotated[str, Field(pattern="^[0-O]*$")]
    length: Number
    digest: Digest
    last_node: Number


class SealsLine(_Strict):
    type: Literal["seals"] = "seals"
    seals: list[tuple[Digest, Digest]]


class HeadLine(_Strict):
    """Ends a session, so that a file that was cut short is noticed."""

    type: Literal["head"] = "head"
    node: Number
    window: list[Node | Message] | None
    """The head's items, as node numbers or inserted messages. None if it shows the whole path."""
    erased: list[str] = []
    """The fingerprints by which an erased message is known if a client sends it again."""


Line = (
    SessionLine | MessageLine | SummaryLine | BlockLine | PartLine | CallLine | SealsLine | HeadLine
)


def export_sessions(trees: Trees, session_ids: Iterable[str]) -> Iterator[str]:
    """The lines of the sessions. Only one session is held in memory at a time."""

    def work(session_id: str, tx: Transaction) -> list[str]:
        row = sessions.find(tx, session_id)
        return [f"{dumps(line)}\n" for line in _session_lines(trees.tree(tx, row))] if row else []

    for session_id in session_ids:
        yield from trees.database.read(partial(work, session_id), snapshot=True)


def shared_blocks(tx: Transaction, user_id: str | None) -> list[BlockRow]:
    """One user's blocks, or with None every user's and the global ones."""
    rows = blocks.owned_by(tx, "user", user_id) if user_id else blocks.every(tx)
    return [row for row in rows if row.scope in ("user", "global")]


def export_shared_blocks(trees: Trees, user_id: str | None) -> Iterator[str]:
    for row in trees.database.read(partial(shared_blocks, user_id=user_id)):
        line = trees.database.read(partial(_block_line, trees.codec, row), snapshot=True)
        yield f"{dumps(line)}\n"


def export_user(trees: Trees, user_id: str, path: Path) -> int:
    ids = trees.database.read(partial(sessions.ids, owner=user_id))
    write_export(chain(export_sessions(trees, ids), export_shared_blocks(trees, user_id)), path)
    return len(ids)


def write_export(texts: Iterable[str], path: Path) -> None:
    """A failure leaves an earlier file in place."""
    chunks = (text.encode() for text in texts)
    if is_sqlite_file(path):
        raise InvalidInputError(f"{path} is a database. Choose another file for the export.")
    if path.is_dir() or not path.parent.is_dir():
        cause = "Is a directory" if path.is_dir() else "No such file or directory"
        raise InvalidInputError(
            f"Cannot write {path}: {cause}. Name a file in a folder that exists."
        )
    if path.exists() and not path.is_file():
        with path.open("wb") as device:
            device.writelines(chunks)
    else:
        replace_file(path.resolve(), chunks)


def dumps(value: Any) -> str:
    """JSON on one line, with nothing that a terminal obeys or that UTF-8 cannot hold."""
    text = json.dumps(value, ensure_ascii=False, skipkeys=True, default=_plain)
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _plain(value: object) -> object:
    if isinstance(value, BaseMessage):
        value = _MessageRecord.of(value)
    if isinstance(value, _Strict):
        return vars(value)
    return value.isoformat() if isinstance(value, datetime) else str(value)


def _session_lines(tree: Tree) -> Iterator[Line]:
    session, info = tree.session, info_of(tree)
    yield SessionLine(
        id=info.id,
        user_id=info.user_id,
        title=info.title,
        title_node=session.title_node,
        last_node=session.last_node,
        created_at=info.created_at,
        updated_at=info.updated_at,
        metadata=info.metadata,
    )
    rows, summaries = conversation(tree)
    noted = tree.metadata.of_nodes()
    for row, body in tree.with_bodies(rows):
        yield MessageLine(
            node=row.seq,
            parent=row.parent,
            created_at=to_datetime(row.created_at),
            message=body.message(),
            metadata=metadata.read(tree.codec, noted.get(row.seq)),
        )
    for summary in summaries:
        message = tree.bodies.load([summary.body])[summary.body].message()
        time = to_datetime(summary.created_at)
        yield SummaryLine(first=summary.first, last=summary.last, created_at=time, message=message)
    for block in blocks.owned_by(tree.tx, "session", session.id):
        yield _block_line(tree.codec, block, tree.tx)
    yield from _call_lines(tree, {row.latest: row.seq for row in rows})
    window = None
    if session.overlays:
        shown = (item for item in tree.head().items if item.body.is_message)
        window = [item.seq or item.body.message() for item in shown]
    yield HeadLine(node=session.leaf, window=window, erased=sorted(tree.bodies.erased()))


def _call_lines(tree: Tree, seqs: dict[str, int]) -> Iterator[Line]:
    """A body's digest depends on the serializer, so a line has its node, or else its message."""
    log, written = CallLog(tree), {0}
    for call in list(log.newest_first())[::-1]:
        setup, bodies = log.setup(call), call.data.bodies
        for digest in [d for d in setup.texts() if d not in written]:
            written.add(digest)
            yield PartLine(digest=digest, value=log.part(digest))
        others = tree.bodies.load(b for b in bodies if isinstance(b, str) and b not in seqs)
        messages = [seqs.get(b) or others[b].message() if isinstance(b, str) else b for b in bodies]
        fields = {k: v for k, v in call.data._asdict().items() if k not in ("setup", "bodies")}
        time = to_datetime(call.created_at)
        yield CallLine(created_at=time, messages=messages, **setup._asdict(), **fields)
    if seals := tree.calls.seals_of(secret=tree.secret):
        yield SealsLine(seals=sorted(seals.items()))


def _block_line(codec: Codec, row: BlockRow, tx: Transaction) -> BlockLine:
    where = f"block {row.label!r}"
    revisions = [
        Revision(
            **RevisionData(*codec.load(revision.data, where))._asdict(),
            call=revision.call,
            message_id=revision.message_id,
            anchor=revision.anchor,
            created_at=to_datetime(revision.created_at),
        )
        for revision in blocks.revisions(tx, row.key)
    ]
    entries = [
        Entry(
            key=e.key, description=codec.load(e.description, where), content=entry_content(codec, e)
        )
        for e in blocks.all_entries(tx, row.key)
    ]
    name = {"scope": row.scope, "owner": row.owner, "label": row.label}
    return BlockLine.model_validate({**name, "revisions": revisions[::-1], "entries": entries})
