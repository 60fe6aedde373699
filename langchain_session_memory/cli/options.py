"""What the commands share: their options, opening the database, and printing.

Stored text is data: it never reaches the terminal as markup or as an escape.
"""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import datetime
from typing import Annotated, Any, TypeVar

import typer
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from rich.console import Console
from rich.progress import track
from rich.table import Table
from rich.text import Text
from zstandard import ZstdError

from langchain_session_memory.erasure.erase import erase_again
from langchain_session_memory.errors import InvalidInputError, NotFoundError, StorageError
from langchain_session_memory.search.indexing import note_changes
from langchain_session_memory.storage import inventory, migrations
from langchain_session_memory.storage.codec import Codec, decompress
from langchain_session_memory.storage.locations import open_database
from langchain_session_memory.storage.tables import sessions
from langchain_session_memory.storage.transaction import Transaction
from langchain_session_memory.transfer.export_format import dumps
from langchain_session_memory.tree.tree import Tree
from langchain_session_memory.tree.unit_of_work import Trees
from langchain_session_memory.validation import check_id

T = TypeVar("T")


_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, as `\\x1b`, so that a terminal does not obey them."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, limit: int | None = None) -> str:
    line = " ".join(printable(text if limit is None else text[: 8 * limit]).split())
    return line if limit is None or len(line) <= limit else line[: limit - 1] + "…"


def say(text: str = "", **style: Any) -> None:
    typer.secho(printable(text), **style)


def say_indented(text: str) -> None:
    """Indent every line, so that stored text cannot pass for a heading."""
    say("  " + text.replace("\n", "\n  "))


def say_json(value: Any) -> None:
    typer.echo(dumps(value).encode())


def say_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(one_line("" if cell is None else str(cell))) for cell in row))
    # In a pipe, a row is one line however long.
    Console(width=None if Console().is_terminal else 10_000).print(table)


def confirm(question: str, yes: bool) -> None:
    if not yes:
        typer.confirm(one_line(question), abort=True)


def local_time(moment: datetime) -> str:
    return moment.astimezone().strftime("%Y-%m-%d %H:%M")


def counted(number: int, plural: str) -> str:
    return f"{number:,} {plural.removesuffix('s') if number == 1 else plural}"


def progress(items: Iterable[T], label: str = "Sessions") -> Iterator[T]:
    """Yield the items, with a progress bar on standard error if that is a terminal."""
    console = Console(stderr=True)
    if console.is_terminal:
        items = track(items, label, console=console, transient=True)
    yield from items


Db = Annotated[
    str, typer.Option("--db", envvar="SESSION_MEMORY_DB", help="A SQLite file or a database URL.")
]
Schema = Annotated[
    str | None,
    typer.Option("--schema", envvar="SESSION_MEMORY_SCHEMA", help="The PostgreSQL schema."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
UserOption = Annotated[str | None, typer.Option("--user", help="Only this user's sessions.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]
SessionId = Annotated[str, typer.Argument(metavar="SESSION", help="A session's (thread's) id.")]

_KEY = "LANGGRAPH_AES_KEY"
_MAX_MESSAGE_BYTES = 10**9
"""The most that both databases hold, so that an import takes whatever its source stored."""


@contextmanager
def opened(
    location: str, schema: str | None, *, create: bool = False, messages_key: str = "messages"
) -> Iterator[Trees]:
    """Unless `create` is set, the database must exist and be up to date."""
    with closing(open_database(location, schema)) as database, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This database holds the threads")
        trees = Trees(
            database,
            _serde(),
            messages_key=check_id(messages_key, "messages key"),
            max_message_bytes=_MAX_MESSAGE_BYTES,
            cache_bytes=64 * 2**20,
            erase_again=erase_again,
            index=note_changes,
        )
        version = inventory.version(database)
        if not create:
            inventory.require_file(database.engine.url)
            _require_latest(version)
        if version:
            _require_same_key(trees.codec, database.inspect(inventory.newest_data))
        yield trees


def read_session(trees: Trees, session_id: str, work: Callable[[Tree], T]) -> T:
    def run(tx: Transaction) -> T:
        if (row := sessions.find(tx, check_id(session_id, "session id"))) is None:
            raise NotFoundError(f"There is no session {session_id!r}. See `session-memory list`.")
        return work(trees.tree(tx, row))

    return trees.database.read(run, snapshot=True)


def _require_latest(version: int) -> None:
    if not version:
        raise NotFoundError(
            "The database has none of this package's tables. Check --db and --schema, or bring "
            "conversations in with `session-memory import`."
        )
    if version < migrations.LATEST:
        raise StorageError("The database's schema is out of date. Run `session-memory migrate`.")


def _serde() -> SerializerProtocol:
    if not os.environ.get(_KEY):
        return JsonPlusSerializer()
    try:
        return EncryptedSerializer.from_pycryptodome_aes()
    except (ImportError, ValueError) as error:
        raise InvalidInputError(f"{_KEY} is set, but cannot be used: {error}") from error


def _require_same_key(codec: Codec, data: bytes | None) -> None:
    """Writing with another serde than the program's would leave rows that it cannot read."""
    try:
        kind, is_typed, _ = decompress(data or b"").partition(b"\x00")
    except (ValueError, ZstdError):
        return  # An empty database, or a damaged row, which is for `check` to report.
    if data and b"+" in kind[:20] and is_typed:
        try:
            codec.load(data, "a row")
        except StorageError as error:
            raise StorageError(
                f"The database is encrypted with {'another' if codec.opaque else 'a'} key. Set "
                f"{_KEY} to that key. With a cipher of your own, use the Python API."
            ) from error
    elif codec.opaque:
        raise StorageError(f"{_KEY} is set, but the database is not encrypted. Unset it.")
