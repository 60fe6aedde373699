"""What `session-memory import` is given: a path or a URL, of any kind of source."""

import re
import warnings
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, get_args
from urllib.parse import quote

from sqlalchemy import URL, Column, MetaData, Table, inspect
from sqlalchemy.exc import SAWarning

from ..errors import InvalidInputError
from ..files import is_sqlite_file
from ..storage.inventory import require_file
from ..storage.locations import open_database, parse_url
from ..storage.sql import Transaction
from ..store.importing import ItemsReport
from ..store.ownership import Ownership
from ..tree.unit_of_work import Trees
from .histories import import_histories, is_history
from .lines import SessionLine, Shared
from .report import OwnerOf, Report
from .restore import read_export, restore
from .savers import TableThreads, has_saver, import_threads
from .stores import has_store, import_store

_OPENERS = "|".join(line.model_fields["type"].default for line in get_args(SessionLine | Shared))
_OUR_START = re.compile(rf'\s*\{{.*?"type"\s*:\s*"({_OPENERS})"'.encode())
_OTHER_FILES = {
    rb"\x1f\x8b": "a gzip file. Unpack it first",
    rb"PK\x03\x04": "a zip file. Unpack it first",
    rb"\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d": "a compressed file. Unpack it first",
    rb"\xff\xfe|\xfe\xff": "UTF-16 text. If it is an export, save it as UTF-8",
    rb"PGDMP|--|PRAGMA|BEGIN": "a SQL dump. Restore it, and import from that database",
    rb"\x80[\x02-\x05]": "a Python pickle, as `langgraph dev` keeps",
    rb"(?i)\s*<(!doctype )?html": "an HTML page. Export with --format jsonl",
    rb'(?s)\s*[\[{].*?"(mapping|current_node)"\s*:': "a ChatGPT export",
    rb'(?s)\s*[\[{].*?"chat_messages"\s*:': "a Claude export",
    rb"\s*[\[{]": "JSON of another kind",
    rb"": "of an unknown kind",
}
"""What a file is, by how it starts. The first match counts."""


def import_source(
    trees: Trees,
    location: str,
    schema: str | None,
    table: str | None,
    owner: OwnerOf | None,
    ownership: Ownership,
    max_line_mib: int,
    progress: Callable[[Iterable[Any]], Iterable[Any]],
) -> Iterator[Report | ItemsReport]:
    """A report for each kind of data that the source holds. With `table`, only that table."""
    url = parse_url(location)
    path = Path(url.database or "")
    if url.drivername == "sqlite" and path.is_file() and not is_sqlite_file(path):
        _require_export(path)
        yield from restore(trees, progress(read_export(path, max_line_mib)), owner, ownership)
        return
    # Only `inspect` may be called on the source, since any other use would add our tables to it.
    with closing(open_database(_read_only(url), schema)) as source:
        tables = source.inspect(_tables_of)
        is_saver = not table and has_saver(tables)
        is_store = table in (None, "store") and has_store(tables)
        histories = [t for name, t in tables.items() if table in (None, name) and is_history(t)]
        if len(histories) > 1:
            names = ", ".join(sorted(history.name for history in histories))
            raise InvalidInputError(f"Several tables hold messages: {names}. Choose with --table.")
        if not (is_saver or is_store or histories):
            raise _nothing_to_import(tables, table)
        if is_saver:
            threads = TableThreads(source, tables, trees.codec.serde)
            yield import_threads(trees, threads, owner, progress)
        if histories:
            yield import_histories(trees, source, histories[0], owner, progress)
        if is_store:
            yield import_store(trees, source, tables["store"], ownership, progress)


def _require_export(path: Path) -> None:
    """Say what any other file is, from no more than its start."""
    with path.open("rb") as file:
        start = file.read(2**20).removeprefix(BOM_UTF8)
    if not start.strip():
        raise InvalidInputError(f"{path} is empty.")
    if not _OUR_START.match(start):
        kind = next(kind for pattern, kind in _OTHER_FILES.items() if re.match(pattern, start))
        raise InvalidInputError(
            f"{path} is {kind}. The only files that can be imported are the JSON Lines that "
            "`session-memory export` writes, and SQLite databases. For conversations in any other "
            "form, pass their messages to Session.append."
        )


def _read_only(url: URL) -> URL:
    if url.drivername != "sqlite" or "uri" in url.query:
        return url
    require_file(url)
    path = quote(Path(str(url.database)).absolute().as_posix())
    return URL.create("sqlite", database=f"file:{path}", query={"mode": "ro", "uri": "true"})


def _tables_of(tx: Transaction) -> dict[str, Table]:
    """Every table, with the names of its columns and no types."""
    # SQLAlchemy warns of each column type that an extension defines, and types are not used here.
    with warnings.catch_warnings(action="ignore", category=SAWarning):
        found = inspect(tx.connection).get_multi_columns(tx.schema)
    return {
        name: Table(name, MetaData(), *(Column(column["name"]) for column in columns))
        for (_, name), columns in found.items()
    }


def _nothing_to_import(tables: dict[str, Table], table: str | None) -> InvalidInputError:
    if "sm_sessions" in tables:
        return InvalidInputError(
            "The source is a database of this package. Open it as it is, or copy its sessions "
            "with `session-memory export` and import that file."
        )
    wanted = (
        f"table {table!r}"
        if table
        else "SqliteSaver or PostgresSaver tables, no store, and no table"
    )
    return InvalidInputError(
        f"The source has no {wanted} with the columns id, session_id and message. Check "
        "--source-schema."
    )
