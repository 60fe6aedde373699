"""The next messages of a session that an extractor is to read."""

import re
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from ..messages import ERASED
from ..storage.tables.nodes import NodeRow
from ..storage.tables.sessions import SessionRow
from ..tree.bodies import Body
from ..tree.marks import private_among
from ..tree.titles import from_root
from ..tree.tree import Tree, pages

MAX_MESSAGES = 64
_MAX_CHARS = 24_000
_QUESTION_CHARS, _ANSWER_CHARS = 16_000, 1000
_PLAIN_ID = re.compile(r"[\w.:/@#+= -]{1,128}")
"""A message with any other id goes by its node's, which can stand in a prompt."""


class Said(NamedTuple):
    """A message as the extractor reads it."""

    row: NodeRow
    body: Body
    id: str
    text: str
    time: int


@dataclass(frozen=True)
class Batch:
    session: SessionRow
    rows: list[NodeRow]
    """The human nodes that it covers, also those with nothing to read."""
    said: list[Said]
    """The owner's own messages, each after the answer that it replies to."""

    @property
    def sources(self) -> list[Said]:
        return [said for said in self.said if said.body.role == "human"]


def next_batch(tree: Tree, after: int, size: int = MAX_MESSAGES) -> Batch | None:
    """The first unread messages of the current branch that follow a node's number."""
    if not (tree.session.user_id and (seqs := tree.marks.unread(after))):
        return None
    path = tree.path(tree.session.leaf, seqs[0])
    current = pages(filter(path.holds, seqs))
    public = (seq for page in current for seq in sorted(set(page) - private_among(tree, page)))
    rows, said = list[NodeRow](), list[Said]()
    for row, body in tree.with_bodies(sorted(tree.nodes.get(islice(public, size)))):
        turn = []
        if _is_the_owners(tree, body) and (own := _said(tree, row, body, _QUESTION_CHARS)):
            turn = [*_answer_before(tree, row), own]
        if said and sum(len(each.text) for each in said + turn) > _MAX_CHARS:
            break
        rows.append(row)
        said += turn
    # A revision's time is only a bound, and must not put it after the messages that follow it.
    for index in reversed(range(len(said) - 1)):
        if said[index].time != said[index].row.created_at:
            said[index] = said[index]._replace(time=min(said[index].time, said[index + 1].time))
    return Batch(tree.session, rows, said) if rows else None


def _is_the_owners(tree: Tree, body: Body) -> bool:
    """Graphs also store agents' reports and middleware's texts as human messages, and name them."""
    message = body.message()
    if "lc_source" in message.additional_kwargs:
        return False
    if message.name in (None, "", tree.session.user_id):
        return True
    opening = next(first for _, first in from_root(tree) if first.role == "human")
    return message.name == opening.message().name


def _answer_before(tree: Tree, row: NodeRow) -> list[Said]:
    if not row.parent or private_among(tree, [row.parent]):
        return []
    ((parent, body),) = tree.with_bodies([tree.node(row.parent)])
    answer = _said(tree, parent, body, _ANSWER_CHARS) if body.role == "ai" else None
    return [answer] if answer else []


def _said(tree: Tree, row: NodeRow, body: Body, limit: int) -> Said | None:
    text = str(body.message().text)
    if text == ERASED or not text.strip():
        return None
    # A revision has no time of its own. It is no later than the session's last change.
    first = tree.bodies.load([row.body])[row.body] if row.body != row.latest else body
    time = row.created_at if first.message().text == text else tree.session.updated_at
    if len(text) > limit:
        text = f"{text[: limit // 2]}\n[…]\n{text[-limit // 2 :]}"
    name = body.id if body.id and _PLAIN_ID.fullmatch(body.id) else tree.node_id(row.seq)
    return Said(row, body, name, text, time)
