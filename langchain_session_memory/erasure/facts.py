"""Which facts go with a message, which turns go private with a fact, and destroying facts."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from contextvars import copy_context
from functools import partial
from typing import NamedTuple

from ..errors import NotFoundError
from ..messages import readable
from ..search.terms import codes, terms
from ..storage import schema, strays
from ..storage.sql import Transaction
from ..storage.tables import facts, sessions
from ..storage.tables.marks import Marks
from ..storage.tables.sessions import Privacy
from ..tree.citations import FACT_ID
from ..tree.tree import Tree
from ..tree.unit_of_work import Trees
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


def turns(scan: Scan) -> list[set[int]]:
    """The nodes of each turn: a human message, and all that answers it on any branch."""
    starts, found = dict[int, int](), defaultdict[int, set[int]](set)
    for seq, row in scan.rows.items():
        # A subagent's brief is a human message too, but only within the turn that gave it.
        is_question = scan.labels[row.latest].kind == "human" and not (row.hidden and row.parent)
        starts[seq] = seq if is_question or not row.parent else starts[row.parent]
        found[starts[seq]].add(seq)
    return list(found.values())


class Cue(NamedTuple):
    """How a turn is known to repeat a fact, as an answer does that was shown it."""

    words: set[bytes]
    """The words that the fact took from one of its sources. The turn has all of them,"""
    codes: set[bytes]
    """or one of these: the codes among them."""

    @classmethod
    def of(cls, fact: str, source: str) -> "Cue":
        words = set(terms(fact)) & set(terms(source))
        return cls(words, words & set(terms(" ".join(codes(fact)))))

    def is_in(self, said: set[bytes]) -> bool:
        return bool(self.words) and (self.words <= said or not self.codes.isdisjoint(said))


def cues_of(trees: Trees, user_id: str, ids: list[str], tx: Transaction) -> list[Cue]:
    """A cue for each source of these facts. Raises `NotFoundError` unless all are the user's."""
    rows = {row.id: row for row in facts.by_ids(tx, ids) if row.user_id == user_id}
    if unknown := [name for name in ids if name not in rows]:
        raise NotFoundError(f"User {user_id!r} has no fact {unknown[0]!r:.80}.")
    cues = []
    for source, *_ in facts.sources(tx, ids):
        text = rows[source.fact].text(trees.codec)
        for session in sessions.by_keys(tx, [source.session]):
            body = trees.tree(tx, session).bodies.load([source.body])[source.body]
            cues.append(Cue.of(text, body.message().text))
    return cues


def repeating(cues: Collection[Cue], tree: Tree) -> set[int]:
    """The nodes of the turns in which the user or the model says one of the facts again."""
    scan, found = Scan(tree), set[int]()
    wanted = set[bytes]().union(*(cue.words for cue in cues))
    messages = scan.read([*scan.of_kind("human"), *scan.of_kind("ai")])
    held = {digest: wanted.intersection(terms(readable(m))) for digest, m in messages}
    for turn in turns(scan):
        said = {term for digest in scan.bodies_of(turn) for term in held.get(digest, ())}
        if any(cue.is_in(said) for cue in cues):
            found |= turn
    return found


def make_private(scan: Scan, seqs: set[int] | None) -> set[int]:
    """Mark the turns of these nodes, or with None the whole session. Returns their nodes."""
    tree = scan.tree
    if seqs is None:
        tree.session.privacy = Privacy.WHOLE.value
        return set(scan.rows)
    private = {seq for turn in turns(scan) if turn & seqs for seq in turn}
    tree.session.privacy = max(tree.session.privacy, Privacy.TURNS.value)
    tree.marks.add_private(private)
    return private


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
