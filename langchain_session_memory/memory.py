"""`SessionMemory`: the wiring of all the parts."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timedelta
from functools import partial
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Self

from langchain.agents.middleware import AgentMiddleware
from langchain_core.documents import BaseDocumentCompressor
from langchain_core.embeddings import Embeddings
from langchain_core.messages import BaseMessage
from langchain_core.runnables import Runnable
from langchain_core.tools import StructuredTool
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.serde.base import SerializerProtocol, maybe_add_typed_methods
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.store.base import IndexConfig, TTLConfig

from .adapters import runnables
from .adapters.checkpointer import SessionCheckpointer
from .adapters.middleware import FoldingMiddleware, SessionMiddleware
from .adapters.request import Options
from .blocks.block import Block
from .blocks.frozen_prompt import Refresh
from .calls.usage import follow_owner
from .checkpoints import prune
from .compaction.settings import Compaction
from .concurrency import in_worker, twin
from .erasure import privacy
from .erasure.removers import erase_again
from .errors import InvalidInputError
from .owners import USER, Groups, check_group_keys, check_owner
from .recall.tools import Recall
from .runs.state import Caller
from .search.corpus import Hit
from .search.indexing import note_changes
from .search.searcher import Searcher
from .session.owner import Group, User
from .session.parts import Parts
from .session.records import Node, SessionInfo, Status, newest_nodes, newest_sessions
from .session.retention import Pruner, Retention
from .session.session import Session
from .storage.locations import Location, open_database
from .storage.tables.sessions import EVERYONE, Whose
from .store.ownership import Owned, Ownership
from .store.store import Store
from .times import Timezone
from .transfer.export import export_owner
from .transfer.report import OwnerOf
from .transfer.savers import SaverThreads, import_threads
from .tree.summaries import FOLD_AFTER
from .tree.unit_of_work import Access, Progress, Trees
from .validation import Id, check_count, check_id, check_user
from .view.forms import Truncation

if TYPE_CHECKING:
    from langchain_core.chat_history import BaseChatMessageHistory

_TRUNCATION = Truncation()


class SessionMemory:
    """Conversation memory in one SQL database. Tables are made on first use.

    One object serves any number of sessions, threads and event loops.

    Args:
        database: A file path, a SQLite or PostgreSQL URL, or a SQLAlchemy `Engine`.
        blocks: The sections of the system prompt, in order.
        compaction: When and how to summarise. None never does.
        truncation: How to shorten old messages in the view. None never does.
        recall: What `search_history`, `read_message` and recall notes reach. None has none.
        token_counter: Counts the tokens of a text. The default is tiktoken's `o200k_base`.
        serde: The serializer of all stored text. An encrypting one turns search off.
        schema: The PostgreSQL schema for the tables.
        messages_key: The channel of the graph's state that holds the conversation.
        max_message_bytes: A larger message or channel value is refused.
        cache_bytes: The size of the caches. In real memory they take at most twice as much.
        provider_timeout: The seconds that a call to a block's provider may take, and that a
            search waits for `embeddings` or for `reranker`.
        require_user: Whether a run, a state read or a chat history must name a user, and
            every group.
        groups: The keys, such as "tenant_id", under which a run names its groups.
        shared_sessions: Lets any user into any session, for group chats.
        embeddings: Makes every search match meaning as well as words.
        reranker: Reorders the best candidates of every search.
        timezone: The zone whose days the summariser and the tools speak of, or a function from
            a user id to one. The default is the process's.
        retention: What to prune in the background. None keeps everything.
    """

    _progress: Progress = iter
    """Wraps the sessions of a long job. The command line sets it to a progress bar."""

    def __init__(
        self,
        database: Location = "session_memory.db",
        *,
        blocks: Iterable[Block] = (),
        compaction: Compaction | None = None,
        truncation: Truncation | None = _TRUNCATION,
        recall: Recall | None = "session",
        token_counter: Callable[[str], int] | None = None,
        serde: SerializerProtocol | None = None,
        schema: str | None = None,
        messages_key: str = "messages",
        max_message_bytes: int = 64 * 2**20,
        cache_bytes: int = 128 * 2**20,
        provider_timeout: float = 20,
        require_user: bool = False,
        groups: Iterable[str] = (),
        shared_sessions: bool = False,
        embeddings: Embeddings | None = None,
        reranker: BaseDocumentCompressor | None = None,
        timezone: Timezone = None,
        retention: Retention | None = None,
    ) -> None:
        if serde is not None and not (hasattr(serde, "dumps_typed") or hasattr(serde, "dumps")):
            raise InvalidInputError(f"serde must be a LangGraph serializer, not {serde!r:.80}.")
        if not isinstance(shared_sessions, bool):  # The string "false" would let everyone in.
            raise InvalidInputError(
                f"shared_sessions is True or False, not {shared_sessions!r:.80}."
            )
        if not isinstance(retention, Retention | None):
            raise InvalidInputError(f"retention must be Retention(...), not {retention!r:.80}.")
        check_count(max_message_bytes, "max_message_bytes")
        check_count(cache_bytes, "cache_bytes", 0)
        self._trees = Trees(
            open_database(database, schema),
            maybe_add_typed_methods(serde or JsonPlusSerializer()),
            messages_key=check_id(messages_key, "messages_key"),
            max_message_bytes=max_message_bytes,
            cache_bytes=cache_bytes,
            access=Access(require_user, shared_sessions, check_group_keys(groups)),
            erase_again=erase_again,
            extend_privacy=privacy.extend,
            move_usage=follow_owner,
            index=lambda tree: note_changes(tree, searcher.written),
        )
        self._searcher = searcher = Searcher(self._trees, embeddings, reranker, provider_timeout)
        self._parts = Parts(
            self._trees,
            self._searcher,
            self._session,
            blocks=blocks,
            compaction=compaction,
            truncation=truncation,
            recall=recall,
            token_counter=token_counter,
            provider_timeout=provider_timeout,
            timezone=timezone,
        )
        personal = any(block.scope == "user" for block in self._parts.catalog.blocks.values())
        if shared_sessions and (personal or recall == "user"):
            raise InvalidInputError(
                "shared_sessions=True lets any user into any session, who would then see what "
                "another user's blocks and recall='user' put there. Give those a memory of their "
                "own."
            )
        self._trees.wake = self._parts.learner.wake if self._parts.learner else None
        self._pruner = retention and Pruner(self._trees, self._parts.erasure, retention)
        self.checkpointer: BaseCheckpointSaver[str] = SessionCheckpointer(
            self._trees, self._parts.catalog
        )
        """The LangGraph checkpointer, for sync and async graphs alike."""

    def session(
        self, session_id: Id, user_id: Id | None = None, groups: Groups | None = None
    ) -> Session:
        """A handle on the session with this thread id. Nothing is stored until a write."""
        named = check_owner(groups, self._trees.access.groups)
        return self._session(session_id, Caller(check_user(user_id), named))

    def user(self, user_id: Id) -> User:
        """A handle on a user's sessions, blocks and items, which needs no session."""
        export = partial(export_owner, self._parts.catalog)
        return User(self._parts, USER, check_id(user_id, "user id"), export)

    def group(self, key: str, value: Id) -> Group:
        """The same for a group: one of the keys in `groups`, with one value."""
        check_owner({str(key): value}, self._trees.access.groups)
        export = partial(export_owner, self._parts.catalog)
        return Group(self._parts, key, check_id(value, key), export)

    def store(
        self, owned: Owned, *, index: IndexConfig | None = None, ttl: TTLConfig | None = None
    ) -> Store:
        """A LangGraph store in this database, for sync and async graphs alike.

        Args:
            owned: The namespace prefixes whose items have an owner, as in
                `[("memories", "{user_id}")]`, or a function from a namespace to a dict of the
                user's id and the groups' values. All other items are shared by everyone.
            index: LangGraph's settings for search by meaning. With None, a query uses the
                memory's own search.
            ttl: LangGraph's settings for expiry.
        """
        known = self._parts.ownerships
        ownership = Ownership(owned, self._trees.access.groups, known.values())
        known[ownership.identity] = ownership
        return Store(self._trees, self._searcher, ownership, index, ttl)

    def chat_history(
        self, session_id: Id, user_id: Id | None = None, groups: Groups | None = None
    ) -> "BaseChatMessageHistory":
        """The session as a chat history. Its `messages` are the session's `history()`."""
        from .adapters.chat_history import SessionChatHistory

        return SessionChatHistory(self._parts, self.session(session_id, user_id, groups))

    def middleware(
        self,
        *,
        blocks: Iterable[str] | None = None,
        refresh: Refresh = "compaction",
        recall_tokens: int = 0,
        fold_after: int | None = FOLD_AFTER,
    ) -> AgentMiddleware[Any, Any]:
        """For `create_agent`: the prompt, the tools, the view and compaction in one.

        `blocks` has the labels that this agent sees and has tools for; None is all. `refresh` says
        when its frozen prompt is rendered again. `recall_tokens` is the most that a note may take
        which quotes past messages for each new human one. The graph's state keeps summarised
        messages until it holds more than `fold_after`, or with None for ever.
        """
        parts = self._parts.for_agent(blocks)
        options = Options(refresh, recall_tokens).checked(parts)
        if fold_after is not None:
            check_count(fold_after, "fold_after", 0)
            if parts.compactor:
                return FoldingMiddleware(parts, options, fold_after)
        return SessionMiddleware(parts, options)

    def tools(self, *, blocks: Iterable[str] | None = None) -> list[StructuredTool]:
        """The tools that the blocks and `recall` need. They find their session in the config."""
        parts = self._parts.for_agent(blocks)
        return parts.tools(parts.catalog.needed())

    def prompt(
        self,
        *,
        blocks: Iterable[str] | None = None,
        refresh: Refresh = "compaction",
        recall_tokens: int = 0,
    ) -> Runnable[Any, list[BaseMessage]]:
        """Turns a state or messages into the system message and the view. Compacts if due."""
        parts = self._parts.for_agent(blocks)
        return runnables.Prompt(parts, Options(refresh, recall_tokens).checked(parts))

    def compaction_node(self) -> Runnable[Any, None]:
        """A node for between turns. It compacts if due, and folds the summary into the state."""
        return runnables.compaction_node(self._parts)

    def sessions(
        self,
        *,
        user_id: Id | EllipsisType | None = ...,
        groups: Groups | None = None,
        limit: int = 50,
        before: SessionInfo | Id | datetime | None = None,
        metadata: Mapping[str, Any] | None = None,
        status: Status | None = None,
    ) -> list[SessionInfo]:
        """The sessions that changed last. For the next page, pass the last one as `before`.

        Without `user_id` they are everyone's; None means those with no owner. `groups` and
        `metadata` keep those that have these values, where None matches a missing key.
        """
        whose = self._whose(user_id, groups)
        return newest_sessions(self._trees, whose, limit, before, metadata, status)

    def nodes(
        self,
        metadata: Mapping[str, Any],
        *,
        user_id: Id | EllipsisType | None = ...,
        groups: Groups | None = None,
        limit: int = 50,
        before: Node | str | datetime | None = None,
    ) -> list[Node]:
        """The messages that have this metadata, on any branch, newest first.

        The other arguments are as in `sessions`.
        """
        return newest_nodes(self._trees, self._whose(user_id, groups), metadata, limit, before)

    def search(
        self,
        query: str,
        *,
        user_id: Id | EllipsisType | None = ...,
        groups: Groups | None = None,
        limit: int = 10,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> list[Hit]:
        """The best matches in many sessions, chosen by `user_id` and `groups` as in `sessions`."""
        return self._searcher.messages(self._whose(user_id, groups), query, limit, since, until)

    def delete_user(self, user_id: Id) -> None:
        """Destroy the user's sessions, blocks and items."""
        self.user(user_id).delete()

    def learn(self) -> int:
        """`User.learn`, for every user."""
        return self._parts.learn(EVERYONE, self._progress)

    def prune_checkpoints(self, *, keep: int = 1, dry_run: bool = False) -> int:
        """Drop all but each session's newest checkpoints, and count them. Messages stay."""
        return prune.prune_checkpoints(self._trees, keep, dry_run, self._progress)

    def prune_sessions(self, idle_for: timedelta, *, dry_run: bool = False) -> list[str]:
        """Destroy the sessions whose messages have not changed for so long. Returns their ids."""
        return self._parts.erasure.delete_idle(idle_for, dry_run, self._progress)

    def reindex(self) -> int:
        """Build the search index anew and embed what has no vector. Returns the session count."""
        return self._searcher.reindex(self._progress, skip=self._parts.catalog.skill_labels())

    def import_checkpoints(
        self,
        saver: BaseCheckpointSaver[Any],
        *,
        thread_ids: Iterable[Id] | None = None,
        owner: OwnerOf | None = None,
    ) -> int:
        """Copy another checkpointer's threads, or those named, and count the new checkpoints.

        It can be run again: what is already here does not change. A session that has another
        history here is left alone, with a warning. If a thread cannot be stored,
        `InvalidInputError` is raised once the others are.

        `owner` gives the user id, or None, for a thread whose checkpoints name no user. It may
        give a dict with "user_id" and the groups' keys. A warning counts the sessions that are
        left with no owner, or without a group.
        """
        report = import_threads(self._trees, SaverThreads(saver, thread_ids), owner)
        for note in (*report.on_histories(), *report.on_owners()):
            warnings.warn(note, stacklevel=2)
        report.raise_if_failed()
        return report.added

    def close(self) -> None:
        """Close the connections. An `Engine` that was passed in stays as it is."""
        if self._pruner:
            self._pruner.close()
        if self._parts.compactor:
            self._parts.compactor.flights.close()
        if self._parts.learner:
            self._parts.learner.close()
        self._searcher.close()
        self._trees.database.close()

    def _session(self, session_id: Id, caller: Caller) -> Session:
        return Session(self._parts, session_id, caller)

    def _whose(self, user_id: Id | EllipsisType | None, groups: Groups | None) -> Whose:
        named = check_owner(groups, self._trees.access.groups)
        user = {} if user_id is ... else {USER: check_user(user_id)}
        # A value of None, which is not in `named`, chooses the sessions that have none.
        return {**user, **{key: named.get(key) for key in groups or ()}}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await in_worker(self.close)

    asessions = twin(sessions)
    anodes = twin(nodes)
    asearch = twin(search)
    adelete_user = twin(delete_user)
    alearn = twin(learn)
    aprune_checkpoints = twin(prune_checkpoints)
    aprune_sessions = twin(prune_sessions)
    areindex = twin(reindex)
    aimport_checkpoints = twin(import_checkpoints)
    aclose = twin(close)
