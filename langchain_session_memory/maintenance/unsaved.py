"""Taking an erased block's text out of the messages that a run holds and has not saved yet."""

from collections.abc import Sequence
from dataclasses import replace

from langchain_core.messages import BaseMessage

from langchain_session_memory.maintenance.trail import recorded
from langchain_session_memory.run import PlacedMessages, RunContext
from langchain_session_memory.tree.tree import Tree


def locate_without_erased(
    run: RunContext, messages: Sequence[BaseMessage], tree: Tree
) -> PlacedMessages:
    """As `run.locate`. An erasure reaches only what is stored, and a run may save at its end."""
    placed = run.locate(tree, messages)
    if not (missed := run.caller.missed_erasures(tree.session)):
        return placed
    blocks = recorded(tree, missed)[0].blocks
    return replace(placed, messages=blocks.taken_from_all(placed.messages))
