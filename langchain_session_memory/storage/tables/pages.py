"""SQL that describes a page of nodes or of sessions, in one statement for any number of them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from sqlalchemy import (
    CTE,
    ColumnElement,
    Integer,
    Select,
    Text,
    bindparam,
    case,
    cast,
    func,
    literal_column,
    not_,
    select,
    union_all,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from langchain_session_memory.storage.schema import node_metadata, nodes
from langchain_session_memory.storage.sql import each, matching
from langchain_session_memory.storage.tables.nodes import column_of, hash_of
from langchain_session_memory.storage.transaction import SessionTable

Name = int | str | None
"""A node's number, a message id, or neither."""


class DescribedRow(NamedTuple):
    seq: int
    parent: int
    latest: str
    created_at: int
    metadata: bytes | None
    siblings: list[int]
    """The visible children of its parent, oldest first."""


class _Joined(FunctionElement[str]):
    """SQLAlchemy's `aggregate_strings` fills in its separator too late for a reused statement."""

    inherit_cache = False


@compiles(_Joined)
def _compile_joined(element: _Joined, compiler: SQLCompiler, **options: Any) -> str:
    name = "group_concat" if compiler.dialect.name == "sqlite" else "string_agg"
    return f"{name}({compiler.process(element.clauses, **options)}, ' ')"


def _described(seq: ColumnElement[int], *, siblings: bool = True) -> Select[Any]:
    parent, child, note = column_of("parent", seq), nodes.alias(), node_metadata
    mine = child.c.session == bindparam("session")
    # A child either starts a stretch, and so is in the index of branches, or is the next node.
    starts = select(_Joined(cast(child.c.seq, Text))).where(
        mine,
        child.c.parent == parent,
        child.c.run == child.c.seq,
        not_(column_of("hidden", child.c.seq)),
    )
    following = select(child.c.seq).where(
        mine, child.c.seq == parent + 1, child.c.parent == child.c.seq - 1, not_(child.c.hidden)
    )
    data = select(note.c.data).where(*matching(note, "session"), note.c.seq == seq)
    wanted = (data, starts, following) if siblings else (data,)
    lookups = (query.correlate_except(child, note).scalar_subquery() for query in wanted)
    return select(seq, parent, column_of("latest", seq), column_of("created_at", seq), *lookups)


def _number(name: str) -> ColumnElement[int]:
    return cast(bindparam(name), Integer)


def _found(name: str, leaf: ColumnElement[int]) -> ColumnElement[int]:
    """`Tree.find` in SQL: the last node with the name on the path to `leaf`, else the last."""
    seqs = select(nodes.c.seq).where(*matching(nodes, "session"))
    by_id = seqs.where(nodes.c.id_hash == bindparam(f"{name}_id"))
    either = union_all(by_id, seqs.where(nodes.c.seq == _number(f"{name}_seq"))).subquery()
    named = select(either.c.seq).where(not_(column_of("hidden", either.c.seq))).cte(f"{name}_named")
    floor = select(case((func.count() > 1, func.min(named.c.seq)))).scalar_subquery()
    ends = select(leaf.label("seq")).cte(f"{name}_ends", recursive=True)
    ends = ends.union_all(
        select(column_of("parent", column_of("run", ends.c.seq))).where(ends.c.seq >= floor)
    )
    last = select(func.max(named.c.seq))
    on_path = last.where(named.c.seq.between(column_of("run", ends.c.seq), ends.c.seq))
    return func.coalesce(*(q.correlate(None).scalar_subquery() for q in (on_path, last)))


def _once(name: str, seq: ColumnElement[int]) -> CTE:
    return select(seq.label("seq")).cte(name)


def _page(has_before: bool) -> Select[Any]:
    leaf = _once("leaf", func.coalesce(_found("leaf", _number("head")), _number("default")))
    end: ColumnElement[int] = select(leaf.c.seq).scalar_subquery()
    if has_before:
        before = _once("bound", _found("before", end))
        end = select(column_of("parent", before.c.seq)).where(end.is_not(None)).scalar_subquery()
    page = select(end.label("seq"), literal_column("1").label("n")).cte("page", recursive=True)
    page = page.union_all(
        select(column_of("parent", page.c.seq), page.c.n + 1).where(
            page.c.seq > 0, page.c.n < _number("limit")
        )
    )
    return _described(page.c.seq)


_PAGES = {has_before: _page(has_before) for has_before in (False, True)}
_LISTED, _ALONE = (
    each(described.where(*matching(nodes, "session")), nodes.c.seq, "seqs")
    for described in (_described(nodes.c.seq), _described(nodes.c.seq, siblings=False))
)


def _row(found: Any) -> DescribedRow:
    seq, parent, latest, created_at, metadata, starts, following = found
    siblings = {seq, following or seq, *map(int, (starts or "").split())}
    return DescribedRow(seq, parent, latest, created_at, metadata, sorted(siblings))


class Pages(SessionTable):
    def listed(self, seqs: Iterable[int]) -> dict[int, DescribedRow]:
        return {row[0]: _row(row) for row in self.rows(_LISTED, seqs=list(seqs))}

    def siblings(self, seqs: list[int]) -> list[DescribedRow]:
        """`seqs` are all the visible children of one parent, so the rows share that list."""
        rows = self.rows(_ALONE, seqs=seqs)
        return sorted(DescribedRow._make([*row, seqs]) for row in rows)

    def page(self, head: int, leaf: Name, before: Name, limit: int) -> list[DescribedRow] | None:
        """The last nodes of a branch, oldest first. None if a name or a parent leads to no node."""
        params: dict[str, Any] = {"default": head if leaf is None else None}
        for key, name in (("leaf", leaf), ("before", before)):
            params[f"{key}_id"] = hash_of(name) if isinstance(name, str) else None
            params[f"{key}_seq"] = name if isinstance(name, int) else None
        rows = self.rows(_PAGES[before is not None], head=head, limit=limit, **params)
        if any(seq is None or (seq and parent is None) for seq, parent, *_ in rows):
            return None
        return sorted(_row(row) for row in rows if row[0] and limit)
