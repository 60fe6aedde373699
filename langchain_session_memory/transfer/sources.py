"""Finding out what a path or a URL holds, and importing it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from langchain_session_memory.errors import InvalidInputError
from langchain_session_memory.storage.locations import parse_url
from langchain_session_memory.transfer import foreign_tables
from langchain_session_memory.transfer.foreign_tables import HistoryTable, SaverTables
from langchain_session_memory.transfer.histories import import_histories
from langchain_session_memory.transfer.report import Owner, Report
from langchain_session_memory.transfer.restore import read_export, restore
from langchain_session_memory.transfer.savers import TableThreads, import_threads
from langchain_session_memory.tree.unit_of_work import Trees

_SQLITE_HEADER = b"SQLite format 3\x00"


def import_source(
    trees: Trees,
    location: str,
    schema: str | None,
    table: str | None,
    owner: Owner | None,
    max_line_mib: int,
    progress: Callable[[Iterable[Any]], Iterable[Any]],
) -> Iterator[Report]:
    """A report for each kind of data that the source holds. With `table`, only that table."""
    url = parse_url(location)
    path = Path(url.database or "")
    if url.drivername == "sqlite" and path.is_file() and not is_sqlite_file(path):
        yield restore(trees, progress(read_export(path, max_line_mib)), owner)
        return
    with closing(foreign_tables.open_source(location, schema)) as source:
        tables = source.inspect(foreign_tables.tables_of)
        saver = None if table else SaverTables.among(tables)
        histories = HistoryTable.among({n: t for n, t in tables.items() if table in (None, n)})
        if len(histories) > 1:
            names = ", ".join(sorted(history.name for history in histories))
            raise InvalidInputError(f"Several tables hold messages: {names}. Choose with --table.")
        if not (saver or histories) and "sm_sessions" in tables:
            raise InvalidInputError(
                "The source is a database of this package. Open it as it is, or copy its sessions "
                "with `session-memory export` and import that file."
            )
        if not (saver or histories):
            wanted = (
                f"table {table!r}" if table else "SqliteSaver or PostgresSaver tables, and none"
            )
            raise InvalidInputError(
                f"The source has no {wanted} with the columns id, session_id and message. Check "
                "--source-schema."
            )
        if saver:
            threads = TableThreads(source, saver, trees.codec.serde)
            yield import_threads(trees, threads, owner, progress)
        for history in histories:
            yield import_histories(trees, source, history, owner, progress)


def is_sqlite_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER
