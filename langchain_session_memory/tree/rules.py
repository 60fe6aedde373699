"""What a resent or removed message means for the conversation. docs/concepts.md lists the rules."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage

from langchain_session_memory.messages import SUMMARY, content_text, to_json
from langchain_session_memory.storage.tables import nodes
from langchain_session_memory.storage.tables.nodes import NodeRow
from langchain_session_memory.tree.align import Match
from langchain_session_memory.tree.body import Body
from langchain_session_memory.tree.private_copy import is_plain
from langchain_session_memory.tree.tree import Tree
from langchain_session_memory.tree.window import LoadedWindow

_ANSWERS = ("ai", "tool")
"""The roles of the messages that answer a question."""


class Author(Enum):
    """Who changed a message list."""

    NODE = auto()
    """A step of the graph."""
    CALLER = auto()
    """The graph's caller, through the input or `update_state`."""
    UNKNOWN = auto()
    """The list is not a change of the window before it, as when a subgraph starts."""


class Change(NamedTuple):
    """The roles of the messages that a list kept, dropped from its end, and added."""

    kept: Sequence[str]
    dropped: Sequence[str]
    added: Sequence[str]
    from_start: bool
    """The dropped messages began the branch."""


def takes_back(author: Author, change: Change, wrote_removal: Callable[[], bool]) -> bool:
    """Whether the newest messages, which a list dropped, leave the branch or are only hidden.

    `wrote_removal` reads the step's writes, so it is asked last.
    """
    kept, dropped, added, from_start = change
    questions = dropped.count("human")
    answered = any(role in _ANSWERS for role in dropped)
    if "human" in kept:
        # A node is a summariser if it drops several turns, or puts a note in the place of several
        # tool steps. A caller who does so is rewinding.
        turns = questions + (dropped[0] in _ANSWERS)
        sums_up_steps = dropped.count("ai") > 1 and bool(added) and "ai" not in added
        return not (author is Author.NODE and answered and (turns > 1 or sums_up_steps))
    # A list with no question left was usually trimmed or replaced, unless a guardrail refused one.
    if author is Author.UNKNOWN or questions != 1 or answered or not (from_start or kept):
        return False
    # With no reducer, a node that returns only its answer gives the list that a refusal gives.
    return author is Author.CALLER or "ai" not in added or wrote_removal()


class Appended(NamedTuple):
    """What the messages of an `append` are to the branch."""

    new: list[Body]
    edits: list[tuple[NodeRow, Body]]
    places: list[NodeRow | int]
    """Each message's node, or its index in `new`. One that the window inserts has neither."""


def appended(tree: Tree, loaded: LoadedWindow, bodies: list[Body], *, may_edit: bool) -> Appended:
    """Only the branch of `loaded` counts: a message that is known from another one is new."""
    inserted = {item.body.id: item.body for item in loaded.items if not item.seq}
    known = tree.on_branch((body.id for body in bodies), loaded.leaf.seq)
    revisions = defaultdict(list)
    seqs = (row.seq for rows in known.values() for row in rows)
    for seq, _, digest in nodes.revisions_of(tree.tx, tree.key, seqs):
        revisions[seq].append(digest)

    # A cached reply has the id of an earlier one, so whatever answers an open question is new.
    resends = any(body.role == "human" and body.id in known for body in bodies)
    is_open = not resends and any(item.body.role == "human" for item in loaded.items[-1:])
    new, edits, places = result = Appended([], [], [])
    index_of: dict[str, int] = {}
    previous = 0
    for body in bodies:
        shown = inserted.get(body.id)
        if shown and (shown.role == SUMMARY or repeats(body, shown)):
            is_open = False
            continue
        rows = known.get(body.id, [])
        same = [row for row in rows if holds(tree, row, body, revisions[row.seq])]
        # After a cached reply two nodes hold one message, and a resent history meets both in turn.
        options = (
            [row for row in same if row.seq > previous][:1] or same or (rows if may_edit else [])
        )
        # On its own, a changed answer is an edit even while a question is open.
        answers = is_open and body.role in _ANSWERS and bool(same or places)
        if options and not answers:
            places.append(node := options[-1])
            edits += [] if same else [(node, body)]
            previous, is_open = node.seq, body.role == "human" and node.seq == loaded.leaf.seq
            continue
        if body.digest not in index_of or (answers and new[-1].digest != body.digest):
            index_of[body.digest] = len(new)
            new.append(body)
            is_open = is_open or body.role == "human"
        places.append(index_of[body.digest])
    return result


def is_edit(tree: Tree, match: Match) -> bool:
    """A message that comes back with fewer fields edits nothing, so the fuller one stays."""
    body, item = match
    if not item or not match.is_edit or repeats(body, item.body):
        return False
    latest = tree.node(item.seq).latest
    return latest == item.body.digest or not _repeats_stored(tree, body, [latest])


def holds(tree: Tree, node: NodeRow, body: Body, revisions: Sequence[str] = ()) -> bool:
    """Whether the body repeats the node's first or latest message, or one of `revisions`."""
    digests = [node.latest, node.body, *revisions]
    if body.digest in digests:
        return True
    return node.id_hash == nodes.hash_of(body.id) and _repeats_stored(tree, body, digests)


def _repeats_stored(tree: Tree, body: Body, digests: list[str]) -> bool:
    return any(repeats(body, old) for old in tree.bodies.load(digests).values())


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
