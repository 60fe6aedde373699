"""Counting tokens: hearing every call of a leased run, and reading an account.

A call is counted when its record is stored. What a leased run cannot record, its `Meter` counts.
"""

import logging
import zlib
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Any, Literal, get_args
from uuid import UUID

from langchain_core.messages import UsageMetadata
from langchain_core.outputs import LLMResult

from ..errors import InvalidInputError, StorageError
from ..owners import USER, Owner
from ..runs.model_call import LiveCall
from ..runs.state import Caller
from ..storage.codec import on_damage
from ..storage.sql import Transaction
from ..storage.tables import sessions, usage
from ..storage.tables.usage import Account
from ..times import time_range
from ..tree.tree import Tree
from ..tree.unit_of_work import Trees
from .listening import Hearing
from .log import Call, CallLog, accounts_of, payer_of, spent, with_numbers
from .pending import Pending

logger = logging.getLogger(__name__)

By = Literal["model", "agent"]


class Meter(Hearing):
    """Hears every model call of a leased run, whoever makes it."""

    def __init__(self, live: Callable[[UUID], LiveCall]) -> None:
        super().__init__()
        self._live = live
        self.pending = Pending()
        """What the graphs that run under the lease have not stored yet."""

    def on_chat_model_start(self, *_: Any, run_id: UUID, **given: Any) -> None:
        heard = self.begin(run_id, given.get("metadata"))
        heard.live = self._live(run_id)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        super().on_llm_end(response, run_id=run_id)
        self._offer(run_id)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        super().on_llm_error(error, run_id=run_id)
        self._offer(run_id)

    def end_cancelled(self) -> None:
        """A cancelled call tells no callback. One that has sent nothing may never have begun."""
        for run_id, heard in list(self.calls.items()):
            if heard.seconds is None and heard.live and (heard.live.parts or heard.usage):
                heard.end()
                self._offer(run_id)

    def count_rest(self, trees: Trees, session_id: str, owner: Owner) -> None:
        """Count the calls that have no record here, as when the session was deleted meanwhile."""
        rest = (Call.other(h) for h in list(self.calls.values()) if session_id not in h.counted_in)
        if not (calls := [found for call in rest if (found := call.spent())]):
            return

        def work(tx: Transaction) -> None:
            row = sessions.find(tx, session_id, lock=True)
            if row and row.created_at <= calls[0].created_at:
                usage.add(tx, trees.codec, accounts_of(row), calls)
            else:  # An owner who was deleted has no account any more, and must not get a new one.
                usage.add(
                    tx,
                    trees.codec,
                    [a for a in Account.all_of(owner) if usage.exists(tx, a)],
                    calls,
                )

        try:
            trees.database.write(session_id, work)
        except StorageError as error:
            logger.warning("The usage of %d model calls was not counted: %s", len(calls), error)

    def _offer(self, run_id: UUID) -> None:
        if (heard := self.calls.get(run_id)) and not heard.is_recorded:
            self.pending.overheard(heard)


def usage_of(
    trees: Trees,
    account: Account,
    caller: Caller,
    since: datetime | None,
    until: datetime | None,
    by: By,
) -> dict[str, UsageMetadata]:
    if by not in get_args(By):
        raise InvalidInputError(f"by is 'model' or 'agent', not {by!r:.80}.")
    during = time_range(since, until)
    if account.scope == "session":
        row = trees.read(account.owner, lambda tree: tree.session, caller)
        old = [row.id] if row.last_call and not row.is_counted else []
    else:  # A session is counted when it gets a group, so only a user can have any that are not.
        uncounted = partial(sessions.uncounted, user_id=caller.owner.get(USER))
        old = trees.database.read(uncounted) if caller.user_id else []
    for name in old:
        trees.write(name, count_old_calls, create=False)
    return trees.database.read(lambda tx: usage.totals(tx, trees.codec, account, by, during))


def count_old_calls(tree: Tree) -> None:
    """Count what schema version 2 recorded. The migration could not, since it has no serde."""
    session, log, calls = tree.session, CallLog(tree), []
    if session.is_counted:
        return
    with on_damage(partial(logger.warning, "Some usage of session %r is lost: %s", session.id)):
        for call in (call for call in log.newest_first() if not call.data.tag):
            setup, tag = log.setup(call), zlib.crc32(f"{session.id} {call.number}".encode()) >> 1
            report = with_numbers(setup.usage_shape, iter(call.data.usage))
            calls.append(
                spent(
                    call.created_at,
                    tag,
                    setup.model or setup.asked,
                    payer_of(setup.purpose, setup.agent),
                    report,
                )
            )
    usage.add(tree.tx, tree.codec, accounts_of(session), filter(None, calls))
    session.is_counted = True


def follow_owner(tree: Tree) -> None:
    """A session's usage goes with it to a new owner."""
    count_old_calls(tree)
    usage.move(tree.tx, tree.session.id, tree.found.owner, tree.session.owner)
