"""The handle on one conversation."""

from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any, TypeVar

from langchain_core.messages import BaseMessage, MessageLikeRepresentation, UsageMetadata
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import StructuredTool

from ..blocks import stored_prompt
from ..blocks.block import is_function
from ..blocks.revisions import Branch
from ..blocks.sources import Source
from ..calls.pending import Listing, RunCalls
from ..calls.reports import ModelCall, recorded_calls, view_of
from ..calls.usage import By, Meter, usage_of
from ..checkpoints import edits, load
from ..checkpoints.copy import copy_branch
from ..compaction.compactor import Summary, all_summaries
from ..concurrency import twin
from ..erasure.blocks import delete_owned, erase_from_calls
from ..erasure.quotes import read_old_sessions
from ..erasure.removers import remove_lines
from ..errors import InvalidInputError, OwnershipError
from ..owners import USER, Owner, check_owner, groups_in, owner_of, packed, scope_of
from ..runs import run, watching
from ..runs.context import RunContext
from ..runs.run import IfBusy, Run, edit
from ..runs.state import Caller
from ..search.corpus import Hit
from ..storage.tables.nodes import ROOT, NodeRow
from ..storage.tables.sessions import SessionRow
from ..storage.tables.usage import Account
from ..tracing import span
from ..tree import titles
from ..tree.tree import Tree
from ..tree.unit_of_work import Trees
from ..validation import Id, check_id
from . import metadata
from .appending import Messages, append, listing_at, to_message, update
from .block_access import BlockAccess
from .parts import Parts
from .records import Node, SessionInfo, info_of, nodes_of, page_of

T = TypeVar("T")


def fork(trees: Trees, source: RunContext, target_id: str, at: str | None) -> None:
    def work(tree: Tree) -> bool:
        leaf = None if at is None else tree.find(at)
        branch = Branch(leaf.seq if leaf else tree.session.leaf)
        copy_branch(
            trees,
            tree,
            target_id,
            leaf,
            lambda row: branch.counts(tree, row.message_id, row.anchor),
            source.caller.owner,
        )
        return True

    # A fork only reads its source, so it must not create that session or give it an owner.
    if not trees.write(source.session_id, work, source.caller, create=False):
        empty = SessionRow(0, source.session_id)
        trees.database.write(target_id, lambda tx: work(trees.tree(tx, empty)))


def set_owner(parts: Parts, run: RunContext, given: Owner) -> None:
    """Give the session away, without the former owner's blocks in its prompts and calls."""

    def work(tree: Tree) -> None:
        session = tree.session
        if run.user_id and session.user_id not in (None, run.user_id):
            raise OwnershipError(f"Only the owner of session {run.session_id!r} may give it away.")
        if left := {scope_of(k) for k, v in session.owner.items() if given.get(k, v) != v}:
            stored_prompt.change(tree, lambda frozen: frozen.destroyed()._replace(seen=()))
            for block in parts.catalog.blocks.values():
                if block.scope in left or is_function(block.provider):
                    erase_from_calls(tree, block.label)
                # In a group, revisions of a global block are kept with the session that wrote them.
                if block.scope == "global" and session.groups:
                    delete_owned(tree.tx, "session", session.id, block.label)
            session.invalidate_caches()
        if session.user_id and any(session.owner.get(k) != v for k, v in given.items()):
            # Its facts and recall notes came from sessions that the new owner does not reach.
            remove_lines(tree, set(tree.quotes.of_session()))
            tree.marks.dequeue()
            session.invalidate_caches()
        session.user_id = given.get(USER, session.user_id)
        session.group_values = packed(session.groups | groups_in(given))

    # An erasure finds quotes from before schema version 3 by reading the owner's sessions, so
    # record those of the former owner while this session is still one of theirs.
    if former := parts.trees.read(run.session_id, lambda tree: tree.session.user_id, run.caller):
        read_old_sessions(parts.trees, former)
    edit(parts.trees, run, work)


def _at(tree: Tree, name: str | None) -> NodeRow | None:
    return None if name is None else tree.find(name)


class Session(BlockAccess):
    """One conversation. Get it from `SessionMemory.session`.

    `parent`, `leaf`, `at` and `before` take a node id or a message id; an unknown one raises
    `NotFoundError`. Every method raises `OwnershipError` if the session is another user's or
    another group's, and has an async twin with an `a` prefix.
    """

    def __init__(
        self, parts: Parts, session_id: Id, caller: Caller, listing: list[Listing] | None = None
    ) -> None:
        self.id = check_id(session_id, "session id")
        self.user_id, self.groups = caller.user_id, dict(caller.groups)
        self._parts = parts
        self._trees = parts.trees
        self._run = RunContext(self.id, caller)
        self._last_listing = [] if listing is None else listing
        """Holds the last `history()`, which the answers that are appended next were made from."""

    def __repr__(self) -> str:
        groups = f", groups={self.groups!r}" if self.groups else ""
        return f"Session({self.id!r}, user_id={self.user_id!r}{groups})"

    def run(
        self,
        *,
        if_busy: IfBusy = "reject",
        at: str | None = None,
        after: str | None = None,
        timeout: float = 60,
    ) -> Run:
        """For `with`: takes the session's lease, so that one turn runs at a time.

        If another run has it, "reject" raises `SessionBusyError`, "wait" does after `timeout`
        seconds, and "interrupt" stops that run and waits. `at` starts where `config_at` would.
        `after` is the node that the caller takes for the last, or "" for none. If it is not,
        `SessionBusyError` is raised, and nothing is written.
        """
        return Run(self._trees, self._run, if_busy, timeout, Meter, at=at, after=after)

    def arun(
        self,
        *,
        if_busy: IfBusy = "reject",
        at: str | None = None,
        after: str | None = None,
        timeout: float = 60,
    ) -> Run:
        """`run`, for `async with`."""
        return self.run(if_busy=if_busy, at=at, after=after, timeout=timeout)

    def stop(self) -> bool:
        """End the run that has the lease, keeping its answer so far. False if there is none."""
        return run.stop(self._trees, self._run)

    async def astop(self) -> bool:
        return await run.astop(self._trees, self._run)

    def wait_for_change(self, version: str | None = None, timeout: float = 30) -> str:
        """The session's version, as soon as it is not `version`, or after `timeout` seconds.

        It changes with the messages, the head, the title and the status, in any process.
        """
        return watching.wait(self._trees, self._run, version, timeout)

    async def await_for_change(self, version: str | None = None, timeout: float = 30) -> str:
        return await watching.await_(self._trees, self._run, version, timeout)

    def append(
        self, messages: Messages, parent: str | None = None, created_at: datetime | None = None
    ) -> list[Node]:
        """Add one message or many, after the head or as a new branch under `parent`.

        Returns their nodes. Stored messages and summaries change nothing; a known id with new
        content is a revision. `created_at` backdates the new nodes. Compacts if due. Raises
        `SessionBusyError` during an interrupt.
        """
        with span("save_messages", self.id):
            return append(self._parts, self._run, messages, parent, created_at, self._last_listing)

    def history(self, leaf: str | None = None) -> list[BaseMessage]:
        """The branch as a model should read it: a compacted range is replaced by its summary."""
        with span("load_messages", self.id):
            self._last_listing[:] = [listing := listing_at(self._trees, self._run, leaf)]
            return RunCalls(self._trees, self._run).history(listing)

    def transcript(
        self, leaf: str | None = None, limit: int | None = None, before: Node | str | None = None
    ) -> list[BaseMessage]:
        """The branch as a person should read it: every message, oldest first, and no summary.

        `limit` takes the newest, or with `before` the newest that precede that message.
        """
        return [node.message for node in self.nodes(leaf, limit, before)]

    def nodes(
        self, leaf: str | None = None, limit: int | None = None, before: Node | str | None = None
    ) -> list[Node]:
        """`transcript` as nodes, each with its siblings and its metadata."""
        return self._read(lambda tree: page_of(tree, leaf, limit, before))

    def branches(self, at: str | None) -> list[Node]:
        """The children of a message, oldest first. None gives the first messages."""

        def work(tree: Tree) -> list[Node]:
            children = tree.children((_at(tree, at) or ROOT).seq)
            return nodes_of(tree, [row for row in children if not row.hidden])

        return self._read(work)

    def checkout(self, at: str | None) -> None:
        """Make the branch that ends at a message current. None starts from before the first.

        The rest of the graph's state stays, and a pending task or interrupt is abandoned.
        """
        self._edit(lambda tree: edits.checkout(tree, _at(tree, at) or ROOT))

    def switch(self, at: str) -> None:
        """Make the newest branch through a message current, with the graph state that it had."""
        self._edit(lambda tree: edits.switch(tree, tree.find(at)))

    def config_at(self, at: str) -> RunnableConfig:
        """The config that runs the graph again from a message, with all its state rewound.

        Raises `NoCheckpointError` if no checkpoint ends there.
        """
        return self._read(lambda tree: load.config_at(tree, tree.find(at), self._run.caller.owner))

    def fork(self, new_id: Id, at: str | None = None) -> "Session":
        """Copy a branch, with its summaries and session blocks, to a session with a new id."""
        target = Session(self._parts, new_id, Caller.of(self._run.caller.owner))
        fork(self._trees, self._run, target.id, at)
        return target

    def update(self, message: MessageLikeRepresentation) -> None:
        """Revise the message with the same id. Raises `SessionBusyError` during an interrupt."""
        new = to_message(message)
        if not new.id:
            raise InvalidInputError("The message needs the id of the one that it revises.")
        update(self._trees, self._run, new)

    def info(self) -> SessionInfo | None:
        """What `SessionMemory.sessions` lists for this session, or None if it is not stored."""
        return self._read(lambda tree: info_of(tree) if tree.key else None)

    def set_metadata(self, values: Mapping[str, Any], at: str | None = None) -> None:
        """Merge a JSON object into the session's metadata, or a message's. None removes a key."""
        given = metadata.checked(values)
        self._write(lambda tree: metadata.merge(tree, (_at(tree, at) or ROOT).seq, given))

    def set_owner(self, user_id: Id | None, groups: Mapping[str, Id | None] | None = None) -> None:
        """Give the session to a user, and to these groups. What is None or left out stays.

        Raises `SessionBusyError` while a run has the lease.
        """
        named = check_owner(groups, self._trees.access.groups)
        user = None if named and user_id is None else check_id(user_id, "user id")
        set_owner(self._parts, self._run, owner_of(user, named))

    def rename(self, title: str) -> None:
        """Set the title, which is otherwise the start of the first human message."""
        self._write(lambda tree: titles.rename(tree, title))

    def search(
        self,
        query: str,
        limit: int = 10,
        *,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> list[Hit]:
        """The best matches on all branches, among the messages from `since` to before `until`.

        Raises `SearchUnavailableError` with no index.
        """
        scope = [self._read(lambda tree: tree.key)]
        return self._parts.searcher.messages(scope, query, limit, since, until, session_id=self.id)

    def tools(self) -> list[StructuredTool]:
        """The memory's tools, bound to this session, so that they need no run config."""
        catalog = self._parts.catalog
        return self._parts.tools(catalog.needed(catalog.at_head(self._run)[0]), self._run)

    def freeze_system_prompt(self) -> str:
        """The stored prompt, rendered on first use. Raises `ProviderError` if that fails."""
        placed = self._run.read(self._trees, None)
        return self._parts.prompts.current(self._run, placed, "manual").text

    def refresh_system_prompt(self) -> str:
        """Render every agent's prompt again. On `ProviderError` the stored ones stay."""
        return self._parts.prompts.refreshed(self._run, self._run.read(self._trees, None)).text

    def compact(self, instructions: str | None = None) -> Summary | None:
        """Summarise now, whatever the size. Safe while an agent runs on the session.

        Returns None if all messages are protected. Raises `CompactionError` if it fails.
        """
        if not self._parts.compactor:
            raise InvalidInputError("compact() needs SessionMemory(compaction=Compaction(...)).")
        return self._parts.compactor.compact(self._run, instructions)

    def summaries(self) -> list[Summary]:
        """The stored summaries of all branches, oldest first."""
        return self._read(all_summaries)

    def calls(
        self, limit: int | None = None, before: ModelCall | str | None = None
    ) -> list[ModelCall]:
        """The model calls of all branches, oldest first. `limit` keeps the newest."""
        return self._read(lambda tree: recorded_calls(tree, limit, before))

    def view(self, call: ModelCall | str | None = None) -> list[BaseMessage]:
        """The messages that a call was sent, system message first.

        It takes a call, its id, or its answer's id. The default is the latest answer's call.
        """
        return self._read(lambda tree: view_of(tree, call))

    def usage(
        self, since: datetime | None = None, until: datetime | None = None, by: By = "model"
    ) -> dict[str, UsageMetadata]:
        """The tokens that were reported, by model or by agent, over all branches and side work.

        `until` is exclusive. `clear` does not change it.
        """
        return usage_of(
            self._trees, Account("session", self.id), self._run.caller, since, until, by
        )

    def erase(
        self, ids: str | Iterable[str] | None = None, *, containing: str | None = None
    ) -> None:
        """Destroy the text of messages, and every copy that can be traced. Stand-ins remain.

        Name them by `ids`, or take all that hold the exact text `containing`, on any branch.
        """
        if (ids is None) == (containing is None):
            raise InvalidInputError("Pass either the ids of messages, or containing= with a text.")
        if ids is None:
            self._parts.erasure.erase_text([self.id], containing, self._run.caller)
        else:
            self._parts.erasure.erase_messages(self.id, ids, self._run.caller)

    def keep_private(self, ids: str | Iterable[str] | None = None) -> None:
        """Keep these messages' turns out of facts, recall and the tools of other sessions.

        With no ids that is the whole session, now and from now on. Facts that were learned from
        them are destroyed, and so are their quotes in other sessions.
        """
        self._parts.erasure.keep_private(self.id, ids, self._run.caller)

    def clear(self) -> None:
        """Destroy all messages, summaries and checkpoints. The session and its owner stay."""
        self._parts.erasure.clear_session(self.id, self._run.caller)

    def delete(self) -> None:
        """Destroy the session with its session blocks."""
        self._parts.erasure.delete_session(self.id, self._run.caller)

    def _read(self, work: Callable[[Tree], T]) -> T:
        return self._trees.read(self.id, work, self._run.caller)

    def _write(self, work: Callable[[Tree], T]) -> T:
        return self._trees.write(self.id, work, self._run.caller)

    def _edit(self, work: Callable[[Tree], T]) -> T:
        return run.edit(self._trees, self._run, work)

    def _block(self, label: str, *, changes: bool = False) -> Source:
        return self._parts.catalog.open(label, *self._parts.catalog.at_head(self._run))

    aappend = twin(append)
    ahistory = twin(history)
    atranscript = twin(transcript)
    anodes = twin(nodes)
    abranches = twin(branches)
    acheckout = twin(checkout)
    aswitch = twin(switch)
    aconfig_at = twin(config_at)
    afork = twin(fork)
    aupdate = twin(update)
    ainfo = twin(info)
    aset_metadata = twin(set_metadata)
    aset_owner = twin(set_owner)
    arename = twin(rename)
    asearch = twin(search)
    atools = twin(tools)
    afreeze_system_prompt = twin(freeze_system_prompt)
    arefresh_system_prompt = twin(refresh_system_prompt)
    acompact = twin(compact)
    asummaries = twin(summaries)
    acalls = twin(calls)
    aview = twin(view)
    ausage = twin(usage)
    aerase = twin(erase)
    akeep_private = twin(keep_private)
    aclear = twin(clear)
    adelete = twin(delete)
