"""Saves what a run had said when it was cut short, and leaves nothing pending."""

from collections import Counter
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from typing import Any, NamedTuple
from uuid import uuid4

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, RESUME

from ..checkpoints import delta
from ..checkpoints.save import Address, save_update, window_of
from ..checkpoints.values import data_of
from ..langgraph_compat import COUNTERS, TRIGGERS
from ..messages import calls_of
from ..storage.tables.checkpoints import WriteRow
from ..tree.bodies import Body
from ..tree.recorder import Mode, Recorder
from ..tree.tree import Tree
from ..tree.window import LoadedWindow

_NO_RESULT = "The run was stopped before this call had a result. It may or may not have run."
_NOT_RUN = "This call was not run. It was waiting for the user, who sent a new message instead."

EARLY = "appended_before_results"
"""The key, in a checkpoint's metadata, of the ids that were appended behind open tool calls."""


class Unfinished(NamedTuple):
    """What a run was seen to do. The graph may have saved any part of it."""

    step: int
    state: list[Any] | None
    """The root graph's messages at the start of `step`."""
    finished: Sequence[BaseMessage]
    """The whole messages that its nodes and tools gave since."""
    drafts: Sequence[AIMessage]
    """The answers that were still being written."""
    withheld: Callable[[str | None], bool] = lambda _: False
    """Tells by its id an answer that has reached neither the end of its guards nor the caller."""
    reducers: Sequence[str] = ()
    """The root graph's channels that take several writes in one step."""


def save_unfinished(tree: Tree, seen: Unfinished) -> None:
    loaded, name, writes = tree.head(), tree.session.checkpoint, []
    row = tree.checkpoints.get("", name) if name else None
    metadata = data_of(tree, row).metadata if row else {}
    if seen.state and metadata.get("step", -2) < seen.step - 1:
        # The checkpoint that the last step started from was never saved.
        loaded = Recorder(tree).record(loaded, seen.state)
    elif row:
        writes = tree.checkpoints.writes_at("", [row.id])
        if followed := delta.follow(tree, "", row.id, tree.messages_key, loaded):
            loaded = Recorder(tree).record(loaded, *followed)
    while loaded.items and (last := loaded.items[-1]).body.role == "ai" and last.parent:
        if not seen.withheld(last.body.id):
            break
        (leaf,) = tree.nodes.get([last.parent])
        loaded = LoadedWindow.of(leaf, loaded.items[:-1])
    saved = _messages(loaded, early := metadata.get(EARLY, ()))
    bodies = [tree.bodies.encode(message) for message in ending(saved, seen.finished, seen.drafts)]
    loaded = results_first(Recorder(tree).extend(loaded, bodies), early)
    kept = _other_state(writes, tree.messages_key, {*metadata.get(COUNTERS, {}), *seen.reducers})
    save_update(tree, loaded, keep_tasks=False, unapplied=kept)


def save_aside(tree: Tree, answers: Sequence[AIMessage]) -> None:
    """Give each answer a node below the head, which stays where it is, so a run can resume."""
    for answer in answers:
        Recorder(tree).extend(tree.head(), [tree.bodies.encode(answer)])


def abandon_pause(tree: Tree, ns: str, given: Sequence[BaseMessage]) -> None:
    """If the graph is paused at tool calls, give a result to each that its input leaves open."""
    row = tree.checkpoints.get(ns, None)
    writes = tree.checkpoints.writes_at(ns, [row.id]) if row else []
    if not row or all(write.channel != INTERRUPT for write in writes):
        return
    # A call that has failed, or that was approved and did not finish, may well have run.
    finished = {write.task_id for write in writes if write.idx >= 0}
    began = any(w.channel in (ERROR, RESUME) and w.task_id not in finished for w in writes)

    metadata, edited = data_of(tree, row).metadata, {m.id: m for m in given if m.id}
    answered = {getattr(message, "tool_call_id", None) for message in given}
    early = metadata.get(EARLY, ())

    def results(loaded: LoadedWindow) -> list[Body]:
        saved = [edited.get(str(message.id), message) for message in _messages(loaded, early)]
        made = ending(saved, (), (), _NO_RESULT if began else _NOT_RUN)
        return [tree.bodies.encode(m) for m in made if vars(m)["tool_call_id"] not in answered]

    at, mode = Address(ns, row.id), Mode.HIDDEN if ns else Mode.VISIBLE
    if (loaded := window_of(tree, at)) and results(loaded):
        if followed := delta.follow(tree, ns, row.id, tree.messages_key, loaded):
            loaded = Recorder(tree, mode).record(loaded, *followed)
        loaded = results_first(Recorder(tree, mode).extend(loaded, results(loaded)), early)
        kept = _other_state(writes, tree.messages_key, metadata.get(COUNTERS, {}))
        save_update(tree, loaded, keep_tasks=False, parent=at, unapplied=kept)


def _messages(loaded: LoadedWindow, but: Container[str | None]) -> list[BaseMessage]:
    bodies = (item.body for item in loaded.items)
    return [body.message() for body in bodies if body.is_message and body.id not in but]


def _other_state(
    writes: list[WriteRow], messages_key: str, reducers: Container[str]
) -> list[WriteRow]:
    """What finished tasks wrote besides messages, such as a deep agent's files.

    A channel with no reducer fails on two writes at once, so those are kept only for `reducers`.
    """
    failed = {write.task_id for write in writes if write.channel == ERROR}
    counts = Counter(write.channel for write in writes)
    return [
        write
        for write in writes
        if write.task_id not in failed
        and write.channel != messages_key
        and not write.channel.startswith(("__", *TRIGGERS))
        and (counts[write.channel] == 1 or write.channel in reducers)
    ]


def ending(
    saved: Sequence[BaseMessage],
    finished: Sequence[BaseMessage],
    drafts: Sequence[AIMessage],
    no_result: str = _NO_RESULT,
) -> Iterator[BaseMessage]:
    """The messages that `saved` lacks, with exactly one result for each open tool call."""
    known = {message.id for message in saved}
    waiting: dict[str | None, Any] = {}
    for index, message in enumerate([*saved, *finished, *drafts]):
        is_new = index >= len(saved)
        if is_new and message.id in known:
            continue
        known.add(message.id)
        if not isinstance(message, ToolMessage):
            yield from (_result(call, no_result) for call in waiting.values() if is_new)
            waiting = {call["id"]: call for call in calls_of(message) if call.get("id")}
        elif not waiting.pop(message.tool_call_id, None):
            continue
        if is_new:
            yield message
    yield from (_result(call, no_result) for call in waiting.values())


def _result(call: Any, text: str) -> ToolMessage:
    names = {"id": str(uuid4()), "name": call.get("name"), "tool_call_id": call["id"]}
    return ToolMessage(text, status="error", **names)


def results_first(loaded: LoadedWindow, added: Collection[str | None]) -> LoadedWindow:
    """Show what a tool appended after its result, as model providers require."""
    items, held = [], []
    for item in loaded.items:
        if item.body.id in added:
            held.append(item)
        elif item.body.role == "tool":
            items.append(item)
        else:
            items += [*held, item]
            held = []
    return LoadedWindow.of(loaded.leaf, items + held) if added else loaded
