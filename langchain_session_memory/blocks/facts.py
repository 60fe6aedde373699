"""The block that fills itself: its provider, which of its facts count, and how it shows them."""

import math
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime, tzinfo
from functools import partial
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables import Runnable

from ..errors import InvalidInputError, RefusedError
from ..owners import packed
from ..runs.context import RunContext
from ..storage.codec import Codec
from ..storage.sql import Transaction
from ..storage.tables import facts
from ..storage.tables.facts import SourceRow
from ..times import ZoneOf, in_zone, to_datetime
from ..tree.tree import Tree, node_id
from ..tree.unit_of_work import Trees, Write
from ..validation import check_count
from .block import Can, InDatabase
from .revisions import Change
from .sources import MAX_RESULTS, Source

_DEFAULT_TOKENS = 2000
_MORE = "Older facts are left out. Find them with search_context."


@dataclass(frozen=True)
class Fact:
    """A sentence about a user, with the messages that it was learned from."""

    id: str
    text: str
    created_at: datetime
    """When it was first said, in UTC."""
    sources: tuple[tuple[str, str], ...]
    """Each message's session id and node id. Those on a current branch come first."""
    replaced_by: str | None = None
    """The id of the fact that it gave way to."""


Proposals = Iterable[Mapping[str, Any]]
ExtractorFunction = Callable[[list[BaseMessage], list[Fact]], Proposals | Awaitable[Proposals]]


@dataclass(frozen=True, repr=False)
class Facts(InDatabase):
    """The provider of a user block that fills itself from what the user says.

    Args:
        extractor: A chat model, or a function of the messages and the known facts. That returns
            dicts with `text`, `source` (a message's id), `quote`, and perhaps `replaces` or
            `confirms` (a fact's id).
        instructions: What a chat model is to keep, in place of the default rules.
        after_tokens: A user's new messages are read once they have so many tokens,
        idle_seconds: or once the user has sent none for so long.
    """

    extractor: Runnable[Any, Any] | ExtractorFunction
    _: KW_ONLY
    instructions: str | None = None
    after_tokens: int = 2000
    idle_seconds: float = 60

    can = Can.WRITE | Can.SEARCH | Can.LEARN

    def __post_init__(self) -> None:
        is_model = isinstance(self.extractor, Runnable)
        if not (is_model or callable(self.extractor)) or isinstance(self.extractor, type):
            raise InvalidInputError(
                f"The extractor is a chat model or a function, not {self.extractor!r:.80}."
            )
        if not isinstance(self.instructions, str | None):
            raise InvalidInputError(f"instructions must be text, not {self.instructions!r:.80}.")
        if self.instructions and not is_model:
            raise InvalidInputError("instructions are for a chat model. A function gets none.")
        check_count(self.after_tokens, "after_tokens", 0)
        if type(self.idle_seconds) not in (int, float) or not 0 <= self.idle_seconds <= math.inf:
            raise InvalidInputError(
                f"idle_seconds is a number of seconds, 0 or more, not {self.idle_seconds!r:.80}."
            )


@dataclass(eq=False)
class Held:
    """A stored fact, whether or not it counts."""

    id: str
    text: str
    replaces: list[str] = field(default_factory=list)
    sources: dict[SourceRow, str] = field(default_factory=dict)
    """Each source, with its session's id."""
    hidden_by: "Held | None" = None

    @property
    def counts(self) -> bool:
        return any(source.live for source in self.sources)

    @property
    def is_shown(self) -> bool:
        return self.counts and not self.hidden_by

    @property
    def last_said(self) -> int:
        return max((source.live, source.created_at) for source in self.sources)[1]

    def record(self) -> Fact:
        ordered = sorted(self.sources, key=lambda s: (not s.live, s.created_at, s.session, s.seq))
        pairs = dict.fromkeys((self.sources[s], node_id(s.session, s.seq)) for s in ordered)
        first = to_datetime(min(source.created_at for source in ordered))
        later = self.hidden_by.id if self.hidden_by else None
        return Fact(self.id, self.text, first, tuple(pairs), later)


def held_by(
    tx: Transaction,
    codec: Codec,
    user_id: str,
    groups: str | None = None,
    is_live: Callable[[SourceRow], bool] = lambda source: source.live,
) -> list[Held]:
    """A user's facts, oldest first: those of the sessions with these packed groups, or all."""
    rows = {r.id: r for r in facts.of_user(tx, user_id) if groups in (None, r.group_values)}
    found: dict[str, Held] = {}
    in_order = sorted(facts.sources(tx, rows), key=lambda s: (s[0].created_at, s[0]))
    for source, session_id, owner in in_order:
        row = rows[source.fact]
        if owner != (row.user_id, row.group_values):  # The session has changed hands.
            continue
        if row.id not in found:
            found[row.id] = Held(row.id, row.text(codec), row.replaces.split())
        found[row.id].sources[source._replace(live=is_live(source))] = session_id
    for fact in found.values():
        for replaced in found.keys() & fact.replaces if fact.counts else ():
            found[replaced].hidden_by = fact
    return list(found.values())


def line_of(fact: Fact, zone: tzinfo | None) -> str:
    """A fact as a model is shown it. `FACT_LINE` finds it again."""
    return f"- {fact.id}: {fact.text} ({in_zone(fact.created_at, zone):%Y-%m-%d})"


def note_shown(
    trees: Trees, run: RunContext, user_id: str, shown: list[Fact], *, create: bool = True
) -> bool:
    """List a session under the facts that its model is about to see, so that an erasure finds it.

    Returns False if one of them was destroyed since it was read.
    """
    ids = [fact.id for fact in shown]

    def work(tx: Transaction) -> bool:
        if len(facts.by_ids(tx, ids)) < len(ids):
            return False
        trees.apply(Write(run.session_id, lambda t: t.quotes.add(ids), run.caller, create), tx)
        return True

    return not ids or trees.write_between_erasures(user_id, work)


@dataclass
class StoredFacts(Source):
    zone_of: ZoneOf

    def get(self) -> str:
        return self._listing()[0]

    def for_model(self) -> str:
        return self._noted(self._listing)

    def search(self, query: str) -> str | None:
        return self._noted(partial(self._matches, query)) or None

    def held(self) -> list[Held]:
        """The facts that the run reaches. A `User`, who has no session, reaches every group's."""
        groups = packed(self.run.caller.groups) if self.run.session_id else None

        def work(tree: Tree) -> list[Held]:
            # A run that edits a message asks its model before its checkpoint has moved the head.
            leaf = self.branch(tree).leaf
            path = tree.path(leaf) if leaf < tree.session.leaf else None

            def is_live(source: SourceRow) -> bool:
                is_left = path and source.session == tree.key and not path.holds(source.seq)
                return source.live and not is_left

            return held_by(tree.tx, tree.codec, self.name.owner, groups, is_live)

        return self.trees.read(self.run.session_id, work, self.run.caller, snapshot=True)

    def to_forget(self, change: Change) -> str:
        """The id of the fact that a write deletes. Raises `RefusedError` for any other write."""
        label, key = self.block.label, (change.key or "").strip()
        self.require_writable()
        if change.action != "delete":
            raise RefusedError(
                f"Nothing was written: block {label!r} fills itself from what the user says. "
                "To forget a fact, pass action='delete' with its id as the key."
            )
        if all(fact.id != key for fact in self.held()):
            raise RefusedError(
                f"There is no fact {key!r:.80} in {label!r}. Give its id as the key."
            )
        return key

    def _noted(self, show: Callable[[], tuple[str, list[Fact]]]) -> str:
        while True:
            text, shown = show()
            if note_shown(self.trees, self.run, self.name.owner, shown):
                return text

    def _listing(self) -> tuple[str, list[Fact]]:
        """The facts that were said last, as many as fit, oldest first."""
        current, zone = [f for f in self.held() if f.is_shown], self.zone_of(self.name.owner)
        budget, kept, used = self.block.max_tokens or _DEFAULT_TOKENS, dict[Held, str](), 0
        for fact in sorted(current, key=lambda fact: fact.last_said)[::-1]:
            kept[fact] = line_of(fact.record(), zone)
            if (used := used + self.count(f"{kept[fact]}\n")) > budget:
                break
        while True:
            more = [_MORE] if len(kept) < len(current) else []
            text = "\n".join([*(kept[fact] for fact in current if fact in kept), *more])
            if self.count(text) <= budget:
                return text, [fact.record() for fact in kept]
            if not kept:
                return "", []
            kept.popitem()

    def _matches(self, query: str) -> tuple[str, list[Fact]]:
        by_text = {fact.text: fact for fact in self.held() if fact.is_shown}
        zone = self.zone_of(self.name.owner)
        found = [by_text[t].record() for t in self.searcher.texts([*by_text], query, MAX_RESULTS)]
        return "\n".join(line_of(fact, zone) for fact in found), found
