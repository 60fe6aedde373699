"""Writing sessions, blocks and items as the lines of an export."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from ..blocks import documents, stored_prompt
from ..blocks.block import is_owned
from ..blocks.catalog import Catalog
from ..blocks.revisions import RevisionData
from ..calls.log import CallLog
from ..errors import InvalidInputError, OwnershipError, ProviderError
from ..files import is_sqlite_file, replace_file
from ..owners import KeyAndValue, scope_of, unpacked
from ..search.terms import entry_content
from ..session import metadata
from ..session.records import info_of
from ..storage.codec import Codec
from ..storage.database import Work
from ..storage.sql import Transaction
from ..storage.tables import blocks, items, sessions, usage
from ..storage.tables.blocks import BlockRow
from ..storage.tables.items import ItemRow, labels_of
from ..storage.tables.usage import Account
from ..store.rows import MINUTE, content_of
from ..times import now, to_datetime
from ..tree.tree import Tree, pages
from ..tree.unit_of_work import Trees
from .learned import learned_lines
from .lines import (
    BlockLine,
    CallLine,
    DocumentLine,
    Entry,
    HeadLine,
    ItemLine,
    Line,
    MessageLine,
    PartLine,
    PromptLine,
    Revision,
    SealsLine,
    SessionLine,
    SummaryLine,
    UsageLine,
    Value,
    dumps,
)
from .state import shown, state_lines

logger = logging.getLogger(__name__)


def export_sessions(trees: Trees, session_ids: Iterable[str]) -> Iterator[str]:
    """The lines of the sessions. Only one session is held in memory at a time."""

    def work(session_id: str, tx: Transaction) -> list[str]:
        row = sessions.find(tx, session_id)
        return [f"{dumps(line)}\n" for line in _session_lines(trees.tree(tx, row))] if row else []

    for session_id in session_ids:
        yield from trees.database.read(partial(work, session_id), snapshot=True)


def shared_blocks(tx: Transaction, owner: KeyAndValue | None) -> list[BlockRow]:
    """One user's or group's blocks, or with None all that are not a session's."""
    rows = blocks.owned_by(tx, scope_of(owner[0]), owner[1]) if owner else blocks.every(tx)
    return [row for row in rows if row.scope == "global" or is_owned(row.scope)]


def export_shared(trees: Trees, owner: KeyAndValue | None) -> Iterator[str]:
    """The blocks, the items and the usage of a user or a group, or with None of everyone."""
    for row in trees.database.read(partial(shared_blocks, owner=owner)):
        line = trees.database.read(partial(_block_line, trees.codec, row), snapshot=True)
        yield f"{dumps(line)}\n"
    yield from (f"{dumps(line)}\n" for line in item_lines(trees, owner))
    for account in Account.all_of(dict([owner])) if owner else trees.database.read(usage.accounts):
        yield from (
            f"{dumps(line)}\n" for line in _usage_lines(trees.database.read, trees.codec, account)
        )


def item_lines(trees: Trees, owner: KeyAndValue | None) -> Iterator[ItemLine]:
    for page in pages(trees.database.read(partial(items.ids, owner=owner))):
        for _, row in sorted(trees.database.read(partial(items.by_ids, ids=page)).items()):
            # SQLite may have given the id of a deleted row to another since it was listed.
            is_own = owner is None or row.owner.get(owner[0]) == owner[1]
            if is_own and row.is_live(now()):
                yield _item_line(trees.codec, row)


def export_owner(catalog: Catalog, key: str, value: str, path: Path) -> int:
    """Write all that deleting a user or a group destroys, and count the sessions."""

    def in_vector_stores() -> Iterator[str]:
        try:
            for found in documents.of_owner(catalog, key, value, all_or_none=False):
                if (text := found.text()) is not None:
                    line = DocumentLine(label=found.source.block.label, key=found.key, content=text)
                    yield f"{dumps(line)}\n"
        except (ProviderError, OwnershipError, InvalidInputError) as error:
            logger.warning("The export may lack documents of a vector store. %s", error)

    trees = catalog.trees
    ids = trees.database.read(partial(sessions.ids, whose={key: value}))
    texts = export_sessions(trees, ids), export_shared(trees, (key, value)), in_vector_stores()
    write_export(chain(*texts), path)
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


def _session_lines(tree: Tree) -> Iterator[Line]:
    session, info = tree.session, info_of(tree)
    yield SessionLine(
        id=info.id,
        user_id=info.user_id,
        title=info.title,
        title_node=session.title_node,
        last_node=session.last_node,
        created_at=info.created_at,
        updated_at=info.updated_at,
        metadata=info.metadata,
        groups=info.groups,
        failed=session.failed,
    )
    rows = tree.nodes.between(1, session.last_node)
    revised = defaultdict(list)
    for revision in tree.nodes.revisions_of(row.seq for row in rows):
        revised[revision.seq].append(revision.body)
    noted = tree.metadata.of_nodes()
    for row, body in tree.with_bodies(rows):
        others = [
            digest for digest in (row.body, *revised.get(row.seq, ())) if digest != row.latest
        ]
        bodies = tree.bodies.load(others) if others else {}
        messages = [body.message(), *(bodies[digest].message() for digest in others)]
        yield MessageLine(
            type="hidden" if row.hidden else "message",
            node=row.seq,
            parent=row.parent,
            created_at=to_datetime(row.created_at),
            message=messages[0],
            metadata=metadata.read(tree.codec, noted.get(row.seq)),
            # An erasure makes all of a node's revisions alike.
            revisions=[m for n, m in enumerate(messages) if m not in messages[:n]][1:],
        )
    for summary in tree.summaries.ending_between(0, session.last_node):
        message = tree.bodies.load([summary.body])[summary.body].message()
        time = to_datetime(summary.created_at)
        yield SummaryLine(first=summary.first, last=summary.last, created_at=time, message=message)
    for block in blocks.owned_by(tree.tx, "session", session.id):
        yield _block_line(tree.codec, block, tree.tx)
    yield from _call_lines(tree, {row.latest: row.seq for row in rows})
    yield from _usage_lines(lambda work: work(tree.tx), tree.codec, Account("session", session.id))
    yield from learned_lines(tree)
    yield from state_lines(tree)
    window = shown(tree, tree.head_window, "")
    yield HeadLine(node=session.leaf, window=window, erased=sorted(tree.bodies.erased()))


def _call_lines(tree: Tree, seqs: dict[str, int]) -> Iterator[Line]:
    """A body's digest depends on the serializer, so a line has its node, or else its message."""
    log, written = CallLog(tree), {0}
    for call in list(log.newest_first())[::-1]:
        setup, bodies = log.setup(call), call.data.bodies
        for digest in [d for d in setup.texts() if d not in written]:
            written.add(digest)
            yield PartLine(digest=digest, value=log.part(digest))
        others = tree.bodies.load(b for b in bodies if isinstance(b, str) and b not in seqs)
        messages = [seqs.get(b) or others[b].message() if isinstance(b, str) else b for b in bodies]
        fields = {k: v for k, v in call.data._asdict().items() if k not in ("setup", "bodies")}
        time = to_datetime(call.created_at)
        yield CallLine(created_at=time, messages=messages, **setup._asdict(), **fields)
    sent = [getattr(part, "text", part) for part in map(log.part, written - {0})]
    for text in dict.fromkeys(frozen.text for frozen in stored_prompt.load(tree)):
        if text and not any(text in part for part in sent):
            yield PromptLine(text=text)
    if seals := tree.calls.seals_of(secret=tree.secret):
        yield SealsLine(seals=sorted(seals.items()))


def _usage_lines(
    read: Callable[[Work[Any]], Any], codec: Codec, account: Account
) -> Iterator[UsageLine]:
    following, last = partial(usage.page_after, codec=codec, account=account), None
    while page := read(partial(following, last=last)):
        calls = [call._asdict() | {"created_at": to_datetime(call.created_at)} for call in page]
        yield UsageLine.model_validate({**account._asdict(), "calls": calls})
        last = page[-1]


def _block_line(codec: Codec, row: BlockRow, tx: Transaction) -> BlockLine:
    where = f"block {row.label!r}"
    revisions = [
        Revision(
            **RevisionData(*codec.load(revision.data, where))._asdict(),
            call=revision.call,
            message_id=revision.message_id,
            anchor=revision.anchor,
            created_at=to_datetime(revision.created_at),
        )
        for revision in blocks.revisions(tx, row.key)
    ]
    entries = [
        Entry(
            key=e.key, description=codec.load(e.description, where), content=entry_content(codec, e)
        )
        for e in blocks.all_entries(tx, row.key)
    ]
    name = {"scope": row.scope, "owner": row.owner, "label": row.label}
    return BlockLine.model_validate({**name, "revisions": revisions[::-1], "entries": entries})


def _item_line(codec: Codec, row: ItemRow) -> ItemLine:
    value, fields = content_of(codec, row)
    return ItemLine(
        namespace=list(labels_of(row.namespace)),
        key=row.key,
        user_id=row.user_id or None,
        groups=unpacked(row.group_values),
        value=Value.of(value),
        index=fields,
        created_at=to_datetime(row.created_at),
        updated_at=to_datetime(row.updated_at),
        ttl=None if row.ttl is None else row.ttl / MINUTE,
        expires_at=None if row.expires_at is None else to_datetime(row.expires_at),
    )
