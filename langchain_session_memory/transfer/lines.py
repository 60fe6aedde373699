"""The lines of an export, which docs/cli.md describes.

Each field that a later format added has a default, so the same classes read every format. A new
kind of line is a class in `Line`, which `export.py` writes and `restore.py` stores.
"""

import base64
import json
import re
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from langchain_core.messages import BaseMessage, messages_from_dict
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from pydantic import (
    AfterValidator,
    AwareDatetime,
    BaseModel,
    ConfigDict,
    Field,
    PlainValidator,
)

from ..blocks.revisions import Action, KeptBy
from ..calls.log import PrefixChange, Purpose
from ..owners import check_group_keys
from ..session import metadata
from ..storage.codec import as_json
from ..tree.citations import FACT_ID
from ..tree.private_copy import is_plain
from ..validation import check_id, check_text

FORMAT = 3

# An export may come from anywhere, so only LangGraph's list of safe classes is ever built from it.
_serde = JsonPlusSerializer(allowed_msgpack_modules=None)
_TYPES = ("human", "ai", "tool", "system")
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")

Name = Annotated[str, AfterValidator(lambda value: check_id(value, "name"))]
Text = Annotated[str, AfterValidator(lambda value: check_text(value, "text"))]
GroupKey = Annotated[str, AfterValidator(lambda value: check_group_keys([value])[0])]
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


Shown = Node | Message | tuple[Node, Message]
"""An item of a window: a node, an inserted message, or a node with one of its older revisions."""


class Value(_Strict):
    """Whatever a graph's state or an item holds."""

    data: Any
    exact: str | None = None
    """The serialized value, where JSON changes it."""

    @classmethod
    def of(cls, value: Any) -> Self:
        record = cls(data=as_json(value))
        if not is_plain(value) or record.data != value:
            # Only `pickle_fallback` or a serde of the user's stores what this one cannot.
            with suppress(TypeError, ValueError):
                record.exact = base64.b64encode(_serde.dumps_typed([value])[1]).decode()
        return record

    def read(self) -> Any:
        if self.exact is None:
            return self.data
        (value,) = _serde.loads_typed(("msgpack", base64.b64decode(self.exact)))
        return value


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
    groups: dict[GroupKey, Name] = {}
    failed: bool = False


class MessageLine(_Strict):
    """A node. One of the type "hidden" is outside the conversation: only a subgraph saw it."""

    type: Literal["message", "hidden"] = "message"
    node: Node
    parent: Number
    created_at: AwareDatetime
    message: Message
    metadata: Metadata = {}
    revisions: list[Message] = []
    """The node's other revisions, oldest first."""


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
    scope: Literal["session", "user", "global"] | GroupKey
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
    agent: str = ""
    milliseconds: Digest | None = None
    error: str | None = None
    tag: Number = 0


class Counted(_Strict):
    created_at: AwareDatetime
    call: Annotated[int, Field(ge=0, lt=2**31)]
    model: str
    agent: str
    report: dict[str, Any]


class UsageLine(_Strict):
    """Some of the calls in the account of a session, a user or a group."""

    type: Literal["usage"] = "usage"
    scope: Literal["session", "user"] | GroupKey
    owner: Name
    calls: list[Counted]


class SealsLine(_Strict):
    type: Literal["seals"] = "seals"
    seals: list[tuple[Digest, Digest]]


Said = Node | tuple[Node, Message]
"""A node as it reads now, or with one of its older revisions."""

FactId = Annotated[str, Field(pattern=f"^{FACT_ID.pattern}$")]
Hex = Annotated[str, Field(pattern="^[0-9a-f]{12}$")]
OneLine = Annotated[str, Field(pattern=r"^[^\n]*$")]


class ReadLine(_Strict):
    """The messages that were read for facts, so that none is paid for again."""

    type: Literal["read"] = "read"
    messages: list[Said]


class FactLine(_Strict):
    """A fact with its sources in this session. Each session that has a source repeats it."""

    type: Literal["fact"] = "fact"
    id: FactId
    text: OneLine
    replaces: list[FactId]
    sources: list[tuple[Said, Number, Number, AwareDatetime]]
    """Each with the first and the last node of the batch that it was read in, and its time."""


class PrivateLine(_Strict):
    """Whether the whole session is private, and its private nodes."""

    type: Literal["private"] = "private"
    whole: bool
    nodes: list[tuple[Node, bool, list[tuple[list[Hex], list[Hex]]]]]
    """Each with whether it holds a forgotten fact, and the cues that it has of such facts."""


class NoteLine(_Strict):
    """A recall note: for each quote the name of its message, and its line."""

    type: Literal["note"] = "note"
    name: Digest
    quotes: list[tuple[Text, OneLine]]


class Replay(_Strict):
    """A `DeltaChannel`'s value: what its reducer makes of a snapshot and the writes since."""

    seed: Value | None
    writes: list[Value]


class TaskWrite(_Strict):
    task_path: Text
    task_id: Text
    channel: Text
    value: Value


class StateLine(_Strict):
    """The newest checkpoint of the graph, or with `ns` of a subgraph."""

    type: Literal["state"] = "state"
    ns: Text
    id: Name
    parent: Name | None
    checkpoint: Value
    """LangGraph's own fields, such as the versions of the channels."""
    metadata: Value
    conversation: Text | None
    """The channel that holds the messages."""
    node: Number
    window: list[Shown] | None
    """These two are as in `HeadLine`, which has them for the graph itself."""
    values: dict[Text, Value]
    replays: dict[Text, Replay]
    writes: list[TaskWrite]
    """What the unfinished step has stored: results, errors, interrupts and answers to those."""


class PromptLine(_Strict):
    """A frozen prompt that no call was sent. An import passes over it, and renders it anew."""

    type: Literal["prompt"] = "prompt"
    text: str


class ItemLine(_Strict):
    type: Literal["item"] = "item"
    namespace: list[str]
    key: str
    user_id: Name | None
    groups: dict[GroupKey, Name]
    value: Value
    index: list[str] | None
    created_at: AwareDatetime
    updated_at: AwareDatetime
    ttl: Annotated[float, Field(ge=0, lt=10**9)] | None
    """In minutes."""
    expires_at: AwareDatetime | None


class DocumentLine(_Strict):
    """What a block put into a vector store. It stays there, so an import passes over it."""

    type: Literal["document"] = "document"
    label: Name
    key: str
    content: str


class HeadLine(_Strict):
    """Ends a session, so that a file that was cut short is noticed."""

    type: Literal["head"] = "head"
    node: Number
    window: list[Shown] | None
    """The head's items. None if it shows the whole path."""
    erased: list[str] = []
    """The fingerprints by which an erased message is known if a client sends it again."""


Shared = BlockLine | ItemLine | DocumentLine | UsageLine
"""The lines that may stand outside a session."""
Line = (
    Shared
    | SessionLine
    | MessageLine
    | SummaryLine
    | PartLine
    | CallLine
    | SealsLine
    | ReadLine
    | FactLine
    | PrivateLine
    | NoteLine
    | PromptLine
    | StateLine
    | HeadLine
)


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
