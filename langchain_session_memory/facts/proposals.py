"""What an extractor's proposals may change. Nothing that it says is taken on trust.

A fact's text never changes. A link between two facts is only ever made when one of them is new,
and a new fact is on one side of all its links, so replacements cannot form a cycle.
"""

import logging
import secrets
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Container, Iterator

from ..blocks.facts import Held
from ..storage.tables.facts import SourceRow
from ..tree.citations import FACT_PREFIX
from .batch import Batch, Said
from .extractor import Proposal

logger = logging.getLogger(__name__)

_MAX_CHARS = 500
_MAX_OF_A_MESSAGE = 20
_PLAIN_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")


class Changes:
    """The facts of one user and their groups, as a batch's proposals leave them."""

    def __init__(self, held: list[Held], known: Container[str]) -> None:
        """`known` has the ids of the facts that the extractor was given."""
        self.new: list[Held] = []
        self.relinked: list[Held] = []
        self.sources: list[SourceRow] = []
        self._named = {fact.id: fact for fact in held if fact.id in known}
        """The facts that a proposal may name: known ones by id, and this answer's by their text."""
        self._by_text = defaultdict[str, list[Held]](list)
        for fact in held:
            self._by_text[_key(fact.text)].append(fact)

    def take(self, batch: Batch, proposals: list[Proposal]) -> None:
        grounded = sorted(_grounded(batch, proposals), key=lambda pair: pair[0].row.seq)
        if dropped := len(proposals) - len(grounded):
            message = "%d proposals for %r are dropped: a wrong quote, a repeat or too many."
            level = logging.INFO if grounded else logging.WARNING
            logger.log(level, message, dropped, batch.session.id)
        # The ids are in order, so the facts of one message are listed as they were proposed.
        ids = iter(sorted(FACT_PREFIX + secrets.token_hex(6) for _ in grounded))
        ends = batch.said[0].row.seq, batch.said[-1].row.seq
        for (row, *_, time), proposal in grounded:
            source = SourceRow(batch.session.key, row.seq, row.latest, "", True, *ends, time)
            if fact := self._fact_for(proposal, source, next(ids)):
                self.sources.append(source := source._replace(fact=fact.id))
                fact.sources[source] = batch.session.id
                self._named[_key(proposal.text)] = fact

    def _fact_for(self, proposal: Proposal, source: SourceRow, new_id: str) -> Held | None:
        """The fact that gains the source: one that says the same, or else a new one."""
        text = " ".join(proposal.text.split()).encode(errors="replace").decode()
        same = self._find(proposal.confirms) or self._twin(text, source)
        rival = self._find(proposal.replaces)
        # Old chats may be read after new ones, and what was said later wins.
        wins = rival and rival is not same and source.created_at >= rival.last_said
        if same and (not (rival and wins) or rival.id in same.replaces or _has(same, source)):
            return same
        if not _key(text) or len(text) > _MAX_CHARS:
            return None

        self.new.append(fact := Held(new_id, text))
        self._by_text[_key(text)].append(fact)
        if wins:
            for loser in filter(None, (rival, same)):
                fact.replaces.append(loser.id)
                loser.hidden_by = fact
        elif rival:
            rival.replaces.append(fact.id)
            fact.hidden_by = rival
            self.relinked.append(rival)
        return fact

    def _find(self, name: str | None) -> Held | None:
        return self._named.get(key) if (key := _key(name or "")) else None

    def _twin(self, text: str, source: SourceRow) -> Held | None:
        """A fact with this text. One that gave way is said anew only by a later message."""
        for fact in reversed(self._by_text[_key(text)]):
            later = fact.hidden_by
            if not later or later.last_said > source.created_at or _has(fact, source):
                return fact
        return None


def _grounded(batch: Batch, proposals: list[Proposal]) -> Iterator[tuple[Said, Proposal]]:
    """The proposals whose quote is in the message of the user's that they name."""
    texts, taken = [(said, _plain(said.text)) for said in batch.sources], Counter[int]()
    seen = set[tuple[int, str, str | None]]()
    for proposal in proposals:
        quote = _plain(proposal.quote)
        named = (said for said, text in texts if said.id == proposal.source and quote in text)
        if not any(map(str.isalnum, quote)) or not (said := next(named, None)):
            continue
        claim = said.row.seq, _key(proposal.text), proposal.confirms
        if claim not in seen and taken[said.row.seq] < _MAX_OF_A_MESSAGE:
            seen.add(claim)
            taken[said.row.seq] += 1
            yield said, proposal


def _has(fact: Held, source: SourceRow) -> bool:
    return any(known[:3] == source[:3] for known in fact.sources)


def _plain(text: str) -> str:
    """The text without what models change when they copy it: case, spacing and quote marks."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().translate(_PLAIN_QUOTES).split())


def _key(text: str) -> str:
    return _plain(text).rstrip(".!。 ")
