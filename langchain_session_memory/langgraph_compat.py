"""Every private or beta name of LangChain, LangGraph and deep agents that the package uses.

The names are imported, not spelled out, so that one which LangGraph removes fails here, at import.
Attributes are read with no default for the same reason: a lost one must not read as "no user".
An agent's name is the exception, as it has a second source.
"""

import dis
import sys
import traceback
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple
from uuid import UUID

from langchain_core.callbacks import BaseCallbackManager
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import HumanMessage, RemoveMessage, ToolMessage
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.tracers._streaming import _StreamingCallbackHandler
from langgraph._internal._constants import CONFIG_KEY_CALL as CALL
from langgraph._internal._constants import CONFIG_KEY_CHECKPOINT_MAP as CHECKPOINT_MAP
from langgraph._internal._constants import CONFIG_KEY_CHECKPOINTER as CHECKPOINTER
from langgraph._internal._constants import CONFIG_KEY_DURABILITY as DURABILITY
from langgraph._internal._constants import CONFIG_KEY_READ as READ
from langgraph._internal._constants import CONFIG_KEY_RESUMING as RESUMING
from langgraph._internal._constants import CONFIG_KEY_RUNTIME as RUNTIME
from langgraph._internal._constants import CONFIG_KEY_SEND as SEND
from langgraph._internal._constants import (
    ERROR,
    ERROR_SOURCE_NODE,
    NS_END,
    NS_SEP,
    NULL_TASK_ID,
    PULL,
)
from langgraph.channels import AnyValue, BinaryOperatorAggregate, LastValue, Topic, UntrackedValue
from langgraph.channels.binop import _get_overwrite as get_overwrite
from langgraph.checkpoint.serde.types import TASKS
from langgraph.checkpoint.serde.types import _DeltaSnapshot as DeltaSnapshot
from langgraph.checkpoint.serde.types import _TranscriptRef as TranscriptRef
from langgraph.checkpoint.serde.types import _TranscriptWrite as TranscriptWrite
from langgraph.constants import START, TAG_NOSTREAM
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.prebuilt.tool_node import INVALID_TOOL_NAME_ERROR_TEMPLATE
from langgraph.pregel import Pregel
from langgraph.pregel._loop import AsyncPregelLoop, SyncPregelLoop
from langgraph.pregel._messages import StreamMessagesHandler
from langgraph.pregel._tools import StreamToolCallHandler
from langgraph.runtime import DEFAULT_RUNTIME, Runtime
from langgraph.types import Overwrite

__all__ = ["CHECKPOINTER", "CHECKPOINT_MAP", "DURABILITY", "NS_END", "NS_SEP", "READ", "SEND"]
__all__ += ["NULL_TASK_ID", "DeltaSnapshot", "TranscriptRef", "TranscriptWrite", "get_overwrite"]
__all__ += ["RESUMING"]

AUTHENTICATED = "langgraph_auth_user_id"
"""Where LangGraph's server puts the user that it authenticated."""
CHECKPOINT_FORMAT = 4
"""The layout of the checkpoints that we write ourselves. LangGraph migrates older layouts."""
COUNTERS = "counters_since_delta_snapshot"
TRIGGERS = ("branch:", "join:", "start:", START, TASKS)
"""The prefixes of the channels that make a node run."""
DEEP_SUMMARY = "_summarization_event"
"""The channel of a deep agent's own summary. It holds a list index, void once the list shifts."""
DEEP_RESULTS, DEEP_HISTORY = "/large_tool_results/", "/conversation_history/"
"""The folders in which a deep agent keeps large results, and the messages that it summarised."""
DEEP_EVICTED = "lc_evicted_to"
"""The key, in a large question's `additional_kwargs`, of the file that a deep agent moved it to."""
DEEP_READ = "read_file"
RESPONSE = "structured_response"
"""The channel in which `create_agent` keeps what it parsed from an answer."""
EDITED_CALLS = "hitl_edited_tool_calls"
"""The channel in which `HumanInTheLoopMiddleware` keeps a reviewer's edits, by call id."""
GENERATE = BaseChatModel._generate_with_cache.__name__
AGENERATE = BaseChatModel._agenerate_with_cache.__name__
"""The methods that make one call of a chat model, between its start and end callbacks."""
AGENT_NAME = "lc_agent_name"
"""The key, in a run's metadata, of the name that `create_agent` was given."""
AGENT_NODE, AFTER_MODEL = "model", ".after_model"
HOOKS = (".before_agent", ".before_model", AFTER_MODEL, ".after_agent")
"""The name of `create_agent`'s node that answers, and how the names of its middleware's end."""

_STOCK_NODES = {AGENT_NODE, "tools", "agent", "pre_model_hook", "post_model_hook"}
"""What `create_agent` and `create_react_agent` call their own nodes."""

_REDUCERS = (BinaryOperatorAggregate, Topic)
_GRAPH_RUNS = ("Pregel.stream", "Pregel.astream", "Pregel.invoke", "Pregel.ainvoke")
_LOOP_STARTS = (SyncPregelLoop.__enter__.__code__, AsyncPregelLoop.__aenter__.__code__)


def runtime_of(config: RunnableConfig) -> Runtime[Any]:
    """The graph's runtime. Outside a graph, one with no context and no `execution_info`."""
    return (config.get("configurable") or {}).get(RUNTIME) or DEFAULT_RUNTIME


def server_user(configurable: Mapping[str, Any]) -> tuple[Any, Any]:
    """The id of the user that LangGraph's server authenticated, and what its handler returned.

    The server names its user in the config of a run, but not when it reads or updates state, or
    uses the store. Then the request that this process is handling has it.
    """
    if (user_id := configurable.get(AUTHENTICATED)) not in (None, ""):
        return user_id, configurable.get("langgraph_auth_user")
    utils = sys.modules.get("langgraph_api.utils")
    request = utils and utils.get_auth_ctx()
    user_id = utils.get_user_id(request.user) if utils and request else None
    return (user_id, request.user) if request and user_id else (None, None)


def is_graph_run(metadata: Mapping[str, Any]) -> bool:
    """Whether the outermost of a callback's runs is that of a graph, and not of a chain."""
    return "ls_integration" in metadata


def is_node_run(tags: Iterable[str]) -> bool:
    """Whether a callback's run is that of a node itself, and not of something that it calls."""
    return any(tag.startswith("graph:step:") for tag in tags)


def task_ns(metadata: Mapping[str, Any]) -> str:
    """The namespace of the task that has this metadata."""
    return str(metadata.get("langgraph_checkpoint_ns") or "")


def graph_ns(task: str) -> str:
    """A task's namespace is its graph's, with one more part at the end."""
    return task.rpartition(NS_SEP)[0]


def agent_name(metadata: Mapping[str, Any], config: RunnableConfig) -> str:
    """The name that `create_agent` was given, or else that of the innermost node of the user's."""
    path = task_ns(metadata).split(NS_SEP)
    nodes = (part.partition(NS_END)[0] for part in reversed(path) if not part.isdecimal())
    own = (node for node in nodes if node not in _STOCK_NODES and not node.endswith(HOOKS))
    # A tool that passes its config on to an agent puts its own agent's name into that one's runs.
    return str(_graphs_own_name(config) or metadata.get(AGENT_NAME) or next(own, ""))


def _graphs_own_name(config: RunnableConfig) -> Any:
    """The agent's name that a task's graph was built with. Only its loop leads to the graph."""
    with suppress(AttributeError, KeyError, TypeError):  # A node with a timeout hides the loop.
        loop = config["configurable"][CALL].keywords["schedule_task"].__self__
        return loop._migrate_checkpoint.__self__.config["metadata"][AGENT_NAME]
    return None


def has_tasks(values: Mapping[str, Any]) -> bool:
    """Whether a node is due to run from a checkpoint with these channel values."""
    return any(name.startswith(TRIGGERS) and v not in ([], set()) for name, v in values.items())


def fails_run(writes: Sequence[tuple[str, Any]], task_path: str) -> bool:
    """Whether a root task's writes say that it raised, and that nothing can catch the error.

    A node may have an error handler. A `@task`, whose path holds its caller's, raises in that.
    """
    written, is_called = dict(writes), task_path.count("~") > 1
    is_raised = isinstance(written.get(ERROR), Exception)
    return is_raised and ERROR_SOURCE_NODE not in written and not is_called


def starting_loop() -> SyncPregelLoop | AsyncPregelLoop | None:
    """The loop of the graph that is calling its checkpointer to begin a run, if one is.

    Its `input` tells a new message from the answer to an interrupt, which no argument does.
    """
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code not in _LOOP_STARTS:
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def root_state(loop: Any, key: str) -> tuple[str, Any]:
    """The id of the checkpoint that a loop's step started from, and a channel's value there."""
    if loop is None:
        return "", None
    channel = loop.channels.get(key)
    return loop.checkpoint["id"], channel.get() if channel and channel.is_available() else None


def stream_frame() -> FrameType | None:
    """The frame of the graph's sync `stream` or `invoke` that is calling, if one is."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((frame for frame in frames if frame.f_code is Pregel.stream.__code__), None)


def is_unwinding(stream: FrameType) -> bool:
    """Whether that stream was closed or has failed, and only waits for its running nodes to end.

    LangGraph tells no callback before they have. Meanwhile its frame is leaving a `with`.
    """
    return dis.opname[stream.f_code.co_code[stream.f_lasti]] == "WITH_EXCEPT_START"


def streams_to_caller(handlers: Iterable[Any], run_id: UUID) -> bool:
    """Whether a model call that has started is streamed out of the graph, as messages or events."""
    return any(
        run_id in handler.metadata
        if isinstance(handler, StreamMessagesHandler)
        else isinstance(handler, _StreamingCallbackHandler)
        for handler in handlers
        if not isinstance(handler, StreamToolCallHandler)
    )


class GraphRun(NamedTuple):
    """What LangGraph tells no callback about a run."""

    streams_updates: bool = False
    """Whether its caller is streamed what its nodes return."""
    reducers: tuple[str, ...] = ()
    """The channels that take several writes in one step."""


def starting_graph() -> GraphRun:
    """The run of the graph that is calling its first callback."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    if not (own := [frame for frame in frames if frame.f_code.co_qualname in _GRAPH_RUNS][:2]):
        return GraphRun()
    modes, channels = own[0].f_locals["stream_mode"], own[0].f_locals["self"].channels
    shows = ({modes} if isinstance(modes, str) else set(modes)) - {"custom", "tools"}
    return GraphRun(
        streams_updates=bool(shows) and not own[-1].f_code.co_name.endswith("invoke"),
        reducers=tuple(key for key in channels if isinstance(channels[key], _REDUCERS)),
    )


def step_of_state(metadata: Mapping[str, Any]) -> int | None:
    """A node's step, if its input is the graph's state. A `Send` may hand it anything."""
    return metadata["langgraph_step"] if metadata["langgraph_path"][0] == PULL else None


def replacement(config: RunnableConfig, key: str, messages: list[Any]) -> Any:
    """The write that gives a channel exactly these messages.

    Clients expect a list in `updates`, so an `Overwrite` is only for a reducer that takes none.
    """
    channel: Any = _channels(config).get(key)
    if isinstance(channel, LastValue | UntrackedValue | AnyValue):
        return messages
    clear = RemoveMessage(REMOVE_ALL_MESSAGES)
    with suppress(Exception):  # Only a trial on a spare channel tells what a user's reducer does.
        trial = channel.from_checkpoint([HumanMessage("old", id="old")])
        trial.update([[clear, new := HumanMessage("new", id="new")]])
        if trial.get() == [new]:
            return [clear, *messages]
    return Overwrite(messages)


def unstreamed(name: str) -> RunnableConfig:
    """The config for side work, such as a summary. Tracers see the work, and no stream does.

    Clients agree on no flag that hides a model's tokens, so the streams' handlers are taken out.
    """
    callbacks = ensure_config().get("callbacks")
    if isinstance(callbacks, BaseCallbackManager):
        callbacks = callbacks.copy()
        for handler in [h for h in callbacks.handlers if isinstance(h, _StreamingCallbackHandler)]:
            callbacks.remove_handler(handler)
    return {"tags": [TAG_NOSTREAM], "run_name": name, "callbacks": callbacks}


def lacks_tool(outcome: Any, name: str) -> bool:
    """Whether this is what `ToolNode` answers to the call of a tool that it does not have."""
    opening = INVALID_TOOL_NAME_ERROR_TEMPLATE.partition("{available_tools}")[0]
    is_error = isinstance(outcome, ToolMessage) and outcome.status == "error"
    return is_error and bool(outcome.text.startswith(opening.format(requested_tool=name)))


def shares_its_step(config: RunnableConfig) -> bool:
    """Whether other nodes run in parallel with this one. Their triggers are set until it ends."""
    channels = _channels(config)
    due = {n for n in channels if n.startswith(TRIGGERS) and channels[n].is_available()}
    sends = len(channels[TASKS].get()) if TASKS in due else 0
    return len({name.rpartition(":")[2] for name in due - {TASKS}}) + sends > 1


def _channels(config: RunnableConfig) -> dict[str, Any]:
    """LangGraph shows a node its channels only as an argument of the function that reads them."""
    arguments = read.args if (read := config["configurable"].get(READ)) else ()
    return {key: held[key] for held in arguments if isinstance(held, Mapping) for key in held}
