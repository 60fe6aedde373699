"""What a caller is told about model calls: their records and their views."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice

from langchain_core.messages import BaseMessage, HumanMessage, UsageMetadata

from ..errors import InvalidInputError, NotFoundError
from ..times import to_datetime
from ..tree.tree import NODE_PREFIX, Tree
from ..validation import check_count
from ..view.forms import Style, as_flagged
from ..view.tool_pairs import pair_up
from ..view.view import rendered, with_prompt
from .log import (
    TOKEN_PARTS,
    CallLog,
    PrefixChange,
    Purpose,
    Sent,
    StoredCall,
    billed,
    prompt_of,
    with_numbers,
)

CALL_PREFIX = "call:"
_Read = dict[str, tuple[str, BaseMessage]]
"""The role and the message of each body that has been read, by its digest."""


@dataclass(frozen=True)
class ModelCall:
    """The record of one model call. `Session.view` gives the messages that it was sent."""

    id: str
    created_at: datetime
    purpose: Purpose
    model: str | None
    message_id: str | None
    """The answer's. None for side work, a call that failed, or an answer that we did not see."""
    usage: UsageMetadata | None = field(hash=False)
    """The tokens that the model provider reported, or our estimate if a stop came before that."""
    tokens: dict[str, int] = field(hash=False)
    """Our own count of the request's "system", "tools", "summary" and "messages"."""
    prefix_change: PrefixChange | None
    """The earliest thing that changed, if the request did not extend its agent's last one."""
    agent: str | None
    seconds: float | None
    """How long it took. None for a call that we did not hear."""
    error: str | None
    """The class of the exception that ended it. A stop or a cancel is no error."""


def recorded_calls(
    tree: Tree, limit: int | None, before: ModelCall | str | None
) -> list[ModelCall]:
    if limit is not None:
        check_count(limit, "limit", 0)
    log = CallLog(tree)
    end = None if before is None else _find(tree, log, before).number
    return [_described(log, call) for call in islice(log.newest_first(end), limit)][::-1]


def view_of(tree: Tree, name: ModelCall | str | None) -> list[BaseMessage]:
    log = CallLog(tree)
    if (call := _latest(tree, log) if name is None else _find(tree, log, name)) is None:
        return []
    return _view(tree, log, call, log.sent(call), {})


def every_view(tree: Tree) -> Iterator[tuple[ModelCall, list[BaseMessage]]]:
    """Each call with its view, oldest first. The views share messages, so change none."""
    log, read = CallLog(tree), _Read()
    for call, sent in log.oldest_first():
        yield _described(log, call), _view(tree, log, call, sent, read)


def _view(tree: Tree, log: CallLog, call: StoredCall, sent: Sent, read: _Read) -> list[BaseMessage]:
    setup, unread = log.setup(call), [digest for digest in sent.bodies if digest not in read]
    bodies = tree.bodies.load(unread, (item.body for item in tree.cached("").items))
    read |= {digest: (bodies[digest].role, bodies[digest].message()) for digest in unread}
    messages = [read[digest][1] for digest in sent.bodies]
    if setup.purpose == "other":
        return []
    if setup.style is None:
        return [HumanMessage(prompt_of(log.part(setup.prompt), messages))]

    style, forms, pairs = Style(*setup.style), [ord(f) - 48 for f in sent.forms], pair_up(messages)
    roles = [read[digest][0] for digest in sent.bodies]
    notes = {index: log.part(digest) for index, digest in setup.notes}
    shown = rendered(messages, roles, pairs, forms, style, notes)
    view = [
        message if index is None else as_flagged(message, forms[index])
        for index, message in zip(shown.origins, shown.messages, strict=True)
    ]
    system, view = with_prompt(log.part(setup.system), log.part(setup.prompt), view)
    return [system, *view] if system else view


def _described(log: CallLog, call: StoredCall) -> ModelCall:
    setup, data = log.setup(call), call.data
    return ModelCall(
        f"{CALL_PREFIX}{call.number}",
        to_datetime(call.created_at),
        setup.purpose,
        setup.model or setup.asked,
        data.message_id,
        billed(with_numbers(setup.usage_shape, iter(data.usage))),
        dict(zip(TOKEN_PARTS, data.tokens, strict=True)),
        data.prefix_change,
        setup.agent or None,
        None if data.milliseconds is None else data.milliseconds / 1000,
        data.error,
    )


def _latest(tree: Tree, log: CallLog) -> StoredCall | None:
    """The call that wrote the current branch's last answer, or else the newest for any answer."""
    last = next((i.body.id for i in reversed(tree.head().items) if i.body.role == "ai"), None)
    newest = None
    for call in log.newest_first():
        if last and call.data.message_id == last:
            return call
        if newest is None and log.setup(call).purpose == "answer":
            newest = call
    return newest


def _find(tree: Tree, log: CallLog, name: ModelCall | str) -> StoredCall:
    if isinstance(name, ModelCall):
        # Every session numbers its calls from 1, and does so again after it is cleared.
        if to_datetime((call := _find(tree, log, name.id)).created_at) != name.created_at:
            raise NotFoundError(f"This {name.id} is not a call of session {tree.session.id!r}.")
        return call
    if not isinstance(name, str):
        raise InvalidInputError(f"Pass a ModelCall, its id or its answer's id, not {name!r:.80}.")
    number = name.removeprefix(CALL_PREFIX)
    if number != name and number.isdecimal() and 0 < int(number[:18]) <= tree.session.last_call:
        return log.get(int(number))
    answer = name
    if name.startswith(NODE_PREFIX):
        answer = str(next(body.id for _, body in tree.with_bodies([tree.find(name)])))
    if found := next((c for c in log.newest_first() if c.data.message_id == answer), None):
        return found
    raise NotFoundError(f"Session {tree.session.id!r} has no record of a call for {name!r}.")
