"""Counting tokens: hearing every call of a leased run, and reading an account.

A call is counted when its record is stored. One whose record cannot be goes through `count_rest`.
"""

import logging
import math
import zlib
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from datetime import datetime
from functools import partial
from typing import Any, Literal, cast, get_args
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage, UsageMetadata
from langchain_core.outputs import LLMResult
from langchain_core.runnables import ensure_config
from langchain_core.tracers.context import register_configure_hook

from ..errors import InvalidInputError, StorageError
from ..messages import to_json
from ..owners import Owner
from ..runs.model_call import LiveCall
from ..runs.run import meters_of
from ..runs.state import Caller
from ..storage.codec import on_damage
from ..storage.sql import Transaction
from ..storage.tables import sessions, usage
from ..storage.tables.usage import Account, Spent
from ..times import time_range
from ..tree.cache import Cache
from ..tree.tree import Tree
from ..tree.unit_of_work import Trees
from ..view.tokens import Tokens, estimate
from .listening import Hearing, is_followed
from .log import Call, CallLog, accounts_of, payer_of, spent, with_numbers
from .pending import Pending

logger = logging.getLogger(__name__)

By = Literal["model", "agent"]
_ambient: ContextVar[BaseCallbackHandler | None] = ContextVar("session_memory_meter", default=None)
register_configure_hook(_ambient, inheritable=False)


class Meter(Hearing):
    """Hears every model call of a leased run, whoever makes it."""

    def __init__(self, live: Callable[[UUID], LiveCall]) -> None:
        super().__init__()
        self._live = live
        self._ended: list[tuple[Spent | None, set[str]]] = []
        """For each call, its tokens and its `counted_in`. Its answer is not kept."""
        self._requests: dict[UUID, tuple[list[BaseMessage], Any]] = {}
        """The messages and the tools of each call that is under way."""
        self.is_on = False
        self.pending = Pending()
        """What the graphs that run under the lease have not stored yet."""

    @property
    def has_heard(self) -> bool:
        return bool(self._ended)

    def turn(self, *, on: bool, among_others: bool = False) -> None:
        """While any run is open in this context, `_Ambient` looks for calls that we would miss."""
        self.is_on = on
        _ambient.set(_Ambient() if on or among_others else None)

    def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], *, run_id: UUID, **given: Any
    ) -> None:
        self.begin(run_id, messages[0], given).live = self._live(run_id)
        self._requests[run_id] = messages[0], (given.get("invocation_params") or {}).get("tools")

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        super().on_llm_end(response, run_id=run_id)
        self._close(run_id)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        super().on_llm_error(error, run_id=run_id)
        self._close(run_id)

    def end_cancelled(self) -> None:
        """A cancelled call tells no callback. One that has sent nothing may never have begun."""
        for run_id, heard in list(self.calls.items()):
            if heard.live and (heard.live.parts or heard.live.received or heard.usage):
                heard.end()
                self._close(run_id)

    def count_rest(self, trees: Trees, session_id: str, owner: Owner) -> None:
        rest = [tokens for tokens, counted in self._ended if tokens and session_id not in counted]
        _count(trees, session_id, owner, rest)

    def _close(self, run_id: UUID) -> None:
        request = self._requests.pop(run_id, None)
        if heard := self.calls.pop(run_id, None):
            if request and heard.live and heard.is_cut_before_its_report:
                heard.estimate = _estimate(*request, heard.live.received)
            self._ended.append((Call.other(heard).spent(), heard.counted_in))
            if not heard.is_recorded:
                self.pending.overheard(heard)


def _estimate(messages: list[BaseMessage], tools: Any, received: int) -> UsageMetadata:
    """Most providers report at a stream's end, so without this a late stop would make it free."""
    tokens = Tokens(estimate, Cache(0))  # This may run on an event loop, so it loads no tokenizer.
    read = sum(map(tokens.message, messages)) + (estimate(to_json(tools)) if tools else 0)
    written = math.ceil(received / 4)
    report: Any = {
        "input_tokens": read,
        "output_tokens": written,
        "total_tokens": read + written,
        "input_token_details": {"estimated": read},
        "output_token_details": {"estimated": written},
    }
    return cast(UsageMetadata, report)


def enclosing_meter() -> Meter | None:
    """The meter of the leased run in one of whose nodes or tools the caller is.

    A step may replace its config's callbacks or its `configurable`, so both are looked at. An
    open `with` block proves nothing: a generator's stays open while other users' code runs.
    """
    config = ensure_config()
    callbacks: Any = config["callbacks"]
    held = [*meters_of(config), *(getattr(callbacks, "handlers", callbacks) or ())]
    return next((each for each in reversed(held) if isinstance(each, Meter) and each.is_on), None)


class _Ambient(BaseCallbackHandler):
    """Hands a meter the calls that nobody else hears. LangChain calls it after all the others."""

    run_inline = True
    ignore_chain = True

    def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], *, run_id: UUID, **given: Any
    ) -> None:
        if not is_followed(run_id) and (meter := enclosing_meter()):
            meter.begin(run_id, messages[0], given)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        if meter := enclosing_meter():
            meter.on_llm_end(response, run_id=run_id)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        if meter := enclosing_meter():
            meter.on_llm_error(error, run_id=run_id)


def count_rest(trees: Trees, session_id: str, owner: Owner, calls: Iterable[Call]) -> None:
    """Count those of the calls that got no record, as when the session was deleted meanwhile."""
    rest = (call.spent() for call in calls if session_id not in call.heard.counted_in)
    _count(trees, session_id, owner, list(filter(None, rest)))


def _count(trees: Trees, session_id: str, owner: Owner, calls: list[Spent]) -> None:
    def work(tx: Transaction) -> None:
        row, began = sessions.find(tx, session_id, lock=True), calls[0].created_at
        if row and row.created_at <= began:
            accounts = accounts_of(row)
        else:  # An owner who was deleted has no account any more, and must not get a new one.
            accounts = [each for each in Account.all_of(owner) if usage.exists(tx, each)]
        usage.add(tx, trees.codec, accounts, calls, began)

    try:
        if calls:
            trees.database.write(session_id, work)
    except StorageError as error:
        logger.warning("The usage of %d model calls was not counted: %s", len(calls), error)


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
        uncounted = partial(sessions.uncounted, user_id=caller.user_id)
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
    usage.add(tree.tx, tree.codec, accounts_of(session), filter(None, calls), session.created_at)
    session.is_counted = True


def follow_owner(tree: Tree) -> None:
    """A session's usage goes with it to a new owner."""
    count_old_calls(tree)
    usage.move(tree.tx, tree.session.id, tree.found.owner, tree.session.owner)
