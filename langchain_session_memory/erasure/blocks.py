"""Destroying a block's text: in its own rows, in sessions, and in vector stores.

Only a block's revisions say which documents it put into a vector store, so those go first.
"""

from collections.abc import Container, Iterable
from functools import partial
from itertools import islice

from ..blocks import documents, revisions, stored_prompt
from ..blocks.block import Can, is_function, is_owned
from ..blocks.catalog import Catalog
from ..blocks.external import External
from ..blocks.revisions import RevisionData, head
from ..blocks.sources import Source, StoredEntries, StoredText
from ..blocks.stored_prompt import Frozen, is_watched, without_block
from ..calls.log import CallLog
from ..errors import OwnershipError, ProviderError
from ..owners import key_of
from ..runs.context import RunContext
from ..runs.state import OPERATOR, Caller
from ..search.index import ENTRIES
from ..storage import schema, strays
from ..storage.sql import Transaction
from ..storage.tables import blocks, erasures, sessions
from ..storage.tables.blocks import BlockName
from ..tree.tree import Tree
from . import privacy
from .facts import learned_from
from .finders import ANY_LISTING, start_at_blocks
from .privacy import Cue
from .quotes import quoted_sources, record_quotes
from .removers import erase, record
from .trail import Quoted, Trail


def erase_stored(catalog: Catalog, source: Source, key: str | None) -> list[str]:
    """Destroy the block's text or one entry. Returns the sessions that may have copies."""
    trees = source.trees
    ids, names, spared = _reach(catalog, source)
    _delete_block_documents(source, names, key)
    for name in names:
        trees.database.write(repr(name), partial(_erase_rows, source, name, key, spared))
    shown = _is_opaque(source) or is_function(source.block.provider) or is_watched(source.can)
    # A model that was only told of the block may be writing the text to it just now.
    prompted = shown or Can.WRITE in source.model_can
    return trees.database.read(partial(erasures.using_blocks, ids=ids, prompted=prompted))


def erase_copies(
    source: Source, key: str | None, cues: set[Cue], tree: Tree, quoted: Quoted
) -> None:
    """Take the text out of one session's prompts, and the calls and results of block tools."""
    label, opaque = source.name.label, _is_opaque(source)

    def unless_showing(frozen: Frozen) -> Frozen:
        shows = label in frozen.cans and (opaque or is_watched(frozen.cans[label]))
        return frozen.destroyed() if shows else frozen

    stored_prompt.change(tree, unless_showing)
    erase_from_calls(tree, label, None if opaque else key)
    names = {(label, key), (label, ANY_LISTING if opaque and key else key)}
    record_quotes(tree)
    if cues or tree.quotes.has(erasures.BLOCK_TOOLS):
        trail = Trail(tree, quoted)
        start_at_blocks(trail, names)
        _erase_and_hide(trail, cues)
    else:
        # No stored message has the text, but a run that is under way may yet save one.
        record(tree, blocks=names)


def _erase_and_hide(trail: Trail, cues: set[Cue]) -> None:
    """Also keep recall from finding the text where the user said it, or a model repeated it."""
    tree, scan, sources = trail.tree, trail.scan, privacy.writing_blocks(trail)
    # Tool calls are left out, as no cue may keep the hash of a word that only an erased call had.
    found = privacy.repeating(scan, cues, lambda message: message.text) if cues else {}
    if hidden := {seq: found.get(seq, []) for seq in (*sources, *found)}:
        trail.quoted.sources |= quoted_sources(tree, hidden, here=True)
        trail.quoted.sources |= learned_from(scan, set(hidden))
    erase(trail)
    privacy.mark_forgotten(tree, hidden)


def cues_of(source: Source, key: str | None) -> set[Cue]:
    """How to know a turn that repeats what one user's block or entry says now."""
    texts = []
    if source.name.scope in ("session", "user") and Can.LOAD not in source.can:
        if isinstance(source, StoredText):
            texts = [source.get()]
        elif isinstance(source, StoredEntries) and key is None:
            texts = [f"{entry.key} {entry.content}" for entry in source.entries(None, "")]
        elif isinstance(source, StoredEntries) and key:
            texts = [] if (content := source.content(key)) is None else [f"{key} {content}"]
    return {cue for text in texts for cue in Cue.of_lines(text)}


def erase_from_calls(tree: Tree, label: str, key: str | None = None) -> None:
    """Take a block out of the recorded prompts and notes. The caller invalidates the caches."""
    CallLog(tree).rewrite_texts(partial(without_block, label=label, key=key))


def clear_branch_text(tree: Tree) -> None:
    for block in blocks.owned_by(tree.tx, "session", tree.session.id):
        blocks.remove_following(tree.tx, block.key)


def delete_owned(tx: Transaction, scope: str, owner: str, label: str | None = None) -> None:
    """Delete one owner's blocks, or only the one with this label."""
    for block in blocks.owned_by(tx, scope, owner):
        if label in (None, block.label):
            blocks.remove(tx, block.key)
            ENTRIES.erase(tx, block.key)


def _delete_block_documents(source: Source, names: Iterable[BlockName], key: str | None) -> None:
    """Delete the vector store's documents that the revisions in `names` wrote, or one key's."""

    def written(tree: Tree) -> list[RevisionData]:
        rows = filter(None, (blocks.find(tree.tx, name) for name in names))
        found = (data for row in rows for _, data in revisions.stored(tree.tx, tree.codec, row.key))
        return [data for data in found if data.key and key in (None, data.key)]

    writes = source.trees.read("", written)
    if not isinstance(source, External) and any(w.kept_by == "vector store" for w in writes):
        raise documents.out_of_reach(source.name.label)
    for document in documents.with_keys(source, [key] if key else (w.key for w in writes)):
        document.delete()


def _is_opaque(source: Source) -> bool:
    """Whether the block's text is a user's provider's, from which we cannot take one entry."""
    return isinstance(source, External) and not (source.lists_skills or source.vectors)


def _reach(catalog: Catalog, source: Source) -> tuple[list[str], set[BlockName], set[str]]:
    """The sessions that could show the text, the blocks with its history, and other sessions."""
    trees, (scope, owner, label) = source.trees, source.name
    by_function = isinstance(source, External) and is_function(source.block.provider)
    if scope == "session" and isinstance(source, External):
        # All sessions share one provider, and a function is assumed to give each user their own.
        scope, owner = "global", ""
        if by_function:
            user_id = source.run.user_id
            scope, owner = ("user", user_id) if user_id else source.name[:2]
    if scope == "session":
        ids = [owner] if trees.read(owner, lambda tree: tree.key) else []
        return ids, {source.name} if ids else set(), set()
    whose = {key_of(scope): owner} if owner else sessions.EVERYONE
    ids = trees.database.read(partial(sessions.ids, whose=whose))
    names = {source.name} if source.name.scope != "session" else set()
    if not by_function or is_owned(source.name.scope):
        own = ids if source.name.scope == "session" else []
        return ids, names | {BlockName("session", name, label) for name in own}, set()

    runs = [catalog.at_head(RunContext(name, OPERATOR))[0] for name in ids]
    if source.name.scope == "global":  # A user's revisions outlive their sessions.
        runs += trees.read("", partial(_writers, label=label))
    stored, reached, text = set(ids), set(), source.get()
    for run in runs:
        # Sessions that share a provider's text read the same, unless it has just changed.
        if _reads(catalog, label, run) in (None, text) or text != (text := source.get()):
            reached.add(run.session_id)
            if run.session_id in stored:
                names.add(BlockName("session", run.session_id, label))
            if run.user_id and source.name.scope == "global":
                names.add(BlockName("user", run.user_id, label))
    return [name for name in ids if name in reached], names, stored - reached


def _writers(tree: Tree, label: str) -> list[RunContext]:
    """Each user who has revisions of the block, in the session of their latest."""
    return [
        RunContext(data.session_id, Caller(row.owner))
        for row in blocks.every(tree.tx)
        if (row.scope, row.label) == ("user", label)
        for _, data in islice(revisions.stored(tree.tx, tree.codec, row.key), 1)
        if data.session_id
    ]


def _reads(catalog: Catalog, label: str, run: RunContext) -> str | None:
    """The block's text for a run. None if its function fails, as for a user who has left."""
    try:
        source = catalog.open(label, run, head)
    except (ProviderError, OwnershipError):
        return None
    return source.get()


def _erase_rows(
    source: Source, name: BlockName, key: str | None, spared: Container[str], tx: Transaction
) -> None:
    if isinstance(source, External) and name.scope == source.name.scope:
        # A prompt that is being rendered now checks the row's count of erasures, so make the row.
        blocks.lock_or_create(tx, name)
    if (row := blocks.find(tx, name, lock=True)) is None:
        return
    blocks.save(tx, row._replace(erasures=row.erasures + 1))
    strays.mark(tx, schema.block_revisions, schema.entries, schema.prompts, schema.call_parts)
    revisions.remove(tx, source.trees.codec, row.key, key, spared if name.scope == "global" else ())
    if key is None:
        numbers = [entry.number for entry in blocks.all_entries(tx, row.key)]
        blocks.remove_entries(tx, row.key, numbers)
        ENTRIES.erase(tx, row.key)
    elif entry := blocks.entry(tx, row.key, key):
        blocks.remove_entries(tx, row.key, [entry.number])
        ENTRIES.erase(tx, row.key, [entry.number])
