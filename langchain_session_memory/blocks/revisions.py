"""Writes to a block: their rules, their stored revisions, and the text that a branch has."""

import re
import uuid
from collections import deque
from collections.abc import Callable, Collection, Container, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, NamedTuple, get_args

from ..errors import RefusedError
from ..storage.codec import Codec, digest_of
from ..storage.sql import Transaction
from ..storage.tables import blocks, nodes
from ..storage.tables.blocks import BlockRevisionRow
from ..times import now, to_datetime
from ..tree.tree import Tree
from ..validation import storable
from .block import Block

# The whole text is stored again once the changes since take as long to read as it does.
_ROW_CHARS, _MAX_CHANGES = 200, 500
_MARK = "mark"
_TRIMMINGS = re.compile(r"^[-*•] |[.。]$")


class Branch(NamedTuple):
    leaf: int
    at_hand: Collection[str | None] = ()
    """The ids of the run's messages, because the newest may have no node yet."""
    is_guess: bool = False
    """True in a subgraph that cannot find its root's checkpoint. Its writes count everywhere."""

    def counts(self, tree: Tree, message_id: str | None, anchor: int | None) -> bool:
        """Whether a revision, written by this message at this anchor, holds on the branch."""
        if anchor is None:
            return True
        rows = tree.nodes.by_id_hash([nodes.hash_of(message_id)]) if message_id else []
        seqs = [row.seq for row in rows]
        if len(seqs) > 1:
            # Edits share their message's id. The writer is the first such node from the anchor on.
            seqs = [seq for seq in seqs if seq >= anchor][:1] or seqs
        elif message_id and message_id in self.at_hand:
            return True
        # A subagent's message never joins the conversation, so the anchor stands in for it.
        seqs = seqs or [anchor]
        return any(map(tree.path(self.leaf, min(seqs)).holds, seqs))

    def anchor(self, tree: Tree) -> int:
        """The node that a write made now is tied to. Node 0 is on every branch."""
        if self.is_guess:
            return 0
        return next((row.seq for row in tree.walk(self.leaf) if not row.hidden), 0)


Locate = Callable[[Tree], Branch]
"""Finds the branch inside a write's transaction, since the head can move until it is locked."""


def head(tree: Tree) -> Branch:
    return Branch(tree.session.leaf)


Action = Literal["replace", "append", "edit", "delete"]


class RefusedWithTextError(RefusedError):
    """A refusal that quotes the block. An error's message is cut, but a model needs all of it."""

    def __init__(self, message: str, text: str = "") -> None:
        self.text = text
        self.whole = f"{message}\n{text}".removesuffix("\n")
        super().__init__(self.whole)


@dataclass(frozen=True)
class Change:
    content: str
    action: Action = "replace"
    old: str | None = None
    key: str | None = None
    description: str | None = None
    expected: str | None = None
    """The text that the writer takes for the current one. If it is not, the write is refused."""
    message_id: str | None = None
    """The AI message whose tool call makes this write. None when a program makes it."""
    write_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Names the write, so that it counts once however often it is retried."""

    def __post_init__(self) -> None:
        if self.action not in get_args(Action):
            raise RefusedError(f"The action is one of {get_args(Action)}, not {self.action!r}.")
        optional = (
            v for v in (self.old, self.key, self.description, self.expected) if v is not None
        )
        if not all(isinstance(v, str) for v in (self.content, *optional)):
            raise RefusedError("content, old, key, description and expected must be text.")
        if self.action == "edit" and not self.old:
            raise RefusedError("An edit needs `old`: the exact text to replace with `content`.")
        if self.action == "replace" and self.old:
            raise RefusedError(
                "Nothing was written: `old` goes with action='edit'. "
                "Leave it out to replace the whole text."
            )

    def require_expected(self, text: str) -> None:
        if self.expected not in (None, text):
            raise RefusedWithTextError(
                "Nothing was written: the text has changed since it was read. It is now:", text
            )

    def repeats(self, text: str) -> bool:
        """Whether it appends lines that the text already has, together and in this order."""
        lines = _bare(self.content)
        return self.action == "append" and bool(lines) and f"\n{lines}\n" in f"\n{_bare(text)}\n"

    def applied_to(self, text: str) -> str:
        if self.action == "replace":
            return self.content
        if self.action == "append":
            on_its_line = not text or text.endswith("\n") or self.content[:1] in ("", "\n")
            return text + self.content if on_its_line else f"{text}\n{self.content}"
        old = self.old or ""
        matches = text.count(old)
        if matches == 1 and text.find(old) != text.rfind(old):
            matches = 2  # count() misses matches that overlap.
        if matches != 1:
            advice = "Include more of the text around it" if matches else "Copy it exactly"
            raise RefusedWithTextError(
                f"Nothing was written: `old` matches {matches} times and must match once. "
                f"{advice}. The current text:",
                text,
            )
        return text.replace(old, self.content)


def _bare(text: str) -> str:
    """The lines without what a model varies when it says the same again."""
    lines = (_TRIMMINGS.sub("", " ".join(line.split())) for line in text.splitlines())
    return "\n".join(line[0].lower() + line[1:] for line in lines if line)


def checked(block: Block, change: Change, text: str, count: Callable[[str], int]) -> str:
    """The text after the change. A text that is already over the budget may always shrink."""
    new, budget = change.applied_to(text), block.max_tokens
    if budget is None or (tokens := count(new)) <= budget:
        return new
    if tokens <= count(text) and (tokens < count(text) or len(new) <= len(text)):
        return new
    raise RefusedWithTextError(
        f"Nothing was written: block {block.label!r} would have {tokens} tokens, "
        f"{tokens - budget} over its limit of {budget}. Write less, or first shorten the text "
        "with action='replace' or 'edit'. The current text:",
        text,
    )


Dependency = tuple[str | None, int | None, bool]
"""A revision's message id and anchor, and whether it held on the branch that was read."""

KeptBy = Literal["provider", "vector store"] | None


@dataclass(frozen=True)
class BlockRevision:
    """One write to a block."""

    content: str
    """The text after the write. Empty for an entry of a searchable or loadable block."""
    action: Action
    key: str | None
    session_id: str
    """The session in which it was written. It is empty for a write through a `User`."""
    message_id: str | None
    """The AI message whose tool call wrote it. None for a write from outside."""
    on_branch: bool
    created_at: datetime


class RevisionData(NamedTuple):
    text: str | None
    """The text after the write. None if that is `replay` applied to the revision before."""
    action: Action
    key: str | None
    session_id: str
    replay: list[str | None] | None
    """`content` and `old` of an append or edit, if `text` is left out or holds on one branch."""
    basis: str | None = None
    """For a write that is applied to each branch's own text, the branch on which it gave `text`."""
    kept_by: KeptBy = None
    """What holds the text, if the database has only a copy or the key."""

    @property
    def differs_by_branch(self) -> bool:
        return self.replay is not None and (self.text is not None or self.basis is not None)

    def applied_to(self, text: str) -> str:
        content, old = self.replay or ("", None)
        try:
            return Change(content or "", self.action, old).applied_to(text)
        except RefusedError:  # The edit's old text is not on this branch.
            return text


def _data(codec: Codec, block: int, row: BlockRevisionRow) -> RevisionData:
    return RevisionData(*codec.load(row.data, f"row ({block}, {row.number}) of sm_block_revisions"))


def current(tree: Tree, block: int, branch: Branch) -> tuple[str, list[Dependency]]:
    """The text, and the revisions whose place on or off the branch decided it."""
    text, replays = "", []
    dependencies: list[Dependency] = []
    for row in blocks.revisions(tree.tx, block):
        if row.anchor is not None:
            dependencies = dependencies or _deciding(tree, block, branch, row.number + 1)
            if not branch.counts(tree, row.message_id, row.anchor):
                continue
        data = _data(tree.codec, block, row)
        holds = data.replay is None
        if data.text is not None and data.basis:
            earlier = _deciding(tree, block, branch, row.number)
            dependencies, holds = dependencies or earlier, data.basis == basis_of(earlier)
        if holds:
            text = data.text or ""
            break
        replays.append(data._replace(text=None))
    for data in reversed(replays):
        text = data.applied_to(text)
    return text, dependencies


def _deciding(tree: Tree, block: int, branch: Branch, before: int) -> list[Dependency]:
    """The revisions that follow a branch, back to the newest that was written on this one."""
    found: list[Dependency] = []
    for row in blocks.revisions(tree.tx, block, before, following=True):
        counts = branch.counts(tree, row.message_id, row.anchor)
        found.append((row.message_id, row.anchor, counts))
        if counts and not _data(tree.codec, block, row).differs_by_branch:
            break
    return found


def basis_of(dependencies: list[Dependency]) -> str:
    """The same for all branches on which the block has the same text."""
    return digest_of(repr([found for found in dependencies if found[2]]).encode())


def add(
    tree: Tree,
    block: int,
    change: Change,
    before: str,
    text: str,
    anchor: int | None = None,
    basis: str | None = None,
    kept_by: KeptBy = None,
) -> int:
    """Store the write that turned `before` into `text`. Returns the new revision's number."""
    is_short = False
    if change.action != "replace" and len(text) > _ROW_CHARS:
        last, cost, count = "", _ROW_CHARS, 0
        for _, data, last in _with_texts(tree, block, 1):  # noqa: B007
            if data.text is None:
                cost += _ROW_CHARS + sum(len(part or "") for part in data.replay or ())
                count += 1
        is_short = last == before and cost < len(text) and count < _MAX_CHANGES
    replay = [change.content, change.old] if is_short or basis else None
    kept = None if is_short else text
    data = RevisionData(kept, change.action, change.key, tree.session.id, replay, basis, kept_by)
    message_id = change.message_id and storable(change.message_id)
    number = blocks.next_revision(tree.tx, block)
    encoded = tree.codec.dump([*data])
    row = BlockRevisionRow(number, change.write_id, message_id, anchor, encoded, now())
    blocks.add_revisions(tree.tx, block, [row])
    return number


def mark(tree: Tree, block: int) -> int:
    """Give the block a new version, for a write whose revision is kept elsewhere."""
    number = blocks.next_revision(tree.tx, block)
    data = tree.codec.dump([*RevisionData("", "replace", None, "", None)])
    blocks.remove_call(tree.tx, block, _MARK)
    blocks.add_revisions(tree.tx, block, [BlockRevisionRow(number, _MARK, None, None, data, now())])
    return number


def _with_texts(
    tree: Tree, block: int, least: int | None
) -> Iterator[tuple[BlockRevisionRow, RevisionData, str]]:
    """The newest revisions, from one that has a whole text on, with the text after each."""
    found, text = [], ""
    for row, data in stored(tree.tx, tree.codec, block):
        found.append((row, data))
        if least is not None and len(found) >= least and data.text is not None:
            break
    for row, data in reversed(found):
        text = data.applied_to(text) if data.text is None else data.text
        yield row, data, text


def stored(
    tx: Transaction, codec: Codec, block: int
) -> Iterator[tuple[BlockRevisionRow, RevisionData]]:
    """The revisions, newest first."""
    return ((row, _data(codec, block, row)) for row in blocks.revisions(tx, block))


def remove(
    tx: Transaction, codec: Codec, block: int, key: str | None, spared: Container[str] = ()
) -> None:
    """Delete the revisions of one entry, or with None all, but those of the `spared` sessions."""
    found = (pair for pair in stored(tx, codec, block) if pair[1].session_id not in spared)
    blocks.remove_revisions(tx, block, [r.number for r, data in found if key in (None, data.key)])


def history(tree: Tree, block: int, branch: Branch, limit: int | None) -> list[BlockRevision]:
    return [
        BlockRevision(
            text,
            data.action,
            data.key,
            data.session_id,
            row.message_id,
            branch.counts(tree, row.message_id, row.anchor),
            to_datetime(row.created_at),
        )
        for row, data, text in deque(_with_texts(tree, block, limit), limit)
    ]
