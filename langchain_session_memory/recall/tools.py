"""The tools through which a model finds and reads what its view no longer shows."""

from datetime import datetime, timedelta, tzinfo
from functools import partial
from typing import Any, Literal

from langchain_core.tools import StructuredTool
from pydantic import Field

from ..erasure.quotes import Quotable, note_quotes, source_of
from ..errors import InvalidInputError, RefusedError
from ..messages import calls_of, kind_of, readable, speaker
from ..owners import USER
from ..runs.context import RunContext
from ..search.corpus import Asker
from ..search.index import Scope
from ..search.searcher import Searcher
from ..storage.tables import sessions
from ..storage.tables.nodes import NodeRow
from ..storage.tables.sessions import SessionRow, Whose
from ..times import ZoneOf, in_zone, to_datetime
from ..tools.base import ToolContext, branch_of, make_tool
from ..tree.citations import SOURCES
from ..tree.marks import private_among
from ..tree.tree import NODE_PREFIX, Tree
from ..tree.unit_of_work import Trees

Recall = Literal["session", "user"]
Cited = tuple[str, dict[str, Any] | None]

_WITH_SOURCES = "content_and_artifact"
_MAX_HITS = 10
_PAGE_CHARS = 8000
_SEARCH = """\
Search every earlier message of {}, including those that were summarised or shortened. Use plain \
words, and quotes for an exact phrase. Gives dated snippets, each with an id for read_message."""
_READ = """\
Read the original of a message, by an id from search_history or from a truncation note. A long \
message comes a page at a time."""


class RecallTools:
    def __init__(self, trees: Trees, searcher: Searcher, scope: Recall, zone_of: ZoneOf) -> None:
        self._zone_of = zone_of
        self._searcher = searcher
        self._trees = trees
        self._scope = scope

    def build(self, bound: RunContext | None) -> list[StructuredTool]:
        where = "this user's conversations" if self._scope == "user" else "this conversation"
        query = {
            "query": (str, Field(description="What to look for.")),
            "since": (str | None, Field(None, description="Only from this day on: YYYY-MM-DD.")),
            "until": (str | None, Field(None, description="Only before this day: YYYY-MM-DD.")),
        }
        page = {
            "id": (str, Field(description="The message's id.")),
            "offset": (int, Field(0, description="The character to start from.")),
        }
        # Each result names its sources in its artifact, so that an erasure can find it.
        make = partial(make_tool, trees=self._trees, bound=bound, response_format=_WITH_SOURCES)
        return [
            make(self.search_history, _SEARCH.format(where), query),
            make(self.read_message, _READ, page),
        ]

    def search_history(
        self, call: ToolContext, query: str, since: str | None = None, until: str | None = None
    ) -> Cited:
        trees, run = self._trees, call.run
        if run.foreign and call.messages and (call.saved_elsewhere or self._continues(call)):
            run.record(trees, call.messages)
        locate = branch_of(trees, call)

        def work(tree: Tree) -> tuple[Scope, Asker, str | None]:
            asker = Asker(tree.key, locate(tree).leaf, _asking_turn(tree, call))
            reach = wider_reach(self._scope, trees, tree.session, run)
            return reach or [tree.key], asker, tree.session.user_id

        scope, asker, owner = trees.read(run.session_id, work, run.caller)
        try:
            zone = self._zone_of(run.user_id or owner)
            times = _period(since, until, zone)
            hits = self._searcher.messages(
                scope, query, _MAX_HITS, *times, asker, session_id=run.session_id
            )
        except InvalidInputError as error:
            raise RefusedError(str(error)) from error
        quotes = [Quotable(hit.node_id, hit.created_at, hit.message) for hit in hits]
        gone = note_quotes(trees, run, quotes)
        hits = [hit for hit in hits if hit.node_id not in gone]
        lines = []
        for hit in hits:
            where = "" if hit.session_id == run.session_id else ", in another conversation"
            who = " ".join(speaker(hit.message).split())
            day = in_zone(hit.created_at, zone)
            lines.append(f"[{hit.node_id}] {day:%Y-%m-%d} {who}{where}: {hit.snippet}")
        text = "\n".join([_today(zone), *(lines or ["No messages match. Try other words."])])
        return text, {SOURCES: [source_of(h.node_id, h.created_at, h.message) for h in hits]}

    def read_message(self, call: ToolContext, id: str, offset: int = 0) -> Cited:
        if offset < 0:  # The schema cannot say so: strict tool use refuses `minimum`.
            raise RefusedError("offset is 0 or more. Correct the arguments and call again.")
        run, name = call.run, id.strip("[] ")
        locate = branch_of(self._trees, call)

        def work(tree: Tree) -> Quotable | None:
            tree.session.leaf = locate(tree).leaf
            return self._find(tree, run, name)

        found = self._trees.read(run.session_id, work, run.caller)
        message, sources = None, None
        if found and not note_quotes(self._trees, run, [found]):
            message, sources = found.message, {SOURCES: [source_of(*found)]}
        # Tools can run before the newest messages are stored, so look in the run's state too.
        message = message or next((m for m in reversed(call.messages or []) if m.id == name), None)
        if message is None:
            raise RefusedError(f"There is no message {id!r:.80}. Use an id from search_history.")
        text, end = readable(message), offset + _PAGE_CHARS
        if message.name and kind_of(message) != "tool":
            text = f"{message.name}: {text}"
        if offset and offset >= len(text):
            raise RefusedError(f"The message has only {len(text)} characters.")
        if end >= len(text):
            return text[offset:] or "The message has no text.", sources
        rest = f"[{len(text) - end} more characters. Call read_message again with offset={end}.]"
        return f"{text[offset:end]}\n{rest}", sources

    def _continues(self, call: ToolContext) -> bool:
        """Whether the run's messages continue the transcript, so recording them hides nothing."""
        placed = call.run.read(self._trees, call.messages)
        return not placed.leaf or any(item.seq for item in placed.items)

    def _find(self, tree: Tree, run: RunContext, name: str) -> Quotable | None:
        key = name.removeprefix(NODE_PREFIX).partition(":")[0]
        if name.startswith(NODE_PREFIX) and key.isdecimal() and len(key) < 18:
            reach = wider_reach(self._scope, self._trees, tree.session, run)
            for other in sessions.by_keys(tree.tx, [int(key)]):
                is_reached = reach and all(other.owner.get(k) == v for k, v in reach.items())
                if other.key != tree.key and is_reached:
                    tree = self._trees.tree(tree.tx, other)
        rows = _current(tree, name)[-1:]
        if private_among(tree, [r.seq for r in rows], to_itself=tree.session.id == run.session_id):
            rows = []
        for row, body in tree.with_bodies(rows):
            return Quotable(tree.node_id(row.seq), to_datetime(row.created_at), body.message())
        return None


def wider_reach(scope: Recall, trees: Trees, session: SessionRow, run: RunContext) -> Whose | None:
    """Return whose other sessions a run recalls from: the user's that are in the same groups.

    Sessions with no user share nothing.
    """
    owner = run.caller.acting_for(session.owner).owner
    if scope == "user" and USER in owner:
        return {**dict.fromkeys(trees.access.groups), **owner}
    return None


def _today(zone: tzinfo | None) -> str:
    return f"Today is {datetime.now().astimezone(zone):%A, %Y-%m-%d (%Z)}."


def _period(
    since: str | None, until: str | None, zone: tzinfo | None
) -> tuple[datetime | None, datetime | None]:
    start, end = _moment(since, zone), _moment(until, zone)
    if end and end == start and end.date() < datetime.max.date():
        end += timedelta(days=1)  # From a day until the same day means that day.
    return start, end


def _moment(text: str | None, zone: tzinfo | None) -> datetime | None:
    try:
        moment = datetime.fromisoformat(text.strip()) if text else None
    except ValueError:
        raise RefusedError(f"Give dates as YYYY-MM-DD, not {text!r:.80}. {_today(zone)}") from None
    return moment and moment.replace(tzinfo=moment.tzinfo or zone)


def _asking_turn(tree: Tree, call: ToolContext) -> set[int]:
    """Return the nodes from the latest human message on, but for those that were summarised."""
    if call.messages is None and call.id is None:
        return set()
    placed, turn, calls = call.run.locate(tree, call.messages), set(), set[str]()
    for message, item in zip(reversed(placed.messages), reversed(placed.items), strict=True):
        turn.add(item.seq)
        calls.update(made.get("id") for made in calls_of(message))
        if item.body.role == "human":
            break
    # Outside a graph, the head's last turn is the one that asks only if it holds this call.
    return turn if call.messages is not None or call.id in calls else set()


def _current(tree: Tree, name: str) -> list[NodeRow]:
    return tree.on_path(tree.named(name), tree.session.leaf)
