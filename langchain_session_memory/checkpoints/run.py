"""What a run's config says about its session, and where its messages are in the tree."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.runnables import RunnableConfig

from langchain_session_memory.checkpoints.saving import Address, contents_of
from langchain_session_memory.checkpoints.store import Store
from langchain_session_memory.checkpoints.updates import save_update
from langchain_session_memory.errors import InvalidInputError
from langchain_session_memory.ids import check_id, check_user
from langchain_session_memory.tree.recorder import Mode, Recorder
from langchain_session_memory.tree.tree import Tree
from langchain_session_memory.tree.window import Contents

_RUNTIME, _CHECKPOINTER = "__pregel_runtime", "__pregel_checkpointer"


def field_of(holder: Any, name: str) -> Any:
    """A state or a context may be a mapping or an object."""
    return holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)


def user_of(config: RunnableConfig) -> str | None:
    configurable = config.get("configurable") or {}
    user = configurable.get("user_id")
    if user is None:
        user = field_of(getattr(configurable.get(_RUNTIME), "context", None), "user_id")
    return None if user is None or user == "" else check_user(str(user))


@dataclass(frozen=True)
class Run:
    session_id: str
    user_id: str | None
    address: Address = Address("", None)  # noqa: RUF009
    """The checkpoint that the current step started from. It is often not stored yet."""
    foreign: bool = False
    """A graph whose state is kept by another checkpointer, or by none."""

    @classmethod
    def of(cls, config: RunnableConfig, store: Store) -> "Run":
        configurable = config.get("configurable") or {}
        session_id = configurable.get("thread_id", configurable.get("session_id"))
        if session_id is None:
            raise InvalidInputError(
                'The run has no thread_id. Pass config={"configurable": {"thread_id": ...}}, '
                "or session_id in a chain."
            )
        user_id = user_of(config)
        if user_id is None:
            user_id = getattr(configurable.get("message_history"), "user_id", None)
        info = getattr(configurable.get(_RUNTIME), "execution_info", None)
        # The namespace is the task's. Without its last part it is the graph's.
        ns = (configurable.get("checkpoint_ns") or "").rpartition("|")[0]
        saver_store = getattr(configurable.get(_CHECKPOINTER), "store", None)
        ours = isinstance(saver_store, Store) and saver_store.database.same_as(store.database)
        address = Address(ns, info.checkpoint_id if info and ours else None)
        foreign = info is not None and not ours
        return cls(check_id(session_id, "thread_id"), user_id, address, foreign)

    def locate(self, tree: Tree, messages: Sequence[Any]) -> Contents:
        """The messages at hand, each with its node if it has one. Nothing is written."""
        return Recorder(tree, Mode.DRY).record(self._base(tree), messages)

    def record(self, tree: Tree, messages_key: str, messages: Sequence[Any]) -> Contents:
        """Give every message at hand a node.

        Our checkpointer or chat history will adopt the nodes. With neither, the head moves now.
        """
        if self.address.ns or not self.foreign:
            return Recorder(tree, Mode.HIDDEN).record(self._base(tree), messages)
        contents = Recorder(tree).record(tree.head(), messages)
        if contents.window != tree.head_window:
            save_update(tree, messages_key, contents, keep_tasks=False)
        return contents

    def _base(self, tree: Tree) -> Contents:
        stored = contents_of(tree, self.address) if self.address.id else None
        if stored and stored.entries:
            return stored
        near = tree.cached(self.address.ns)
        return near if self.address.ns and near.entries else tree.head()
