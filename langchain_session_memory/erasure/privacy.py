"""Which nodes become private: those that were named, and those that would give them away.

A model that knew a fact has put it into answers, and goes on doing so in the chat where it was
said. So a forgotten fact leaves a `Cue` on the turns that hold it, to know later answers by.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from langchain_core.messages import BaseMessage

from ..messages import calls_of, readable
from ..search.terms import codes, terms
from ..storage.tables.marks import Private
from ..storage.tables.sessions import Privacy
from ..tree.tree import Tree
from .trail import WRITE_TOOL, Scan, Trail

_COMMON = frozenset(terms("call enjoy like live love move name prefer use user want work"))
"""Words that tie a user to what a fact is about, and say nothing of it themselves."""
_NAME = re.compile(r"(?<=\s)[^\W\d_]+")
_MOST = 0.75


class Cue(NamedTuple):
    """How a text is known to repeat a fact: by most of `words`, or by any of `codes`."""

    words: frozenset[bytes]
    codes: frozenset[bytes]

    @classmethod
    def of(cls, fact: str, source: str) -> "Cue":
        """The words are the names that the fact took from its source, or else all that it took."""
        taken = frozenset(terms(fact)).intersection(terms(source)) - _COMMON
        names = frozenset(terms(" ".join(w for w in _NAME.findall(fact) if w[0].isupper())))
        return cls(
            names & taken or taken or names, taken.intersection(terms(" ".join(codes(fact))))
        )

    @classmethod
    def of_lines(cls, text: str) -> set["Cue"]:
        """The cues of a block's text. A line of one plain word would match too much."""
        lines = ((terms(line), terms(" ".join(codes(line)))) for line in text.splitlines())
        cues = {cls(frozenset(words), frozenset(exact)) for words, exact in lines}
        return {cue for cue in cues if len(cue.words) > 1 or cue.codes}

    def is_in(self, said: set[bytes]) -> bool:
        has_most = bool(self.words) and len(self.words & said) >= _MOST * len(self.words)
        return has_most or not self.codes.isdisjoint(said)

    def as_text(self) -> tuple[list[str], list[str]]:
        return sorted(map(bytes.hex, self.words)), sorted(map(bytes.hex, self.codes))


def turns(scan: Scan) -> list[set[int]]:
    """The nodes of each turn: a human message, its edits, and all that answers them."""
    starts, found = dict[int, int](), defaultdict[int, set[int]](set)
    first_with: dict[int, int] = {}
    for seq, row in scan.rows.items():
        # A subagent's brief is a human message too, but only within the turn that gave it.
        if scan.labels[row.latest].kind == "human" and not (row.hidden and row.parent):
            starts[seq] = first_with.setdefault(row.id_hash or seq, seq)
        else:
            starts[seq] = starts.get(row.parent, seq)
        found[starts[seq]].add(seq)
    return list(found.values())


def turns_of(scan: Scan, seqs: Iterable[int]) -> set[int]:
    named = set(seqs)
    return {seq for turn in turns(scan) if turn & named for seq in turn}


def repeating(
    scan: Scan, cues: Collection[Cue], text_of: Callable[[BaseMessage], str] = readable
) -> dict[int, list[Cue]]:
    """The nodes of the turns that repeat a fact, each with the cues that it has a word of."""
    wanted = {term for cue in cues for term in cue.words | cue.codes}
    messages = scan.read([*scan.of_kind("human"), *scan.of_kind("ai")])
    held = {digest: wanted.intersection(terms(text_of(m))) for digest, m in messages}
    found = {}
    for turn in turns(scan):
        own = {seq: {t for d in scan.bodies[seq] for t in held.get(d, ())} for seq in turn}
        said = set[bytes]().union(*own.values())
        # A turn keeps only the words that it has, so that erasing it leaves no hash of them.
        if matching := [Cue(c.words & said, c.codes & said) for c in cues if c.is_in(said)]:
            for seq in turn:
                found[seq] = [c for c in matching if own[seq] & (c.words | c.codes)]
    return found


def writing_blocks(trail: Trail) -> set[int]:
    """The nodes of the turns in which a model wrote the text of an erased block."""
    writes = {
        digest
        for digest, message in trail.scan.read(trail.partly)
        for call in calls_of(message)
        if call.get("name") == WRITE_TOOL and trail.arguments_left(call) != call["args"]
    }
    return turns_of(trail.scan, trail.scan.nodes_with(writes))


def mark(tree: Tree, seqs: set[int]) -> None:
    _put(tree, map(Private, seqs - tree.marks.private(seqs).keys()))


def _put(tree: Tree, marks: Iterable[Private]) -> None:
    if new := list(marks):
        tree.session.privacy = max(tree.session.privacy, Privacy.TURNS.value)
        tree.marks.put_private(new)


def mark_forgotten(tree: Tree, found: dict[int, list[Cue]]) -> None:
    known = tree.marks.private(found)

    def packed(seq: int) -> bytes | None:
        cues = {*found[seq], *(cues_in(tree, known[seq].cues) if seq in known else ())}
        return tree.codec.dump(sorted(cue.as_text() for cue in cues)) if cues else None

    _put(tree, (Private(seq, True, packed(seq)) for seq in found))


def cues_in(tree: Tree, data: bytes | None) -> list[Cue]:
    stored = tree.codec.load(data, "a row of sm_private") if data else ()
    return [Cue(*(frozenset(map(bytes.fromhex, part)) for part in cue)) for cue in stored]


def extend(tree: Tree) -> None:
    """A write's part in a session with private turns: mark what it adds to those.

    That is their later answers and edits, and any answer that repeats a forgotten fact.
    """
    cues = {cue for data in tree.marks.cues() for cue in cues_in(tree, data)}
    marks = {}
    for seq, body in sorted(tree.changed_nodes, key=lambda pair: pair[0]):
        row = tree.node(seq)
        # A question goes by its earlier forms, and an answer by what it follows.
        if body.role == "human":
            marks[seq] = body, [seq, *(r.seq for r in tree.nodes.by_id_hash([row.id_hash]))]
        else:
            marks[seq] = body, [seq, row.parent]
    known = tree.marks.private(seq for _, followed in marks.values() for seq in followed)

    new = []
    for seq, (body, followed) in marks.items():
        inherited = [known[other].forgotten for other in followed if other in known]
        said = set(terms(readable(body.message()))) if cues and body.role != "human" else set()
        if any(cue.is_in(said) for cue in cues):
            inherited.append(True)
        if inherited and seq not in known:
            known[seq] = Private(seq, any(inherited))
            new.append(known[seq])
    _put(tree, new)
