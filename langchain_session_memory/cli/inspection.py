"""The commands that look inside."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Annotated, Any, NamedTuple

import typer
from langchain_core.messages import BaseMessage, message_to_dict

from ..calls.reports import ModelCall
from ..messages import readable, speaker
from ..owners import owner_of
from ..session.records import Status
from ..storage import inventory
from ..storage.tables.nodes import NodeRow
from ..tree.summaries import conversation, window_at
from ..tree.tree import Tree
from ..validation import check_user
from . import page
from .options import (
    Db,
    GroupOption,
    Json,
    Schema,
    SessionId,
    UserOption,
    app,
    counted,
    group_of,
    local_time,
    one_line,
    opened,
    say,
    say_indented,
    say_json,
    say_sessions,
    say_table,
)

_MAX_LIMIT = 2**31 - 1
Limit = Annotated[int, typer.Option("--limit", "-n", min=0, max=_MAX_LIMIT, help="At most.")]
Newest = Annotated[
    int | None, typer.Option("--limit", "-n", min=0, max=_MAX_LIMIT, help="Only the newest.")
]
_CALL_HEADINGS = "Call Time For Agent Model Counted Input Cached Output Seconds Error Changed"


@app.command("list")
def list_sessions(
    db: Db,
    schema: Schema = None,
    user: UserOption = None,
    group: GroupOption = None,
    status: Annotated[Status | None, typer.Option(help="Only sessions with this status.")] = None,
    limit: Limit = 50,
    before: Annotated[str | None, typer.Option(help="Go on after this session.")] = None,
    as_json: Json = False,
) -> None:
    """List the sessions that changed last."""
    user_id, groups = check_user(user) or ..., group_of(group)
    with opened(db, schema, groups=list(groups)) as memory:
        found = memory.sessions(
            user_id=user_id, groups=groups, limit=limit + 1, before=before, status=status
        )
    shown = found[:limit]
    if as_json:
        say_json([asdict(info) for info in shown])
        return
    say_sessions(shown)
    if shown and len(found) > limit:
        say(f"There are more. Raise --limit, or pass --before {shown[-1].id!r}.", err=True)


@app.command("nodes")
def list_nodes(
    pairs: Annotated[
        list[str],
        typer.Argument(metavar="KEY=VALUE...", help="A value is JSON, or else a plain text."),
    ],
    db: Db,
    schema: Schema = None,
    user: UserOption = None,
    group: GroupOption = None,
    limit: Limit = 50,
    before: Annotated[str | None, typer.Option(help="Go on after this node.")] = None,
    as_json: Json = False,
) -> None:
    """List the newest messages that have this metadata, on every branch."""
    wanted, user_id, groups = dict(map(_pair, pairs)), check_user(user) or ..., group_of(group)
    with opened(db, schema, groups=list(groups)) as memory:
        found = memory.nodes(wanted, user_id=user_id, groups=groups, limit=limit + 1, before=before)
    shown = found[:limit]
    if as_json:
        say_json([{**vars(node), "message": message_to_dict(node.message)} for node in shown])
    elif shown:
        rows = (
            (n.session_id, n.id, local_time(n.created_at), one_line(readable(n.message), 80))
            for n in shown
        )
        say_table(("Session", "Node", "Time", "Text"), rows)
        if len(found) > limit:
            say(f"There are more. Raise --limit, or pass --before {shown[-1].id}.", err=True)
    else:
        say("No message has that metadata.", err=True)


@app.command()
def show(
    session: SessionId,
    db: Db,
    schema: Schema = None,
    leaf: Annotated[str | None, typer.Option(help="The branch that ends at this id.")] = None,
    history: Annotated[
        bool, typer.Option("--history", help="With a summary in place of what it covers.")
    ] = False,
    call: Annotated[
        str | None,
        typer.Option(help="What was sent for this call, or for this answer."),
    ] = None,
    limit: Newest = None,
    as_json: Json = False,
) -> None:
    """Print the messages of a session's current branch, or of one model call."""
    if call is not None and (history or leaf is not None):
        raise typer.BadParameter("It cannot go with --leaf or --history.", param_hint="--call")
    messages: list[tuple[str | None, BaseMessage]]
    with opened(db, schema) as memory:
        if call is not None:
            messages = [(None, message) for message in memory.stored(session).view(call)]
        elif history:
            messages = memory.read(session, lambda tree: _history(tree, leaf))
        else:
            messages = [(n.id, n.message) for n in memory.stored(session).nodes(leaf, limit)]
    messages = messages[::-1][:limit][::-1]
    if as_json:
        say_json([{"node_id": n, "message": message_to_dict(m)} for n, m in messages])
        return
    for node_id, message in messages:
        say(one_line(f"{speaker(message)} {node_id or ''}"), bold=True)
        say_indented(readable(message))
        say()


@app.command("calls")
def list_calls(
    session: SessionId,
    db: Db,
    schema: Schema = None,
    limit: Newest = None,
    before: Annotated[str | None, typer.Option(help="Only the calls before this one.")] = None,
    as_json: Json = False,
) -> None:
    """List a session's model calls: their tokens, and what changed the prefix."""
    with opened(db, schema) as memory:
        calls = memory.stored(session).calls(limit, before)
    if as_json:
        say_json([asdict(call) for call in calls])
    elif calls:
        say_table(_CALL_HEADINGS.split(), map(_call_row, calls))
    else:
        say("No call is on record. The middleware and prompt() record them.", err=True)


@app.command("tree")
def draw_tree(
    session: SessionId,
    db: Db,
    schema: Schema = None,
    show_all: Annotated[bool, typer.Option("--all", help="Show every message.")] = False,
    as_json: Json = False,
) -> None:
    """Draw a session's branches, with its head and its summaries."""
    with opened(db, schema) as memory:
        rows = memory.read(session, lambda tree: _drawn(tree, show_all or as_json))
    if as_json:
        say_json([node for _, node in rows])
        return
    for row, node in rows:
        indent = "│ " * row.level
        if row.skipped:
            say(f"{indent}┊ {counted(row.skipped, 'messages')}", dim=True)
        stem = indent[:-2] + "├─" if row.starts_branch else indent
        marks = "".join(f" [{mark}]" for mark in node["marks"])
        line = f"{stem}● {node['node_id']}{marks} {one_line(node['speaker'])}: {node['preview']}"
        say(line, bold=bool(marks))


@app.command()
def search(
    words: Annotated[list[str], typer.Argument(metavar="QUERY", help="Plain words.")],
    db: Db,
    schema: Schema = None,
    session: Annotated[str | None, typer.Option(help="Only this session.")] = None,
    user: UserOption = None,
    group: GroupOption = None,
    limit: Limit = 10,
    as_json: Json = False,
) -> None:
    """Find messages, on every branch."""
    query, user_id, groups = " ".join(words), check_user(user), group_of(group)
    named = owner_of(user_id, groups)
    with opened(db, schema, groups=list(groups)) as memory:
        if session is None:
            hits = memory.search(query, user_id=user_id or ..., groups=groups, limit=limit)
        elif named.items() <= memory.read(session, lambda tree: tree.session.owner).items():
            hits = memory.session(session).search(query, limit)
        else:
            hits = []
    if as_json:
        say_json([{**vars(hit), "message": message_to_dict(hit.message)} for hit in hits])
    elif hits:
        rows = (
            (h.session_id, h.node_id, "current" if h.on_branch else "other", h.snippet)
            for h in hits
        )
        say_table(("Session", "Node", "Branch", "Text"), rows)
    else:
        say("No message matches.", err=True)


@app.command("blocks")
def show_blocks(
    db: Db,
    session: Annotated[
        str | None,
        typer.Argument(metavar="[SESSION]", help="With none, all that are no session's."),
    ] = None,
    schema: Schema = None,
    as_json: Json = False,
) -> None:
    """Print the blocks in the database that a session sees."""
    with opened(db, schema) as memory:
        if session is None:
            found = memory.trees.read("", page.shared)
        else:
            found = memory.read(session, page.seen_by)
    if as_json:
        say_json([block._asdict() for block in found])
        return
    for block in found:
        say(one_line(f"{block.label} ({f'{block.scope} {block.owner}'.strip()})"), bold=True)
        entries = (f"- {key}: {one_line(text, 70)}" for key, text in block.entries.items())
        say_indented("\n".join(entries) or block.text)
        say()
    if not found:
        say("No block is stored.", err=True)


@app.command()
def stats(db: Db, schema: Schema = None, as_json: Json = False) -> None:
    """Count what the database holds, and its bytes."""
    with opened(db, schema) as memory:
        figures = memory.trees.database.read(inventory.figures)
    if as_json:
        say_json(figures)
    else:
        say("\n".join(f"{name.replace('_', ' '):<15}{n:>15,}" for name, n in figures.items()))


def _pair(given: str) -> tuple[str, Any]:
    key, equals, value = given.partition("=")
    if not equals:
        raise typer.BadParameter(f"Write it as in rating=down, not {given!r:.80}.")
    try:
        return key, json.loads(value)
    except (ValueError, RecursionError):
        return key, value


def _history(tree: Tree, leaf: str | None) -> list[tuple[str | None, BaseMessage]]:
    """The messages of `Session.history`, each after its node's id if it has a node."""
    window = window_at(tree, None if leaf is None else tree.find(leaf))
    items = (item for item in window.items if item.body.is_message)
    return [(tree.node_id(item.seq) if item.seq else None, item.body.message()) for item in items]


def _call_row(call: ModelCall) -> list[str | None]:
    counts: list[int | None] = [sum(call.tokens.values()), None, None, None]
    if usage := call.usage:
        cached = usage.get("input_token_details", {}).get("cache_read")
        counts[1:] = usage["input_tokens"], cached, usage["output_tokens"]
    figures = ("-" if count is None else f"{count:,}" for count in counts)
    time = local_time(call.created_at)
    ending = "-" if call.seconds is None else f"{call.seconds:.2f}", call.error, call.prefix_change
    return [call.id, time, call.purpose, call.agent, call.model, *figures, *ending]


class _Row(NamedTuple):
    level: int
    """How many side branches deep the node is."""
    node: NodeRow
    starts_branch: bool
    skipped: int
    """How many nodes are left out just above this row."""


def _drawn(tree: Tree, show_all: bool) -> list[tuple[_Row, dict[str, Any]]]:
    """Each row of the drawing, with what is said of its node."""
    nodes, summaries = conversation(tree)
    marks: dict[int, list[str]] = {tree.session.leaf: ["head"]}
    for number, summary in enumerate(summaries, 1):
        marks.setdefault(summary.first, []).append(f"summary {number} starts")
        size = counted(summary.width, "messages")
        marks.setdefault(summary.last, []).append(f"summary {number} ends: {size}")

    def described(node: NodeRow, message: BaseMessage) -> dict[str, Any]:
        return {
            "node_id": tree.node_id(node.seq),
            "parent_id": tree.node_id(node.parent) if node.parent else None,
            "speaker": speaker(message),
            "preview": one_line(readable(message), 60),
            "marks": marks.get(node.seq, []),
        }

    rows = list(_outline(nodes, None if show_all else set(marks)))
    found = (described(n, body.message()) for n, body in tree.with_bodies(r.node for r in rows))
    return list(zip(rows, found, strict=True))


def _outline(rows: Sequence[NodeRow], marked: set[int] | None) -> Iterator[_Row]:
    """The rows to draw. Forks, leaves and marked nodes always get one; with None, all nodes do.

    At a fork the largest subtree goes straight on and the others are indented, so the level stays
    below log2 of the number of nodes, however often an answer was regenerated.
    """
    children: dict[int, list[NodeRow]] = defaultdict(list)
    sizes: Counter[int] = Counter()
    for row in reversed(rows):
        children[row.parent].append(row)
        sizes[row.parent] += sizes[row.seq] + 1

    def below(seq: int, level: int) -> Iterator[_Row]:
        """The rows of a node's children, last first, because a stack reverses them."""
        if children[seq]:
            main = max(children[seq], key=lambda child: sizes[child.seq])
            yield _Row(level, main, False, 0)
            yield from (_Row(level + 1, c, True, 0) for c in children[seq] if c is not main)

    stack = list(below(0, 0))
    plain: list[_Row] = []
    while stack:
        item = stack.pop()
        seq, parent = item.node.seq, item.node.parent
        stack += below(seq, item.level)
        is_straight = parent and len(children[parent]) == len(children[seq]) == 1
        if marked is not None and is_straight and seq not in marked:
            plain.append(item)
            continue
        if len(plain) == 1:
            yield plain.pop()
        yield item._replace(skipped=len(plain))
        plain = []
