"""SQL for recall notes. A note is named by a hash of the message that carries it."""

from collections.abc import Iterable, Mapping

from sqlalchemy import select

from ..schema import notes
from ..sql import SessionTable, each, matching, upsert

_ALL = select(notes.c.name, notes.c.data).where(*matching(notes, "session"))
_NAMED = each(_ALL, notes.c.name, "names")
_PUT = upsert(notes)


class Notes(SessionTable):
    def get(self, names: Iterable[int] | None = None) -> dict[int, bytes]:
        query = _ALL if names is None else _NAMED
        return dict(self.rows(query, names=list(names or ())))

    def put(self, new: Mapping[int, bytes]) -> None:
        rows = ({"session": self.session, "name": name, "data": new[name]} for name in new)
        self.tx.execute_many(_PUT, rows)
