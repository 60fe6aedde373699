"""What a run's config says: who is calling, on which session, and where in its tree."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig

from ..checkpoints.save import Address, save_update, window_of
from ..errors import InvalidInputError, OwnershipError
from ..langgraph_compat import (
    AUTHENTICATED,
    CHECKPOINTER,
    agent_name,
    graph_ns,
    runtime_of,
    server_user,
)
from ..messages import SUMMARY, SummaryMark
from ..owners import USER, Owner, owner_of
from ..tree.recorder import Mode, Recorder
from ..tree.summaries import stored_mark, with_summary
from ..tree.tree import Tree
from ..tree.unit_of_work import Trees
from ..tree.window import LoadedWindow, WindowItem, shared_prefix
from ..validation import check_id
from .lease import note_state, presented
from .state import Caller, RunState

_states: WeakValueDictionary[tuple[int, str], RunState] = WeakValueDictionary()
_kept_alive: WeakKeyDictionary[object, list[object]] = WeakKeyDictionary()

_MANY_UNSAVED = 16
"""A list that ends in this many messages with no node is cached, as encoding them is slow."""


class AdmittedThread(str):
    """A thread id that remembers the user and the groups for whom the checkpointer read it.

    To read a subgraph's state, LangGraph keeps nothing of the caller's config but this value.
    It counts only beside a subgraph's namespace, so reusing it in a new config grants nothing.
    """

    owner: Owner


def field_of(holder: Any, name: str) -> Any:
    """A field of a graph's state or context, which may be a mapping or an object."""
    return holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)


def session_id_of(*candidates: object) -> str:
    """The first of the values that a run's config has set."""
    if (found := next((name for name in candidates if name is not None), None)) is None:
        raise InvalidInputError(
            'The run has no thread_id. Pass config={"configurable": {"thread_id": ...}}, '
            "or session_id in a chain."
        )
    return check_id(found, "thread_id")


def named_in(config: RunnableConfig, groups: Sequence[str]) -> dict[str, str]:
    """The user that a run names, and its values for the keys of these groups."""
    configurable, context = config.get("configurable") or {}, runtime_of(config).context
    thread = configurable.get("thread_id") if configurable.get("checkpoint_ns") else None
    admitted = thread.owner if isinstance(thread, AdmittedThread) else {}
    user_id, signed_in = server_user(configurable)
    named = {}
    for key in (USER, *groups):
        given = configurable.get(key), field_of(context, key), admitted.get(key)
        if key == USER:
            value = _first(key, user_id, *given)
        elif signed_in is None:
            value = _first(key, *given)
        elif not (value := _first(key, field_of(signed_in, key))) and _first(key, *given):
            raise OwnershipError(
                f"The run names a {key}, which a client of LangGraph's server could choose freely. "
                f"Return {key!r} from your @auth.authenticate handler, beside the identity."
            )
        if value:
            named[key] = value
    return named


def owner_in(metadata: Mapping[str, Any], groups: Sequence[str]) -> Owner:
    """Whom the run that saved a checkpoint named, as LangGraph copied that from its config."""
    found = {key: metadata.get(key) for key in (USER, *groups)}
    found[USER] = metadata.get(AUTHENTICATED) or found[USER]
    return {key: check_id(str(v), key) for key, v in found.items() if v not in (None, "")}


def _first(key: str, *candidates: object) -> str | None:
    for value in candidates:
        if value not in (None, ""):
            return check_id(value, "user id" if key == USER else key)
    return None


def require_user(trees: Trees, owner: Owner) -> None:
    """Under `require_user`, raise unless the caller names a user and every group."""
    if not trees.access.require_user:
        return
    if USER not in owner:
        raise OwnershipError(
            "This memory has require_user=True, and no user is calling. Pass user_id in "
            'config["configurable"] or on the runtime context, or to session() or chat_history().'
        )
    if missing := [key for key in trees.access.groups if key not in owner]:
        raise OwnershipError(
            f"This memory has require_user=True, and the caller names no {missing[0]}. Pass it in "
            'config["configurable"] or on the runtime context, or in the groups= of session() or '
            "chat_history()."
        )


def caller_of(
    config: RunnableConfig, trees: Trees, session_id: str, bound: Owner | None = None
) -> Caller:
    """Who is calling on a session. The run's own names outrank those that a tool is `bound` to."""
    configurable = config.get("configurable") or {}
    require_user(trees, named := {**(bound or {}), **named_in(config, trees.access.groups)})
    run_state, lease = state_of(config, trees, session_id), lease_key(trees, session_id)
    return Caller(named.pop(USER, None), named, run_state, presented(configurable.get(lease, 0)))


def lease_key(trees: Trees, session_id: str) -> str:
    """The config key of a lease's token. It names the session, since configs get forwarded.

    LangGraph keeps a key that starts with two underscores out of metadata and traces.
    """
    return f"__session_memory {trees.database.identity} {session_id}"


def state_of(
    config: RunnableConfig, trees: Trees, session_id: str, *, fresh: bool = False
) -> RunState | None:
    """The run state of the graph's run that the config belongs to, if any.

    LangGraph makes one `control` for a run, and hands it to every task, subgraph and checkpointer
    call. It takes no weak reference, so the run state lives as long as the run's stream writer.
    """
    runtime = runtime_of(config)
    if runtime.control is None:
        return None
    lease = lease_key(trees, session_id)
    key = id(runtime.control), lease
    if fresh or (run_state := _states.get(key)) is None:
        run_state = _states[key] = RunState()
        _kept_alive.setdefault(runtime.stream_writer, []).append((runtime.control, run_state))
        note_state(config["configurable"].get(lease, 0), run_state)
    return run_state


@dataclass(frozen=True)
class PlacedMessages:
    """A run's messages, with the stored summary applied. `items` has each one's node, if any."""

    messages: Sequence[BaseMessage]
    items: Sequence[WindowItem]
    leaf: int
    summary: tuple[int, SummaryMark] | None
    """The index of our summary among the messages, and its mark."""
    folds: bool
    """Whether applying the summary changed the list, and a graph can take it as its state."""
    epoch: int
    owner: Owner
    """Whom the caller names, and for the other keys the session's own."""
    last_node: int
    erased: bool = False
    """Whether anything of the session was ever erased."""

    @cached_property
    def ids(self) -> set[str | None]:
        return {message.id for message in self.messages}


@dataclass(frozen=True)
class RunContext:
    """Where one step of a run stands: its session, its caller and its checkpoint."""

    session_id: str
    caller: Caller
    address: Address = Address("", None)  # noqa: RUF009
    """The checkpoint that the current step started from. It is often not stored yet."""
    foreign: bool = False
    """Whether the graph's state is kept by another checkpointer, or by none."""
    agent: str | None = None
    """The name of the agent that takes the step, which may be empty. None outside any run."""

    @classmethod
    def of(cls, config: RunnableConfig, trees: Trees, bound: Owner | None = None) -> "RunContext":
        """Read a run's config. `bound` is whom to act for where the config names none."""
        configurable = config.get("configurable") or {}
        # A chain's chat history knows its session, whatever keys the chain's config uses.
        history = configurable.get("message_history")
        in_history = field_of(session := field_of(history, "session"), "id")
        names = configurable.get("thread_id"), configurable.get("session_id")
        session_id = session_id_of(in_history, *names)
        owner = owner_of(field_of(history, "user_id"), field_of(session, "groups") or {})
        caller = caller_of(config, trees, session_id, {**(bound or {}), **owner})
        agent = agent_name(config.get("metadata") or {}, config)
        if (info := runtime_of(config).execution_info) is None or in_history:
            run_state = caller.run_state or field_of(history, "run_state")
            return cls(session_id, replace(caller, run_state=run_state), agent=agent)
        ns = graph_ns(configurable.get("checkpoint_ns") or "")
        ours = configurable.get(CHECKPOINTER) and caller.run_state and caller.run_state.checkpointed
        address = Address(ns, info.checkpoint_id if ours else None)
        return cls(session_id, caller, address, not ours, agent)

    @property
    def saves(self) -> bool:
        """Whether our checkpointer is going to save the run."""
        return bool(self.caller.run_state and self.caller.run_state.checkpointed)

    @property
    def user_id(self) -> str | None:
        return self.caller.user_id

    def acting_for(self, owner: Owner) -> "RunContext":
        return replace(self, caller=self.caller.acting_for(owner))

    def read(self, trees: Trees, messages: Sequence[BaseMessage] | None) -> PlacedMessages:
        """Place the messages in the tree, or with None read the head. Nothing is written."""
        return trees.read(self.session_id, lambda tree: self.locate(tree, messages), self.caller)

    def locate(
        self, tree: Tree, messages: Sequence[BaseMessage] | None, *, summarised: bool = True
    ) -> PlacedMessages:
        loaded = tree.head() if messages is None else self._placed(tree, messages)
        items = with_summary(tree, loaded) if summarised else loaded.items
        folds = items is not loaded.items
        stale = self.caller.missed_erasures(tree.session)
        if messages is None or folds or stale or tree.session.erased:
            given = dict(zip(map(id, loaded.items), messages or (), strict=False))
            # Erasing a summary brings its range back, which a reducer would take for new messages.
            restored = [item for item in items if item.seq and id(item) not in given]
            folds = folds and {i.seq for i in restored} <= {i.seq for i in loaded.items}
            items = [item for item in items if item.body.is_message or id(item) in given]
            if stale:  # The run still holds what was erased, where the tree has stand-ins.
                items, given = [item for item in items if item.body.is_message], {}
            # So may a later run, if its caller or another checkpointer kept the messages.
            for item in items if tree.session.erased else ():
                if item.body.has_own_id and not item.body.matches(given.get(id(item))):
                    given.pop(id(item), None)
            messages = [given.get(id(item)) or item.body.message() for item in items]
        session = tree.session
        summary = _summary_among(tree, items)
        owner = {**session.owner, **self.caller.owner}
        return PlacedMessages(
            messages,
            items,
            loaded.leaf.seq,
            summary,
            folds,
            session.epoch,
            owner,
            session.last_node,
            session.erased,
        )

    def record(self, trees: Trees, messages: Sequence[BaseMessage]) -> None:
        """Give each of the run's messages a node.

        The nodes stay hidden until our checkpointer or chat history saves the same messages.
        Another checkpointer never will, so under one the head moves now.
        """

        def work(tree: Tree) -> None:
            if self.address.ns or not self.foreign:
                Recorder(tree, Mode.HIDDEN).record(self._base(tree), messages)
                return
            loaded = Recorder(tree).record(tree.head(), messages)
            if loaded.window != tree.head_window:
                save_update(tree, loaded, keep_tasks=False)

        trees.write(self.session_id, work, self.caller)

    def _placed(self, tree: Tree, messages: Sequence[BaseMessage]) -> LoadedWindow:
        base = self._base(tree)
        if not self.foreign:
            return Recorder(tree, Mode.DRY).record(base, messages)
        name = repr((self.session_id, self.address.ns, tree.session.last_node, base.window))
        last = tree.cached(name)
        known = len(last.items)
        if known and shared_prefix(last, messages) == known:
            # The cached list ends in messages with no node, so later ones have none either.
            new = (WindowItem(tree.bodies.encode(message)) for message in messages[known:])
            loaded = last._replace(items=[*last.items, *new])
        else:
            loaded = Recorder(tree, Mode.DRY).record(base, messages)
        latest = loaded.items[-_MANY_UNSAVED:]
        if len(latest) == _MANY_UNSAVED and not any(item.seq for item in latest):
            tree.remember(name, loaded)
        return loaded

    def _base(self, tree: Tree) -> LoadedWindow:
        stored = window_of(tree, self.address) if self.address.id else None
        if stored and stored.items:
            return stored
        near = tree.cached(self.address.ns)
        return near if self.address.ns and near.items else tree.head()


def _summary_among(tree: Tree, items: Sequence[WindowItem]) -> tuple[int, SummaryMark] | None:
    for index in reversed(range(len(items))):
        body = items[index][0]
        if body.role == SUMMARY and (mark := stored_mark(tree, body)):
            return index, mark
    return None
