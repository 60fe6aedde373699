"""What `session-memory import` is given: a path or a URL of any kind, and a file of owners."""

import csv
import io
import json
import re
import warnings
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import quote

from sqlalchemy import URL, Column, MetaData, Table, inspect
from sqlalchemy.exc import SAWarning

from ..errors import InvalidInputError
from ..files import is_sqlite_file
from ..storage.inventory import require_file
from ..storage.locations import open_database, parse_url
from ..storage.sql import Transaction
from ..tree.unit_of_work import Trees
from ..validation import check_id
from .histories import import_histories, is_history
from .report import OwnerOf, Report
from .restore import read_export, restore
from .savers import TableThreads, has_saver, import_threads

_OUR_START = re.compile(rb'\s*\{.*?"type"\s*:\s*"(session|block)"')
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
_HEADINGS = (
    re.compile(r"(thread|session|conversation|chat)[ _-]?(id)?", re.IGNORECASE),
    re.compile(r"(user|owner)[ _-]?(id)?", re.IGNORECASE),
)
_NO_USER = ("", "NULL", "\\N", "#N/A")
"""How databases and spreadsheets write a missing value."""
_ROUNDED = re.compile(r"\d([.,]\d+)?E\+\d+|\d+\.0")


def import_source(
    trees: Trees,
    location: str,
    schema: str | None,
    table: str | None,
    owner: OwnerOf | None,
    max_line_mib: int,
    progress: Callable[[Iterable[Any]], Iterable[Any]],
) -> Iterator[Report]:
    """A report for each kind of data that the source holds. With `table`, only that table."""
    url = parse_url(location)
    path = Path(url.database or "")
    if url.drivername == "sqlite" and path.is_file() and not is_sqlite_file(path):
        _require_export(path)
        yield restore(trees, progress(read_export(path, max_line_mib)), owner)
        return
    # Only `inspect` may be called on the source, since any other use would add our tables to it.
    with closing(open_database(_read_only(url), schema)) as source:
        tables = source.inspect(_tables_of)
        is_saver = not table and has_saver(tables)
        histories = [t for name, t in tables.items() if table in (None, name) and is_history(t)]
        if len(histories) > 1:
            names = ", ".join(sorted(history.name for history in histories))
            raise InvalidInputError(f"Several tables hold messages: {names}. Choose with --table.")
        if not (is_saver or histories):
            raise _nothing_to_import(tables, table)
        if is_saver:
            threads = TableThreads(source, tables, trees.codec.serde)
            yield import_threads(trees, threads, owner, progress)
        if histories:
            yield import_histories(trees, source, histories[0], owner, progress)


def read_owners(path: Path) -> dict[str, str]:
    """Each session's user. A header says which columns; with none, there must be just the two."""
    rows, columns, has_header = _rows(path), [0, 1], False
    for index, (_, cells) in enumerate(rows):
        named = [[i for i, cell in enumerate(cells) if h.fullmatch(cell)] for h in _HEADINGS]
        if all(len(found) == 1 for found in named):
            rows, columns, has_header = rows[index + 1 :], [found[0] for found in named], True
            break
    owners: dict[str, str] = {}
    for number, cells in rows:
        where = f"Line {number} of {path}"
        if len(cells) <= max(columns) or (not has_header and any(cells[2:])):
            raise InvalidInputError(
                f"{where} is not a thread id and a user id: {cells!r:.200}. Save just these two "
                "columns as CSV, or head them thread_id and user_id."
            )
        session_id, user_id = (cells[column] for column in columns)
        if user_id in _NO_USER:
            continue
        if rounded := next(filter(_ROUNDED.fullmatch, (session_id, user_id)), None):
            raise InvalidInputError(
                f"{where} has the id {rounded}, which was saved as a number. Save ids as text."
            )
        check_id(session_id, f"thread id on line {number} of {path}")
        if owners.setdefault(session_id, user_id) != user_id:
            raise InvalidInputError(f"{where} gives thread {session_id!r} a second user.")
    if not owners:
        raise InvalidInputError(f"{path} names no owner. Each row is a thread id and a user id.")
    return owners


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
    wanted = f"table {table!r}" if table else "SqliteSaver or PostgresSaver tables, and none"
    return InvalidInputError(
        f"The source has no {wanted} with the columns id, session_id and message. Check "
        "--source-schema."
    )


def _rows(path: Path) -> list[tuple[int, list[str]]]:
    """The rows that hold anything, with their line numbers."""
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
        lines = text.splitlines()
        delimiter = max("\t;,|", key=lambda mark: sum(mark in line for line in lines))
        file = io.StringIO(text, newline="")
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except (UnicodeDecodeError, csv.Error) as error:
        raise InvalidInputError(f"Cannot read {path}: {error}. Save it as CSV in UTF-8.") from error
    return [row for row in rows if any(row[1])]
