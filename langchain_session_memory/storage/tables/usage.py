"""SQL for the ledger of tokens. A call has a row in each *account*: its session's and its owners'.

No row is shared between calls, so one session's write never waits for another's.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, Text, bindparam, delete, func, select, tuple_
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from ...owners import Owner, scope_of
from ..codec import Codec
from ..schema import usage
from ..sql import Transaction, insert_new, matching, upsert

_COUNTS = {
    "input_tokens": ("", "input_tokens"),
    "output_tokens": ("", "output_tokens"),
    "total_tokens": ("", "total_tokens"),
    "cache_read": ("input_token_details", "cache_read"),
    "cache_creation": ("input_token_details", "cache_creation"),
    "input_audio": ("input_token_details", "audio"),
    "output_audio": ("output_token_details", "audio"),
    "reasoning": ("output_token_details", "reasoning"),
}
"""The columns that SQL adds up, each with its section and its key in LangChain's report."""
_PAGE = 1000
_WHERE = "a row of sm_usage"


class Account(NamedTuple):
    """A session, a user or a group, named as the owner of a block is."""

    scope: str
    owner: str

    @classmethod
    def all_of(cls, owner: Owner) -> list["Account"]:
        return [cls(scope_of(key), value) for key, value in owner.items()]


class Spent(NamedTuple):
    """The tokens of one call. The first two fields name it, so that it counts once."""

    created_at: int
    call: int
    model: str
    agent: str
    report: Mapping[str, Any]


class _Joined(FunctionElement[str]):
    """A column's texts with commas between. `Compiled` cannot bind `aggregate_strings`."""

    inherit_cache = False


@compiles(_Joined)
def _compile_joined(element: _Joined, compiler: SQLCompiler, **options: Any) -> str:
    name = "group_concat" if compiler.dialect.name == "sqlite" else "string_agg"
    return f"{name}({compiler.process(element.clauses, **options)}, ',')"


_u = usage.c
_mine = matching(usage, "scope", "owner")
_place = tuple_(_u.created_at, _u.call)
_after = tuple_(bindparam("time", type_=BigInteger), bindparam("after", type_=BigInteger))
_is_call = _u.created_at != 0
_numbers = _u[(*_COUNTS, "other")]
_PUT, _OPEN = upsert(usage), insert_new(usage)
_ANY = select(_u.call).where(*_mine).limit(1)
_REMOVE = delete(usage).where(*_mine)
_PAGE_AFTER = (
    select(_u.created_at, _u.call, _u.names, *_numbers)
    .where(*_mine, _place > _after, _is_call)
    .order_by(_u.created_at, _u.call)
    .limit(_PAGE)
)
_TOTALS = (
    select(_u.names, *(func.sum(_u[name]) for name in _COUNTS), _Joined(_u.other))
    .where(*_mine, _u.created_at >= bindparam("since"), _u.created_at < bindparam("until"))
    .where(_is_call)
    .group_by(_u.names)
)
_s = usage.alias().c
_of_session = _s.scope == "session", _s.owner == bindparam("session")
_named = (bindparam(name, type_=Text).cast(Text) for name in Account._fields)
_COPY = insert_new(usage, source=select(*_named, *list(_s)[2:]).where(*_of_session))
_TAKE_BACK = _REMOVE.where(_place.in_(select(_s.created_at, _s.call).where(*_of_session)))


def add(
    tx: Transaction, codec: Codec, accounts: list[Account], calls: Iterable[Spent], began: int = 0
) -> None:
    """A call that is there already is replaced. `began` tells apart two sessions of one id."""
    for call in calls:
        # Equal names get equal bytes even when they are encrypted, so that SQL can group by them.
        names = codec.dump_alike((began, *accounts), (call.model, call.agent))
        row = {**call._asdict(), "names": names, **_columns(call.report)}
        tx.execute_many(_PUT, (row | account._asdict() for account in accounts))


def keep_open(tx: Transaction, accounts: Iterable[Account]) -> None:
    """Give each account a row that counts nothing, so that `exists` holds until it is removed."""
    blank = {"created_at": 0, "call": 0, "names": b"", **_columns({})}
    tx.execute_many(_OPEN, (blank | account._asdict() for account in accounts))


def exists(tx: Transaction, account: Account) -> bool:
    return bool(tx.rows(_ANY, **account._asdict()))


def remove(tx: Transaction, account: Account) -> None:
    tx.execute(_REMOVE, **account._asdict())


def move(tx: Transaction, session_id: str, old: Owner, new: Owner) -> None:
    """Take a session's calls out of its former owners' accounts, and put them into the new ones."""
    was, now = set(Account.all_of(old)), set(Account.all_of(new))
    for statement, accounts in ((_TAKE_BACK, was - now), (_COPY, now - was)):
        tx.execute_many(statement, ({"session": session_id, **a._asdict()} for a in accounts))


def totals(
    tx: Transaction, codec: Codec, account: Account, by: str, during: range
) -> dict[str, Any]:
    found: dict[str, Any] = {}
    period = {"since": during.start, "until": during.stop}
    for names, *numbers in tx.rows(_TOTALS, **account._asdict(), **period):
        model, agent = codec.load(names, _WHERE)
        _add(found.setdefault(model if by == "model" else agent, {}), _report(*numbers))
    return dict(sorted(found.items()))


def page_after(tx: Transaction, codec: Codec, account: Account, last: Spent | None) -> list[Spent]:
    time, after = last[:2] if last else (0, 0)
    rows = tx.rows(_PAGE_AFTER, **account._asdict(), time=time, after=after)
    return [Spent._make((*row[:2], *codec.load(row[2], _WHERE), _report(*row[3:]))) for row in rows]


def accounts(tx: Transaction) -> list[Account]:
    """Those of all users and groups."""
    query = select(_u.scope, _u.owner).where(_u.scope != "session").distinct()
    return sorted(map(Account._make, tx.rows(query)))


def _columns(report: Mapping[str, Any]) -> dict[str, Any]:
    """A report's standard counts, and as JSON the others, which differ by model provider."""
    columns, rest = dict.fromkeys(_COUNTS), _add({}, report)
    for column, (section, key) in _COUNTS.items():
        counts = rest.get(section) if section else rest
        if isinstance(counts, dict) and type(counts.get(key)) is int and 0 <= counts[key] < 2**40:
            columns[column] = counts.pop(key)
            if section and not counts:
                del rest[section]
    return columns | {"other": json.dumps(rest, separators=(",", ":")) if rest else None}


def _report(*numbers: Any) -> dict[str, Any]:
    """The inverse of `_columns`, for one row or for the sums of many."""
    report: dict[str, Any] = {}
    for (section, key), count in zip(_COUNTS.values(), numbers, strict=False):
        if count is not None:
            (report.setdefault(section, {}) if section else report)[key] = int(count)
    for other in json.loads(f"[{numbers[-1] or ''}]"):
        _add(report, other)
    return report


def _add(total: dict[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
    """Add the numbers of a report to a total. Whatever else a report holds is left out."""
    for key, value in more.items():
        if type(value) in (int, float) and not isinstance(total.get(key), dict):
            total[key] = total.get(key, 0) + value
        elif isinstance(value, dict) and isinstance(total.setdefault(key, {}), dict):
            _add(total[key], value)
    return total
