"""The tools through which a model finds and reads what its view no longer shows."""

import re
from typing import Literal

from langchain_core.messages import BaseMessage
from langchain_core.tools import StructuredTool
from pydantic import Field

from langchain_session_memory.errors import RefusedError
from langchain_session_memory.messages import full_text, role_of
from langchain_session_memory.run import RunContext
from langchain_session_memory.search.hits import Hit
from langchain_session_memory.search.sessions import search_session, search_sessions
from langchain_session_memory.storage.tables import sessions
from langchain_session_memory.storage.tables.nodes import NodeRow
from langchain_session_memory.store import Store
from langchain_session_memory.tools.base import ToolContext, branch_of, make_tool
from langchain_session_memory.tree.tree import NODE_PREFIX, Tree

Recall = Literal["session", "user"]

_MAX_HITS = 10
_PAGE_CHARS = 8000
_RESULTS = re.compile(rf"\[{NODE_PREFIX}\d+:\d+\] ")
_SEARCH = """\
Search every earlier message of {}, including those that were summarised or shortened. Use plain \
words, and quotes for an exact phrase. Gives snippets, each with an id for read_message."""
_READ = """\
Read the original of a message, by an id from search_history or from a truncation note. A long \
message comes a page at a time."""


class RecallTools:
    def __init__(self, store: Store, scope: Recall) -> None:
        self._store = store
        self._scope = scope

    def build(self, bound: RunContext | None) -> list[StructuredTool]:
        where = "this user's conversations" if self._scope == "user" else "this conversation"
        query = {"query": (str, Field(description="What to look for."))}
        page = {
            "id": (str, Field(description="The message's id.")),
            "offset": (int, Field(0, ge=0, description="The character to start from.")),
        }
        return [
            make_tool(self.search_history, _SEARCH.format(where), query, self._store, bound),
            make_tool(self.read_message, _READ, page, self._store, bound),
        ]

    def search_history(self, call: ToolContext, query: str) -> str:
        store, run = self._store, call.run
        if run.foreign and call.messages and (call.saved_elsewhere or self._continues(call)):
            run.record(store, call.messages)
        locate = branch_of(store, call)

        def work(tree: Tree) -> list[Hit]:
            tree.session.leaf = locate(tree).leaf  # The head may lag behind this run's branch.
            if not (owner := self._wider_owner(tree, run)):
                return search_session(store, tree, query, _MAX_HITS, current_only=True)
            hits = search_sessions(store, tree.tx, owner, query, _MAX_HITS, current_only=True)
            return [h for h in hits if h.session_id != run.session_id or _current(tree, h.node_id)]

        lines = []
        for hit in store.read(run.session_id, work, run.caller):
            if hit.message.type == "tool" and _RESULTS.match(hit.message.text):
                continue  # A recall result that was saved without its tool's name is indexed.
            where = "" if hit.session_id == run.session_id else ", in another conversation"
            lines.append(f"[{hit.node_id}] {role_of(hit.message)}{where}: {hit.snippet}")
        return "\n".join(lines) or "No messages match. Try other words."

    def read_message(self, call: ToolContext, id: str, offset: int = 0) -> str:
        run, name = call.run, id.strip("[] ")
        locate = branch_of(self._store, call)

        def work(tree: Tree) -> BaseMessage | None:
            tree.session.leaf = locate(tree).leaf
            return self._find(tree, run, name)

        message = self._store.read(run.session_id, work, run.caller)
        # Tools can run before the newest messages are stored, so look in the run's state too.
        message = message or next((m for m in reversed(call.messages or []) if m.id == name), None)
        if message is None:
            raise RefusedError(f"There is no message {id!r}. Use an id from search_history.")
        text, end = full_text(message), offset + _PAGE_CHARS
        if offset and offset >= len(text):
            raise RefusedError(f"The message has only {len(text)} characters.")
        if end >= len(text):
            return text[offset:] or "The message has no text."
        rest = f"[{len(text) - end} more characters. Call read_message again with offset={end}.]"
        return f"{text[offset:end]}\n{rest}"

    def _continues(self, call: ToolContext) -> bool:
        """Whether the run's messages continue the transcript, so recording them hides nothing."""
        placed = call.run.read(self._store, call.messages)
        return not placed.leaf or any(item.seq for item in placed.items)

    def _wider_owner(self, tree: Tree, run: RunContext) -> str | None:
        """Return the user whose other sessions the tools reach. Ownerless ones share nothing."""
        return (run.user_id or tree.session.user_id) if self._scope == "user" else None

    def _find(self, tree: Tree, run: RunContext, name: str) -> BaseMessage | None:
        key = name.removeprefix(NODE_PREFIX).partition(":")[0]
        if name.startswith(NODE_PREFIX) and key.isdecimal() and len(key) < 18:
            other, owner = sessions.by_key(tree.tx, int(key)), self._wider_owner(tree, run)
            if other and other.key != tree.key and owner and other.user_id == owner:
                tree = self._store.tree(tree.tx, other)
        rows = _current(tree, name)[-1:]
        return next((body.message() for _, body in tree.with_bodies(rows)), None)


def _current(tree: Tree, name: str) -> list[NodeRow]:
    return tree.on_path(tree.named(name), tree.session.leaf)
