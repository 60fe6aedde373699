"""What a resent or removed message means for the conversation. docs/concepts.md lists the rules."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

from langchain_core.messages import BaseMessage

from langchain_session_memory.messages import content_text, to_json
from langchain_session_memory.tree.body import Body
from langchain_session_memory.tree.private_copy import is_plain

ANSWERS = ("ai", "tool")
"""The roles of the messages that answer a question."""


class Author(Enum):
    """Who changed a message list."""

    NODE = auto()
    """A step of the graph."""
    CALLER = auto()
    """The graph's caller, through the input or `update_state`."""
    UNKNOWN = auto()
    """The list is not a change of the window before it, as when a subgraph starts."""


def takes_back(author: Author, kept: Sequence[str], dropped: Sequence[str], first: bool) -> bool:
    """Whether the newest messages, which a list dropped, leave the branch or are only hidden.

    `kept` and `dropped` are roles. `first` says that the dropped messages began the branch.
    """
    questions = dropped.count("human")
    answered = any(role in ANSWERS for role in dropped)
    if "human" in kept:
        # A node that drops several turns is a summariser. A caller who does so is rewinding.
        turns = questions + (dropped[0] in ANSWERS)
        return not (author is Author.NODE and answered and turns > 1)
    # A list with no question left was usually trimmed or replaced, unless a guardrail refused one.
    return author is not Author.UNKNOWN and questions == 1 and not answered and (first or any(kept))


def repeats(new: Body, old: Body) -> bool:
    """Whether `new` is `old` sent again: the same id, role and text, and nothing that `old` lacks.

    A client that keeps messages as JSON sends them back without their usage, thinking or files.
    """
    if new.digest == old.digest:
        return True
    if new.id is None or (new.id, new.role) != (old.id, old.role) or not new.is_message:
        return False
    given, held = new.message(), old.message()
    fields = _fields(held)
    return _content_within(given, held) and all(
        name in fields and _same(value, fields[name]) for name, value in _fields(given).items()
    )


def _content_within(new: BaseMessage, old: BaseMessage) -> bool:
    # LangChain's converters join a message's text blocks with nothing or with a line break.
    if new.text != old.text and new.text != content_text(old.content):
        return _same(new.content, old.content)
    blocks = [] if isinstance(new.content, str) else new.content
    return all(
        isinstance(block, str)
        or block.keys() == {"type", "text"}
        or any(_same(block, held) for held in old.content)
        for block in blocks
    )


def _fields(message: BaseMessage) -> dict[Any, Any]:
    """The fields that say something. LangChain reads a dict's usage into `additional_kwargs`."""
    fields: dict[Any, Any] = {**message.additional_kwargs, **dict(message)}
    for name in ("content", "type", "additional_kwargs"):
        del fields[name]
    fields.update((("response", k), v) for k, v in fields.pop("response_metadata").items())
    if fields.get("status") == "success":
        del fields["status"]
    return {
        name: value
        for name, value in fields.items()
        if value is not None and (not isinstance(value, str | list | dict) or value)
    }


def _same(new: Any, old: Any) -> bool:
    """Equal, or equal once written as JSON, which has no tuples or dates."""
    return to_json(new) == to_json(old) or (is_plain(new) and is_plain(old) and new == old)
