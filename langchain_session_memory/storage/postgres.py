"""PostgreSQL's time limits for a write, and what became of a commit that got no answer."""

import time
from collections.abc import Sequence
from functools import cache
from typing import Any

from sqlalchemy import TextClause, text

from langchain_session_memory.concurrency import waiting
from langchain_session_memory.errors import UnavailableError
from langchain_session_memory.storage.transaction import Transaction

LOCK_SECONDS = 20
_LIMITS = {
    "lock_timeout": f"{LOCK_SECONDS}s",
    # A worker that freezes or loses its network in mid-write must not keep a session locked.
    "idle_in_transaction_session_timeout": "30s",
}
_UNSET = text("SELECT name FROM pg_settings WHERE name = ANY(:names) AND source = 'default'")

# After a crash or a failover the server gives out transaction ids again, so its answer would be
# about another transaction. A crash keeps the start time, but resets the statistics.
_OUTCOME = text(
    "SELECT CASE WHEN date_part('epoch', pg_postmaster_start_time()) = :started "
    "AND coalesce(date_part('epoch', stats_reset), 0) < :began THEN txid_status(:id) END "
    "FROM pg_stat_bgwriter"
)


def unset_limits(tx: Transaction) -> dict[str, str]:
    """Our defaults for the limits that neither the URL, the role nor the server sets."""
    return {name: _LIMITS[name] for name in tx.column(_UNSET, names=list(_LIMITS))}


def is_unavailable(error: Any) -> bool:
    """Whether psycopg's error is a lock's timeout or a failure to connect."""
    from psycopg import OperationalError

    return isinstance(error, OperationalError) and error.sqlstate in (None, "55P03")


def was_committed(tx: Transaction, receipt: Sequence[Any]) -> bool:
    """Ask on a new connection what became of a write. False if the server cannot tell."""
    deadline = time.monotonic() + LOCK_SECONDS
    values = dict(zip(("id", "started", "began"), receipt, strict=False))
    while (status := tx.value(_OUTCOME, **values)) == "in progress":
        if time.monotonic() > deadline:
            raise UnavailableError("A commit got no answer, and the server has not finished it.")
        with waiting():
            time.sleep(0.05)
    return bool(status == "committed")


@cache
def opening(*limits: tuple[str, str]) -> TextClause:
    """The first statement of a write. It gives its receipt, and sets the limits.

    They last for the transaction only, because a pooler or a user's engine shares the connection.
    """
    settings = "".join(f", set_config('{name}', '{value}', true)" for name, value in limits)
    return text(
        "SELECT txid_current(), date_part('epoch', pg_postmaster_start_time()), "
        f"date_part('epoch', now()){settings}"
    )
