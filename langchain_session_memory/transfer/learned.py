"""A session's facts, its marks and its recall notes, as lines of an export."""

from collections.abc import Iterable, Iterator

from ..erasure.privacy import cues_in
from ..storage.tables import facts
from ..storage.tables.facts import FactRow, SourceRow
from ..storage.tables.marks import Private
from ..storage.tables.sessions import Privacy
from ..times import to_datetime, to_micros
from ..tree import notes
from ..tree.notes import Quote
from ..tree.tree import Tree
from .lines import FactLine, NoteLine, PrivateLine, ReadLine, Said

Learned = PrivateLine | ReadLine | FactLine | NoteLine


def learned_lines(tree: Tree) -> Iterator[Learned]:
    def said(seq: int, body: str) -> Said:
        is_latest = tree.node(seq).latest == body
        return seq if is_latest else (seq, tree.bodies.load([body])[body].message())

    session, sources = tree.session, sorted(tree.marks.sources())
    if session.privacy:
        nodes = [
            (seq, forgotten, [cue.as_text() for cue in cues_in(tree, cues)])
            for seq, forgotten, cues in sorted(tree.marks.private().values())
        ]
        yield PrivateLine(whole=session.privacy == Privacy.WHOLE, nodes=nodes)
    if readings := sorted(tree.marks.readings()):
        yield ReadLine(messages=[said(*reading) for reading in readings])
    for row in sorted(facts.by_ids(tree.tx, {source.fact for source in sources})):
        own = [
            (said(s.seq, s.body), s.first, s.last, to_datetime(s.created_at))
            for s in sources
            if s.fact == row.id
        ]
        # What was learned for a former owner is not the present one's.
        if (row.user_id, row.group_values) == (session.user_id, session.group_values):
            yield FactLine(
                id=row.id,
                text=row.text(tree.codec),
                replaces=row.replaces.split(),
                sources=own,
            )
    for name, quotes in sorted(notes.load(tree).items()):
        yield NoteLine(name=name, quotes=[(quote.source, quote.line) for quote in quotes])


def store_learned(tree: Tree, lines: Iterable[Learned]) -> None:
    """Call it once the session has its owner. The write then works out which sources count."""
    session = tree.session

    def place(said: Said) -> tuple[int, str]:
        if isinstance(said, int):
            return said, tree.node(said).latest
        return said[0], tree.bodies.keep(tree.bodies.encode(said[1])).digest

    for line in lines:
        match line:
            case PrivateLine():
                session.privacy = int(Privacy.WHOLE if line.whole else Privacy.TURNS)
                tree.marks.put_private(
                    Private(seq, forgotten, tree.codec.dump(cues) if cues else None)
                    for seq, forgotten, cues in line.nodes
                )
            case ReadLine():
                session.is_read = True
                tree.marks.add_readings(map(place, line.messages))
            case FactLine():
                session.is_read, owner = True, (str(session.user_id), session.group_values)
                data = tree.codec.dump(line.text)
                facts.add(tree.tx, [FactRow(line.id, *owner, " ".join(line.replaces), data)])
                tree.marks.put_sources(
                    SourceRow(tree.key, *place(said), line.id, False, first, last, to_micros(time))
                    for said, first, last, time in line.sources
                )
            case NoteLine():
                # The old node ids name other messages here, so a quote goes by its source alone.
                notes.save(tree, {line.name: [Quote(q[0], "", q[1]) for q in line.quotes]})
