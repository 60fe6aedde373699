"""Appending to a session from outside a graph, with the compaction that a graph's turn would do."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

from langchain_core.messages import (
    BaseMessage,
    MessageLikeRepresentation,
    RemoveMessage,
    convert_to_messages,
    message_chunk_to_message,
)
from langchain_core.prompt_values import PromptValue

from ..calls.log import CallLog
from ..calls.pending import Listing, RunCalls
from ..checkpoints import edits
from ..checkpoints.save import save_update
from ..compaction.compactor import Compactor
from ..errors import InvalidInputError
from ..messages import is_summary, with_id
from ..runs.context import RunContext
from ..runs.own_edits import OwnStep, edit_messages
from ..times import to_micros
from ..tree.summaries import state_at, window_at
from ..tree.tree import NODE_PREFIX, Tree
from ..tree.unit_of_work import Trees
from ..validation import check_id
from ..view.model_rules.content import may_be_bound
from ..view.seals import correction
from ..view.view import Measurer
from .parts import Parts
from .records import Node, nodes_of

T = TypeVar("T")


Messages = MessageLikeRepresentation | Iterable[MessageLikeRepresentation] | PromptValue

_ROLES = ("human", "user", "ai", "assistant", "system", "developer")


def to_message(item: Any) -> BaseMessage:
    try:
        message = message_chunk_to_message(convert_to_messages([item])[0])
    except Exception as error:
        cause = str(error).partition("\n")[0][:300]
        raise InvalidInputError(f"{item!r:.80} is not a message: {cause}") from error
    if isinstance(message, RemoveMessage):
        raise InvalidInputError(
            "A RemoveMessage only works in a graph. Use checkout() to rewind, or erase()."
        )
    if message.id and check_id(message.id, "message id").startswith(NODE_PREFIX):
        raise InvalidInputError(f"The id {message.id!r} has the reserved prefix {NODE_PREFIX!r}.")
    return message


def to_messages(given: Any) -> list[BaseMessage]:
    """A message with no id gets one on a copy, so that the caller's object does not change."""
    if isinstance(given, PromptValue):
        given = given.to_messages()
    is_pair = isinstance(given, tuple) and len(given) == 2 and given[0] in _ROLES
    if is_pair or isinstance(given, str | BaseMessage | Mapping) or not isinstance(given, Iterable):
        given = [given]
    return [with_id(to_message(item)) for item in given]


def listing_at(trees: Trees, run: RunContext, leaf: str | None) -> Listing:
    def work(tree: Tree) -> Listing:
        return Listing.of(tree, window_at(tree, None if leaf is None else tree.find(leaf)))

    return trees.read(run.session_id, work, run.caller)


def update(trees: Trees, run: RunContext, message: BaseMessage) -> None:
    step = OwnStep.of(trees, run)

    def work(tree: Tree) -> None:
        edits.update(tree, tree.find(str(message.id)), message, inside=bool(step))

    edit_messages(trees, run, step, work)


def append(
    parts: Parts,
    run: RunContext,
    messages: Messages,
    parent: str | None,
    created_at: datetime | None,
    listed: Sequence[Listing],
) -> list[Node]:
    """Append the messages. `listed` holds the history that the caller read last, if any."""
    if not isinstance(created_at, datetime | None):
        raise InvalidInputError(f"created_at is a datetime, not {created_at!r:.80}.")
    given = [message for message in to_messages(messages) if not is_summary(message)]
    if not given:
        return []
    trees, calls, compactor = parts.trees, RunCalls(parts.trees, run), parts.compactor
    step = OwnStep.of(trees, run)

    def work(tree: Tree) -> tuple[list[Node], str | None]:
        under = None if parent is None else tree.find(parent)
        time = to_micros(created_at) if created_at else None
        seqs = edits.append(tree, given, under, time, inside=bool(step))
        if run.caller.run_state and not run.saves:  # A chain has got to its end.
            tree.session.failed = False
        return nodes_of(tree, list(map(tree.node, seqs))), tree.session.checkpoint

    if any(_needs_seal(message, compactor) for message in given):
        listing = listed[0] if listed else listing_at(trees, run, parent)
        calls.expect(listing, calls.as_is(listing))
    added, saved = edit_messages(trees, run, step, work, calls.pending.due())
    # The run that is calling compacts by itself, and a fold would overtake it.
    if compactor and not step and _has_new_summary(parts, compactor, run):
        trees.write(run.session_id, partial(_fold, saved), create=False)
    return added


def _fold(checkpoint_id: str | None, tree: Tree) -> None:
    """Put the stored summary into the head, unless the session has gone on from the checkpoint."""
    if tree.session.checkpoint == checkpoint_id:
        # Only a view's answer is recorded. A graph that makes no view sends its state to the model.
        log = CallLog(tree)
        has_views = any(log.setup(call).purpose == "answer" for call in log.newest_first())
        loaded = (state_at if has_views else window_at)(tree, None)
        if loaded.window != tree.head_window:
            save_update(tree, loaded, keep_tasks=True)


def _needs_seal(message: BaseMessage, compactor: Compactor | None) -> bool:
    """Signed thinking and a reported token count hold only for the history that was sent."""
    return may_be_bound(message) or bool(compactor and getattr(message, "usage_metadata", None))


def _has_new_summary(parts: Parts, compactor: Compactor, run: RunContext) -> bool:
    """Compacts if due. A summary may also have arrived from the background."""
    view = Measurer(parts.tokens).measure(run.read(parts.trees, None))
    reported = RunCalls(parts.trees, run).as_is(view.placed, view.placed.messages).reported
    made = compactor.if_due(run, None, view, correction(view, reported))
    return bool(made or (compactor.settings.background and view.placed.folds))
