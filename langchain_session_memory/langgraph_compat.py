"""The private and beta types of LangGraph that we depend on, in one place."""

from typing import Any

from langgraph.channels.binop import _get_overwrite as get_overwrite
from langgraph.checkpoint.serde.types import _DeltaSnapshot as Snapshot
from langgraph.checkpoint.serde.types import _TranscriptRef, _TranscriptWrite

from langchain_session_memory.errors import InvalidInputError

__all__ = ["COUNTERS", "Snapshot", "get_overwrite", "refuse_transcript"]

COUNTERS = "counters_since_delta_snapshot"


def refuse_transcript(value: Any) -> None:
    if isinstance(value, _TranscriptWrite | _TranscriptRef):
        raise InvalidInputError(
            "TranscriptChannel is not supported yet. Use add_messages or DeltaChannel: "
            "this checkpointer stores each message once with either."
        )
