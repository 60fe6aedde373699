"""Why a request does not start with the one before it."""

from collections.abc import Iterator
from typing import NamedTuple

from langchain_session_memory.calls.format import Call, CallData, PrefixChange, Setup
from langchain_session_memory.messages import SUMMARY, mark_of
from langchain_session_memory.tree.body import Body
from langchain_session_memory.tree.tree import Tree
from langchain_session_memory.view.forms import FORM, UNLOADED, WAS_ERASED
from langchain_session_memory.view.seals import traits

_AHEAD = 16


class Sent(NamedTuple):
    """A stored call, with its whole list."""

    number: int
    created_at: int
    depth: int
    """How many records make up the list."""
    bodies: list[str]
    forms: str
    data: CallData | None
    setup: Setup | None


def prefix_change(tree: Tree, before: Sent, call: Call, setup: Setup) -> PrefixChange | None:
    data, old = before.data, before.setup
    if data is None or old is None:
        return None
    if old.tools != setup.tools:
        return "tools"
    if (old.system, old.prompt) != (setup.system, setup.prompt):
        return "prompt"
    names = (old.model, setup.model) if old.model and setup.model else (old.asked, setup.asked)
    model: PrefixChange | None = "model" if all(names) and names[0] != names[1] else None
    if data.length < len(call.digests) and call.digests[data.length] == data.digest:
        return model
    if found := next(_in_messages(tree, before, data, call), model):
        return found
    if old.notes != setup.notes[: len(old.notes)]:
        return "prompt"
    return "edit" if old.style == setup.style else "truncation"


def _in_messages(tree: Tree, before: Sent, data: CallData, call: Call) -> Iterator[PrefixChange]:
    """The cause of each difference, in the order of the earlier request's messages."""
    loaded = {body.digest: body for body in call.bodies}
    earlier = set(before.bodies)

    def was(index: int) -> Body:
        if before.bodies[index] not in loaded:
            loaded.update(tree.bodies.load([*before.bodies[index:][:_AHEAD], before.bodies[-1]]))
        return loaded[before.bodies[index]]

    def is_new_summary(body: Body) -> bool:
        mark = mark_of(body.value)  # An older summary comes into view only with its branch.
        return body.digest not in earlier and (mark is None or mark.newest >= data.last_node)

    def cause(otherwise: PrefixChange) -> PrefixChange:
        if any(is_new_summary(body) for body in call.bodies if body.role == SUMMARY):
            return "compaction"
        last = was(-1)
        same = (b.id == last.id if last.id else b.content == last.content for b in call.bodies)
        return otherwise if any(same) else "branch"

    for index, digest in enumerate(before.bodies):
        if index == len(call.bodies):
            yield cause("edit")
            return
        now, form, old_form = call.bodies[index], call.forms[index], ord(before.forms[index]) - 48
        if now.digest != digest and traits(now).digest != traits(old := was(index)).digest:
            if all(body.role == "system" for body in (old, *call.bodies[: index + 1])):
                yield "prompt"
            revised = old.id and old.id == now.id
            yield "edit" if revised or traits(old).erased else cause("edit")
        elif (form ^ old_form) & WAS_ERASED:
            yield "edit"
        elif (form ^ old_form) & FORM:
            yield "unload" if form & FORM == UNLOADED else cause("truncation")
