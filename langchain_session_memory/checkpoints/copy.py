"""Copying a session, or one of its branches, to a new one. Nodes keep their numbers."""

from collections.abc import Callable, Iterable
from functools import partial

from ..errors import InvalidInputError
from ..owners import USER, Owner, groups_in
from ..search.index import ENTRIES, MESSAGES
from ..storage.tables import blocks, sessions
from ..storage.tables.blocks import BlockName, BlockRevisionRow
from ..storage.tables.nodes import NodeRow
from ..tree.summaries import on_branch, state_at
from ..tree.tree import Tree, pages
from ..tree.unit_of_work import Trees, Write
from .save import save_update

_INHERITED = (
    "user_id",
    "group_values",
    "title",
    "title_node",
    "metadata",
    "last_node",
    "era",
    "secret",
    "erased",
    "erasures",
    "quotes_recorded",
    "privacy",
    "is_read",
)


def copy_session(trees: Trees, source: Tree, target_id: str) -> None:
    def fill(target: Tree) -> None:
        sessions.copy_rows(source.tx, source.key, target.key)
        head = source.session
        target.move_head(head.checkpoint, source.node(head.leaf), head.overlays)

    _copy(trees, source, target_id, fill, lambda _: True)


def copy_branch(
    trees: Trees,
    source: Tree,
    target_id: str,
    leaf: NodeRow | None,
    counts: Callable[[BlockRevisionRow], bool],
    named: Owner,
) -> None:
    """Make a session from one branch. `counts` chooses the block revisions that go with it."""
    _copy(trees, source, target_id, partial(_fill_branch, source, leaf, named), counts)


def _fill_branch(source: Tree, leaf: NodeRow | None, named: Owner, target: Tree) -> None:
    target.session.claim(named.get(USER), groups_in(named))
    loaded = state_at(source, leaf)

    def copy_bodies(digests: Iterable[str]) -> None:
        rows = source.blobs.get(digests).values()
        shared = source.blobs.get(row.content for row in rows if row.content)
        target.blobs.add([*rows, *shared.values()])

    for page in pages(source.walk(loaded.leaf.seq)):
        revisions = source.nodes.revisions_of(row.seq for row in page)
        copy_bodies([*(row.body for row in page), *(row.body for row in revisions)])
        target.nodes.add(page)
        target.nodes.add_revisions(revisions)
        target.metadata.put(source.metadata.of_nodes(row.seq for row in page))
    stored = source.summaries.ending_between(0, loaded.leaf.seq)
    for row in on_branch(source, loaded.leaf.seq, stored):
        copy_bodies([row.body])
        target.summaries.add(row)
    copy_bodies(item.body.digest for item in loaded.items if not item.seq)
    target.calls.put_seals(source.calls.seals_of())
    records = source.erasures.since(0)
    for number, data in enumerate(records, source.session.erasures - len(records) + 1):
        target.erasures.add(number, data)
    target.quotes.add(source.quotes.of_session())
    if loaded.leaf.seq:
        save_update(target, loaded, keep_tasks=False)
    if source.session.title_node:
        target.session.title, target.session.title_node = None, 0


def _copy(
    trees: Trees,
    source: Tree,
    target_id: str,
    fill: Callable[[Tree], None],
    counts: Callable[[BlockRevisionRow], bool],
) -> None:
    """Make the session, have `fill` give it its messages, and copy its index and its blocks."""
    tx = source.tx

    def work(target: Tree) -> None:
        vars(target.session).update({name: getattr(source.session, name) for name in _INHERITED})
        target.metadata.set_tags(source.metadata.tags_of())
        fill(target)
        sessions.copy_marks(tx, source.key, target.key)
        MESSAGES.copy(tx, source.key, target.key)
        for block in blocks.owned_by(tx, "session", source.session.id):
            copy = blocks.lock_or_create(tx, BlockName("session", target_id, block.label))
            for page in pages(filter(counts, blocks.revisions(tx, block.key))):
                blocks.add_revisions(tx, copy.key, page)
            for entry in blocks.all_entries(tx, block.key):
                blocks.put_entry(tx, copy.key, entry)
            ENTRIES.copy(tx, block.key, copy.key)

    if sessions.create(tx, target_id) is None:
        raise InvalidInputError(f"Session {target_id!r} already exists. Choose a new id.")
    trees.apply(Write(target_id, work), tx)
