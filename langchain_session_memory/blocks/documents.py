"""The documents that blocks have put into vector stores, which go with a session or an owner.

Only a block's revisions say which those are.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from ..errors import InvalidInputError, ProviderError
from ..owners import scope_of
from ..runs.context import RunContext
from ..runs.state import OPERATOR, Caller
from ..storage.tables import blocks, sessions
from ..tree.tree import Tree
from . import revisions
from .block import Block, is_function
from .catalog import Catalog
from .external import External
from .providers.vector_store import VectorStoreSearch
from .revisions import RevisionData, head
from .sources import Source

logger = logging.getLogger(__name__)


class Document(NamedTuple):
    source: External
    vectors: VectorStoreSearch
    key: str
    session_id: str | None = None
    """The session that must have written it last, if it goes with a session."""

    def delete(self) -> None:
        self.source.call(self.vectors.remove, self.key, self.session_id)

    def text(self) -> str | None:
        """None if it is gone, or if the vector store cannot give it back."""
        try:
            text: str | None = self.source.call(self.vectors.text_of, self.key, self.session_id)
        except ProviderError as error:
            logger.warning("The document %r is left out. %s", self.key, error)
            return None
        return text


def with_keys(
    source: Source, keys: Iterable[str | None], session_id: str | None = None
) -> list[Document]:
    """The block's documents with these keys. There are none unless it is a vector store."""
    if isinstance(source, External) and (vectors := source.vectors):
        return [Document(source, vectors, key, session_id) for key in sorted({*filter(None, keys)})]
    return []


def of_session(
    catalog: Catalog, session_id: str, caller: Caller = OPERATOR, *, all_or_none: bool = True
) -> Iterator[Document]:
    """`all_or_none` raises if a block has documents and is not among the catalog's."""
    written = partial(_writes, "session", session_id, catalog.blocks, all_or_none)
    for label, writes in catalog.trees.read(session_id, written, caller).items():
        source = catalog.open(label, *catalog.at_head(RunContext(session_id, caller)))
        yield from with_keys(source, (write.key for write in writes), session_id)


def of_owner(
    catalog: Catalog, key: str, value: str, *, all_or_none: bool = True
) -> Iterator[Document]:
    """Those of a user's or a group's own blocks, and of their sessions."""
    trees, scope = catalog.trees, scope_of(key)
    found = trees.read("", partial(_writes, scope, value, catalog.blocks, all_or_none))
    for session_id in trees.database.read(partial(sessions.ids, whose={key: value})):
        yield from of_session(catalog, session_id, all_or_none=all_or_none)
    for label, block in catalog.blocks.items():
        fixed = block.scope == scope and isinstance(block.provider, VectorStoreSearch)
        keys: dict[str, list[str | None]] = {"": []} if fixed else {}
        for write in found.get(label, ()):
            # A function may give each session another store.
            keys.setdefault("" if fixed else write.session_id, []).append(write.key)
        for session_id, known in keys.items():
            others = trees.read(session_id, lambda tree: tree.session.owner)
            run = RunContext(session_id, Caller.of({**others, key: value}))
            yield from with_keys(source := catalog.open(label, run, head), known)
            # The store is asked too, since a write that timed out has left no revision. It names
            # only some, so it is asked again once the caller may have deleted those.
            while isinstance(source, External) and source.vectors:
                if not (more := set(source.call(source.vectors.some_keys)).difference(known)):
                    break
                yield from with_keys(source, more)
                known += more


def out_of_reach(label: str, outcome: str = "") -> InvalidInputError:
    return InvalidInputError(
        f"{outcome}The documents that block {label!r} put into a vector store must be deleted "
        "first. Use a SessionMemory in which this block has its VectorStoreSearch."
    )


def _writes(
    scope: str, owner: str, defined: Mapping[str, Block], all_or_none: bool, tree: Tree
) -> dict[str, list[RevisionData]]:
    """By label, the writes to vector stores that go with a session, a user or a group."""
    found: dict[str, list[RevisionData]] = {}
    for row in blocks.owned_by(tree.tx, scope, owner):
        provider = block.provider if (block := defined.get(row.label)) else None
        if block and not (isinstance(provider, VectorStoreSearch) or is_function(provider)):
            continue
        for revision, data in revisions.stored(tree.tx, tree.codec, row.key):
            # A fork has copies of its source's revisions. What the program wrote in a session
            # with no owner was meant for everyone.
            own = data.session_id == owner and (tree.session.owner or revision.message_id)
            if not (data.key and data.kept_by != "provider" and (own or scope != "session")):
                continue
            if block is None and data.kept_by and all_or_none:
                raise out_of_reach(row.label, f"The {scope} {owner!r} stays. ")
            # A global block whose provider is a function keeps its revisions with their writer.
            if block and block.scope == scope:
                found.setdefault(row.label, []).append(data)
    return found
