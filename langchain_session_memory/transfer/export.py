"""Sessions and blocks as JSON Lines."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

from langchain_session_memory.blocks.revisions import RevisionData
from langchain_session_memory.errors import InvalidInputError
from langchain_session_memory.files import replace_file
from langchain_session_memory.search.terms import entry_content
from langchain_session_memory.session import metadata
from langchain_session_memory.session.records import info_of
from langchain_session_memory.storage.codec import Codec
from langchain_session_memory.storage.tables import blocks, sessions
from langchain_session_memory.storage.tables.blocks import BlockRow
from langchain_session_memory.storage.transaction import Transaction
from langchain_session_memory.times import to_datetime
from langchain_session_memory.transfer import export_format
from langchain_session_memory.transfer.export_format import Line, Message, MessageLine, call_lines
from langchain_session_memory.transfer.sources import is_sqlite_file
from langchain_session_memory.tree.outline import conversation
from langchain_session_memory.tree.tree import Tree
from langchain_session_memory.tree.unit_of_work import Trees


def export_sessions(trees: Trees, session_ids: Iterable[str]) -> Iterator[str]:
    """The lines of the sessions. Only one session is held in memory at a time."""

    def work(session_id: str, tx: Transaction) -> list[str]:
        row = sessions.find(tx, session_id)
        return list(map(_text, _session(trees.tree(tx, row)))) if row else []

    for session_id in session_ids:
        yield from trees.database.read(partial(work, session_id), snapshot=True)


def export_shared_blocks(trees: Trees, user_id: str | None) -> Iterator[str]:
    """One user's blocks, or with None every user's and the global ones."""
    find = partial(blocks.owned_by, scope="user", owner=user_id) if user_id else blocks.every
    for row in trees.database.read(find):
        if row.scope in ("user", "global"):
            read = partial(_block, codec=trees.codec, row=row)
            yield _text(trees.database.read(read, snapshot=True))


def export_user(trees: Trees, user_id: str, path: Path) -> int:
    ids = trees.database.read(partial(sessions.ids, owner=user_id))
    write_export(chain(export_sessions(trees, ids), export_shared_blocks(trees, user_id)), path)
    return len(ids)


def write_export(texts: Iterable[str], path: Path) -> None:
    """A failure leaves an earlier file in place."""
    chunks = (text.encode() for text in texts)
    if is_sqlite_file(path):
        raise InvalidInputError(f"{path} is a database. Choose another file for the export.")
    if path.is_dir() or not path.parent.is_dir():
        cause = "Is a directory" if path.is_dir() else "No such file or directory"
        raise InvalidInputError(
            f"Cannot write {path}: {cause}. Name a file in a folder that exists."
        )
    if path.exists() and not path.is_file():
        with path.open("wb") as device:
            device.writelines(chunks)
    else:
        replace_file(path.resolve(), chunks)


def _text(line: Line) -> str:
    return export_format.dumps(line.model_dump()) + "\n"


def _session(tree: Tree) -> Iterator[Line]:
    session, info = tree.session, info_of(tree)
    yield export_format.SessionLine(
        id=info.id,
        user_id=info.user_id,
        title=info.title,
        title_node=session.title_node,
        last_node=session.last_node,
        created_at=info.created_at,
        updated_at=info.updated_at,
        metadata=info.metadata,
    )
    rows, summaries = conversation(tree)
    noted = tree.metadata.of_nodes()
    for row, body in tree.with_bodies(rows):
        time, message = to_datetime(row.created_at), Message.of(body.message())
        yield MessageLine(
            node=row.seq,
            parent=row.parent,
            created_at=time,
            message=message,
            metadata=metadata.read(tree.codec, noted.get(row.seq)),
        )
    for summary in summaries:
        yield export_format.SummaryLine(
            first=summary.first,
            last=summary.last,
            created_at=to_datetime(summary.created_at),
            message=Message.of(tree.bodies.load([summary.body])[summary.body].message()),
        )
    for block in blocks.owned_by(tree.tx, "session", session.id):
        yield _block(tree.tx, tree.codec, block)
    yield from call_lines(tree, rows)
    window = None
    if session.overlays:
        shown = (item for item in tree.head().items if item.body.is_message)
        window = [item.seq or Message.of(item.body.message()) for item in shown]
    erased = sorted(tree.bodies.erased())
    yield export_format.HeadLine(node=session.leaf, window=window, erased=erased)


def _block(tx: Transaction, codec: Codec, row: BlockRow) -> export_format.BlockLine:
    where = f"block {row.label!r}"
    revisions = [
        export_format.Revision(
            **RevisionData(*codec.load(revision.data, where))._asdict(),
            call=revision.call,
            message_id=revision.message_id,
            anchor=revision.anchor,
            created_at=to_datetime(revision.created_at),
        )
        for revision in blocks.revisions(tx, row.key)
    ]
    entries = [
        export_format.Entry(
            key=entry.key,
            description=codec.load(entry.description, where),
            content=entry_content(codec, entry),
        )
        for entry in blocks.all_entries(tx, row.key)
    ]
    name = {"scope": row.scope, "owner": row.owner, "label": row.label}
    return export_format.BlockLine.model_validate(
        {**name, "revisions": revisions[::-1], "entries": entries}
    )
