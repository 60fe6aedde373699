"""From a path, a URL, a libpq connection string or a user's engine to its `Database`.

Errors never repeat a location, since it may hold a password.
"""

import os
import re
from contextlib import suppress
from typing import Any

from sqlalchemy import URL, Engine, SingletonThreadPool, make_url
from sqlalchemy.exc import ArgumentError

from ..errors import InvalidInputError, MissingExtraError
from ..validation import check_id
from .database import Database
from .sqlite import SqliteDatabase, sqlite_engine

Location = str | os.PathLike[str] | URL | Engine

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


def open_database(location: Location, schema: str | None = None) -> Database:
    if isinstance(location, Engine):
        _check_engine(location)
        renamed = location.get_execution_options().get("schema_translate_map") or {}
        url, given, schema = location.url, location, renamed.get(schema, schema)
    else:
        url, given = parse_url(location), None
    is_sqlite = url.get_backend_name() == "sqlite"
    if schema is not None and (is_sqlite or len(check_id(schema, "schema").encode()) > 63):
        raise InvalidInputError(
            "schema= or schema_translate_map names a PostgreSQL schema, in at most 63 bytes."
        )
    if is_sqlite:
        return SqliteDatabase(given or sqlite_engine(url), owned=not given)
    try:
        import psycopg  # noqa: F401

        from .postgres import PostgresDatabase, postgres_engine
    except ImportError as error:
        raise MissingExtraError.of("PostgreSQL", "postgres") from error
    return PostgresDatabase(given or postgres_engine(url), schema, owned=not given)


def _check_engine(engine: Engine) -> None:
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
        # The host holds the end of a password, which an error would print.
        if "@" in (database.host or ""):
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
    """The URL as libpq reads the text. None for a text that only SQLAlchemy may understand."""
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
