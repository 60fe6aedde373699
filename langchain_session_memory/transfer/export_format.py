"""The lines of an export. docs/cli.md describes them.

Each field that a later format added has a default, so the same classes read every format.
"""

import base64
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from langchain_core.messages import BaseMessage, messages_from_dict
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from pydantic import AfterValidator, AwareDatetime, BaseModel, ConfigDict, Field, TypeAdapter

from langchain_session_memory.blocks.revisions import Action, KeptBy
from langchain_session_memory.calls.format import CallData, PrefixChange, Purpose, Setup
from langchain_session_memory.calls.log import CallLog
from langchain_session_memory.session.metadata import checked
from langchain_session_memory.storage.tables.calls import CallRow
from langchain_session_memory.storage.tables.nodes import NodeRow
from langchain_session_memory.times import to_datetime, to_micros
from langchain_session_memory.tree.tree import Tree
from langchain_session_memory.validation import check_id, check_text
from langchain_session_memory.view.tokens import number_of

FORMAT = 3

# An export may come from anywhere, so only LangGraph's list of safe classes is ever built from it.
_serde = JsonPlusSerializer(allowed_msgpack_modules=None)
_TYPES = ("human", "ai", "tool", "system")
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")

Name = Annotated[str, AfterValidator(lambda value: check_id(value, "name"))]
Text = Annotated[str, AfterValidator(lambda value: check_text(value, "text"))]
Metadata = Annotated[Any, AfterValidator(checked)]
Number = Annotated[int, Field(ge=0, lt=2**31 - 1)]
Digest = Annotated[int, Field(ge=0, lt=2**63)]
Node = Annotated[Number, Field(ge=1)]
"""A node's number in its session. Summaries and block revisions refer to nodes by it."""


def dumps(value: Any) -> str:
    """JSON on one line, with nothing that a terminal obeys or that UTF-8 cannot hold."""

    def plain(other: object) -> str:
        return other.isoformat() if isinstance(other, datetime) else str(other)

    text = json.dumps(value, ensure_ascii=False, skipkeys=True, default=plain)
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _stock_type(message: BaseMessage) -> str:
    """The type of the message's LangChain class. An import could not read a subclass's own."""
    stock = next(c for c in type(message).__mro__ if c.__module__.startswith("langchain_core."))
    default = getattr(stock, "model_fields", {})["type"].default
    return default if isinstance(default, str) else message.type


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Message(_Strict):
    type: str
    data: dict[str, Any]
    exact: str | None = None
    """The serialized message, where JSON would change it: bytes or dates in an artifact."""

    @classmethod
    def of(cls, message: BaseMessage) -> Self:
        fields = message.model_dump() | {"type": (kind := _stock_type(message))}
        line = cls(type=kind, data=json.loads(dumps(fields)))
        if kind not in _TYPES or line.read() != message:
            line.exact = base64.b64encode(_serde.dumps_typed(message)[1]).decode()
        return line

    def read(self) -> BaseMessage:
        exact = self.exact and _serde.loads_typed(("msgpack", base64.b64decode(self.exact)))
        if isinstance(exact, BaseMessage):
            return exact
        return messages_from_dict([{"type": self.type, "data": self.data}])[0]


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
    """The fields are those of `calls.format.Setup` and `CallData`."""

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
LINE: TypeAdapter[Line] = TypeAdapter(Annotated[Line, Field(discriminator="type")])


def call_lines(tree: Tree, rows: Iterable[NodeRow]) -> Iterator[Line]:
    """A body's digest depends on the serializer, so a line has its node, or else its message."""
    log, seqs, written = CallLog(tree), {row.latest: row.seq for row in rows}, {0}
    for call in list(log.newest_first())[::-1]:
        setup = log.setup(call)
        for digest in [d for d in setup.texts() if d not in written]:
            written.add(digest)
            part = log.part(digest)
            yield PartLine(
                digest=digest, value=Message.of(part) if isinstance(part, BaseMessage) else part
            )
        others = tree.bodies.load(
            b for b in call.data.bodies if isinstance(b, str) and b not in seqs
        )
        messages = [
            seqs.get(item) or Message.of(others[item].message()) if isinstance(item, str) else item
            for item in call.data.bodies
        ]
        fields = {k: v for k, v in call.data._asdict().items() if k not in ("setup", "bodies")}
        time = to_datetime(call.created_at)
        yield CallLine(created_at=time, messages=messages, **setup._asdict(), **fields)
    if seals := tree.calls.seals_of(secret=tree.secret):
        yield SealsLine(seals=sorted(seals.items()))


def store_calls(
    tree: Tree, lines: Iterable[CallLine | PartLine | SealsLine], nodes: Mapping[int, BaseMessage]
) -> None:
    def digest_of(item: Any) -> Any:
        if isinstance(item, tuple):
            return list(item)
        message = nodes[item] if isinstance(item, int) else item.read()
        return tree.bodies.keep(tree.bodies.encode(message)).digest

    parts: dict[int, Any] = {}
    for line in lines:
        if isinstance(line, SealsLine):
            tree.calls.put_seals(dict(line.seals), tree.secret)
        elif isinstance(line, PartLine):
            parts[line.digest] = (
                line.value.read() if isinstance(line.value, Message) else line.value
            )
        else:
            fields = line.model_dump(mode="json", exclude={"messages"})
            setup = Setup(*(fields[name] for name in Setup._fields))
            parts[number_of(setup)] = list(setup)
            fields.update(setup=number_of(setup), bodies=list(map(digest_of, line.messages)))
            data = tree.codec.dump([fields[name] for name in CallData._fields])
            number = tree.session.last_call = tree.session.last_call + 1
            tree.calls.add(CallRow(number, to_micros(line.created_at), data))
    encoded = {digest: tree.codec.dump(part) for digest, part in parts.items()}
    tree.calls.put_parts(encoded, tree.secret)
