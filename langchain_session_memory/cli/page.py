"""A session as one HTML page, and its blocks as they read without the program's definitions.

The page gets JSON, and puts text only into text nodes.
"""

import base64
import hashlib
import json
from importlib.resources import files
from string import Template
from typing import Any, NamedTuple, TypeVar

from langchain_core.messages import BaseMessage

from ..blocks import revisions
from ..blocks.catalog import owners_by_scope
from ..blocks.revisions import Branch
from ..calls.reports import every_view
from ..compaction.compactor import described
from ..messages import readable, role_of, speaker
from ..owners import KeyAndValue
from ..search.terms import entry_content
from ..session.records import info_of
from ..storage.tables import blocks
from ..storage.tables.blocks import BlockRow
from ..transfer.export import shared_blocks
from ..tree.summaries import conversation
from ..tree.tree import Tree

T = TypeVar("T")

_FILES = ("page.html", "page.js", "chart.js")


class StoredBlock(NamedTuple):
    label: str
    scope: str
    owner: str
    text: str
    """The block's text on the session's current branch."""
    entries: dict[str, str]


def seen_by(tree: Tree) -> list[StoredBlock]:
    """The session's blocks, those of its user and its groups, and the global ones."""
    owners = owners_by_scope(tree.session.id, tree.session.owner).items()
    return [_read(tree, row) for owner in owners for row in blocks.owned_by(tree.tx, *owner)]


def shared(tree: Tree, owner: KeyAndValue | None = None) -> list[StoredBlock]:
    """The blocks that `shared_blocks` lists. They follow no branch, so any tree will do."""
    return [_read(tree, row) for row in shared_blocks(tree.tx, owner)]


def page(tree: Tree) -> str:
    info = info_of(tree)
    rows, summaries = conversation(tree)
    messages = ((row, body.role, body.message()) for row, body in tree.with_bodies(rows))
    texts = _Numbered[str]()
    data = {
        "id": info.id,
        "title": info.title,
        "user": info.user_id,
        "head": tree.session.leaf,
        "nodes": [
            [row.seq, row.parent, role, speaker(m), texts[readable(m)], row.created_at // 1000]
            for row, role, m in messages
        ],
        "summaries": [
            {"first": row.first, "last": row.last, "width": row.width, "text": summary.text}
            for row, summary in zip(summaries, described(tree, summaries), strict=True)
        ],
        "blocks": [block._asdict() for block in seen_by(tree)],
        **_calls_and_views(tree, texts),
        "texts": list(texts),
    }
    html, *scripts = ((files(__package__) / name).read_text(encoding="utf-8") for name in _FILES)
    script = "".join(scripts)
    return Template(html).substitute(
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _read(tree: Tree, row: BlockRow) -> StoredBlock:
    text, _ = revisions.current(tree, row.key, Branch(tree.session.leaf))
    entries = {e.key: entry_content(tree.codec, e) for e in blocks.all_entries(tree.tx, row.key)}
    return StoredBlock(row.label, row.scope, row.owner, text, entries)


class _Numbered(dict[T, int]):
    """Gives each distinct value a number, which is its place in `list(self)`."""

    def __missing__(self, value: T) -> int:
        return self.setdefault(value, len(self))


def _calls_and_views(tree: Tree, texts: _Numbered[str]) -> dict[str, Any]:
    """The session's calls, with each one's view as a chain of links that alike views share.

    A link has the number of the link before it, or -1, and a message's role, speaker and text.
    """
    links, calls = _Numbered[tuple[int, str | None, str, int]](), []
    last: list[tuple[BaseMessage, tuple[str | None, str, int]]] = []
    for call, view in every_view(tree):
        # Most messages are the very objects of the view before, and need not be read again.
        known = {id(message): shown for message, shown in last}
        last = [(m, known.get(id(m)) or (role_of(m), speaker(m), texts[readable(m)])) for m in view]
        # The system message is a chain of its own, so a new prompt does not repeat the rest.
        split = int(bool(view) and view[0].type == "system")
        ends = []
        for chain in (last[:split], last[split:]):
            link = -1
            for _, shown in chain:
                link = links[link, *shown]
            ends.append(link)
        calls.append(vars(call) | {"created_at": call.created_at.isoformat(), "ends": ends})
    return {"calls": calls, "links": list(links)}
