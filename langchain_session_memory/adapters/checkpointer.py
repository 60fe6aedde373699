"""LangGraph's checkpointer interface."""

import builtins
import weakref
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from copy import copy
from functools import partial
from itertools import islice
from typing import Any, Self, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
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

from ..blocks.catalog import Catalog
from ..checkpoints import delta, prune
from ..checkpoints.copy import copy_session
from ..checkpoints.edits import is_lasting
from ..checkpoints.load import ParentId, config_of, load_checkpoint
from ..checkpoints.save import Address, next_version
from ..concurrency import in_worker, twin
from ..erasure.erasure import Erasure
from ..errors import InvalidInputError
from ..langgraph_compat import runtime_of, starting_loop
from ..runs.context import (
    AdmittedThread,
    caller_of,
    named_in,
    require_user,
    session_id_of,
    state_of,
)
from ..runs.own_edits import OwnEdits
from ..runs.saving import checkpoint_write, task_write
from ..runs.starting import (
    give_input_to_rewound,
    is_resuming,
    preparation,
    refuse_late_answer,
    take_up,
)
from ..runs.state import OPERATOR, Caller, RunState, store_new_session
from ..runs.unfinished import EARLY
from ..storage.codec import Codec
from ..storage.tables import checkpoints
from ..tracing import span
from ..tree.tree import Tree
from ..tree.unit_of_work import Trees, Write
from ..validation import check_id, check_text

_LOOP = "__session_memory_loop"
"""The config key under which `aget_tuple` hands the graph's loop to `get_tuple`."""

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
        with span("load_checkpoint", session_id):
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
            equal["session"], address, caller = self._locate(config)
            if caller.owner:
                self.trees.read(equal["session"], lambda _: None, caller)
            if config["configurable"].get("checkpoint_ns") is not None:
                equal["ns"] = address.ns
            if address.id:
                equal["id"] = address.id
        require_user(self.trees, caller.owner)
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
        write, saved = self._saving(config, checkpoint, metadata)
        with span("save_checkpoint", write.session_id):
            if error := self.trees.commit(write):
                raise error
        return saved

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        write, saved = self._saving(config, checkpoint, metadata)
        with span("save_checkpoint", write.session_id):
            if error := await self.trees.acommit(write):
                raise error
        return saved

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        write = task_write(*self._locate(config), writes, task_id, task_path)
        with span("save_writes", write.session_id):
            if error := self.trees.commit(write):
                raise error

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        write = task_write(*self._locate(config), writes, task_id, task_path)
        with span("save_writes", write.session_id):
            if error := await self.trees.acommit(write):
                raise error

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        session_id, address, caller = self._locate(config)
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
            # An answer is for the pause that it found. By now a rival may have reached the next.
            if work is not take_up:
                address = Address("", None) if saved.checkpoint["id"] == head else address
                saved, head = self._load(session_id, address, caller)
        state = caller.run_state or RunState()
        heads = state.heads
        heads.ids.add(head)
        heads.loop = loop and weakref.ref(loop)
        is_head = saved and saved.checkpoint["id"] == head
        if saved and is_head and EARLY in saved.metadata and loop and is_resuming(loop):
            state.edits = OwnEdits()
            self.trees.read(session_id, partial(state.edits.take_over, saved=saved), caller)
        if saved:
            heads.note_writes(saved.checkpoint["id"], (w[0] for w in saved.pending_writes or ()))
        return saved

    def _locate(self, config: RunnableConfig) -> tuple[str, Address, Caller]:
        session_id, address = _locate(config)
        return session_id, address, caller_of(config, self.trees, session_id)

    def _saving(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: CheckpointMetadata
    ) -> tuple[Write, RunnableConfig]:
        """The write that stores a checkpoint, and the config that names it once it is stored."""
        session_id, parent, caller = self._locate(config)
        merged = get_checkpoint_metadata(config, metadata)
        write = checkpoint_write(session_id, parent, caller, checkpoint, merged)
        saved = config_of(config["configurable"]["thread_id"], parent.ns, checkpoint["id"])
        return write, self._naming_user(saved, caller)

    def _naming_user(self, config: RunnableConfig, caller: Caller) -> RunnableConfig:
        """LangGraph calls us again with a config that we return, which must then name a user."""
        if self.trees.access.require_user:
            thread = AdmittedThread(config["configurable"]["thread_id"])
            thread.owner = caller.owner
            config["configurable"].update(thread.owner, thread_id=thread)
        return config

    def _load(
        self, session_id: str, address: Address, caller: Caller, where: dict[str, Any] | None = None
    ) -> tuple[CheckpointTuple | None, str | None]:
        """The checkpoint, and the head's id."""
        load = partial(load_checkpoint, self.trees, session_id, address, caller, where)
        saved, head = self.trees.database.read(load)
        for config in filter(None, (saved.config, saved.parent_config)) if saved else ():
            self._naming_user(config, caller)
        return saved, head

    def _change(self, session_ids: Sequence[str], work: Callable[[Tree], object]) -> None:
        for session_id in session_ids:
            self.trees.write(session_id, work, self._maintainer(), create=False)

    def _maintainer(self) -> Caller:
        """LangGraph's server lets a client make a thread with any id, and then delete it."""
        return Caller.of(named_in({}, self.trees.access.groups))

    aget_delta_channel_history = twin(get_delta_channel_history)
    adelete_thread = twin(delete_thread)
    acopy_thread = twin(copy_thread)
    aprune = twin(prune)
    adelete_for_runs = twin(delete_for_runs)
