"""Destroying what a trail has reached in one session, and recording that for later writes.

A remover takes the trail, and deals with one place where the session keeps text. The record of a
model call names its messages by digest, so its view shows the stand-ins with no remover's help.
"""

from collections.abc import Callable, Iterable

from ..blocks import stored_prompt
from ..blocks.stored_prompt import Frozen
from ..calls.log import CallLog
from ..messages import ERASED
from ..runs.state import Caller
from ..search.index import MESSAGES
from ..storage import schema, strays
from ..storage.tables.blobs import BlobRow
from ..tree import notes
from ..tree.citations import FACT_LINE
from ..tree.notes import Quote
from ..tree.tree import Tree, pages
from . import privacy
from .facts import fact_ids
from .finders import follow, start_at_blocks
from .scrubber import scrub_checkpoints
from .trail import Trail


def erase(trail: Trail) -> None:
    """Destroy what the trail starts at, with every copy in its session."""
    follow(trail)
    _remove(trail)
    nodes, sources = trail.scan.nodes_with(trail.whole), trail.quoted.sources
    record(trail.tree, trail.fingerprints(), nodes, sources, trail.marks, trail.blocks)


def erase_again(tree: Tree, caller: Caller) -> None:
    """Repeat the erasures that came after the caller's run began, since it still holds the text."""
    trail, blocks = Trail(tree, again=True), set[tuple[str, str | None]]()
    for data in tree.erasures.since(tree.session.erasures - caller.missed_erasures(tree.session)):
        _, nodes, sources, marks, names = tree.codec.load(data, "a row of sm_erasures")
        trail.whole |= trail.scan.bodies_of(nodes)
        trail.quoted.sources.update(sources)
        trail.marks.update(marks)
        blocks.update(map(tuple, names))
    if blocks:
        start_at_blocks(trail, blocks)
        privacy.mark_forgotten(tree, {seq: [] for seq in privacy.writing_blocks(trail)})
    if fact_ids(trail.quoted.sources):
        # The run's model was shown a fact that is gone, and its answers may repeat that.
        answers = {seq for seq, body in tree.changed_nodes if body.role != "human"}
        privacy.mark(tree, answers)
    follow(trail)
    # The run hands its messages to its caller, who may send them back.
    new = trail.fingerprints() - tree.bodies.erased()
    _remove(trail)
    if new:
        record(tree, new)


def record(
    tree: Tree,
    fingerprints: Iterable[str] = (),
    nodes: Iterable[int] = (),
    sources: Iterable[str] = (),
    marks: Iterable[str] = (),
    blocks: Iterable[tuple[str, str | None]] = (),
) -> None:
    """Store what it takes to erase the same again, which includes none of the text."""
    session = tree.session
    session.erasures, session.erased = session.erasures + 1, True
    session.invalidate_caches()
    parts = [[*fingerprints], [*nodes], [*sources], [*marks], [*blocks]]
    tree.erasures.add(session.erasures, tree.codec.dump(parts))


def _remove(trail: Trail) -> None:
    for remove in _REMOVERS:
        remove(trail)
    trail.tree.session.erased = True
    trail.tree.session.invalidate_caches()


def _remove_summaries(trail: Trail) -> None:
    """Our summaries that are on the trail, and each prompt of side work that had the text."""
    tree, log, prompts = trail.tree, CallLog(trail.tree), {}
    for call in log.newest_first():
        setup = log.setup(call)
        if setup.purpose != "answer" and any(b in trail.messages for b in log.sent(call).bodies):
            prompts[setup.prompt] = tree.codec.dump(ERASED)
    if prompts:
        tree.calls.put_parts(prompts, tree.secret)
        strays.mark(tree.tx, schema.call_parts)
    for row in tree.summaries.ending_between(0, tree.session.last_node):
        if row.body in trail.whole:
            tree.summaries.remove(row)


def _remove_lines(trail: Trail) -> None:
    remove_lines(trail.tree, trail.quoted.sources)


def remove_lines(tree: Tree, sources: set[str]) -> None:
    """Take out of prompts and recall notes the lines that show these facts or messages."""
    changed, lines = {}, set[str]()
    for name, note in notes.load(tree).items():
        if gone := {q.line for q in note if q.source in sources or q.node_id in sources}:
            changed[name] = [Quote("", "", ERASED) if q.line in gone else q for q in note]
            lines |= gone
    if not (lines or fact_ids(sources)):
        return

    def without(text: str) -> str:
        kept = FACT_LINE.sub(lambda line: ERASED if line[1] in sources else line[0], text)
        return "\n".join(ERASED if line in lines else line for line in kept.split("\n"))

    def unless_showing(frozen: Frozen) -> Frozen:
        shown = "\n".join([frozen.text, *(seen.note for seen in frozen.seen)])
        return frozen if without(shown) == shown else frozen.destroyed()

    notes.save(tree, changed)
    CallLog(tree).rewrite_texts(without)
    stored_prompt.change(tree, unless_showing)
    strays.mark(tree.tx, schema.notes, schema.call_parts, schema.prompts)


def _overwrite_bodies(trail: Trail) -> None:
    """Replace the data of each body on the trail with a stand-in, under the same digest.

    So every window, input and write that held the message now holds the stand-in.
    For the same reason, a run that sends the old text again stores nothing.
    """
    tree, labels = trail.tree, trail.scan.labels
    for page in pages(trail.messages):
        bodies = tree.bodies.load(page)
        tree.blobs.remove(page)
        for digest, kind, message_id, _ in (labels[digest] for digest in page):
            data = tree.codec.dump(trail.replacement(digest, bodies[digest].value))
            tree.blobs.add([BlobRow(digest, kind, message_id, None, data)])
    shared = {label.content for digest, label in labels.items() if digest not in trail.messages}
    tree.blobs.remove(filter(None, {labels[digest].content for digest in trail.messages} - shared))


def _remove_title(trail: Trail) -> None:
    scan, session = trail.scan, trail.tree.session
    # Any question that does not follow the title's may have been the title once.
    later = scan.below([session.title_node]) - {session.title_node} if session.title_node else set()
    if any(scan.labels[scan.rows[seq].body].kind == "human" for seq in trail.nodes - later):
        strays.mark(trail.tree.tx, schema.sessions)
    if session.title_node in trail.nodes:
        session.title, session.title_node = None, 0


def _remove_metadata(trail: Trail) -> None:
    if described := trail.tree.metadata.of_nodes(trail.scan.nodes_with(trail.whole)):
        trail.tree.metadata.remove(described)
        strays.mark(trail.tree.tx, schema.node_metadata)


def _remove_cues(trail: Trail) -> None:
    """A cue holds hashes of words, which any question or answer of its turn may have had."""
    tree, scan = trail.tree, trail.scan
    said = [seq for seq in trail.nodes if scan.labels[scan.rows[seq].body].kind != "tool"]
    if tree.session.privacy and said:
        marks = tree.marks.private(privacy.turns_of(scan, said)).values()
        tree.marks.put_private(mark._replace(cues=None) for mark in marks if mark.cues)
        strays.mark(tree.tx, schema.private)


def _remove_from_index(trail: Trail) -> None:
    tree = trail.tree
    tree.changed_nodes = [(seq, body) for seq, body in tree.changed_nodes if seq not in trail.nodes]
    MESSAGES.erase(tree.tx, tree.key, trail.nodes)


_REMOVERS: tuple[Callable[[Trail], None], ...] = (
    # These two read the erased messages, so they come before the bodies are overwritten.
    scrub_checkpoints,
    _remove_summaries,
    _overwrite_bodies,
    _remove_lines,
    _remove_title,
    _remove_metadata,
    _remove_cues,
    _remove_from_index,
)
