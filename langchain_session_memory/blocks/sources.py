"""A block whose content is in the database, as one run reads and writes it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

from langchain_core.messages import BaseMessage

from ..errors import InvalidInputError, RefusedError
from ..runs.context import RunContext
from ..search.index import ENTRIES
from ..search.searcher import Searcher
from ..search.terms import Query, entry_content
from ..storage.sql import Transaction
from ..storage.tables import blocks, sessions
from ..storage.tables.blocks import BlockName, BlockRow, EntryRow
from ..storage.tables.sessions import SessionRow
from ..tree.tree import Tree
from ..tree.unit_of_work import Trees
from . import revisions, stored_prompt
from .block import Block, Can, DatabaseSkills
from .providers import skills, vector_store
from .providers import skills as skill_files
from .providers.skills import Described, FileSkills
from .revisions import BlockRevision, Change, Dependency, Locate, RefusedWithTextError, checked
from .stored_prompt import Frozen, Seen, anchor_of, digest_text

T = TypeVar("T")


MAX_RESULTS = 10


def may_be_cut(provider: object) -> bool:
    """Whether the provider is one of ours, whose listing has a cap."""
    return isinstance(provider, FileSkills | DatabaseSkills)


def shown(text: str, can: Can) -> tuple[str, Can]:
    """Return a block's text and abilities for the prompt. A listing that is cut can be searched."""
    if Can.LOAD in can and skill_files.is_cut(text):
        return f"{text}\nFind the others by what they do, with search_context.", can | Can.SEARCH
    return text, can


def search_skills(searcher: Searcher, skills: Described, query: str) -> str | None:
    """Return the lines of the listing that match best."""
    lines = [skill_files.line(*skill) for skill in skills]
    return "\n".join(searcher.texts(lines, query, MAX_RESULTS)) or None


class StaleWriteError(RefusedWithTextError):
    def __init__(self, label: str, text: str) -> None:
        super().__init__(
            f"Nothing was written: block {label!r} has changed since you saw it. Keep what still "
            "holds, and write again. The current text:",
            text,
        )


class RepeatedError(Exception):
    """A model has appended what the block already says. Nothing is written, and it is no fault."""


class Written(NamedTuple):
    before: str
    """The former text. It is empty if a provider's was not read."""
    text: str


@dataclass(frozen=True)
class Writer:
    """The model that calls `set_context`. Without a stored prompt, nothing is known of it."""

    messages: Sequence[BaseMessage]
    index: int | None
    """Which of the messages has the call, if that is known."""
    agent: str | None

    def check(
        self, tree: Tree, row: BlockRow, change: Change, text: str, *, may_drift: bool = False
    ) -> None:
        """Refuse a write that would lose text which the model has not seen."""
        # With `may_drift` one refusal is enough, as a provider's text may differ at every read.
        frozen = stored_prompt.of_writer(tree, row.label, self.agent)
        if not (frozen and (seen := self._seen(frozen, row.label))):
            return
        if seen.version[0] != row.erasures:
            raise StaleWriteError(row.label, text)  # The write may repeat what was erased.
        loses = change.action == "replace" and text.strip() not in change.content
        if change.key:
            if (
                loses
                and seen.digest != digest_text(text)
                and self._missed(tree, frozen, row, change, text)
            ):
                raise StaleWriteError(row.label, text)
            return
        if loses and seen.digest != digest_text(text) and not (may_drift and seen.refused):
            raise StaleWriteError(row.label, text)
        if loses and seen.note:
            # A model may overlook a note, so dropping what only the note showed takes a second try.
            known = f"{frozen.text}\n{change.content}"
            if any(line.strip() not in known for line in text.splitlines()):
                raise StaleWriteError(row.label, text)

    def wrote(self, tree: Tree, row: BlockRow, number: int, change: Change, text: str) -> None:
        """A model knows the new text if the call gave all of it, or it knew the revision before."""
        whole = change.action == "replace" and not change.key
        new = Seen(row.label, [row.erasures, number], "" if change.key else digest_text(text))
        before = [row.erasures, number - 1]
        self._add(tree, row, lambda seen: new if whole or seen.version == before else None)

    def refused(self, tree: Tree, row: BlockRow, change: Change, text: str) -> None:
        def shown(seen: Seen) -> Seen:
            # No revision has the number -1, so the next request compares the text itself. An
            # entry's text says nothing new of the listing, so there the number stays.
            number = seen.version[1] if change.key else -1
            return Seen(row.label, [row.erasures, number], digest_text(text), refused=True)

        self._add(tree, row, shown)

    def _missed(self, tree: Tree, frozen: Frozen, row: BlockRow, change: Change, text: str) -> bool:
        """Whether another wrote the entry after the prompt was frozen, and no result showed it."""
        if any(m.type == "tool" and text.strip() in m.text for m in self.messages):
            return False
        first = next(seen for seen in frozen.seen if seen.label == row.label)
        # A call that is in no known message leaves a revision that names none.
        own = {m.id for m in self.messages if m.id} | ({None} if self.index is None else set())
        for revision, data in revisions.stored(tree.tx, tree.codec, row.key):
            if revision.number <= first.version[1]:
                break
            if data.key != change.key:
                continue
            if data.session_id != tree.session.id or revision.message_id not in own:
                return True
            if data.action == "replace":
                break
        return False

    def _seen(self, frozen: Frozen, label: str) -> Seen | None:
        """The refusal of another call in the same message has not been read yet."""
        found = reversed(frozen.among(self.messages))
        read = (seen for index, seen in found if not (seen.refused and index == self.index))
        return next((seen for seen in read if seen.label == label), None)

    def _add(self, tree: Tree, row: BlockRow, learned: Callable[[Seen], Seen | None]) -> None:
        """Note for every agent what it learns from the call, if it is sent that message."""
        index = len(self.messages) - 1 if self.index is None else self.index
        anchor = anchor_of(self.messages, index) if self.messages else None

        def told(frozen: Frozen) -> Frozen:
            new = learned(seen) if (seen := self._seen(frozen, row.label)) else None
            return frozen.having(new._replace(anchor=anchor)) if new else frozen

        stored_prompt.change(tree, told)


@dataclass
class Source(ABC):
    """One block's content. Callers check `can` before they search, load or write."""

    block: Block
    can: Can
    model_can: Can
    """The part of `can` that is open to a model."""
    name: BlockName
    trees: Trees
    searcher: Searcher
    run: RunContext
    branch: Locate
    count: Callable[[str], int]
    dependencies: list[Dependency] = field(default_factory=list, init=False)
    """The revisions whose place on or off the branch decided the last `get`."""
    writer: Writer | None = field(default=None, init=False)
    """The model that is writing, if one is."""

    @property
    def lists_skills(self) -> bool:
        """Whether the block holds skills that we list, and so can search."""
        return False

    @abstractmethod
    def get(self) -> str:
        """What the prompt shows."""

    def for_model(self) -> str:
        """`get`, for a text that goes into a prompt or a note."""
        return self.get()

    def require_writable(self) -> None:
        if Can.WRITE not in (self.model_can if self.writer else self.can):
            label = self.block.label
            raise RefusedError(f"Block {label!r} is read-only. Write to another, or go on.")

    def write(self, change: Change) -> Written | None:
        """None for a deletion, or if this change was made before."""
        try:
            return self._apply(change)
        except StaleWriteError as error:
            if writer := self.writer:
                self._write(partial(writer.refused, change=change, text=error.text))
            raise

    def _apply(self, change: Change) -> Written | None:
        raise RefusedError(f"Block {self.block.label!r} takes no write.")

    def history(self, limit: int | None = None) -> list[BlockRevision]:
        def work(tree: Tree, row: BlockRow | None) -> list[BlockRevision]:
            return revisions.history(tree, row.key, self.branch(tree), limit) if row else []

        return self._read(work)

    def _wrote(self, tree: Tree, row: BlockRow, number: int, change: Change, text: str) -> None:
        if self.writer:
            self.writer.wrote(tree, row, number, change, text)

    def _checked(self, change: Change, before: str) -> str:
        change.require_expected(before)
        if self.writer and change.repeats(before):
            raise RepeatedError
        text = checked(self.block, change, before, self.count)
        try:
            self.trees.codec.check_size(len(text.encode(errors="replace")))
        except InvalidInputError as error:
            raise RefusedError(f"Nothing was written. {error}") from error
        return text

    def _read(self, work: Callable[[Tree, BlockRow | None], T]) -> T:
        return self.trees.read(
            self.run.session_id,
            lambda tree: work(tree, blocks.find(tree.tx, self.name)),
            self.run.caller,
        )

    def _write(self, work: Callable[[Tree, BlockRow], T]) -> T:
        """Run with the block locked. A write to a shared block stores no ownerless session."""
        trees, session_id = self.trees, self.run.session_id

        def shared(tx: Transaction) -> T:
            tree = trees.tree(tx, sessions.find(tx, session_id) or SessionRow(0, session_id))
            return work(tree, blocks.lock_or_create(tx, self.name))

        if self.name.scope != "session" and not (session_id and self.run.caller.owner):
            return trees.database.write(repr(self.name), shared)
        return trees.write(
            session_id,
            lambda tree: work(tree, blocks.lock_or_create(tree.tx, self.name)),
            self.run.caller,
        )


class StoredText(Source):
    """Writable text in the database."""

    def get(self) -> str:
        def work(tree: Tree, row: BlockRow | None) -> tuple[str, list[Dependency]]:
            return revisions.current(tree, row.key, self.branch(tree)) if row else ("", [])

        text, self.dependencies = self._read(work)
        return text

    def _apply(self, change: Change) -> Written | None:
        def work(tree: Tree, row: BlockRow) -> Written | None:
            if blocks.has_call(tree.tx, row.key, change.write_id):
                return None
            branch = self.branch(tree)
            before, dependencies = revisions.current(tree, row.key, branch)
            if self.writer:
                self.writer.check(tree, row, change, before)
            text = self._checked(change, before)
            follows = change.message_id is not None and self.name.scope == "session"
            anchor = branch.anchor(tree) if follows else None
            everywhere = not follows or branch.is_guess
            replay = everywhere and change.action != "replace" and bool(dependencies)
            basis = revisions.basis_of(dependencies) if replay else None
            number = revisions.add(tree, row.key, change, before, text, anchor, basis)
            self._wrote(tree, row, number, change, text)
            return Written(before, text)

        return self._write(work)


@dataclass(frozen=True)
class Entry:
    """One item of a searchable or loadable block in the database."""

    key: str
    content: str
    description: str | None


class StoredEntries(Source):
    @property
    def lists_skills(self) -> bool:
        return Can.LOAD in self.can

    def get(self) -> str:
        if Can.LOAD in self.can:
            return skills.listing(self._read(self._described)) or ""
        return self._read(self._count)

    def entries(self, limit: int | None, after: str) -> list[Entry]:
        def work(tree: Tree, row: BlockRow | None) -> list[Entry]:
            codec, found = tree.codec, row and blocks.entries_by_key(tree.tx, row.key, after, limit)
            return [
                Entry(e.key, entry_content(codec, e), codec.load(e.description, f"entry {e.key!r}"))
                for e in found or ()
            ]

        return self._read(work)

    def search(self, text: str) -> str | None:
        if Can.LOAD in self.can:
            return search_skills(self.searcher, self._read(self._described), text)
        row, results = self._read(lambda _, row: row), []
        for entry in self.searcher.entries(row, text, vector_store.MAX_RESULTS):
            content = entry_content(self.trees.codec, entry)
            if len(content) > vector_store.MAX_RESULT_CHARS:
                content = Query.parse(text).snippet(content, vector_store.MAX_RESULT_CHARS)
            results.append(f"[{entry.key}]\n{content}")
        return "\n\n".join(results) or None

    def load(self, key: str) -> str | None:
        skills.check_key(key := skills.without_dots(key))
        return self.content(key)

    def content(self, key: str) -> str | None:
        def work(tree: Tree, row: BlockRow | None) -> str | None:
            entry = row and blocks.entry(tree.tx, row.key, key)
            return entry_content(tree.codec, entry) if entry else None

        return self._read(work)

    def _apply(self, change: Change) -> Written | None:
        key, is_skill = change.key or "", Can.LOAD in self.can
        (skills.check_key if is_skill else vector_store.check_entry_key)(key)

        def work(tree: Tree, row: BlockRow) -> Written | None:
            tx, codec = tree.tx, tree.codec
            if blocks.has_call(tx, row.key, change.write_id):
                return None
            old = blocks.entry(tx, row.key, key)
            if change.action == "delete":
                if old is None:
                    raise RefusedError(f"There is no entry {key!r} in {self.block.label!r}.")
                change.require_expected(entry_content(codec, old))
                blocks.remove_entries(tx, row.key, [old.number])
                ENTRIES.erase(tx, row.key, [old.number])
                self._add(tree, row, change)
                return None
            before = entry_content(codec, old) if old else ""
            if self.writer:
                self.writer.check(tree, row, change, before)
            text = self._checked(change, before)
            if is_skill:
                skills.encode(text)  # A skill in the database has the same limits as one in a file.
            description = change.description or (skills.describe(text) if is_skill else None)
            skills.check_description(description)
            entry = EntryRow(
                old.number if old else blocks.next_entry(tx, row.key),
                key,
                old.description if old and not description else codec.dump(description),
                codec.dump(text),
            )
            blocks.put_entry(tx, row.key, entry)
            ENTRIES.outdate(tx, row.key, [entry.number])
            if not is_skill:
                tx.on_success.append(partial(self.searcher.written, ENTRIES, row.key))
            self._add(tree, row, change)
            return Written(before, text)

        return self._write(work)

    def _add(self, tree: Tree, row: BlockRow, change: Change) -> None:
        """The revision of an entry keeps no text."""
        self._wrote(tree, row, revisions.add(tree, row.key, change, "", ""), change, "")

    def _count(self, tree: Tree, row: BlockRow | None) -> str:
        count = blocks.count_entries(tree.tx, row.key) if row else 0
        return f"{count} {'entry' if count == 1 else 'entries'} indexed."

    def _described(self, tree: Tree, row: BlockRow | None) -> skills.Described:
        return [
            (key, tree.codec.load(data, f"entry {key!r} of sm_entries"))
            for key, data in (blocks.descriptions(tree.tx, row.key) if row else [])
        ]
