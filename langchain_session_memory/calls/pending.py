"""Learning the answer to a call, and holding its record and its seals until the next commit."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatGeneration, LLMResult
from langchain_core.tracers.context import register_configure_hook

from langchain_session_memory.calls.format import Call
from langchain_session_memory.calls.log import CallLog
from langchain_session_memory.checkpoints.save import Address
from langchain_session_memory.concurrency import new_lock
from langchain_session_memory.errors import SessionMemoryError
from langchain_session_memory.runs.context import PlacedMessages, RunContext
from langchain_session_memory.runs.state import Caller
from langchain_session_memory.tree.bodies import Body
from langchain_session_memory.tree.tree import Tree
from langchain_session_memory.tree.unit_of_work import Trees
from langchain_session_memory.tree.window import LoadedWindow, WindowItem
from langchain_session_memory.view import seals
from langchain_session_memory.view.forms import WHOLE
from langchain_session_memory.view.model_rules.content import may_be_bound
from langchain_session_memory.view.seals import (
    AS_IS,
    Preamble,
    SealedView,
    Sealer,
    correction,
    place_name,
    seal_name,
    traits,
)
from langchain_session_memory.view.tokens import followed_by
from langchain_session_memory.view.tool_pairs import drop_lone_server_blocks
from langchain_session_memory.view.view import MeasuredView

logger = logging.getLogger(__name__)
_making = new_lock()


def answers_in(response: LLMResult) -> list[BaseMessage]:
    firsts = (choices[0] for choices in response.generations if choices)
    return [first.message for first in firsts if isinstance(first, ChatGeneration)]


class Watcher(BaseCallbackHandler):
    run_inline = True

    def __init__(self) -> None:
        self.requests: list[list[BaseMessage]] = []
        self.answers: list[BaseMessage] = []
        self.errors: list[BaseException] = []

    def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], **_: Any
    ) -> None:
        self.requests += messages

    def on_llm_end(self, response: LLMResult, **_: Any) -> None:
        self.answers += answers_in(response)

    def on_llm_error(self, error: BaseException, **_: Any) -> None:
        self.errors.append(error)


_current: ContextVar[Watcher | None] = ContextVar("session_memory_watcher", default=None)
register_configure_hook(_current, inheritable=False)


@contextmanager
def watching() -> Iterator[Watcher]:
    token = _current.set(watcher := Watcher())
    try:
        yield watcher
    finally:
        _current.reset(token)


_LOOK_BACK = 256


@dataclass(eq=False)
class Handout:
    """A list that was given out for a model call whose answer we see only once it is saved."""

    address: Address
    last: Body | None
    last_node: int
    """The session's newest node at the time."""
    digest: int
    preamble: Preamble
    known: dict[int, int | None]
    """The process's seals of the session, which learn of a new one at once."""
    call: Call | None = None
    ambiguous: bool = False
    """Whether the same step sent the same messages in another request, as parallel nodes do."""

    def followers(self, items: Sequence[WindowItem]) -> Sequence[WindowItem]:
        """The items after the list's last message, if all are newer than the list."""
        last, alike = self.last, None
        for index in range(len(items) - 1, max(len(items) - _LOOK_BACK, -1), -1):
            body = items[index].body
            if last and body.id == last.id:
                return items[index + 1 :]
            # A chain's input has one id in the prompt, and another when the chat history saves it.
            if last and not alike and traits(body).digest == traits(last).digest:
                alike = items[index + 1 :]
            if 0 < items[index].seq <= self.last_node:
                return alike or ()
        return (alike or ()) if last else items

    def is_before(self, checkpoint: Address) -> bool:
        """Whether its step had ended by this checkpoint. No id stands for the end of the graph."""
        ns, own = self.address
        if ns != checkpoint.ns or not own:
            return False
        return checkpoint.id is None or own < checkpoint.id


def _saved_as(heard: BaseMessage | None, following: Sequence[WindowItem]) -> BaseMessage:
    """The answer under the id that it is saved with. A parser's text is saved with a new one."""
    first = following[0].body
    if heard is None:
        return first.message()
    is_saved = any(item.body.id == heard.id for item in following)
    return heard if is_saved else heard.model_copy(update={"id": first.id})


class Pending:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._handouts: list[Handout] = []
        self._calls: list[tuple[Call, str]] = []
        self._seals: dict[int, int] = {}
        self.made: dict[int, int] = {}
        """Every seal of the run, since the cache may drop one before it is committed."""

    def add(self, call: Call, ns: str) -> None:
        with self._lock:
            self._calls.append((call, ns))

    def note_stop(self, drafts: Sequence[BaseMessage]) -> bool:
        """End the open calls, and say if there were any. `drafts` are the partial answers."""
        with self._lock:
            made = [*(call for call, _ in self._calls), *(h.call for h in self._handouts)]
            stopped = [call for call in made if call and call.is_open]
            for call in stopped:
                call.is_open = False
            if len(stopped) == len(drafts) == 1:
                stopped[0].answer = drafts[0]
            return bool(stopped)

    def seal(self, known: dict[int, int | None], new: dict[int, int]) -> None:
        with self._lock:
            for kept in (self._seals, self.made, known):
                kept.update(new)

    def hand_out(self, new: Handout) -> None:
        """The list before it in the same namespace can get no answer any more."""
        with self._lock:
            for old in list(self._handouts):
                if old.address.ns == new.address.ns and bool(old.call) == bool(new.call):
                    rivals = old.address == new.address and old.address.id and old.call
                    differs = (old.digest, old.preamble) != (new.digest, new.preamble)
                    new.ambiguous = bool(rivals and (differs or old.ambiguous))
                    self._close(old)
            self._handouts.append(new)

    def refused(self, call: Call) -> None:
        """The call that was handed out gets no answer, so the next one is not its rival."""
        with self._lock:
            for handout in [h for h in self._handouts if h.call is call]:
                self._close(handout)

    def link(self, ns: str, items: Sequence[WindowItem]) -> None:
        """Find the answers to what was handed out, among a later list of the same namespace."""
        with self._lock:
            for handout in [h for h in self._handouts if h.address.ns == ns]:
                following, digest = handout.followers(items), handout.digest
                if handout.call:
                    if not following or following[0].body.role != "ai":
                        continue
                    handout.call.answer = _saved_as(handout.call.answer, following)
                    following = following[:1]
                    self._close(handout)
                for own in (traits(item.body) for item in following if not handout.ambiguous):
                    name = seals.seal_name(own, handout.preamble)
                    if handout.call or handout.known.get(name) is None:
                        self.seal(handout.known, seals.seals_of(digest, own, handout.preamble))
                    digest = followed_by(digest, own.digest)

    def due(self, at: Address | None = None) -> "Due":
        """What a write takes along. `at` is the checkpoint that it saves; None ends every call."""
        return Due(self, at)

    def take(self, tree: Tree, due: "Due") -> None:
        ns = due.at.ns if due.at else ""
        with self._lock:
            self.link(ns, tree.cached(ns).items)
            for handout in list(self._handouts):
                if handout.call and (due.at is None or handout.is_before(due.at)):
                    self._close(handout)
            waiting, self._calls = self._calls, []
            for entry in waiting:
                (self._calls if entry[0].is_open else due.calls).append(entry)
            due.seals.update(self._seals)
            self._seals = {}

    def flush(self, trees: Trees, run: RunContext) -> None:
        """Write what is pending now, since no commit of ours is going to happen."""
        try:
            trees.write(run.session_id, lambda _: None, run.caller, calls=self.due())
        except SessionMemoryError as error:
            logger.warning("A model call was not recorded: %s", error)

    def _close(self, handout: Handout) -> None:
        self._handouts.remove(handout)
        if handout.call:
            self._calls.append((handout.call, handout.address.ns))


@dataclass
class Due:
    """The calls and seals that one write has taken. It may be run again, so they add up."""

    pending: Pending
    at: Address | None
    calls: list[tuple[Call, str]] = field(default_factory=list)
    seals: dict[int, int] = field(default_factory=dict)
    first: int = 0
    """The lowest number that a try has given to a call."""

    def has_any(self) -> bool:
        return bool(self.calls or self.seals)

    def store(self, tree: Tree) -> None:
        self.pending.take(tree, self)
        tree.calls.put_seals(self.seals, tree.secret)
        # An earlier try may have been committed, with only the answer to its commit lost.
        last = tree.session.last_call
        self.first = min(self.first or last + 1, last + 1)
        since = tree.calls.between(self.first, last) if self.first <= last else ()
        log, stored = CallLog(tree), {row.created_at for row in since}
        for call, ns in self.calls:
            if call.created_at not in stored:
                log.add(call, ns)


def pending_of(caller: Caller) -> Pending:
    """What is pending in the caller's run. A caller with no run gets a new one."""
    if not (state := caller.run_state):
        return Pending()
    with _making:
        state.pending = state.pending or Pending()
        return state.pending


_SESSION_BYTES, _SEAL_BYTES = 1000, 130


class Listing(NamedTuple):
    """The items of a history, and how the session stood when they were read."""

    items: Sequence[WindowItem]
    epoch: int
    last_node: int
    erased: bool

    @classmethod
    def of(cls, tree: Tree, loaded: LoadedWindow) -> "Listing":
        items = [item for item in loaded.items if item.body.is_message]
        return cls(items, tree.session.epoch, tree.session.last_node, tree.session.erased)


def _as_is(listed: Listing | PlacedMessages) -> Preamble:
    return AS_IS._replace(epoch=listed.epoch if listed.erased else 0)


class KnownSeals:
    def __init__(self, trees: Trees) -> None:
        self._trees = trees
        self._sessions = trees.caches.views

    def adopt(
        self, run: RunContext, placed: PlacedMessages, preamble: Preamble, pending: Pending
    ) -> None:
        """Seal the last answer with the request that was made at its place, if it has no seal."""
        items = placed.items
        index = next((i for i in reversed(range(len(items))) if items[i].body.role == "ai"), None)
        if index is not None and (answer := traits(items[index].body)).name:
            name, place = seal_name(answer, preamble), place_name(items[:index])
            known = self.named(run, placed.epoch, [name, place])
            if known[name] is None and (request := known[place]):
                pending.seal(known, {name: followed_by(request, answer.digest), place: 0})

    def named(
        self, run: RunContext, epoch: int, names: list[int], pending: Pending | None = None
    ) -> dict[int, int | None]:
        """The session's known seals, with those of these names. None marks a name with none."""
        key, made = (run.session_id, epoch, KnownSeals), (pending or pending_of(run.caller)).made
        if (known := self._sessions.get(key)) is None:
            known = {}
        known.update({name: made[name] for name in names if name in made})
        if missing := [name for name in names if name not in known]:
            found = self._trees.read(
                run.session_id,
                lambda tree: tree.calls.seals_of(missing, tree.secret),
                run.caller,
            )
            for name in missing:
                known.setdefault(name, found.get(name))
        self._sessions.put(key, known, _SESSION_BYTES + _SEAL_BYTES * len(known))
        return known  # type: ignore[no-any-return]

    def as_is(
        self, run: RunContext, listed: Listing | PlacedMessages, messages: Sequence[BaseMessage]
    ) -> SealedView:
        paired = list(messages)
        drop_lone_server_blocks(paired, [item[0].role for item in listed.items])
        shown, forms = list(enumerate(paired)), [WHOLE] * len(messages)
        look_up = partial(self.named, run, listed.epoch)
        return Sealer(_as_is(listed), None).after(listed.items, messages, shown, forms, look_up)[1]

    def history(self, run: RunContext, listing: Listing) -> list[BaseMessage]:
        messages = [item.body.message() for item in listing.items]
        bound = any(map(may_be_bound, messages))
        return self.as_is(run, listing, messages).messages if bound else messages

    def correction(self, run: RunContext, view: MeasuredView) -> int:
        """How much more than we do the model provider counts of a list that is sent as it is."""
        return correction(view, self.as_is(run, view.placed, view.placed.messages).reported)

    def handout(
        self, run: RunContext, listed: Listing | PlacedMessages, view: SealedView | None = None
    ) -> Handout:
        """What lets the answers that follow these items be sealed."""
        view = view or self.as_is(run, listed, [item.body.message() for item in listed.items])
        last = listed.items[-1].body if listed.items else None
        known = self.named(run, listed.epoch, [])
        return Handout(run.address, last, listed.last_node, view.digests[-1], _as_is(listed), known)
