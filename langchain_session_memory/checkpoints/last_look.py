"""Lets a saver that is behind its graph catch up, without missing an edit made in place.

LangGraph saves in the background, so a quick graph makes several checkpoints while the first is
being saved. A comparison that began after a checkpoint was made holds for that one too: another
would only see the same messages later still.
"""

from collections.abc import Sequence
from operator import is_
from typing import Any, NamedTuple

from langgraph.checkpoint.base.id import uuid6

from langchain_session_memory.tree.recorder import Recorder
from langchain_session_memory.tree.window import LoadedWindow


class _Look(NamedTuple):
    began: str
    """An id of the kind that checkpoints have. Within one process those only ever rise."""
    messages: Sequence[Any]
    loaded: LoadedWindow


class LastLooks:
    """For each namespace of one run, the list that was last compared, and the window it gave."""

    def __init__(self) -> None:
        self._looks: dict[str, _Look] = {}

    def record(
        self, recorder: Recorder, base: LoadedWindow, messages: list[Any], ns: str, made: str
    ) -> LoadedWindow:
        """`Recorder.record`, for the messages of the checkpoint whose id is `made`."""
        began, kept, messages = str(uuid6()), 0, list(messages)
        last = self._looks.get(ns)
        if (
            last
            and last.loaded is base
            and made < last.began
            and len(last.messages) <= len(messages)
            and all(map(is_, last.messages, messages))
        ):
            began, kept = last.began, len(last.messages)
        loaded = recorder.record(base, messages, kept)
        self._looks[ns] = _Look(began, messages, loaded)
        return loaded
