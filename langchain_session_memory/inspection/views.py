"""A session's model calls for the HTML page, in a form that repeats no text and no list."""

from typing import Any, TypeVar

from langchain_core.messages import BaseMessage

from langchain_session_memory.messages import readable, role_of, speaker
from langchain_session_memory.session.calls import every_view
from langchain_session_memory.tree.tree import Tree

T = TypeVar("T")


class Numbered(dict[T, int]):
    """Gives each distinct value a number, which is its place in `list(self)`."""

    def __missing__(self, value: T) -> int:
        return self.setdefault(value, len(self))


def calls_and_views(tree: Tree, texts: Numbered[str]) -> dict[str, Any]:
    """Each view is a chain of `links`, so views that start alike share those links.

    A link has the number of the link before it, or -1, and a message's role, speaker and text.
    """
    links, calls = Numbered[tuple[int, str | None, str, int]](), []
    last: list[tuple[BaseMessage, tuple[str | None, str, int]]] = []
    for call, view in every_view(tree):
        # Most messages are the very objects of the view before, and need not be read again.
        known = {id(message): shown for message, shown in last}
        last = [(m, known.get(id(m)) or (role_of(m), speaker(m), texts[readable(m)])) for m in view]
        # The system message is a chain of its own, so a new prompt does not repeat the rest.
        split = int(bool(view) and view[0].type == "system")
        ends = []
        for chain in (last[:split], last[split:]):
            link = -1
            for _, shown in chain:
                link = links[link, *shown]
            ends.append(link)
        calls.append(vars(call) | {"created_at": call.created_at.isoformat(), "ends": ends})
    return {"calls": calls, "links": list(links)}
