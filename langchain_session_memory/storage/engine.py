"""From a path, a URL or a user's engine to a pool of connections.

Errors never repeat a location, since it may hold a password.

A memory that is dropped unclosed keeps its pool until the cycle collector runs, which may take
long. Nothing tells it from a memory in use, so those that were used least recently give way.
"""

import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy import URL, Engine, SingletonThreadPool, StaticPool, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError

from langchain_session_memory.concurrency import new_lock
from langchain_session_memory.errors import InvalidInputError, MissingExtraError
from langchain_session_memory.storage.silence import Watch
from langchain_session_memory.validation import check_id

_FORMS = "Give a file path, sqlite:///path, postgresql://user@host/name or a SQLAlchemy Engine."
_UNREADABLE = (
    f"The database URL cannot be parsed. {_FORMS} In a password, write @ as %40 and / as %2F."
)
_URL = re.compile(r"://|^(sqlite|postgres\w*)(\+\w+)?:", re.IGNORECASE)
_POSTGRES = re.compile(r"^\s*postgres(ql)?(\+\w+)?://", re.IGNORECASE)
# A path such as "user=7/memory.db" also starts like a keyword.
_KEYWORDS = re.compile(r"\s*((host(addr)?|dbname|service|password)\s*=|\w+\s*=(?!\S*\.\w+$))")
# libpq reads these in another way than SQLAlchemy: a port in host=, and + for a space.
_SQLALCHEMY_ONLY = re.compile(r"\A[\w+]+://.*[?&](host=[\w.-]+:\d|options=[^&%]*\+)")
_ASYNCPG_NAMES = {"ssl": "sslmode", "timeout": "connect_timeout", "database": "dbname"}
_ASYNCPG_ONLY = (
    "async_fallback",
    "command_timeout",
    "max_cacheable_statement_size",
    "max_cached_statement_lifetime",
    "prepared_statement_cache_size",
    "statement_cache_size",
)


def parse_url(database: object) -> URL:
    """The URL of a location, with the driver that we use."""
    if isinstance(database, str) and (_URL.search(database) or _KEYWORDS.match(database)):
        try:
            database = _by_libpq(database) or make_url(database)
        except (ArgumentError, ValueError):
            raise InvalidInputError(_UNREADABLE) from None
    elif isinstance(database, str | os.PathLike) and str(database).strip():
        database = URL.create("sqlite", database=os.path.expanduser(database))
    if not isinstance(database, URL):
        shown = repr(database) if isinstance(database, str | None) else type(database).__name__
        raise InvalidInputError(f"{shown} does not name a database. {_FORMS}")
    backend = database.get_backend_name().lower()
    if backend in ("postgres", "postgresql"):
        if "@" in (database.host or ""):  # The end of a password, which an error would print.
            raise InvalidInputError(_UNREADABLE)
        return database.set(drivername="postgresql+psycopg", query=_libpq_options(database))
    if backend != "sqlite":
        raise InvalidInputError(f"The database URL scheme {backend!r} is not supported. {_FORMS}")
    if database.host:
        raise InvalidInputError("A SQLite URL has three slashes before its path: sqlite:///path.")
    return database.set(drivername="sqlite")


def _libpq_options(url: URL) -> dict[str, Any]:
    """asyncpg's options under libpq's names, without those that only tune that driver."""
    given = url.difference_update_query(_ASYNCPG_ONLY).query
    options = {_ASYNCPG_NAMES.get(name, name): value for name, value in given.items()}
    if mode := {"true": "require", "false": "disable"}.get(str(given.get("ssl")).lower()):
        options["sslmode"] = mode
    return options


def _by_libpq(text: str) -> URL | None:
    """None for a text that only SQLAlchemy may understand."""
    if not (_POSTGRES.match(text) or _KEYWORDS.match(text)) or _SQLALCHEMY_ONLY.search(text):
        return None
    try:
        from psycopg import ProgrammingError
        from psycopg.conninfo import conninfo_to_dict
    except ImportError as error:
        raise MissingExtraError.of("PostgreSQL", "postgres") from error
    with suppress(ProgrammingError):
        given: dict[str, Any] = conninfo_to_dict(_POSTGRES.sub("postgresql://", text))
        host, port = given.pop("host", ""), given.pop("port", "")
        # An unescaped / or @ in a password leaves its parts in the port, the name or the host.
        if (
            re.search(r"[^\d,]", port)
            or "@" in host[1:]
            or re.search(r"^\w+://[^@/]*:\d*/[^?]*@", text)
        ):
            return None
        if "," in host + port or host.startswith(("/", "@")):
            # SQLAlchemy wants as many hosts as ports, where libpq repeats or defaults them.
            ports = port if "," in port else ",".join([port] * (host.count(",") + 1))
            given |= {"host": host or "," * port.count(","), "port": ports}
            host = port = ""
        user, password, name = (given.pop(key, None) for key in ("user", "password", "dbname"))
        query = {key: value for key, value in given.items() if value or key not in ("host", "port")}
        return URL.create(
            "postgresql", user, password, host or None, int(port or 0) or None, name, query
        )
    return None


Location = str | os.PathLike[str] | URL | Engine

BUSY_SECONDS = 60


def open_engine(database: Location) -> Engine:
    """An engine for the location. Nothing is connected to yet."""
    if isinstance(database, Engine):
        return _borrowed(database)
    url = parse_url(database)
    return _sqlite(url) if url.drivername == "sqlite" else _postgres(url)


def _borrowed(engine: Engine) -> Engine:
    if engine.driver not in ("pysqlite", "psycopg") or engine.dialect.is_async:
        raise InvalidInputError(
            f"An Engine on {engine.name}+{engine.driver} is not supported. "
            "Use a sync engine on sqlite or postgresql+psycopg, or pass its URL."
        )
    if isinstance(engine.pool, SingletonThreadPool):
        raise InvalidInputError(
            "This Engine gives each thread its own in-memory database, and LangGraph saves from "
            "several threads. Pass ':memory:', or create it with poolclass=StaticPool."
        )
    return engine


def schema_of(engine: Engine, schema: str | None) -> str | None:
    """The schema of our tables, which the engine's `schema_translate_map` may change."""
    schema = (engine.get_execution_options().get("schema_translate_map") or {}).get(schema, schema)
    if schema is not None and (
        engine.name == "sqlite" or len(check_id(schema, "schema").encode()) > 63
    ):
        raise InvalidInputError(
            "schema= or schema_translate_map names a PostgreSQL schema, in at most 63 bytes."
        )
    return schema


def _is_in_memory(url: URL) -> bool:
    name, query = url.database or "", url.query
    if "uri" not in query:
        return name in ("", ":memory:")
    return (
        name.removeprefix("file:") in ("", ":memory:")
        or query.get("mode") == "memory"
        or query.get("vfs") == "memdb"
    )


def _sqlite(url: URL) -> Engine:
    options: dict[str, Any] = {"pool_size": 8, "max_overflow": 24, "pool_use_lifo": True}
    if _is_in_memory(url):  # It lasts only as long as its connection.
        options = {"poolclass": StaticPool}
    elif "uri" not in url.query:
        path = Path(str(url.database)).absolute()
        if not path.parent.is_dir():
            raise InvalidInputError(f"The folder {path.parent} does not exist. Create it first.")
        if path.is_dir():
            raise InvalidInputError(f"{path} is a folder. Name a database file inside it.")
        url = url.set(database=str(path))
    engine = create_engine(
        url.set(query={"timeout": str(BUSY_SECONDS), **url.query}),
        isolation_level="AUTOCOMMIT",
        pool_reset_on_return=None,
        connect_args={"check_same_thread": False},
        **options,
    )

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _record: object) -> None:
        connection.execute("PRAGMA synchronous=FULL")
        # Without secure_delete, every update leaves old bytes in the file that erase cannot reach.
        connection.execute("PRAGMA secure_delete=ON")

    return engine


def _postgres(url: URL) -> Engine:
    defaults = {"connect_timeout": "10", "keepalives_idle": "60"}
    if "," in str(url.query.get("host") or url.query.get("hostaddr")):
        defaults["target_session_attrs"] = "read-write"  # After a failover, skip the standbys.
    if not str(url.query.get("tcp_user_timeout", 0)).isdecimal():
        raise InvalidInputError("tcp_user_timeout is a whole number of milliseconds.")
    try:
        # Imported now, since connecting may happen on another thread, and a process that is
        # forked during that thread's import would wait for it for ever.
        from langchain_session_memory.storage.pipeline import Pipeline

        engine = create_engine(
            url.set(query={**defaults, **url.query}),
            isolation_level="AUTOCOMMIT",
            # psycopg would prepare statements behind a transaction pooler too, which loses them.
            connect_args={"prepare_threshold": None, "client_encoding": "utf8"},
            pool_reset_on_return=None,
            pool_size=10,
            max_overflow=10,
            pool_use_lifo=True,
        )
    except ImportError as error:
        raise MissingExtraError.of("PostgreSQL", "postgres") from error
    except ArgumentError:
        raise InvalidInputError("The database URL needs one port, or one for each host.") from None

    # SQLAlchemy's own first queries run before any transaction of ours can watch the connection.
    @event.listens_for(engine, "connect", insert=True)
    def watch(connection: Any, _record: object) -> None:
        Watch(connection, engine, asks_server=False)

    @event.listens_for(engine, "connect")
    def add_pipeline(connection: Any, record: Any) -> None:
        record.info["pipeline"] = Pipeline(connection.connection)

    return engine


_MOST_IDLE = 16
"""For one PostgreSQL server, or for all SQLite files, besides those of the pool in use."""

_last_use: WeakKeyDictionary[Engine, float] = WeakKeyDictionary()
_lock = new_lock()


def make_room(engine: Engine) -> None:
    """Call before borrowing a connection. If it will be a new one, others may be closed."""
    with _lock:
        _last_use[engine] = time.monotonic()
        if _pool_of(engine).checkedin():
            return
        newest_first = sorted(_last_use, key=_last_use.__getitem__, reverse=True)
    idle = 0
    for other in newest_first:
        pool = _pool_of(other)
        if _server_of(other) == _server_of(engine) and pool.checkedin() and not pool.checkedout():
            idle += pool.checkedin()
            if idle > _MOST_IDLE:
                other.dispose()  # It connects again if it is used.


def _pool_of(engine: Engine) -> Any:
    return engine.pool  # Always a `QueuePool`.


def _server_of(engine: Engine) -> object:
    return engine.name, engine.url.host, engine.url.port, engine.url.query.get("host")
