"""LangGraph's checkpointer interface."""

import builtins
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from copy import copy
from functools import partial
from itertools import islice
from typing import Any, Self, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    get_checkpoint_id,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.serde.base import SerializerProtocol, maybe_add_typed_methods
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT

from langchain_session_memory.blocks.catalog import Catalog
from langchain_session_memory.checkpoints import delta, prune
from langchain_session_memory.checkpoints import edits as switch
from langchain_session_memory.checkpoints.copy import copy_session
from langchain_session_memory.checkpoints.load import ParentId, config_of, load_checkpoint
from langchain_session_memory.checkpoints.save import (
    Address,
    next_version,
    save_checkpoint,
    save_writes,
)
from langchain_session_memory.checkpoints.subgraphs import is_lasting
from langchain_session_memory.concurrency import in_worker, twin
from langchain_session_memory.erasure.erasure import Erasure
from langchain_session_memory.errors import InvalidInputError
from langchain_session_memory.langgraph_compat import (
    COUNTERS,
    runtime_of,
    server_user,
    starting_loop,
)
from langchain_session_memory.runs.context import (
    AdmittedThread,
    caller_of,
    require_user,
    session_id_of,
    state_of,
)
from langchain_session_memory.runs.overtaking import overtaken_error
from langchain_session_memory.runs.own_edits import EARLY
from langchain_session_memory.runs.starting import (
    give_input_to_rewound,
    is_resuming,
    preparation,
    refuse_late_answer,
)
from langchain_session_memory.runs.state import OPERATOR, Caller, RunState, store_new_session
from langchain_session_memory.storage.codec import Codec
from langchain_session_memory.storage.tables import checkpoints
from langchain_session_memory.tree.tree import Tree
from langchain_session_memory.tree.unit_of_work import Trees, Write
from langchain_session_memory.validation import check_id, check_text

_LOOP = "__session_memory_loop"
"""The config key under which `aget_tuple` hands the graph's loop to `get_tuple`."""
_EMPTY_STEP = -2
_LINGER_SECONDS = 0.01
_WRITES_SECONDS = 2.0
"""How long a checkpoint may wait for its step's writes, which LangGraph saves on other threads."""

_STRATEGIES: dict[str, prune.Choice] = {
    "keep_latest": lambda links: links[:-1],
    "delete": lambda links: links,
}


def _locate(config: RunnableConfig) -> tuple[str, Address]:
    configurable = config.get("configurable") or {}
    ns = check_text(configurable.get("checkpoint_ns") or "", "checkpoint namespace")
    checkpoint_id = configurable.get("checkpoint_id")
    address = Address(ns, check_id(checkpoint_id, "checkpoint id") if checkpoint_id else None)
    return session_id_of(configurable.get("thread_id")), address


def _ids(values: Sequence[str], what: str) -> list[str]:
    return [check_id(value, what) for value in ([values] if isinstance(values, str) else values)]


class SessionCheckpointer(BaseCheckpointSaver[str]):
    """Stores each checkpoint as a window on its session's message tree."""

    def __init__(self, trees: Trees, catalog: Catalog) -> None:
        self.trees = trees
        self._catalog = catalog

    def __copy__(self) -> Self:
        # `with_allowlist` sets another serde on a copy, which must not reach the original.
        return type(self)(copy(self.trees), self._catalog)

    @property
    def serde(self) -> SerializerProtocol:
        return self.trees.codec.serde

    @serde.setter
    def serde(self, serde: SerializerProtocol) -> None:
        self.trees.codec = Codec(maybe_add_typed_methods(serde), self.trees.codec.max_bytes)

    def get_next_version(self, current: str | None, channel: None = None) -> str:
        return cast(str, next_version(current))

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        session_id, address = _locate(config)
        runtime = runtime_of(config)
        starts_run = runtime.control is not None and runtime.execution_info is None
        loop = config["configurable"].get(_LOOP) or starting_loop()
        if starts_run and loop:  # A starting run may read more than once. The first read counts.
            wanted = get_checkpoint_id(loop.checkpoint_config) or None
            starts_run = address.id == wanted and not hasattr(loop, "checkpoint")
        if run_state := state_of(config, self.trees, session_id, fresh=starts_run):
            run_state.checkpointed = True
        caller = caller_of(config, self.trees, session_id)
        if starts_run:
            return self._start_run(session_id, address, caller, loop)
        if isinstance(given := get_checkpoint_id(config), ParentId):
            address = Address(address.ns, given)
        saved, _ = self._load(session_id, address, caller)
        if saved and loop and is_lasting(address.ns) and not address.id:
            give_input_to_rewound(saved, loop)
        return saved

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        # The worker's stack will not show who is calling.
        configurable = {**(config.get("configurable") or {}), _LOOP: starting_loop()}
        load = partial(self.get_tuple, {**config, "configurable": configurable})
        return await in_worker(load)

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        """Newest first. A filter's values must equal those in the metadata."""
        equal, caller = {}, OPERATOR
        if config and config.get("configurable"):
            equal["session"], address = _locate(config)
            caller = caller_of(config, self.trees, equal["session"])
            if caller.user_id:
                self.trees.read(equal["session"], lambda _: None, caller)
            if config["configurable"].get("checkpoint_ns") is not None:
                equal["ns"] = address.ns
            if address.id:
                equal["id"] = address.id
        require_user(self.trees, caller.user_id)
        limit = None if limit is None else max(limit, 0)
        bound = get_checkpoint_id(before) if before else None
        found = self.trees.database.read(
            lambda tx: checkpoints.addresses(tx, equal, bound, None if filter else limit)
        )
        loaded = (self._load(session, Address(*at), caller, filter)[0] for session, *at in found)
        yield from islice(builtins.filter(None, loaded), limit)

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        items = self.list(config, filter=filter, before=before, limit=limit)
        while page := await in_worker(lambda: builtins.list(islice(items, 8))):
            for item in page:
                yield item

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        session_id, parent = _locate(config)
        caller, merged = (
            caller_of(config, self.trees, session_id),
            get_checkpoint_metadata(config, metadata),
        )
        deadline, state = time.monotonic() + _WRITES_SECONDS, caller.run_state or RunState()
        state.has_deltas, heads = state.has_deltas or COUNTERS in metadata, state.heads

        def work(tree: Tree) -> bool:
            """Returns whether the run goes on."""
            if is_lasting(parent.ns) and heads.is_overtaken(tree):
                return True  # The subgraph's newest checkpoint belongs to the current branch.
            left = tree.session.checkpoint
            at, is_head = heads.place(tree, parent, checkpoint["id"])
            save_checkpoint(
                tree,
                at,
                checkpoint,
                merged,
                can_wait=time.monotonic() < deadline,
                looks=state.looks,
                edits=state.edits if state.edits.made and not parent.ns else None,
                is_head=is_head,
            )
            moved = tree.session.checkpoint == checkpoint["id"]
            if moved and metadata.get("source") == "update" and parent.id not in (None, left):
                switch.rewind_subgraphs(tree, str(parent.id))
            return moved or is_head is None

        due = state.pending.due(Address(parent.ns, checkpoint["id"])) if state.pending else None
        goes_on = self.trees.commit(Write(session_id, work, caller, calls=due, repeatable=True))
        # With durability="exit", an empty checkpoint may come before the one that has the run.
        if not goes_on and metadata.get("step") != _EMPTY_STEP:
            raise overtaken_error(session_id)
        saved = config_of(config["configurable"]["thread_id"], parent.ns, checkpoint["id"])
        self._name_user(saved, caller)
        return saved

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        session_id, at = _locate(config)
        caller = caller_of(config, self.trees, session_id)
        state = caller.run_state or RunState()
        heads = state.heads
        ends_run = any(channel in (ERROR, INTERRUPT) for channel, _ in writes)

        def work(tree: Tree) -> bool:
            """Returns whether the run goes on."""
            if state.has_deltas is not False:
                heads.yield_to_rival(tree, at)
            if not heads.is_overtaken(tree):
                heads.note_writes(at.id, [task_id])
                save_writes(tree, at, writes, task_id, task_path)
                if ends_run and not at.ns and state.edits.made:
                    state.edits.keep_resumable(tree, str(at.id))
                return True
            if not is_lasting(at.ns):
                # Pauses and errors name their tasks, whose ids are not the same in a copy.
                output = [write for write in writes if write[0] not in WRITES_IDX_MAP]
                save_writes(tree, heads.own_copy(tree, at), output, task_id, task_path)
            return bool(at.ns)

        write = Write(session_id, work, caller, repeatable=True)
        if ends_run:  # No checkpoint follows a step that failed or paused.
            write.calls = state.pending.due(Address(at.ns, None)) if state.pending else None
        elif state.has_deltas is False and not any(name in WRITES_IDX_MAP for name, _ in writes):
            # The step's checkpoint is about to follow. With a DeltaChannel it would wait for us.
            write.linger = _LINGER_SECONDS
        if not self.trees.commit(write) and any(channel == INTERRUPT for channel, _ in writes):
            raise overtaken_error(session_id)

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        session_id, address = _locate(config)
        caller = caller_of(config, self.trees, session_id)
        return self.trees.read(session_id, lambda t: delta.history(t, *address, channels), caller)

    def delete_thread(self, thread_id: str) -> None:
        """Delete the whole session: its checkpoints, messages, summaries and blocks."""
        name = check_id(thread_id, "thread_id")
        Erasure(self.trees, self._catalog).delete_session(name, self._maintainer())

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """Copy the whole session. The target must not exist."""
        source, target = _ids([source_thread_id, target_thread_id], "thread_id")
        self._change([source], lambda tree: copy_session(self.trees, tree, target))

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """Drop checkpoints. The messages stay, in the transcript and in search."""
        if strategy not in _STRATEGIES:
            raise InvalidInputError(f"The strategy is 'keep_latest' or 'delete', not {strategy!r}.")
        work = partial(prune.drop, choose=_STRATEGIES[strategy])
        self._change(_ids(thread_ids, "thread_id"), work)

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        """Drop the runs' checkpoints. Their messages stay in the tree."""
        runs = _ids(run_ids, "run id")
        wanted = set(runs)
        self._change(
            self.trees.database.read(lambda tx: checkpoints.sessions_of_runs(tx, runs)),
            lambda tree: prune.drop(
                tree, lambda links: [k for k in links if k.run_id in wanted], roll_back=True
            ),
        )

    def _start_run(
        self, session_id: str, address: Address, caller: Caller, loop: Any
    ) -> CheckpointTuple | None:
        """Load the checkpoint that a run starts from, and note the head that the run found."""
        key = self.trees.messages_key
        saved, head = self._load(session_id, address, caller)
        refuse_late_answer(session_id, saved, loop and loop.input)
        if caller.run_state and caller.run_state.seen is None:
            # A new session is stored now, so that a deletion before the first save can find it.
            store_new_session(self.trees, session_id, caller)
        if saved and loop and (work := preparation(saved, head, loop, key)):
            self.trees.write(session_id, work, caller)
            address = Address("", None) if saved.checkpoint["id"] == head else address
            saved, head = self._load(session_id, address, caller)
        state = caller.run_state or RunState()
        heads = state.heads
        heads.ids.add(head)
        heads.loop = loop and weakref.ref(loop)
        is_head = saved and saved.checkpoint["id"] == head
        if saved and is_head and EARLY in saved.metadata and loop and is_resuming(loop):
            self.trees.read(session_id, lambda tree: state.edits.take_over(tree, saved), caller)
        if saved:
            heads.note_writes(saved.checkpoint["id"], (w[0] for w in saved.pending_writes or ()))
        return saved

    def _name_user(self, config: RunnableConfig, caller: Caller) -> None:
        """LangGraph calls us again with a config that we return, which must then name a user."""
        if self.trees.access.require_user:
            thread = AdmittedThread(config["configurable"]["thread_id"])
            thread.user_id = caller.user_id
            config["configurable"].update(thread_id=thread, user_id=caller.user_id)

    def _load(
        self, session_id: str, address: Address, caller: Caller, where: dict[str, Any] | None = None
    ) -> tuple[CheckpointTuple | None, str | None]:
        """The checkpoint, and the head's id."""
        load = partial(load_checkpoint, self.trees, session_id, address, caller, where)
        saved, head = self.trees.database.read(load)
        for config in filter(None, (saved.config, saved.parent_config)) if saved else ():
            self._name_user(config, caller)
        return saved, head

    def _change(self, session_ids: Sequence[str], work: Callable[[Tree], object]) -> None:
        for session_id in session_ids:
            self.trees.write(session_id, work, self._maintainer(), create=False)

    def _maintainer(self) -> Caller:
        """LangGraph's server lets a client make a thread with any id, and then delete it."""
        return Caller(server_user() or None)

    aput = twin(put)
    aput_writes = twin(put_writes)
    aget_delta_channel_history = twin(get_delta_channel_history)
    adelete_thread = twin(delete_thread)
    acopy_thread = twin(copy_thread)
    aprune = twin(prune)
    adelete_for_runs = twin(delete_for_runs)
