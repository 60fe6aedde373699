"""Reading one session's unread messages, a batch to a call. No lock is held while a model runs."""

import secrets
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import NamedTuple

from langchain_core.runnables import Runnable

from ..backoff import fault_of
from ..blocks.facts import Fact, Facts, held_by, note_shown
from ..calls.log import Call, CallLog
from ..calls.usage import count_rest
from ..concurrency import in_background, polling, require_wanted
from ..errors import SessionMemoryError, StorageError
from ..messages import ERASED
from ..runs.context import RunContext
from ..runs.state import OPERATOR
from ..search.searcher import Searcher
from ..storage.codec import on_damage
from ..storage.sql import Transaction
from ..storage.tables import erasures, facts, sessions
from ..storage.tables.facts import FactRow, SourceRow
from ..storage.tables.marks import Unread
from ..times import SECOND, ZoneOf, now
from ..tree.marks import private_among, update_sources
from ..tree.tree import Tree, node_id
from ..tree.unit_of_work import Trees, Write
from ..view.model_rules.models import is_overflow
from .batch import MAX_MESSAGES, Batch, next_batch
from .extractor import Extraction, Proposal
from .proposals import Changes

_LEASE_SECONDS, _RENEW_SECONDS = 10, 2
_MAX_FAILURES = 5
"""After so many new failures the fault is hardly in the messages, so the reading ends."""
_MAX_DOUBLINGS = 16
"""What failed rests for 2 seconds, then for 4, and at most for some 18 hours."""
_KNOWN = 40
"""A chat model is shown so many of the newest facts, and as many that match the batch."""


class Failure(NamedTuple):
    error: Exception
    what: str
    is_new: bool = False
    """Whether the extractor failed on messages that it had not failed on before."""

    def __str__(self) -> str:
        is_ours = isinstance(self.error, SessionMemoryError)
        return f"{self.what}: {self.error if is_ours else repr(self.error)}".rstrip(".")


@dataclass
class Reader:
    """One go at reading, of one session or of many."""

    trees: Trees
    searcher: Searcher
    settings: Facts
    count: Callable[[str], int]
    zone_of: ZoneOf
    is_ending: Callable[[], bool]
    learned: int = 0
    failures: list[Failure] = field(default_factory=list)

    @property
    def gives_up(self) -> bool:
        is_down = any(fault_of(failure.error).is_the_services for failure in self.failures)
        new = sum(failure.is_new for failure in self.failures)
        return is_down or new >= _MAX_FAILURES or self.is_ending()

    def read(self, user_id: str, session_id: str, place: Unread, patience: float = 0) -> bool:
        """Read what follows a place. False if another worker is reading the user's messages."""
        with self._lease(user_id, patience) as token:
            if token:
                # Each retry goes further, so that no number of bad messages hides a good one.
                most = _MAX_FAILURES * (1 + place.failures)
                failed = list(islice(self._batches(user_id, session_id, place, token), most))
                settle = Write(session_id, partial(_settle, failed), create=False)
                self.trees.write_between_erasures(user_id, partial(self.trees.apply, settle))
        return bool(token)

    def unless_damaged(self, session_id: str) -> AbstractContextManager[None]:
        """A session that cannot be decoded holds up no other."""
        what = f"Session {session_id!r} cannot be read"
        return on_damage(lambda error: self.failures.append(Failure(error, what)))

    def _batches(self, user_id: str, session_id: str, place: Unread, token: int) -> Iterator[Batch]:
        """Read batch after batch, and yield those that fail.

        A retry starts small, so that a message which the extractor cannot take holds up no other.
        """
        after, size = place.start(now()), MAX_MESSAGES
        if after < place.failed:
            size = max(size >> 2 * place.failures, 1)

        def look(tree: Tree) -> tuple[Batch | None, list[Fact], int]:
            learner = facts.learner(tree.tx, user_id)
            if tree.session.user_id != user_id or learner.lease != token:
                return None, [], 0
            batch, groups = next_batch(tree, after, size), tree.session.group_values
            held = held_by(tree.tx, tree.codec, user_id, groups) if batch else []
            return batch, [fact.record() for fact in held if fact.is_shown], learner.erasures

        while not self.gives_up:
            require_wanted()
            batch, known, erased = self.trees.read(session_id, look, snapshot=True)
            if batch is None:
                return
            if isinstance(self.settings.extractor, Runnable) and batch.said:
                known, run = self._bearing_on(batch, known), RunContext(session_id, OPERATOR)
                if not note_shown(self.trees, run, user_id, known, create=False):
                    continue

            extraction = Extraction(self.settings, batch, known, self.zone_of(user_id))
            proposals, error = None, None
            try:
                proposals = extraction.proposals() if batch.said else []
            except Exception as failure:
                error = failure
            calls = extraction.calls(self.count, error) if batch.said else []
            commit = _Commit(self.trees, batch, calls, proposals, known, erased, token)
            learned = self.trees.write_between_erasures(user_id, commit.run)
            count_rest(self.trees, session_id, batch.session.owner, calls)

            if error and is_overflow(error) and len(batch.rows) > 1:
                size = len(batch.rows) // 2
            elif error:
                first, after = batch.rows[0].seq, batch.rows[-1].seq
                nodes = " to ".join(node_id(batch.session.key, n) for n in sorted({first, after}))
                what = f"The extractor failed on {nodes} of session {session_id!r}"
                self.failures.append(Failure(error, what, after > place.failed))
                yield batch
            elif learned is not None:
                self.learned += learned
                after, size = batch.rows[-1].seq, min(2 * size, MAX_MESSAGES)

    def _bearing_on(self, batch: Batch, known: list[Fact]) -> list[Fact]:
        if len(known) <= 2 * _KNOWN:
            return known
        older, said = [fact.text for fact in known[:-_KNOWN]], batch.sources
        each = -(-_KNOWN // len(said))
        found = {text for s in said for text in self.searcher.texts(older, s.text, each)}
        return [fact for fact in known[:-_KNOWN] if fact.text in found] + known[-_KNOWN:]

    @contextmanager
    def _lease(self, user_id: str, patience: float) -> Iterator[int]:
        """The token of the sole right to read a user's messages, or 0.

        It is short and renewed, so that a worker that is killed holds up the others only briefly.
        """
        token, over = secrets.randbits(62) + 1, Future[None]()
        write = partial(self.trees.database.write, f"learner {user_id}")

        def hold(seconds: float) -> bool:
            return write(lambda tx: facts.hold(tx, user_id, token, seconds))

        def renew() -> None:
            for _ in islice(polling(_RENEW_SECONDS), 1, None):
                with suppress(StorageError):
                    hold(_LEASE_SECONDS)

        def take() -> bool:
            return write(lambda tx: facts.take(tx, user_id, token, _LEASE_SECONDS))

        if not any(take() for _ in polling(0.1, patience)):
            yield 0
            return
        renewing = in_background(renew, over)
        try:
            yield token
        finally:
            over.set_result(None)
            wait([renewing])
            hold(0)


@dataclass(frozen=True)
class _Commit:
    """Stores the records of a batch's calls, and its facts if they still hold."""

    trees: Trees
    batch: Batch
    calls: list[Call]
    proposals: list[Proposal] | None
    known: list[Fact]
    erasures: int
    """How often facts of the user's had been destroyed when `known` was read."""
    token: int

    def run(self, tx: Transaction) -> int | None:
        """The number of new facts. None if the batch is still unread."""
        session, first = self.batch.session, self.batch.rows[0]
        # A fork that has the same messages must not pay for them again.
        forks = set(erasures.holding(tx, str(session.user_id), first.seq, first.created_at))
        for name in sorted(forks):  # Sessions are locked before the row that `facts.changed` locks.
            sessions.find(tx, name, lock=True)
        changes: Changes | None = self.trees.apply(Write(session.id, self._own, create=False), tx)
        if changes is None:
            return None
        for name in forks - {session.id}:
            self.trees.apply(Write(name, partial(self._fork, changes), create=False), tx)
        return len(changes.new)

    def _own(self, tree: Tree) -> Changes | None:
        batch, session, tx = self.batch, tree.session, tree.tx
        if (session.key, session.owner) != (batch.session.key, batch.session.owner):
            return None
        log = CallLog(tree)
        for call in self.calls:
            log.add(call)
        user_id, groups = str(session.user_id), session.group_values
        learner = facts.learner(tx, user_id)
        if (
            self.proposals is None
            or (learner.erasures, learner.lease) != (self.erasures, self.token)
            or session.epoch != batch.session.epoch
            or private_among(tree, (said.row.seq for said in batch.said))
        ):
            return None

        changes = Changes(held_by(tx, tree.codec, user_id, groups), {f.id for f in self.known})
        if self.proposals:
            changes.take(batch, self.proposals)
        rows = (
            FactRow(fact.id, user_id, groups, " ".join(fact.replaces), tree.codec.dump(fact.text))
            for fact in changes.new
        )
        facts.add(tx, rows)
        for fact in changes.relinked:
            facts.link(tx, fact.id, fact.replaces)
        _mark(tree, {(row.seq, row.latest) for row in batch.rows}, changes.sources)
        return changes

    def _fork(self, changes: Changes, tree: Tree) -> None:
        if tree.session.owner != self.batch.session.owner:
            return
        read = {(s.row.seq, s.row.latest, s.row.created_at) for s in self.batch.sources}
        seqs = {seq for seq, _, _ in read}
        shared = {
            (row.seq, row.latest)
            for row, body in tree.with_bodies(tree.nodes.get(seqs - private_among(tree, seqs)))
            # An erased message keeps its digest.
            if (row.seq, row.latest, row.created_at) in read and body.message().text != ERASED
        }
        if shared:
            _mark(tree, shared, changes.sources)


def _mark(tree: Tree, read: set[tuple[int, str]], sources: list[SourceRow]) -> None:
    tree.session.is_read = True
    tree.marks.add_readings(read)
    if own := [source for source in sources if (source.seq, source.body) in read]:
        # The branch may have changed during the call, so whether they count is worked out now.
        tree.marks.put_sources(source._replace(session=tree.key, live=False) for source in own)
        update_sources(tree)


def _settle(failed: list[Batch], tree: Tree) -> None:
    """Take the session out of the queue, or have what failed tried again after a rest."""
    place, user_id = tree.marks.queued(), tree.session.user_id
    if failed and user_id and failed[0].session.key == tree.key:
        after, last = failed[0].rows[0].seq - 1, failed[-1].rows[-1].seq
        place = place or Unread(after)
        if place.rest_until <= now() or after < place.failed:
            failures = min(place.failures + 1, _MAX_DOUBLINGS)
            place = place._replace(failures=failures, rest_until=now() + 2**failures * SECOND)
        place = place._replace(after=min(place.after, after), failed=max(place.failed, last))
        tree.marks.requeue(user_id, place)
    elif place and not next_batch(tree, place.after, 1):
        tree.marks.dequeue()
