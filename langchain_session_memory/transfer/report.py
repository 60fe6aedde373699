"""What an import did, session by session."""

from collections.abc import Callable
from dataclasses import dataclass, field

from langchain_session_memory.errors import InvalidInputError


class DivergedError(Exception):
    """The session has a history here that the source lacks, so it must not be added to."""


@dataclass
class Report:
    unit: str
    """The plural noun for what `added` counts, such as "messages"."""
    added: int = 0
    changed: int = 0
    unchanged: int = 0
    diverged: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    """A sentence for each session that could not be read."""

    def attempt(self, session_id: object, work: Callable[[], int | None]) -> None:
        """`work` returns how much it added, or None. A bad session does not stop the others."""
        try:
            added = work()
        except DivergedError:
            self.diverged.append(str(session_id))
        except InvalidInputError as error:
            self.failed.append(f"Session {session_id!r}: {error}")
        else:
            self.added += added or 0
            self.changed += added is not None
            self.unchanged += added is None

    def notes(self) -> list[str]:
        return [
            f"Session {name!r} has another history here, so it was left as it is. To take the "
            "source's, delete the session and import again."
            for name in self.diverged
        ]

    def raise_if_failed(self) -> None:
        if self.failed:
            raise InvalidInputError(
                f"{len(self.failed)} of the sessions could not be imported in full; the others "
                f"were. {self.failed[0]}"
            )
