"""The commands that look inside."""

from dataclasses import asdict
from itertools import islice
from typing import Annotated, Any

import typer
from langchain_core.messages import BaseMessage, message_to_dict

from langchain_session_memory.calls.reports import ModelCall, recorded_calls, view_of
from langchain_session_memory.cli import options, page
from langchain_session_memory.cli.options import (
    Db,
    Json,
    Schema,
    SessionId,
    UserOption,
    counted,
    one_line,
    opened,
    read_session,
    say,
    say_indented,
    say_json,
)
from langchain_session_memory.messages import readable, speaker
from langchain_session_memory.search.index import Scope
from langchain_session_memory.search.searcher import Searcher
from langchain_session_memory.session.records import newest_sessions
from langchain_session_memory.storage import inventory, migrations
from langchain_session_memory.tree.outline import conversation, outline
from langchain_session_memory.tree.summaries import window_at
from langchain_session_memory.tree.tree import Tree
from langchain_session_memory.validation import check_user

_MAX_LIMIT = 2**31 - 1
Limit = Annotated[int, typer.Option("--limit", "-n", min=0, max=_MAX_LIMIT, help="At most.")]
Newest = Annotated[
    int | None, typer.Option("--limit", "-n", min=0, max=_MAX_LIMIT, help="Only the newest.")
]
_CALL_HEADINGS = ("Call", "Time", "For", "Model", "Counted", "Input", "Cached", "Output", "Changed")


def list_sessions(
    db: Db,
    schema: Schema = None,
    user: UserOption = None,
    limit: Limit = 50,
    before: Annotated[str | None, typer.Option(help="Go on after this session.")] = None,
    as_json: Json = False,
) -> None:
    """List the sessions that changed last."""
    with opened(db, schema) as trees:
        found = newest_sessions(trees, check_user(user) or ..., limit + 1, before)
    shown = found[:limit]
    if as_json:
        return say_json([asdict(info) for info in shown])
    options.say_table(
        ("Session", "User", "Messages", "Updated", "Title"),
        (
            (s.id, s.user_id, s.message_count, options.local_time(s.updated_at), s.title)
            for s in shown
        ),
    )
    if shown and len(found) > limit:
        say(f"There are more. Raise --limit, or pass --before {shown[-1].id!r}.", err=True)
    return None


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

    def work(tree: Tree) -> list[tuple[str | None, BaseMessage]]:
        if call is not None:
            return [(None, message) for message in view_of(tree, call)[::-1][:limit][::-1]]
        end = None if leaf is None else tree.find(leaf)
        if history:
            entries = reversed(window_at(tree, end).items)
            found = ((entry.seq, entry.body) for entry in entries if entry.body.is_message)
        else:
            rows = tree.walk(end.seq if end else tree.session.leaf)
            found = ((row.seq, body) for row, body in tree.with_bodies(rows))
        newest = islice(found, limit)
        return [(tree.node_id(seq) if seq else None, body.message()) for seq, body in newest][::-1]

    with opened(db, schema) as trees:
        messages = read_session(trees, session, work)
    if as_json:
        return say_json([{"node_id": n, "message": message_to_dict(m)} for n, m in messages])
    for node_id, message in messages:
        say(one_line(f"{speaker(message)} {node_id or ''}"), bold=True)
        say_indented(readable(message))
        say()
    return None


def list_calls(
    session: SessionId,
    db: Db,
    schema: Schema = None,
    limit: Newest = None,
    before: Annotated[str | None, typer.Option(help="Only the calls before this one.")] = None,
    as_json: Json = False,
) -> None:
    """List a session's model calls: their tokens, and what changed the prefix."""
    with opened(db, schema) as trees:
        calls = read_session(trees, session, lambda tree: recorded_calls(tree, limit, before))
    if as_json:
        say_json([asdict(call) for call in calls])
    elif calls:
        options.say_table(_CALL_HEADINGS, map(_call_row, calls))
    else:
        say("No call is on record. The middleware and prompt() record them.", err=True)


def _call_row(call: ModelCall) -> list[str | None]:
    counts: list[int | None] = [sum(call.tokens.values()), None, None, None]
    if usage := call.usage:
        cached = usage.get("input_token_details", {}).get("cache_read")
        counts[1:] = usage["input_tokens"], cached, usage["output_tokens"]
    figures = ("-" if count is None else f"{count:,}" for count in counts)
    time = options.local_time(call.created_at)
    return [call.id, time, call.purpose, call.model, *figures, call.prefix_change]


def draw_tree(
    session: SessionId,
    db: Db,
    schema: Schema = None,
    show_all: Annotated[bool, typer.Option("--all", help="Show every message.")] = False,
    as_json: Json = False,
) -> None:
    """Draw a session's branches, with its head and its summaries."""

    def work(tree: Tree) -> list[dict[str, Any]]:
        nodes, summaries = conversation(tree)
        marks: dict[int, list[str]] = {tree.session.leaf: ["head"]}
        for number, summary in enumerate(summaries, 1):
            marks.setdefault(summary.first, []).append(f"summary {number} starts")
            size = counted(summary.width, "messages")
            marks.setdefault(summary.last, []).append(f"summary {number} ends: {size}")
        rows = list(outline(nodes, None if show_all or as_json else set(marks)))
        messages = (body.message() for _, body in tree.with_bodies(row.node for row in rows))
        return [
            {
                "node_id": tree.node_id(row.node.seq),
                "parent_id": tree.node_id(row.node.parent) if row.node.parent else None,
                "speaker": speaker(message),
                "preview": one_line(readable(message), 60),
                "marks": marks.get(row.node.seq, []),
                **({} if as_json else {"row": row}),
            }
            for row, message in zip(rows, messages, strict=True)
        ]

    with opened(db, schema) as trees:
        items = read_session(trees, session, work)
    if as_json:
        return say_json(items)
    for item in items:
        row = item["row"]
        indent = "│ " * row.level
        if row.skipped:
            say(f"{indent}┊ {counted(row.skipped, 'messages')}", dim=True)
        stem = indent[:-2] + "├─" if row.starts_branch else indent
        marks = "".join(f" [{mark}]" for mark in item["marks"])
        line = f"{stem}● {item['node_id']}{marks} {one_line(item['speaker'])}: {item['preview']}"
        say(line, bold=bool(marks))
    return None


def search(
    words: Annotated[list[str], typer.Argument(metavar="QUERY", help="Plain words.")],
    db: Db,
    schema: Schema = None,
    session: Annotated[str | None, typer.Option(help="Only this session.")] = None,
    user: UserOption = None,
    limit: Limit = 10,
    as_json: Json = False,
) -> None:
    """Find messages, on every branch."""
    query, owner = " ".join(words), check_user(user)
    with opened(db, schema) as trees:
        scope: Scope = owner or ...
        if session is not None:
            row = read_session(trees, session, lambda tree: tree.session)
            scope = [row.key] if owner in (None, row.user_id) else []
        hits = Searcher(trees).messages(scope, query, limit)
    if as_json:
        say_json([{**vars(hit), "message": message_to_dict(hit.message)} for hit in hits])
    elif hits:
        rows = (
            (h.session_id, h.node_id, "current" if h.on_branch else "other", h.snippet)
            for h in hits
        )
        options.say_table(("Session", "Node", "Branch", "Text"), rows)
    else:
        say("No message matches.", err=True)


def show_blocks(
    db: Db,
    session: Annotated[
        str | None,
        typer.Argument(metavar="[SESSION]", help="With none, all user and global blocks."),
    ] = None,
    schema: Schema = None,
    as_json: Json = False,
) -> None:
    """Print the blocks in the database that a session sees."""
    with opened(db, schema) as trees:
        if session is None:
            found = trees.read("", page.shared)
        else:
            found = read_session(trees, session, page.seen_by)
    if as_json:
        return say_json([block._asdict() for block in found])
    for block in found:
        say(one_line(f"{block.label} ({f'{block.scope} {block.owner}'.strip()})"), bold=True)
        entries = (f"- {key}: {one_line(text, 70)}" for key, text in block.entries.items())
        say_indented("\n".join(entries) or block.text)
        say()
    if not found:
        say("No block is stored.", err=True)
    return None


def stats(db: Db, schema: Schema = None, as_json: Json = False) -> None:
    """Count what the database holds, and its bytes."""
    with opened(db, schema) as trees:
        figures = trees.database.read(
            lambda tx: inventory.counts(tx) | {"bytes": inventory.size(tx)}
        )
    figures["schema_version"] = migrations.LATEST
    if as_json:
        return say_json(figures)
    for name, number in figures.items():
        say(f"{name.replace('_', ' '):<15}{number:>15,}")
    return None
