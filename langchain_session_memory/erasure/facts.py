"""Which facts go with a message, and destroying facts."""

from collections import defaultdict
from collections.abc import Iterable
from contextvars import copy_context
from functools import partial

from ..errors import NotFoundError
from ..messages import readable
from ..search.terms import terms
from ..storage import schema, strays
from ..storage.sql import Transaction
from ..storage.tables import facts, sessions
from ..storage.tables.marks import Marks
from ..tree.citations import FACT_ID
from ..tree.unit_of_work import Trees
from .privacy import Cue
from .trail import Scan, Trail


def fact_ids(sources: Iterable[str]) -> set[str]:
    return set(filter(FACT_ID.fullmatch, sources))


def find_facts(trail: Trail) -> None:
    """The facts that were learned from an erased message."""
    if trail.tree.session.is_read and not trail.again:
        trail.quoted.sources |= learned_from(trail.scan, trail.scan.nodes_with(trail.whole))


def learned_from(scan: Scan, seqs: set[int]) -> set[str]:
    """The ids of the facts that these nodes are a source of, or that took a word from one.

    An extractor reads a batch, so "she lives there" can give a fact with another message's words.
    """
    tree, sources = scan.tree, scan.tree.marks.sources() if seqs else []
    found = {source.fact for source in sources if source.seq in seqs}
    rows = {row.id: row for row in facts.by_ids(tree.tx, {s.fact for s in sources} - found)}
    for source in (source for source in sources if source.fact in rows):
        batch = scan.bodies_of(seqs.intersection(range(source.first, source.last + 1)))
        if read := [digest for digest in batch if scan.labels[digest].kind in ("human", "ai")]:
            text = rows[source.fact].text(tree.codec)
            if (set(terms(text)) - _terms_of(scan, [source.body])) & _terms_of(scan, read):
                found.add(source.fact)
    return found


def _terms_of(scan: Scan, digests: Iterable[str]) -> set[bytes]:
    return {term for _, message in scan.read(digests) for term in terms(readable(message))}


def with_twins(trees: Trees, user_id: str, ids: list[str], tx: Transaction) -> list[str]:
    """The ids, with those of facts that say the same, such as one that gave way earlier.

    Raises `NotFoundError` unless all are the user's.
    """
    rows = facts.of_user(tx, user_id)
    said = {row.id: (row.group_values, row.text(trees.codec).casefold().strip(".")) for row in rows}
    if unknown := [name for name in ids if name not in said]:
        raise NotFoundError(f"User {user_id!r} has no fact {unknown[0]!r:.80}.")
    named = {said[name] for name in ids}
    return [name for name in said if said[name] in named]


def cues_of(trees: Trees, ids: Iterable[str], tx: Transaction) -> dict[tuple[str, str], set[Cue]]:
    """The cues of these facts, by the user and the packed groups whose sessions may repeat them."""
    rows, cues = {row.id: row for row in facts.by_ids(tx, ids)}, defaultdict(set)
    for source, *_ in facts.sources(tx, rows):
        row = rows[source.fact]
        for session in sessions.by_keys(tx, [source.session]):
            said = trees.tree(tx, session).bodies.load([source.body])[source.body].message()
            cues[row.user_id, row.group_values].add(Cue.of(row.text(trees.codec), said.text))
    return cues


def destroy(trees: Trees, tx: Transaction, ids: Iterable[str]) -> None:
    """Destroy facts. Their sources are read again, unless they are gone or private by then."""
    if not (rows := facts.by_ids(tx, ids)):
        return
    for source, _, (user_id, _) in facts.sources(tx, (row.id for row in rows)):
        marks = Marks(tx, source.session)
        marks.enqueue(user_id, source.seq - 1, 0)
        marks.remove_readings([source.seq])
    facts.remove(tx, (row.id for row in rows))
    strays.mark(tx, schema.facts)
    for user_id in sorted({row.user_id for row in rows}):
        facts.changed(tx, user_id, erased=True)
        if trees.wake:
            tx.on_success.append(partial(trees.wake, user_id, copy_context()))
