"""The lines of an export. docs/cli.md describes them."""

import base64
import json
import re
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from langchain_core.messages import BaseMessage, message_to_dict, messages_from_dict
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from pydantic import AfterValidator, AwareDatetime, BaseModel, ConfigDict, Field, TypeAdapter

from langchain_session_memory.context.changes import Action
from langchain_session_memory.ids import check_id, check_text
from langchain_session_memory.tree.messages import as_message

_serde = JsonPlusSerializer()
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")

Name = Annotated[str, AfterValidator(lambda value: check_id(value, "name"))]
Text = Annotated[str, AfterValidator(lambda value: check_text(value, "text"))]
Number = Annotated[int, Field(ge=0, lt=2**31 - 1)]
Node = Annotated[Number, Field(ge=1)]
"""A node's number in its session. Summaries and block revisions refer to nodes by it."""


def dumps(value: Any) -> str:
    """JSON on one line, with nothing that a terminal obeys or that UTF-8 cannot hold."""

    def plain(other: object) -> str:
        return other.isoformat() if isinstance(other, datetime) else str(other)

    text = json.dumps(value, ensure_ascii=False, skipkeys=True, default=plain)
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Message(_Record):
    type: str
    data: dict[str, Any]
    exact: str | None = None
    """The serialized message, where JSON would change it: a subclass, or bytes in an artifact."""

    @classmethod
    def of(cls, message: BaseMessage) -> Self:
        line = cls(**json.loads(dumps(message_to_dict(message))))
        try:
            if line.read() == message:
                return line
        except ValueError:
            pass
        line.exact = base64.b64encode(_serde.dumps_typed(message)[1]).decode()
        return line

    def read(self) -> BaseMessage:
        if self.exact is None:
            return messages_from_dict([{"type": self.type, "data": self.data}])[0]
        # Without its class a subclass comes back as a dict, and then as the stock message.
        message = as_message(_serde.loads_typed(("msgpack", base64.b64decode(self.exact))))
        if message is None:
            raise ValueError(f"the class of this {self.type!r} message is not on PYTHONPATH")
        return message


class SessionLine(_Record):
    type: Literal["session"] = "session"
    format: Literal[1] = 1
    id: Name
    user_id: Name | None
    title: str | None
    title_node: Number
    last_node: Number
    created_at: AwareDatetime
    updated_at: AwareDatetime


class MessageLine(_Record):
    type: Literal["message"] = "message"
    node: Node
    parent: Number
    created_at: AwareDatetime
    message: Message


class SummaryLine(_Record):
    type: Literal["summary"] = "summary"
    first: Node
    last: Node
    created_at: AwareDatetime
    message: Message


class Revision(_Record):
    text: str
    action: Action
    key: str | None
    session_id: str
    replay: Annotated[list[str | None], Field(min_length=2, max_length=2)] | None
    call: Text
    message_id: Text | None
    anchor: Number | None
    created_at: AwareDatetime


class Entry(_Record):
    key: Text
    description: str | None
    content: str


class BlockLine(_Record):
    type: Literal["block"] = "block"
    scope: Literal["session", "user", "global"]
    owner: Text
    label: Name
    revisions: list[Revision]
    entries: list[Entry]


class HeadLine(_Record):
    """Ends a session, so that a file that was cut short is noticed."""

    type: Literal["head"] = "head"
    node: Number
    window: list[Node | Message] | None
    """What the head shows, where that is not the whole path."""


Line = SessionLine | MessageLine | SummaryLine | BlockLine | HeadLine
LINE: TypeAdapter[Line] = TypeAdapter(Annotated[Line, Field(discriminator="type")])
