"""What a request asks of the graph. A client sends its whole history, and we tell what is new.

Nothing here writes, so a request that is refused leaves no trace.
"""

import json
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

from ag_ui.core import RunAgentInput
from ag_ui_langgraph.interrupts import DEFAULT_RESUME_SENTINEL_CANCELLED
from langchain_core.messages import BaseMessage, ToolMessage
from langgraph.types import Interrupt, StateSnapshot

from ...errors import InvalidInputError, SessionBusyError
from ...messages import ERASED, calls_of
from ...runs.context import field_of
from ...storage.tables.nodes import NodeRow
from ...tree.bodies import Body
from ...tree.tree import Tree
from ..client_tools import questions, waiting_call
from .messages import reads_as


class Turn(NamedTuple):
    after: str
    """The last node when the request was read, or "" for none."""
    at: str | None = None
    """The question that is edited, or answered again."""
    messages: list[BaseMessage] | None = None
    """The messages for the graph's input. None if it is not to start from its beginning."""
    answers: Mapping[str, Any] = {}
    """The answers to interrupts, by id."""
    results: Mapping[str, ToolMessage] = {}
    """The results of the client's tools, by call id."""
    goes_on: bool = False
    """Whether the graph goes on from where it paused or failed."""
    is_behind: bool = False
    """Whether the client lacks messages that come before its new one."""


def turn_of(body: RunAgentInput, sent: list[BaseMessage], state: StateSnapshot, tree: Tree) -> Turn:
    """Raises `InvalidInputError`, or `SessionBusyError` if it answers what nobody is asking."""
    leaf = tree.session.leaf
    turn = Turn(tree.node_id(leaf) if leaf else "")
    found = tree.with_ids(message.id for message in sent).items()
    known = {name: rows for name, all_ in found if (rows := [r for r in all_ if not r.hidden])}
    new, results = _new(sent, known, tree), _results(sent, state, tree)
    _check_input([*new, *results.values()], known, tree)

    has_failed = any(task.error for task in state.tasks)
    answers = _answers(body, questions(state.interrupts))
    resolved = {entry.interrupt_id for entry in body.resume or () if entry.status == "resolved"}
    # A client must address each interrupt that it has seen until a run finishes. So it may cancel
    # one that is over, and repeat an answer after which the run failed.
    if (late := resolved - answers.keys()) and not has_failed:
        raise SessionBusyError(f"The interrupt {min(late)!r:.80} is not waiting.")
    if answers and not new:
        for pause in (pause for pause in state.interrupts if pause.id in answers):
            _check_decisions(pause, answers[pause.id])
        return turn._replace(answers=answers, results=results, goes_on=True)
    if answers and (resolved & answers.keys() or not body.resume):
        raise InvalidInputError("Send either an answer to an interrupt or a new message.")

    asked = [message for message in sent if message.type == "human" and message.id in known]
    forms = _forms(tree, [row for message in asked for row in known[message.id]])
    edits = (m for m in asked if not any(_is_among(m, forms[row.seq]) for row in known[m.id]))
    again = asked[-1] if asked and asked[-1] is sent[-1] else None
    if question := next(edits, again):
        node = tree.find(str(question.id))
        changed = [] if _is_among(question, forms.get(node.seq, ())) else [question]
        _check_input(changed, {}, tree)
        if changed or node.seq != leaf:
            return turn._replace(at=tree.node_id(node.seq), messages=[*changed, *new])
        return turn if state.interrupts else turn._replace(messages=[])
    if new or (results and not state.interrupts):
        is_behind = bool(known) and all(row.seq != leaf for rows in known.values() for row in rows)
        return turn._replace(messages=[*results.values(), *new], is_behind=is_behind)
    return turn._replace(results=results, goes_on=bool(results or (sent and has_failed)))


def _new(sent: list[BaseMessage], known: Container[str | None], tree: Tree) -> list[BaseMessage]:
    """The questions after the last known message, or with none known, after the last answer."""
    seen = [index for index, message in enumerate(sent) if message.id in known]
    answers = [index for index, message in enumerate(sent) if message.type == "ai"]
    new = [m for m in sent[max(seen or answers, default=-1) + 1 :] if m.type == "human"]
    # A thread may begin with the page's greeting. Any more may be what is left of a deleted one.
    greeting = list(takewhile(lambda message: message.type == "ai", sent))
    is_start = new and not (tree.session.last_node or tree.session.clears)
    return sent if is_start and sent == [*greeting, *new] else new


def _check_input(messages: list[BaseMessage], known: Container[str | None], tree: Tree) -> None:
    """A reducer would let a message take the place of another with its id."""
    counts = Counter(message.id for message in messages)
    for message in messages:
        if message.id in known or counts[message.id] > 1:
            raise InvalidInputError(f"Two messages have the id {message.id!r:.80}.")
        tree.codec.check_size(len(tree.codec.serialize(message)))


def _forms(tree: Tree, rows: list[NodeRow]) -> dict[int, list[Body]]:
    """Every revision of each node."""
    digests = {row.seq: [row.body] for row in rows}
    for revision in tree.nodes.revisions_of(digests):
        digests[revision.seq].append(revision.body)
    bodies = tree.bodies.load(digest for own in digests.values() for digest in own)
    return {seq: [bodies[digest] for digest in own] for seq, own in digests.items()}


def _is_among(question: BaseMessage, forms: Sequence[Body]) -> bool:
    """An erased question counts, so that a page that still has it cannot restore it."""
    if any(body.role != "human" for body in forms):
        raise InvalidInputError(f"The id {question.id!r:.80} is not that of a user's message.")
    stored = (body.message() for body in forms)
    return any(message.content == ERASED or reads_as(question, message) for message in stored)


def _results(sent: list[BaseMessage], state: StateSnapshot, tree: Tree) -> dict[str, ToolMessage]:
    """The results that the graph is waiting for. A client can give none for the server's tools."""
    given = {m.tool_call_id: m for m in sent if isinstance(m, ToolMessage)}
    waiting = set(map(waiting_call, state.interrupts))
    if given and not state.next:  # A graph that offers the client's tools itself ends at a call.
        answered = set[str]()
        for item in reversed(tree.head().items):
            if not isinstance(message := item.body.message(), ToolMessage):
                waiting = {call.get("id") for call in calls_of(message)} - answered
                break
            answered.add(message.tool_call_id)
    if sent and isinstance(last := sent[-1], ToolMessage) and last.tool_call_id not in waiting:
        made = (call.get("id") for message in sent for call in calls_of(message))
        if last.tool_call_id not in made and not tree.named(str(last.id)):
            raise InvalidInputError(f"No tool call has the id {last.tool_call_id!r:.80}.")
    return {name: result for name, result in given.items() if name in waiting}


def _answers(body: RunAgentInput, pauses: Sequence[Interrupt]) -> dict[str, Any]:
    waiting, answers = {pause.id: pause for pause in pauses}, {}
    for entry in body.resume or ():
        if pause := waiting.get(entry.interrupt_id):
            answers[pause.id] = entry.payload if entry.status == "resolved" else _cancelled(pause)
    # CopilotKit's older hook answers through forwardedProps, with no id, and with JSON as text.
    older = field_of(field_of(body.forwarded_props, "command"), "resume")
    if older is not None and not answers:
        if len(pauses) != 1:
            raise SessionBusyError(
                f"command.resume needs one waiting interrupt, not {len(pauses)}."
            )
        with suppress(TypeError, ValueError, RecursionError):
            older = json.loads(older)
        answers[pauses[0].id] = older
    return answers


def _reviews(pause: Interrupt) -> list[list[str]]:
    """For each call that `HumanInTheLoopMiddleware` asks about, the decisions that it allows."""
    actions, configs = (
        field_of(pause.value, k) or () for k in ("action_requests", "review_configs")
    )
    allowed = {field_of(c, "action_name"): field_of(c, "allowed_decisions") for c in configs}
    return [allowed[name] for action in actions if allowed.get(name := field_of(action, "name"))]


def _cancelled(pause: Interrupt) -> Any:
    if reviews := _reviews(pause):
        return {"decisions": [{"type": "reject"}] * len(reviews)}
    return {DEFAULT_RESUME_SENTINEL_CANCELLED: True, "interrupt_id": pause.id}


def _check_decisions(pause: Interrupt, answer: Any) -> None:
    """LangGraph stores an answer before the graph reads it, so a bad one would fail every retry."""
    reviews, decisions = _reviews(pause), field_of(answer, "decisions")

    def fits(decision: Any, allowed: list[str]) -> bool:
        kind, action = field_of(decision, "type"), field_of(decision, "edited_action")
        if kind == "edit":
            name, args = field_of(action, "name"), field_of(action, "args")
            return kind in allowed and isinstance(name, str) and isinstance(args, dict)
        text = field_of(decision, "message")
        return kind in allowed and isinstance(text, str if kind == "respond" else str | None)

    is_list = isinstance(decisions, list) and len(decisions) == len(reviews)
    if reviews and not (is_list and all(map(fits, decisions, reviews))):
        raise InvalidInputError(
            f'The answer to interrupt {pause.id!r} must be {{"decisions": [{{"type": ...}}]}}, '
            f"with one whole decision for each call. The types that they allow are {reviews}."
        )
