"""What an import did, session by session, and the owners that it gave."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ..errors import InvalidInputError
from ..owners import USER, Owner, check_owner, disagree, groups_in, owner_of
from ..storage.tables.sessions import SessionRow
from ..tree.tree import Tree
from ..tree.unit_of_work import Trees
from ..validation import Id, check_user

OwnerOf = Callable[[str], Id | Mapping[str, Id | None] | None]
"""From a session's id, gives its user, or a dict of its user and its groups, or None."""


class DivergedError(Exception):
    """The session has a history here that the source lacks, so it must not be added to."""


def refuse_if_taken(session: SessionRow, named: Owner) -> None:
    """Raise if someone else has an empty session of this id, and would thus get the messages."""
    if not (session.last_node or session.checkpoint) and disagree(session.owner, named):
        raise DivergedError


@dataclass
class Report:
    """Imports sessions one at a time, and counts how that went."""

    trees: Trees
    unit: str
    """The plural noun for what `added` counts, such as "messages"."""
    owner: OwnerOf | None = None
    added: int = 0
    changed: int = 0
    unchanged: int = 0
    diverged: list[str] = field(default_factory=list)
    """Names each session or block that was left alone."""
    ownerless: list[str] = field(default_factory=list)
    ungrouped: dict[str, list[str]] = field(default_factory=dict)
    """By a group's key, the sessions that are left with no value for it."""
    owned_by_another: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    """A sentence for each session that could not be read."""

    def __post_init__(self) -> None:
        if not (self.owner is None or callable(self.owner)):
            raise InvalidInputError(
                "owner is a function from a thread's id to its user's id, such as a dict's `get`, "
                f"not a {type(self.owner).__name__}."
            )

    def attempt(self, session_id: str, work: Callable[[], int | None]) -> None:
        """Import one session by `work`, which counts what it adds. A bad one stops no other."""
        try:
            named = self._named(session_id)
            if named:
                refuse_if_taken(self.trees.read(session_id, lambda tree: tree.session), named)
            added = work()
        except DivergedError:
            self.diverged.append(f"Session {session_id!r}")
        except InvalidInputError as error:
            self.failed.append(f"Session {session_id!r:.200}: {error}")
        else:
            self.added += added or 0
            is_changed = self._give_owner(session_id, named) or added is not None
            self.changed += is_changed
            self.unchanged += not is_changed

    def _named(self, session_id: str) -> Owner:
        given = self.owner(session_id) if self.owner else None
        if isinstance(given, Mapping):
            # It may be a row of the program's own table, which has the session's id too.
            own = {key: v for key, v in given.items() if key not in ("thread_id", "session_id")}
            return check_owner(own, (USER, *self.trees.access.groups))
        return owner_of(check_user(given), {})

    def _give_owner(self, session_id: str, named: Owner) -> bool:
        """Give a session the user and the groups that it lacks. No import moves anyone's data."""

        def give(tree: Tree) -> SessionRow:
            if not disagree(tree.session.owner, named):
                tree.session.claim(named.get(USER), groups_in(named))
            return tree.session

        row = self.trees.read(session_id, lambda tree: tree.session)
        if not row.key:
            return False
        before = row.owner
        if named.keys() - before.keys():
            row = self.trees.write(session_id, give, create=False) or row
        if disagree(row.owner, named):
            self.owned_by_another.append(session_id)
        if not row.user_id:
            self.ownerless.append(session_id)
        for key in (key for key in self.trees.access.groups if key not in row.groups):
            self.ungrouped.setdefault(key, []).append(session_id)
        return row.owner != before

    def on_histories(self) -> list[str]:
        return [
            f"{name} has another history here, so it was left as it is. To take the source's, "
            "delete the session or erase the block, and import again."
            for name in self.diverged
        ]

    def on_owners(self) -> list[str]:
        notes = []
        if self.ownerless:
            notes.append(
                f"{_some(self.ownerless)} no owner. No user's list, export or deletion reaches "
                "such a session. Under require_user it is refused to everyone, and otherwise it "
                "goes to the first user who writes to it. Import again with --owners FILE, or in "
                "Python with owner=."
            )
        for key, ids in self.ungrouped.items():
            notes.append(
                f"{_some(ids)} no {key}. Under require_user such a session refuses a run that "
                f"names one. Import again with a column {key} in --owners, or in Python with "
                "owner=."
            )
        if self.owned_by_another:
            notes.append(
                f"{_some(self.owned_by_another)} another owner than you named, which was kept. "
                "Session.set_owner changes an owner."
            )
        return notes

    def raise_if_failed(self) -> None:
        if self.failed:
            raise InvalidInputError(
                f"{len(self.failed)} of the sessions could not be imported in full; the others "
                f"were. {self.failed[0]}"
            )


def _some(ids: list[str]) -> str:
    if len(ids) == 1:
        return f"1 session, {ids[0]!r}, has"
    return f"{len(ids):,} sessions, such as {ids[0]!r}, have"
