"""The commands that change a database, or move conversations out of it and into it."""

import re
import sys
from collections.abc import Iterable
from contextlib import closing
from dataclasses import asdict
from datetime import timedelta
from enum import StrEnum
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer
from langchain.embeddings import init_embeddings

from ..blocks.block import Block, DatabaseSearch
from ..errors import InvalidInputError, NotFoundError, StorageError
from ..memory import SessionMemory
from ..runs.state import Caller
from ..session.user import User
from ..storage import inventory
from ..storage.locations import open_database
from ..transfer.export import export_sessions, export_shared_blocks, write_export
from ..transfer.restore import MAX_LINE_MIB
from ..transfer.sources import import_source, read_owners
from ..validation import check_id
from . import consistency, page
from .options import (
    Db,
    Json,
    Schema,
    UserOption,
    Yes,
    app,
    confirm,
    counted,
    local_time,
    one_line,
    opened,
    progress,
    say,
    say_indented,
    say_json,
    say_table,
)

_UNITS = {"s": "seconds", "min": "minutes", "h": "hours", "d": "days", "w": "weeks"}


class Format(StrEnum):
    jsonl = "jsonl"
    html = "html"


@app.command()
def user(
    user_id: Annotated[str, typer.Argument(metavar="USER")],
    db: Db,
    schema: Schema = None,
    as_json: Json = False,
    write: Annotated[
        tuple[str, str] | None,
        typer.Option(
            metavar="LABEL TEXT", help="Replace a block's text, or with --key an entry's."
        ),
    ] = None,
    erase: Annotated[
        str | None, typer.Option(metavar="LABEL", help="Destroy a block, or with --key an entry.")
    ] = None,
    key: Annotated[str | None, typer.Option(help="The entry to write or erase.")] = None,
    export: Annotated[Path | None, typer.Option(help="Write it all to this file.")] = None,
    delete: Annotated[bool, typer.Option("--delete", help="Destroy it all.")] = False,
    yes: Yes = False,
) -> None:
    """Show a user's sessions and blocks, or correct, erase, export or delete them."""
    if sum((write is not None, erase is not None, export is not None, delete)) > 1:
        raise typer.BadParameter("Pass only one of --write, --erase, --export and --delete.")
    if key is not None and write is None and erase is None:
        raise typer.BadParameter("--key goes with --write or --erase.")
    with opened(db, schema) as memory:
        stored = memory.trees.read("", lambda tree: page.shared(tree, check_id(user_id, "user id")))
    blocks = []
    if (label := write[0] if write else erase) is not None:
        blocks.append(_definition(stored, label, key, user_id))
    with opened(db, schema, blocks=blocks) as memory:
        handle = memory.user(user_id)
        what = one_line(f"{f'entry {key!r} of ' if key else ''}block {label!r}")
        if write:
            handle.write_block(*write, key=key)
            say(f"Wrote {what}.")
        elif erase is not None:
            confirm(f"Erase {what}, with its history and its copies?", yes)
            handle.erase_block(erase, key)
            say(f"Erased {what}.")
        elif export:
            say(f"Exported {counted(handle.export(export), 'sessions')}.")
        elif delete:
            confirm(f"Delete all sessions and blocks of user {user_id!r}?", yes)
            handle.delete()
            say(one_line(f"Deleted user {user_id!r}."))
        else:
            _show_user(handle, stored, as_json)


@app.command()
def export(
    db: Db,
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SESSION]...", help="With none, all, and the shared blocks."),
    ] = None,
    schema: Schema = None,
    user: UserOption = None,
    path: Annotated[
        Path | None, typer.Option("--output", "-o", help="A file, in place of standard output.")
    ] = None,
    form: Annotated[
        Format | None,
        typer.Option("--format", help="By default html for a .html file, else jsonl."),
    ] = None,
) -> None:
    """Write sessions as JSON Lines, or one session as an HTML page."""
    is_html = form is Format.html if form else path and path.suffix.lower() in (".html", ".htm")
    if is_html and len(names or ()) != 1:
        raise typer.BadParameter("An HTML page shows one session. Name it.")
    if names and user is not None:
        raise typer.BadParameter("Name sessions or pass --user, not both.")
    texts: Iterable[str]
    with opened(db, schema) as memory:
        if names and is_html:
            texts = [memory.read(names[0], page.page)]
        else:
            ids = [memory.stored(name).id for name in names] if names else memory.session_ids(user)
            # A progress bar would be drawn over lines that go to the terminal.
            texts = export_sessions(memory.trees, progress(ids) if path else ids)
            if not names:
                texts = chain(texts, export_shared_blocks(memory.trees, user))
        if path:
            write_export(texts, path)
        else:
            sys.stdout.buffer.writelines(text.encode() for text in texts)
            sys.stdout.buffer.flush()


@app.command("import")
def import_(
    source: Annotated[str, typer.Argument(help="A file or a database URL. It is only read.")],
    db: Db,
    schema: Schema = None,
    source_schema: Annotated[str | None, typer.Option(help="Its PostgreSQL schema.")] = None,
    table: Annotated[str | None, typer.Option(help="Only this chat history table.")] = None,
    messages_key: Annotated[
        str, typer.Option(help="The state's channel that holds the conversation.")
    ] = "messages",
    owners: Annotated[
        Path | None, typer.Option(help="A CSV of thread ids and user ids, for those with no owner.")
    ] = None,
    max_line_mib: Annotated[
        int, typer.Option(min=1, help="The longest line of an export.")
    ] = MAX_LINE_MIB,
) -> None:
    """Import from SqliteSaver, PostgresSaver, SQLChatMessageHistory or an export."""
    owner = read_owners(owners).get if owners else None
    with opened(db, schema, create=True, messages_key=messages_key) as memory:
        reports = list(
            import_source(memory.trees, source, source_schema, table, owner, max_line_mib, progress)
        )
    for report in reports:
        say(
            f"Imported {counted(report.added, report.unit)} into "
            f"{counted(report.changed, 'sessions')}; {report.unchanged:,} already up to date."
        )
        for note in report.on_owners():
            say(note)
        for note in [*report.on_histories(), *report.failed[1:]]:
            say(one_line(note), err=True)
    for report in reports:
        report.raise_if_failed()


@app.command()
def erase(
    db: Db,
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="[ID]...", help="Message or node ids.")
    ] = None,
    schema: Schema = None,
    session: Annotated[str | None, typer.Option(help="In this session.")] = None,
    user: UserOption = None,
    containing: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Every message that holds exactly this.")
    ] = None,
    yes: Yes = False,
) -> None:
    """Destroy the text of messages, and its copies."""
    if (
        (session is None) == (user is None)
        or bool(ids) == (containing is not None)
        or (ids and user)
    ):
        raise typer.BadParameter("Pass --session and ids, or --containing and --session or --user.")
    what = counted(len(ids), "messages") if ids else "every message that holds the text"
    where = f"session {session!r}" if user is None else f"all sessions of user {user!r}"
    with opened(db, schema) as memory:
        names = memory.session_ids(user) if session is None else [session]
        if not (names and memory.session(names[0]).info()):
            raise NotFoundError(f"No session is stored for {session or user!r}. Check the id.")
        confirm(f"Erase {what} in {where}?", yes)
        if ids:
            memory.session(names[0]).erase(ids)
        elif not memory.erasure.erase_text(names, containing, Caller(user)):
            raise NotFoundError("No message holds exactly that text, in that letter case.")
    say(f"Erased {what}.")


@app.command()
def prune(
    db: Db,
    schema: Schema = None,
    keep: Annotated[
        int | None,
        typer.Option(min=1, help="Keep this many checkpoints of each session, and all messages."),
    ] = None,
    idle: Annotated[
        str | None, typer.Option(help="Delete the sessions idle for longer: 12h, 90d, 8w.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    yes: Yes = False,
) -> None:
    """Drop old checkpoints, or delete idle sessions."""
    if (keep is None) == (idle is None):
        raise typer.BadParameter("Pass either --keep N or --idle TIME.")
    idle_for = None if idle is None else _duration(idle)

    def run(memory: SessionMemory, dry: bool) -> tuple[int, str]:
        if idle_for is None:
            count = memory.prune_checkpoints(keep=keep or 1, dry_run=dry)
            return count, counted(count, "checkpoints")
        names = memory.prune_sessions(idle_for, dry_run=dry)
        for name in names if dry_run else ():
            say(one_line(name))
        return len(names), f"{counted(len(names), 'sessions')} with all their messages"

    with opened(db, schema) as memory:
        if dry_run or not yes:
            count, what = run(memory, True)
            if dry_run or not count:
                return say(f"Would delete {what}." if count else "Nothing to delete.")
            confirm(f"Delete {what}?", yes)
        return say(f"Deleted {run(memory, False)[1]}.")


@app.command()
def reindex(
    db: Db,
    schema: Schema = None,
    embeddings: Annotated[
        str | None,
        typer.Option(metavar="PROVIDER:MODEL", help="Also embed, with your program's model."),
    ] = None,
) -> None:
    """Build the search index anew. Agents can go on."""
    try:
        model = None if embeddings is None else init_embeddings(embeddings)
    except Exception as error:  # Each model provider's package raises errors of its own.
        raise InvalidInputError(f"Cannot load the embedding model: {error}") from error
    with opened(db, schema, embeddings=model) as memory:
        say(f"Indexed {counted(memory.reindex(), 'sessions')}.")


@app.command()
def check(db: Db, schema: Schema = None, as_json: Json = False) -> None:
    """Check that trees, windows, digests and blocks are consistent."""
    with opened(db, schema) as memory:
        problems = list(consistency.check(memory.trees, progress))
    if as_json:
        say_json(problems)
    else:
        say("\n".join(map(one_line, problems)) or "No problem found.")
    if problems:
        raise StorageError(f"Found {counted(len(problems), 'problems')}.")


@app.command()
def migrate(
    db: Db,
    schema: Schema = None,
    sql: Annotated[bool, typer.Option("--sql", help="Print the SQL, and change nothing.")] = False,
) -> None:
    """Create the tables, or bring them up to date."""
    with closing(open_database(db, schema)) as database:
        if not sql:
            database.migrate(lambda pages: progress(pages, "Converting"))
            say(f"The schema is at version {inventory.version(database)}.")
        elif statements := inventory.pending_sql(database):
            typer.echo(";\n\n".join(["BEGIN", *statements, "COMMIT;"]))
        else:
            typer.echo("-- The schema is up to date.")


def _definition(stored: list[page.StoredBlock], label: str, key: str | None, user_id: str) -> Block:
    """Define a block from what it holds, since the program's own definition is not at hand."""
    for block in stored:
        if block.label == label:
            is_keyed = block.entries or (key and not block.text)
            return Block(label, scope="user", provider=DatabaseSearch() if is_keyed else None)
    raise InvalidInputError(f"User {user_id!r} has no block {label!r}.")


def _show_user(handle: User, blocks: list[page.StoredBlock], as_json: bool) -> None:
    sessions = handle.sessions(limit=2**31 - 1)
    if as_json:
        listed = {"sessions": list(map(asdict, sessions)), "blocks": [b._asdict() for b in blocks]}
        say_json({"id": handle.id, **listed, "usage": handle.usage()})
    elif sessions or blocks:
        rows = ((s.id, local_time(s.updated_at), s.message_count, s.title) for s in sessions)
        say_table(["Session", "Updated", "Messages", "Title"], rows)
        for block in blocks:
            say()
            say(one_line(block.label), bold=True)
            entries = (f"- {key}: {text}" for key, text in block.entries.items())
            say_indented("\n".join(entries) or block.text)
    else:
        say(one_line(f"Nothing is stored for user {handle.id!r}."), err=True)


def _duration(text: str) -> timedelta:
    # There is no "m": someone who meant months would lose all but the last minutes.
    found = re.fullmatch(r"(\d{1,8}) ?([a-z]+)", text.strip().lower())
    if not found or found[2] not in _UNITS:
        raise InvalidInputError(
            f"--idle takes a whole number and one of {', '.join(_UNITS)}, as in 90d, not {text!r}."
        )
    return timedelta(**{_UNITS[found[2]]: int(found[1])})
