"""Learning the answer to a call, and holding its record and its seals until the next commit.

There are two ways to learn an answer. An adapter that makes the call itself *hears* it, through a
`Listener`. Otherwise the answer is *awaited*: it is found in the next list of messages.
"""

import logging
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import accumulate, chain
from operator import itemgetter
from typing import NamedTuple

from langchain_core.messages import BaseMessage

from ..checkpoints.save import Address
from ..concurrency import new_lock
from ..errors import SessionMemoryError
from ..runs.context import PlacedMessages, RunContext
from ..runs.lease import pending_under
from ..tree.bodies import Body
from ..tree.cache import Cache
from ..tree.tree import Tree
from ..tree.unit_of_work import Trees
from ..tree.window import LoadedWindow, WindowItem
from ..view.forms import WHOLE
from ..view.model_rules.content import may_be_bound
from ..view.seals import Preamble, SealedView, Traits, sealed, traits
from ..view.tokens import followed_by, message_digest
from ..view.tool_pairs import drop_lone_server_blocks
from ..view.view import Rendered
from .listening import Heard, Listener
from .log import Call, CallLog

logger = logging.getLogger(__name__)

_LOOK_BACK = 256
_SESSION_BYTES, _SEAL_BYTES = 1000, 130

_making = new_lock()


@dataclass(eq=False)
class Awaited:
    """A list that was given out for a model call, whose answer will follow it in a later list."""

    address: Address
    last: Body | None
    """The list's last message."""
    last_node: int
    """The session's newest node at the time."""
    digest: int
    preamble: Preamble
    call: Call | None
    """The call's record. A history has none, as a program may send it to any number of calls."""
    keeps: Mapping[int, int | None]
    """Stored seals that stay, since an answer from another branch may be appended here again."""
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


class Pending:
    """A run's calls and seals that are not stored yet. Nothing here does I/O."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._awaited: list[Awaited] = []
        self._calls: list[Call] = []
        self._overheard: list[Heard] = []
        self._unsaved: dict[int, int] = {}
        self.seals: dict[int, int] = {}
        """Every seal that the run has made, by name."""

    def add(self, call: Call) -> None:
        with self._lock:
            # If its agent went on, a call was cut short by a timeout, and gets no partial answer.
            for old in () if call.is_open else self._calls:
                if (old.ns, old.line) == (call.ns, call.line) and old.heard.seconds is not None:
                    old.is_open = False
            self._calls.append(call)

    def seal(self, new: dict[int, int]) -> None:
        with self._lock:
            self._unsaved.update(new)
            self.seals.update(new)

    def overheard(self, heard: Heard) -> None:
        """Add a call that no adapter made. It may be the one that a `prompt()` was made for."""
        with self._lock:
            self._overheard.append(heard)

    def hand_over(self, call: Call, items: Sequence[WindowItem]) -> None:
        """Give a record the overheard call that made its answer, or else that had its messages.

        Parallel nodes send the same messages, so the calls of its own task come first.
        """
        saved = call.answer
        with self._lock:
            free = [heard for heard in self._overheard if not heard.is_recorded]
            asked = [heard for heard in free if heard.ns == call.ns and call.is_asked_in(heard)]
            own = [heard for heard in asked if heard.task == call.task]
            made = [h for h in own or free if saved and h.answer and h.answer.id == saved.id]
            if found := made or own or asked:
                call.heard = heard = found[0]
                heard.is_recorded = True
                if heard.answer:
                    newer = _after(call.bodies[-1].id, items) if call.bodies else ()
                    call.answer = _saved_as(heard.answer, newer, saved.id if saved else None)

    def heard(
        self, first: Call, preamble: Preamble, result: Sequence[BaseMessage], listener: Listener
    ) -> None:
        """Add the calls that one request led to. `result` is what the agent got from them.

        A later middleware may drop an answer, or return several, as for a turn that Claude paused.
        """
        with self._lock:  # A save on another thread takes all of them or none, to keep their order.
            self._add_heard(first, preamble, result, listener)

    def _add_heard(
        self, first: Call, preamble: Preamble, result: Sequence[BaseMessage], listener: Listener
    ) -> None:
        made, ids = listener.ended(), [message.id for message in result]
        made = self._without_asides(first, made, ids)
        places = [place for place, message in enumerate(result) if message.type == "ai"]
        # A router's call and the one inside it give one answer, which belongs to the one that paid.
        payer_last = sorted(made, key=lambda heard: bool(heard.usage) and not heard.is_relay)
        source = {heard.answer.id: heard for heard in payer_last if heard.answer}
        kept = {source[ids[place]]: place for place in places if ids[place] in source}
        if places and ids[places[0]] not in source:  # That middleware has written its own answer.
            kept[next((h for h in reversed(made) if h not in kept), Heard())] = places[0]
        for heard in (heard for heard in made if heard not in kept):
            self.add(replace(first.made_as(heard), is_open=first.is_open and heard is made[-1]))
        call, start = first, min(places, default=0)
        for heard, place in sorted(kept.items(), key=itemgetter(1)):
            before = [message.model_copy() for message in result[start:place]]
            ends = ([m.id for m in sent[-len(before) :]] for sent in listener.requests)
            # A later answer is sealed only if its request ended with the answers before it.
            if not before or ids[start:place] in ends:
                more = accumulate([first.digests[-1], *map(message_digest, before)], followed_by)
                call = replace(first, continued=before, digests=[*first.digests[:-1], *more])
                self.seal(preamble.seals(call.digests[-1], Traits.of(result[place])))
            self.add(replace(call.made_as(heard), answer=result[place].model_copy()))

    def _without_asides(self, first: Call, made: list[Heard], ids: list[str | None]) -> list[Heard]:
        """Add the calls in which a later middleware asked something else, and return the rest.

        The tries of a request are by one agent, and open alike. A guard's call does not.
        """
        sure = [h for h in made if (h.answer and h.answer.id in ids) or first.is_sent_by(h)]
        sure = sure or list(filter(first.is_asked_in, made)) or made
        openings = {(heard.agent, heard.opening) for heard in sure}
        tries = [heard for heard in made if (heard.agent, heard.opening) in openings]
        for heard in (heard for heard in made if heard not in tries):
            self.add(Call.other(heard))
        return tries

    def expect(self, new: Awaited) -> None:
        """Await an answer. The list before this one in its namespace can get none any more."""
        with self._lock:
            for old in list(self._awaited):
                if old.address.ns == new.address.ns and bool(old.call) == bool(new.call):
                    are_rivals = old.address == new.address and old.address.id and old.call
                    differs = (old.digest, old.preamble) != (new.digest, new.preamble)
                    new.ambiguous = bool(are_rivals and (differs or old.ambiguous))
                    if are_rivals and _can_be_told_apart(old.call, new.call):
                        old.ambiguous = new.ambiguous
                    else:
                        self._close(old)
            self._awaited.append(new)

    def refused(self, call: Call) -> None:
        """Stop awaiting the call's answer, so that the next try is not taken for a parallel one."""
        with self._lock:
            for awaited in [each for each in self._awaited if each.call is call]:
                self._close(awaited)

    def find_answers(self, ns: str, items: Sequence[WindowItem]) -> None:
        """Look for the awaited answers in a later list of the same namespace, and seal them."""
        with self._lock:
            for awaited in [each for each in self._awaited if each.address.ns == ns]:
                following, digest = awaited.followers(items), awaited.digest
                if call := awaited.call:
                    if not following or following[0].body.role != "ai":
                        continue
                    first = following[0].body
                    call.answer = _saved_as(call.answer or first.message(), following, first.id)
                    following = following[:1]
                    self._close(awaited)
                for own in (traits(item.body) for item in following if not awaited.ambiguous):
                    name = awaited.preamble.seal_name(own)
                    if call or self.seals.get(name, awaited.keeps.get(name)) is None:
                        self.seal(awaited.preamble.seals(digest, own))
                    digest = followed_by(digest, own.digest)

    def note_stop(self, drafts: Sequence[BaseMessage]) -> None:
        """End the open calls. `drafts` are the partial answers."""
        with self._lock:
            made = [*self._calls, *(awaited.call for awaited in self._awaited)]
            stopped = [call for call in made if call and call.is_open]
            for call in stopped:
                call.is_open = False
            if len(stopped) == len(drafts) == 1:
                stopped[0].answer = drafts[0]

    def has_calls(self) -> bool:
        with self._lock:
            return bool(self._calls or self._overheard or any(a.call for a in self._awaited))

    def due(self, at: Address | None = None) -> "Due":
        """What a write takes along. `at` is the checkpoint that it saves; None ends every call."""
        return Due(self, at)

    def take(self, tree: Tree, at: Address | None) -> tuple[list[Call], dict[int, int]]:
        """Remove and return the calls that have ended, and the unsaved seals."""
        ns = at.ns if at else ""
        with self._lock:
            self.find_answers(ns, items := tree.cached(ns).items)
            for awaited in list(self._awaited):
                if awaited.call and (at is None or awaited.is_before(at)):
                    self._close(awaited)
            for call in self._calls:
                if call.overhearer and not (call.is_open or call.heard.is_recorded):
                    call.overhearer.hand_over(call, items)
            calls = sorted(self._calls + self._others(), key=lambda call: call.heard.created_at)
            seals = self._unsaved
            self._calls, self._unsaved = [], {}
            ended: list[Call] = []
            for call in calls:
                (self._calls if call.is_open else ended).append(call)
            return ended, seals

    def _others(self) -> list[Call]:
        """Remove and return the overheard calls that no awaited record can still be for."""
        busy = {awaited.address.ns for awaited in self._awaited if awaited.call}
        free = [heard for heard in self._overheard if not heard.is_recorded]
        self._overheard = [heard for heard in free if heard.ns in busy]
        return [Call.other(heard) for heard in free if heard.ns not in busy]

    def _close(self, awaited: Awaited) -> None:
        self._awaited.remove(awaited)
        if awaited.call:
            self.add(awaited.call)


def _can_be_told_apart(one: Call | None, other: Call | None) -> bool:
    """Whether a leased run is going to hear which answer is whose, in one step of a graph."""
    return bool(one and other and one.overhearer and one.task != other.task)


def _after(message_id: str | None, items: Sequence[WindowItem]) -> Sequence[WindowItem]:
    ids = [item.body.id for item in items[-_LOOK_BACK:]]
    return items[-_LOOK_BACK:][ids.index(message_id) + 1 :] if message_id in ids else ()


def _saved_as(answer: BaseMessage, items: Sequence[WindowItem], other: str | None) -> BaseMessage:
    """The answer under the id that it is saved with. A node may save its text in a new message."""
    answers = [item.body for item in items if item.body.role == "ai"]
    same = chain(
        (body.id for body in answers if body.id == answer.id),
        (body.id for body in answers if body.message().text == answer.text),
    )
    return answer.model_copy(update={"id": next(same, other)})


@dataclass
class Due:
    """The calls and seals that one write has taken. It may be run again, so they add up."""

    pending: Pending
    at: Address | None
    calls: list[Call] = field(default_factory=list)
    seals: dict[int, int] = field(default_factory=dict)
    first: int = 0
    """The lowest number that a try has given to a call."""

    def has_any(self) -> bool:
        return bool(self.calls or self.seals)

    def store(self, tree: Tree) -> None:
        calls, seals = self.pending.take(tree, self.at)
        self.calls += calls
        self.seals |= seals
        if self.seals:
            tree.calls.put_seals(self.seals, tree.secret)
            where = tree.caches.views, tree.session.id, tree.session.epoch
            tree.tx.on_success.append(lambda: _cached_seals(*where).update(self.seals))
        # An earlier try may have been committed, with only the answer to its commit lost.
        last = tree.session.last_call
        self.first = min(self.first or last + 1, last + 1)
        log = CallLog(tree)
        stored = {log.get(number).data.tag for number in range(last, self.first - 1, -1)}
        for call in self.calls:
            if call.heard.tag not in stored:
                log.add(call)


def _cached_seals(cache: Cache, session_id: str, epoch: int) -> dict[int, int | None]:
    """The stored seals that this process knows, to add to. None marks a name with no seal."""
    key = (session_id, epoch, RunCalls)
    known: dict[int, int | None] | None = cache.get(key)
    known = {} if known is None else known
    cache.put(key, known, _SESSION_BYTES + _SEAL_BYTES * len(known))
    return known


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


Listed = Listing | PlacedMessages


class RunCalls:
    """What one step of a run needs for its calls: what is pending, and the stored seals."""

    def __init__(self, trees: Trees, run: RunContext) -> None:
        self._trees, self._run = trees, run
        # A caller with no run shares nothing, so its own next write must take the calls along.
        self.pending, leased = Pending(), pending_under(run.caller.lease)
        if state := run.caller.run_state:
            with _making:
                self.pending = state.pending = state.pending or leased or self.pending

    def flush(self) -> None:
        """Write what is pending now, for a run that no commit of ours is going to save."""
        run = self._run
        try:
            self._trees.write(run.session_id, lambda _: None, run.caller, calls=self.pending.due())
        except SessionMemoryError as error:
            logger.warning("A model call was not recorded: %s", error)

    def look_up(self, epoch: int, names: list[int]) -> dict[int, int | None]:
        """The seals with these names. The database is asked only for those not seen before."""
        run, made, known = self._run, self.pending.seals, self._known(epoch)
        if missing := [name for name in names if name not in known and name not in made]:
            found = self._trees.read(
                run.session_id, lambda tree: tree.calls.seals_of(missing, tree.secret), run.caller
            )
            for name in missing:  # A commit may have added a newer seal during the read.
                known.setdefault(name, found.get(name))
            self._known(epoch)  # The cache must learn the new size.
        return {name: made[name] if name in made else known[name] for name in names}

    def as_is(self, listed: Listed, messages: Sequence[BaseMessage] | None = None) -> SealedView:
        """A history or a state that is sent with no view, in which stale answers are unbound."""
        items = listed.items
        messages = messages or [item.body.message() for item in items]
        paired = Rendered(list(messages), list(range(len(items))), messages)
        drop_lone_server_blocks(paired.messages, [item.body.role for item in items])
        look_up = partial(self.look_up, listed.epoch)
        return sealed(items, paired, [WHOLE] * len(items), None, _no_preamble(listed), look_up)

    def history(self, listing: Listing) -> list[BaseMessage]:
        messages = [item.body.message() for item in listing.items]
        is_bound = any(map(may_be_bound, messages))
        return self.as_is(listing, messages).messages if is_bound else messages

    def expect(
        self,
        listed: Listed,
        view: SealedView,
        preamble: Preamble | None = None,
        call: Call | None = None,
    ) -> None:
        """Await a call's answer, or with no call the answers to a list that is sent as it is."""
        last = listed.items[-1].body if listed.items else None
        preamble, keeps = preamble or _no_preamble(listed), self._known(listed.epoch)
        address, digest = self._run.address, view.digests[-1]
        self.pending.expect(Awaited(address, last, listed.last_node, digest, preamble, call, keeps))

    def leave_request(self, placed: PlacedMessages, view: SealedView, preamble: Preamble) -> None:
        """Store a request's digest for `adopt_request`, as only a later run may see its answer."""
        digest = followed_by(view.digests[-1], preamble.digest)
        self.pending.seal({_place_name(placed.items): digest})

    def adopt_request(self, placed: PlacedMessages, preamble: Preamble) -> None:
        """Seal the last answer with the request that was left at its place, if it has no seal."""
        items = placed.items
        index = next((i for i in reversed(range(len(items))) if items[i].body.role == "ai"), None)
        if index is not None and (answer := traits(items[index].body)).name:
            name, place = preamble.seal_name(answer), _place_name(items[:index])
            found = self.look_up(placed.epoch, [name, place])
            if found[name] is None and (request := found[place]):
                self.pending.seal({name: followed_by(request, answer.digest), place: 0})

    def _known(self, epoch: int) -> dict[int, int | None]:
        return _cached_seals(self._trees.caches.views, self._run.session_id, epoch)


def _no_preamble(listed: Listed) -> Preamble:
    return Preamble(0, empty=True, epoch=listed.epoch if listed.erased else 0)


def _place_name(items: Sequence[WindowItem]) -> int:
    return reduce(followed_by, (traits(item.body).digest for item in items), 1)
