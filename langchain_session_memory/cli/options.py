"""What the commands share: their options, opening the database, and printing.

Stored text is data: it never reaches the terminal as markup or as an escape.
"""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from datetime import datetime
from functools import partial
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

from ..errors import InvalidInputError, NotFoundError, StorageError
from ..memory import SessionMemory
from ..owners import USER, KeyAndValue, check_group_keys, check_owner, scope_of
from ..session.records import SessionInfo
from ..session.session import Session
from ..storage import inventory, migrations
from ..storage.codec import Codec, decompress
from ..storage.sql import Transaction
from ..storage.tables import items, sessions, usage
from ..storage.tables.usage import Account
from ..transfer.export import shared_blocks
from ..transfer.lines import dumps
from ..tree.tree import Tree
from ..validation import check_id

T = TypeVar("T")

app = typer.Typer(
    help="Look inside, move and maintain a langchain-session-memory database.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Db = Annotated[
    str, typer.Option("--db", envvar="SESSION_MEMORY_DB", help="A SQLite file or a database URL.")
]
Schema = Annotated[
    str | None,
    typer.Option("--schema", envvar="SESSION_MEMORY_SCHEMA", help="The PostgreSQL schema."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
UserOption = Annotated[str | None, typer.Option("--user", help="Only this user's sessions.")]
GroupOption = Annotated[
    str | None, typer.Option("--group", metavar="KEY=VALUE", help="Only this group's sessions.")
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]
SessionId = Annotated[str, typer.Argument(metavar="SESSION", help="A session's (thread's) id.")]

_KEY = "LANGGRAPH_AES_KEY"
_MAX_MESSAGE_BYTES = 10**9
"""The most that both databases hold, so that an import takes whatever its source stored."""
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Memory(SessionMemory):
    """A memory with progress bars, and with what commands need beyond its public methods."""

    def __init__(self, db: str, **settings: Any) -> None:
        super().__init__(db, serde=_serde(), max_message_bytes=_MAX_MESSAGE_BYTES, **settings)
        self.trees, self.erasure = self._trees, self._parts.erasure
        self._progress = progress

    def read(self, session_id: str, work: Callable[[Tree], T]) -> T:
        """Run `work` on one state of a session, which must be stored."""

        def run(tx: Transaction) -> T:
            if (row := sessions.find(tx, check_id(session_id, "session id"))) is None:
                raise NotFoundError(
                    f"There is no session {session_id!r}. See `session-memory list`."
                )
            return work(self.trees.tree(tx, row))

        return self.trees.database.read(run, snapshot=True)

    def stored(self, session_id: str) -> Session:
        """As `session`, but a mistyped id is an error and not an empty session."""
        return self.session(self.read(session_id, lambda tree: tree.session.id))

    def session_ids(self, owner: KeyAndValue | None) -> list[str]:
        """The sessions of one user or group, or with None of all."""
        return self.trees.database.read(lambda tx: sessions.ids(tx, dict([owner] if owner else [])))

    def learn_for(self, user_id: str | None) -> int:
        """`learn`, for one user or with None for all."""
        if learner := self._parts.learner:
            learner.close()  # Its background would read other users' messages too.
        return self._parts.learn(self._whose(... if user_id is None else user_id, None), progress)

    def require_known(self, owner: KeyAndValue) -> None:
        """Raise if nothing is stored for a group, whose key or value is then likely mistyped."""
        if owner[0] != USER:
            self.holdings(owner)

    def holdings(self, owner: KeyAndValue) -> str:
        """What is stored for a user or a group, in words. A group with nothing is an error."""

        def count(tx: Transaction) -> dict[str, Sized]:
            return {
                "sessions": sessions.ids(tx, dict([owner])),
                "blocks": shared_blocks(tx, owner),
                "items": items.ids(tx, owner),
            }

        found = self.trees.database.read(count)
        has_usage = partial(usage.exists, account=Account(scope_of(owner[0]), owner[1]))
        if owner[0] != USER and not (any(found.values()) or self.trees.database.read(has_usage)):
            raise NotFoundError(
                f"Nothing is stored for {owner[0]} {owner[1]!r}. Check the key and the value, in "
                "`session-memory list`."
            )
        return ", ".join(counted(len(held), name) for name, held in found.items())


@contextmanager
def opened(
    db: str, schema: str | None, *, create: bool = False, **settings: Any
) -> Iterator[Memory]:
    """Open the memory. Unless `create` is set, the database must exist and be up to date."""
    with Memory(db, schema=schema, **settings) as memory, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This database holds the threads")
        database = memory.trees.database
        version = inventory.version(database)
        if not create:
            inventory.require_file(database.engine.url)
            _require_latest(version)
        if version:
            _require_same_key(memory.trees.codec, database.inspect(inventory.newest_data))
        yield memory


def group_of(option: str | None) -> dict[str, str]:
    """The value of `--group`, as a dict of one key or of none."""
    key, equals, value = (option or "").partition("=")
    if option is not None and not equals:
        raise typer.BadParameter("Write it as in tenant_id=acme.", param_hint="--group")
    return {} if option is None else check_owner({key: value}, check_group_keys([key]))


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


def say_sessions(infos: Sequence[SessionInfo]) -> None:
    """A table with a column for each key of their groups."""
    keys = sorted({key for info in infos for key in info.groups})
    rows = (
        (
            s.id,
            s.user_id,
            *map(s.groups.get, keys),
            s.message_count,
            local_time(s.updated_at),
            s.status,
            s.title,
        )
        for s in infos
    )
    say_table(("Session", "User", *keys, "Messages", "Updated", "Status", "Title"), rows)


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
