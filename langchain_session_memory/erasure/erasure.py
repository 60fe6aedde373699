"""`Erasure`: every operation that destroys text, and the transactions that it takes."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import partial

from ..blocks import documents
from ..blocks.catalog import Catalog
from ..blocks.documents import Document
from ..blocks.facts import StoredFacts
from ..blocks.revisions import Change
from ..blocks.sources import Source
from ..calls.usage import count_old_calls
from ..errors import InvalidInputError, NotFoundError, ProviderError, RefusedError, StorageError
from ..owners import USER, scope_of
from ..runs.state import OPERATOR, Caller
from ..search.index import MESSAGES
from ..storage.sql import Transaction
from ..storage.tables import erasures, items, sessions, usage
from ..storage.tables import facts as fact_rows
from ..storage.tables.nodes import ROOT
from ..storage.tables.sessions import Privacy, SessionRow
from ..storage.tables.usage import Account
from ..times import now
from ..tree.tree import Tree
from ..tree.unit_of_work import Progress, Trees, Write
from ..validation import check_id, one_or_many
from . import blocks, facts, finders, privacy
from .privacy import Cue
from .quotes import (
    quoted_from,
    quoted_sources,
    quoting,
    read_old_sessions,
    record_quotes,
    unless_damaged,
)
from .removers import erase
from .trail import Quoted, Scan, Trail

logger = logging.getLogger(__name__)


class Erasure:
    """Destroys text, a session to a transaction. After a failure, the same call finishes it."""

    def __init__(self, trees: Trees, catalog: Catalog) -> None:
        self._trees, self._database, self._catalog = trees, trees.database, catalog

    def erase_messages(self, session_id: str, ids: str | Iterable[str], caller: Caller) -> None:
        if not (names := _names(ids)):
            return

        def work(tree: Tree, quoted: Quoted) -> None:
            trail = Trail(tree, quoted)
            finders.start_at_names(trail, names)
            erase(trail)

        if (failures := self._with_quotes(session_id, work, caller)) is None:
            raise NotFoundError(f"Session {session_id!r} has no message or node {names[0]!r:.80}.")
        self._finish(failures)

    def erase_text(self, session_ids: list[str], text: object, caller: Caller) -> bool:
        """Erase every message that holds the text. False if none does."""
        if not isinstance(text, str) or not text.strip():
            raise InvalidInputError(
                f"containing must be a text that is not blank, not {text!r:.80}."
            )

        def started(tree: Tree, quoted: Quoted | None = None) -> Trail:
            trail = Trail(tree, quoted)
            finders.start_at_text(trail, text)
            return trail

        def work(tree: Tree, quoted: Quoted) -> None:
            erase(started(tree, quoted))

        found, failures = False, list[StorageError]()
        for name in session_ids:
            with unless_damaged(name, failures):
                # Most of a user's sessions lack the text, and a read finds that out with no lock.
                if self._trees.read(name, started, caller).size():
                    found = True
                    failures += self._with_quotes(name, work, caller) or ()
        self._finish(failures)
        return found

    def erase_block(self, source: Source, key: str | None) -> None:
        """Destroy a block's text or one entry, with its history and its copies in sessions."""
        if isinstance(source, StoredFacts):
            self.forget(source.name.owner, [key] if key else [fact.id for fact in source.held()])
            return
        work = partial(blocks.erase_copies, source, key, blocks.cues_of(source, key))
        failures = list[StorageError]()
        for name in blocks.erase_stored(self._catalog, source, key):
            with unless_damaged(name, failures):
                failures += self._with_quotes(name, work) or ()
        self._finish(failures)

    def write_block(self, source: Source, change: Change) -> str:
        """`Catalog.write`, but for deleting a fact, which is an erasure."""
        if not isinstance(source, StoredFacts):
            return self._catalog.write(source, change)
        if change.expected is not None:
            raise RefusedError("A fact's text never changes. Leave `expected` out.")
        self.forget(source.name.owner, [fact_id := source.to_forget(change)])
        return f"Deleted {fact_id!r} in {source.block.label!r}."

    def forget(self, user_id: str, named: list[str]) -> None:
        """Destroy facts, and make private the turns that they came from or that repeat them."""
        if not named:
            return
        trees = self._trees
        ids = self._database.read(partial(facts.with_twins, trees, user_id, named))
        read_old_sessions(trees, user_id)
        found, failures = self._repeats(ids)

        def hide(quoted: Quoted, sources: list[int], tree: Tree) -> None:
            if tree.session.user_id == user_id:
                nodes: dict[int, list[Cue]] = {n: [] for n in privacy.turns_of(Scan(tree), sources)}
                privacy.mark_forgotten(tree, nodes := nodes | found.get(tree.key, {}))
                quoted.sources |= quoted_sources(tree, nodes, here=True)

        def run(tx: Transaction) -> list[StorageError]:
            quoted, sources = Quoted(set(ids)), defaultdict[int, list[int]](list)
            for source, *_ in fact_rows.sources(tx, ids):
                sources[source.session].append(source.seq)
            for row in sessions.by_keys(tx, [*found, *sources]):
                trees.apply(
                    Write(row.id, partial(hide, quoted, sources[row.key]), create=False), tx
                )
            return self._erase_quotes(tx, user_id, quoted)

        self._finish(failures + trees.write_between_erasures(user_id, run))

    def keep_private(
        self, session_id: str, ids: str | Iterable[str] | None, caller: Caller
    ) -> None:
        """Mark turns or a whole session, and destroy what other sessions have of them already."""
        trees, names = self._trees, None if ids is None else _names(ids)
        if names is None:  # A chat may be private before its first message.
            trees.write(session_id, lambda _: None, caller)
        elif not names:
            return

        def chosen(tree: Tree) -> tuple[set[int], set[str]]:
            """The nodes, and the ids of the facts that were learned from them."""
            scan = Scan(tree)
            rows = (row for name in names or () for row in tree.named(name) or [tree.find(name)])
            seqs = privacy.turns_of(scan, (row.seq for row in rows)) if names else set(scan.rows)
            return seqs, facts.learned_from(scan, seqs)

        found, failures = self._repeats(trees.read(session_id, chosen, caller, snapshot=True)[1])

        def hide_answers(quoted: Quoted, tree: Tree) -> None:
            """What the user said elsewhere stays, and so does a chat that was shown nothing."""
            if tree.quotes.of_session():
                nodes = tree.with_bodies(tree.nodes.get(found.get(tree.key, ())))
                answers = {row.seq for row, body in nodes if body.role != "human"}
                privacy.mark(tree, answers)
                quoted.sources |= quoted_sources(tree, answers)

        def work(tree: Tree, quoted: Quoted) -> None:
            seqs, learned = chosen(tree)
            if names:
                privacy.mark(tree, seqs)
            else:
                tree.session.privacy = Privacy.WHOLE.value
            if learned:  # The session's own prompt may show those facts.
                quoted.sources |= learned
                erase(Trail(tree, quoted))
            quoted.sources |= quoted_sources(tree, seqs)
            for row in sessions.by_keys(tree.tx, list(found.keys() - {tree.key})):
                trees.apply(Write(row.id, partial(hide_answers, quoted), create=False), tree.tx)

        self._finish(failures + (self._with_quotes(session_id, work, caller) or []))

    def _repeats(
        self, ids: Iterable[str]
    ) -> tuple[dict[int, dict[int, list[Cue]]], list[StorageError]]:
        """By each session's key, the nodes that repeat these facts. Nothing is locked meanwhile."""
        cues = self._database.read(partial(facts.cues_of, self._trees, ids), snapshot=True)
        found, failures = {}, list[StorageError]()

        def look(tree: Tree) -> None:
            own = cues.get((tree.session.user_id or "", tree.session.group_values))
            if own and (nodes := privacy.repeating(Scan(tree), own)):
                found[tree.key] = nodes

        for user_id in {user_id for user_id, _ in cues}:
            for name in self._database.read(partial(sessions.ids, whose={USER: user_id})):
                with unless_damaged(name, failures):
                    self._trees.read(name, look, snapshot=True)
        return found, failures

    def clear_session(self, session_id: str, caller: Caller) -> None:
        self._destroy(session_id, _clear, caller)
        self._database.empty_log()

    def delete_session(self, session_id: str, caller: Caller) -> None:
        _delete_each(documents.of_session(self._catalog, session_id, caller))
        self._destroy(session_id, _delete, caller)
        self._database.empty_log()

    def delete_owner(self, key: str, value: str) -> None:
        """Destroy all that is a user's or a group's."""

        def delete_facts(tx: Transaction) -> set[str]:
            """A group's facts go with its sessions."""
            return fact_rows.remove_user(tx, value) if key == USER else set()

        def delete_rest(tx: Transaction) -> None:
            blocks.delete_owned(tx, scope_of(key), value)
            items.remove_owned(tx, key, value)
            usage.remove(tx, Account(scope_of(key), value))
            if ids := shown | delete_facts(tx):  # A session that was given away may show them.
                self._erase_quotes(tx, value, Quoted(ids))

        _delete_each(documents.of_owner(self._catalog, key, value))
        # With the facts gone first, no deletion has their other sources read again.
        shown = self._database.write(None, delete_facts)
        # A session may be forked before its turn comes, so list them until none is left.
        while ids := self._database.read(partial(sessions.ids, whose={key: value})):
            # Newer sessions quote older ones, so if they go first, no quote needs erasing.
            for name in reversed(ids):
                self._destroy(name, _delete, only_if=lambda t: t.session.owner.get(key) == value)
        # This comes last: a run that is under way can write to these only while it has its session.
        self._database.write(None, delete_rest)
        self._database.wipe()

    def delete_idle(self, idle_for: timedelta, dry_run: bool, progress: Progress) -> list[str]:
        """A session whose vector store fails stays, and the error is raised after the others go."""
        since = idle_since(idle_for)
        idle = self._database.read(partial(sessions.ids, where=[sessions.unchanged_since(since)]))
        if dry_run:
            return idle
        deleted, failures = [], []
        for name in progress(idle):
            try:
                if self.delete_if(name, lambda tree: tree.session.updated_at < since):
                    deleted.append(name)
            except (InvalidInputError, ProviderError) as error:
                failures.append(error)
        self._database.empty_log()
        if failures:
            raise failures[0]
        return deleted

    def delete_if(self, session_id: str, is_due: Callable[[Tree], bool]) -> bool:
        """Delete a session, unless it has stopped being due by the time that it is locked."""
        if not self._trees.read(session_id, is_due):
            return False
        _delete_each(documents.of_session(self._catalog, session_id))
        return self._destroy(session_id, _delete, only_if=is_due)

    def _finish(self, failures: list[StorageError]) -> None:
        self._database.wipe(whole=False)
        if failures:
            raise failures[0]

    def _destroy(
        self,
        session_id: str,
        remove: Callable[[Tree], None],
        caller: Caller = OPERATOR,
        only_if: Callable[[Tree], bool] | None = None,
    ) -> bool:
        """Clear or delete a session, with what others recalled from it. False if it was skipped."""

        def work(tree: Tree, quoted: Quoted) -> None:
            quoted.sources |= quoted_from(self._trees, tree)
            if tree.session.is_read:
                quoted.sources.update(source.fact for source in tree.marks.sources())
            remove(tree)

        failures = self._with_quotes(session_id, work, caller, only_if)
        for failure in failures or ():
            logger.warning("%s", failure)
        return failures is not None

    def _with_quotes(
        self,
        session_id: str,
        work: Callable[[Tree, Quoted], None],
        caller: Caller = OPERATOR,
        only_if: Callable[[Tree], bool] | None = None,
    ) -> list[StorageError] | None:
        """Destroy something in a session, and in the same transaction its quotes in the others.

        `work` adds what it destroyed to its second argument. Returns an error for each session that
        could not be read, or None if this one is not stored or fails `only_if`.
        """
        if owner := self._trees.read(session_id, lambda tree: tree.session.user_id, caller):
            read_old_sessions(self._trees, owner)

        def destroy(quoted: Quoted, tree: Tree) -> SessionRow | None:
            if only_if and not only_if(tree):
                return None
            work(tree, quoted)
            tree.quotes.remove(quoted.sources)
            return tree.session

        def run(tx: Transaction) -> list[StorageError] | None:
            quoted = Quoted()
            write = Write(session_id, partial(destroy, quoted), caller, create=False)
            if not (row := self._trees.apply(write, tx)):
                return None
            return self._erase_quotes(tx, row.user_id, quoted) if row.user_id else []

        if owner:
            return self._trees.write_between_erasures(owner, run)
        return self._database.write(session_id, run)

    def _erase_quotes(self, tx: Transaction, owner: str, quoted: Quoted) -> list[StorageError]:
        failures, skipped = list[StorageError](), set[str]()

        def work(tree: Tree) -> None:
            with unless_damaged(tree.session.id, failures):
                record_quotes(tree)
                erase(Trail(tree, quoted))
                tree.quotes.remove(quoted.sources)
                skipped.remove(tree.session.id)

        # An erased result may itself be quoted, and a session may be forked while we wait for its
        # lock. So ask again, until only sessions that are damaged or gone are left.
        while quoted.sources:
            names = {*dict(quoting(tx, owner, quoted.sources)), *erasures.unrecorded(tx, owner)}
            if names <= skipped:
                break
            for name in sorted(names - skipped):
                skipped.add(name)
                self._trees.apply(Write(name, work, create=False), tx)
        facts.destroy(self._trees, tx, facts.fact_ids(quoted.sources))
        return failures


def idle_since(idle_for: object) -> int:
    if not isinstance(idle_for, timedelta) or idle_for < timedelta(0):
        raise InvalidInputError(f"idle_for must be a timedelta of 0 or more, not {idle_for!r}.")
    return max(now() - idle_for // timedelta(microseconds=1), 0)


def _names(ids: str | Iterable[str]) -> list[str]:
    return [check_id(name, "id") for name in one_or_many(ids)]


def _delete_each(found: Iterable[Document]) -> None:
    """A session's or an owner's documents go before it, since only its rows say which they are."""
    for document in found:
        document.delete()


def _clear(tree: Tree) -> None:
    """Empty a session. Node numbers are not reset, so an old node id never names a new node."""
    session = tree.session
    count_old_calls(tree)
    if session.lease:  # The run's `Meter` adds its last calls to the accounts that still exist.
        usage.keep_open(tree.tx, Account.all_of(session.owner))
    sessions.empty(tree.tx, tree.key)
    session.last_call, session.is_read, session.failed = 0, False, False
    MESSAGES.erase(tree.tx, tree.key)
    blocks.clear_branch_text(tree)
    tree.move_head(None, ROOT, b"")
    if session.title_node:
        session.title, session.title_node = None, 0
    # A run under way sees either change at its next read or write, and fails.
    session.clears, session.lease = session.clears + 1, 0
    session.invalidate_caches()


def _delete(tree: Tree) -> None:
    _clear(tree)
    blocks.delete_owned(tree.tx, "session", tree.session.id)
    usage.remove(tree.tx, Account("session", tree.session.id))
    tree.erasures.remove()
    tree.metadata.set_tags(())
    sessions.remove(tree.tx, tree.session)
