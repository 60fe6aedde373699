"""Every private or beta name of LangGraph and deep agents that the package uses.

The names are imported, not spelled out, so that one which LangGraph removes fails here, at import.
A misspelled config key would instead read as absent: for `RUNTIME`, as a run with no user.
"""

from collections.abc import Mapping
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph._internal._constants import CONFIG_KEY_CHECKPOINTER as CHECKPOINTER
from langgraph._internal._constants import CONFIG_KEY_DURABILITY as DURABILITY
from langgraph._internal._constants import CONFIG_KEY_READ as READ
from langgraph._internal._constants import CONFIG_KEY_RUNTIME as RUNTIME
from langgraph._internal._constants import CONFIG_KEY_SEND as SEND
from langgraph.channels import AnyValue, LastValue, UntrackedValue
from langgraph.channels.binop import _get_overwrite as get_overwrite
from langgraph.checkpoint.serde.types import TASKS, _TranscriptRef, _TranscriptWrite
from langgraph.checkpoint.serde.types import _DeltaSnapshot as DeltaSnapshot
from langgraph.constants import START

from langchain_session_memory.errors import InvalidInputError

__all__ = [
    "CHECKPOINTER",
    "DURABILITY",
    "READ",
    "RUNTIME",
    "SEND",
    "DeltaSnapshot",
    "get_overwrite",
]

CHECKPOINT_FORMAT = 4
"""The layout of the checkpoints that we write ourselves. LangGraph migrates older layouts."""
COUNTERS = "counters_since_delta_snapshot"
TRIGGERS = ("branch:", "join:", "start:", START, TASKS)
"""The prefixes of the channels that make a node run."""
DEEP_SUMMARY = "_summarization_event"
"""A deep agent's own summary. It names a place in the list, so it is void once the list shifts."""


def refuse_transcript(value: Any) -> None:
    if isinstance(value, _TranscriptWrite | _TranscriptRef):
        raise InvalidInputError(
            "TranscriptChannel is not supported yet. Use add_messages or DeltaChannel: "
            "this checkpointer stores each message once with either."
        )


def has_no_reducer(config: RunnableConfig, key: str) -> bool:
    """LangGraph shows a node its channels only as an argument of the function that reads them."""
    arguments = getattr(config["configurable"].get(READ), "args", ())
    channels = (held.get(key) for held in arguments if isinstance(held, Mapping))
    return any(isinstance(channel, LastValue | UntrackedValue | AnyValue) for channel in channels)
