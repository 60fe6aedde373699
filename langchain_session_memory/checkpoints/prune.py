"""Dropping checkpoints. Messages stay, and so does what the remaining checkpoints need."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from typing import NamedTuple

from ..langgraph_compat import COUNTERS, TRIGGERS
from ..storage import schema, strays
from ..storage.tables import blobs, sessions
from ..storage.tables.checkpoints import CheckpointRow, Link
from ..tree.tree import Tree
from ..tree.unit_of_work import Progress, Trees
from ..tree.window import EMPTY
from ..validation import check_count
from .delta import replayed
from .edits import is_lasting
from .values import CheckpointData, blob_of, data_of, packed_write

Choice = Callable[[list[Link]], list[Link]]
"""Takes one namespace's checkpoints, oldest first, and returns those to drop."""


class Drop(NamedTuple):
    link: Link
    is_needed: bool
    """Whether its row stays, hidden, because a DeltaChannel replays its writes."""


def prune_checkpoints(trees: Trees, keep: int, dry_run: bool, progress: Progress) -> int:
    """Drop all but each session's newest checkpoints, and count them."""
    check_count(keep, "keep")

    def work(tree: Tree) -> int:
        choose = _older_than_newest(tree, keep)
        if dry_run:
            return sum(len(dropped) for _, _, dropped in chosen(tree, choose))
        return drop(tree, choose)

    run = trees.read if dry_run else partial(trees.write, create=False)
    return sum(run(name, work) or 0 for name in progress(trees.database.read(sessions.ids)))


def _older_than_newest(tree: Tree, keep: int) -> Choice:
    """Keep the newest root checkpoints, and what a run from any of them needs of the subgraphs."""
    roots = [link for link in tree.checkpoints.links() if not (link.ns or link.pruned)]
    kept = roots[-keep:]
    lowest_id = min((root.id for root in kept), default="")

    def choose(links: list[Link]) -> list[Link]:
        older = links[:-keep]
        if not (links and links[0].ns and kept):
            return older
        if is_lasting(links[0].ns):
            # A run from the oldest kept root starts the subgraph at its last checkpoint before it.
            superseded = [link for link in links if link.order < kept[0].order][:-1]
            return older[: len(superseded)]
        is_finished = links[-1].id < lowest_id
        return links if is_finished else older

    return choose


def chosen(tree: Tree, choose: Choice) -> Iterator[tuple[str, dict[str, Link], set[str]]]:
    """For each namespace with something to drop: its name, all its links, and the ids to drop."""
    spaces: dict[str, dict[str, Link]] = defaultdict(dict)
    for link in tree.checkpoints.links():
        spaces[link.ns][link.id] = link
    for ns, links in spaces.items():
        if dropped := {link.id for link in choose([k for k in links.values() if not k.pruned])}:
            yield ns, links, dropped


def drop(tree: Tree, choose: Choice, *, roll_back: bool = False) -> int:
    """Drop checkpoints and count them. If none is left, only `roll_back` empties the head."""
    drops = _plan(tree, choose, roll_back=roll_back)
    carry_out(tree, drops)
    if any(not each.link.ns and each.link.id == tree.session.checkpoint for each in drops):
        newest = tree.checkpoints.get("", None)
        left = EMPTY.window if roll_back else tree.head_window
        leaf, overlays = (newest.leaf, newest.overlays) if newest else left
        tree.move_head(newest.id if newest else None, tree.node(leaf), overlays, is_news=False)
    if drops:
        drop_unused_values(tree)
    return sum(not each.link.pruned for each in drops)


def all_but_newest(tree: Tree, keep: int) -> list[Drop]:
    return _plan(tree, _older_than_newest(tree, keep))


def _plan(tree: Tree, choose: Choice, *, roll_back: bool = False) -> list[Drop]:
    """Newest first, so that after any part of it each checkpoint that is left has its ancestors."""
    drops = []
    for _, links, dropped in chosen(tree, choose):
        gone = dropped | {link.id for link in links.values() if link.pruned}
        needed: set[str] = set()
        continued = {link.parent for link in links.values() if not link.outside}
        tips = set() if roll_back else dropped - continued
        for link in links.values():
            if link.id not in gone and link.parent in gone:
                needed |= _replayed_by(tree, link, links)
            elif link.id in tips and _may_be_in_use(tree, link):
                needed |= {link.id} | _replayed_by(tree, link, links)
        due = dropped | (gone - needed)
        drops += [Drop(k, k.id in needed) for k in reversed(links.values()) if k.id in due]
    return drops


def carry_out(tree: Tree, drops: list[Drop]) -> None:
    for (ns, is_needed), alike in groupby(drops, lambda each: (each.link.ns, each.is_needed)):
        change = tree.checkpoints.mark_pruned if is_needed else tree.checkpoints.remove
        change(ns, [each.link.id for each in alike])
    if drops:
        # A later erasure cannot tell what the dropped rows held, so it must rewrite their tables.
        strays.mark(tree.tx, schema.checkpoints, schema.writes)


def _may_be_in_use(tree: Tree, link: Link) -> bool:
    """Whether a run may be about to build on the checkpoint's DeltaChannels.

    Such a checkpoint is hidden now, and goes with the next pruning.
    """
    row = tree.checkpoints.get(link.ns, link.id)
    data = row and data_of(tree, row)
    return bool(data and COUNTERS in data.metadata and (data.has_tasks or tree.session.lease))


def _replayed_by(tree: Tree, link: Link, links: dict[str, Link]) -> set[str]:
    """The ids of the ancestors from which a DeltaChannel rebuilds its value at this checkpoint."""
    row = tree.checkpoints.get(link.ns, link.id)
    assert row is not None
    fields, _, values = data_of(tree, row)
    absent = [
        n for n in fields["channel_versions"] if n not in values and not n.startswith(TRIGGERS)
    ]
    ancestors = list(replayed(link, absent, links.get))
    ids = [ancestor.id for ancestor, _, _ in ancestors]
    writes = tree.checkpoints.writes_at(link.ns, ids, absent)
    written = {(write.checkpoint, write.channel) for write in writes}
    while ancestors:
        oldest, counted, seeded = ancestors[-1]
        if seeded or any((oldest.id, channel) in written for channel in counted):
            break
        ancestors.pop()
    return set(ids[: len(ancestors)])


def all_checkpoints(tree: Tree) -> Iterator[tuple[CheckpointRow, CheckpointData]]:
    """Every checkpoint of the session, pruned or not."""
    for link in tree.checkpoints.links():
        if row := tree.checkpoints.get(link.ns, link.id):
            yield row, data_of(tree, row)


def drop_unused_values(tree: Tree) -> None:
    tree.bodies.flush()
    unused: set[str | None] = {*tree.blobs.of_kind(blobs.VALUE)}
    if not unused:
        return
    for _, data in all_checkpoints(tree):
        unused -= {blob_of(v) for v in data.values.values() if not isinstance(v, str)}
    unused -= {blob_of(packed_write(tree, w)) for w in tree.checkpoints.all_writes()}
    tree.bodies.remove_values(filter(None, unused))
