"""Turns a path, a URL or a user's engine into the SQLAlchemy engine to use."""

import os
import re
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Engine, SingletonThreadPool, StaticPool, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError

from langchain_session_memory.errors import InvalidInputError, MissingExtraError

Location = str | os.PathLike[str] | URL | Engine

BUSY_SECONDS = 60
_FORMS = "Give a file path, sqlite:///path, postgresql://user@host/name or a SQLAlchemy Engine."
_LOOKS_LIKE_URL = re.compile(r"://|^(sqlite|postgres\w*)(\+\w+)?:|\b(dbname|host)=", re.IGNORECASE)


def parse_url(database: object) -> URL:
    """The URL of a location, with the driver that we use."""
    if isinstance(database, str) and _LOOKS_LIKE_URL.search(database):
        try:
            database = make_url(database)
        except (ArgumentError, ValueError):
            # The text may hold a password, so it is not repeated.
            raise InvalidInputError(f"The database URL cannot be parsed. {_FORMS}") from None
    elif isinstance(database, str | os.PathLike) and str(database).strip():
        database = URL.create("sqlite", database=os.path.expanduser(database))
    if not isinstance(database, URL):
        raise InvalidInputError(f"{database!r} does not name a database. {_FORMS}")
    backend = database.get_backend_name().lower()
    if backend in ("postgres", "postgresql"):
        return database.set(drivername="postgresql+psycopg")
    if backend != "sqlite":
        raise InvalidInputError(f"The database URL scheme {backend!r} is not supported. {_FORMS}")
    if database.host:
        raise InvalidInputError("A SQLite URL has three slashes before its path: sqlite:///path.")
    return database.set(drivername="sqlite")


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
    # `Database` sends BEGIN and COMMIT itself. Autocommit ends when a connection is given back.
    if engine.name == "postgresql":
        return engine.execution_options(isolation_level="AUTOCOMMIT")
    return engine


def _sqlite(url: URL) -> Engine:
    options: dict[str, Any] = {"pool_size": 8, "max_overflow": -1, "pool_use_lifo": True}
    if url.database in (None, "", ":memory:"):
        options = {"poolclass": StaticPool}
    elif "uri" not in url.query:
        path = Path(str(url.database)).absolute()
        if not path.parent.is_dir():
            raise InvalidInputError(f"The folder {path.parent} does not exist. Create it first.")
        if path.is_dir():
            raise InvalidInputError(f"{path} is a folder. Name a database file inside it.")
        url = url.set(database=str(path))
    engine = create_engine(
        url,
        isolation_level="AUTOCOMMIT",
        pool_reset_on_return=None,
        connect_args={"timeout": BUSY_SECONDS, "check_same_thread": False},
        **options,
    )

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _record: object) -> None:
        connection.execute("PRAGMA synchronous=FULL")
        # Without secure_delete, every update leaves old bytes in the file that erase cannot reach.
        connection.execute("PRAGMA secure_delete=ON")

    return engine


def _postgres(url: URL) -> Engine:
    defaults = {"connect_timeout": "10", "client_encoding": "utf8"}
    try:
        return create_engine(
            url.set(query={**defaults, **url.query}),
            isolation_level="AUTOCOMMIT",
            # Prepared statements are connection state, which a transaction pooler does not keep.
            connect_args={"prepare_threshold": None},
            pool_reset_on_return=None,
            pool_size=10,
            max_overflow=10,
            pool_use_lifo=True,
        )
    except ImportError as error:
        raise MissingExtraError.of("PostgreSQL", "postgres") from error
