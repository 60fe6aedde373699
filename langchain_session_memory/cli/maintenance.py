"""The commands that change a database, or move conversations out of it and into it."""

import re
import sys
from collections.abc import Iterable
from contextlib import closing
from datetime import timedelta
from enum import StrEnum
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer
from langchain.embeddings import init_embeddings

from ..errors import InvalidInputError, NotFoundError, StorageError
from ..memory import SessionMemory
from ..owners import USER, check_group_keys, owner_of
from ..runs.state import Caller
from ..storage import inventory
from ..storage.locations import open_database
from ..store.importing import ItemsReport
from ..store.ownership import Ownership
from ..transfer.export import export_sessions, export_shared, write_export
from ..transfer.owners_file import read_owners
from ..transfer.report import Report
from ..transfer.restore import MAX_LINE_MIB
from ..transfer.sources import import_source
from ..validation import check_id, check_user
from . import consistency, page
from .options import (
    Db,
    GroupOption,
    Json,
    Schema,
    UserOption,
    Yes,
    app,
    confirm,
    counted,
    group_of,
    one_line,
    opened,
    progress,
    say,
    say_json,
)

_UNITS = {"s": "seconds", "min": "minutes", "h": "hours", "d": "days", "w": "weeks"}


class Format(StrEnum):
    jsonl = "jsonl"
    html = "html"


@app.command()
def export(
    db: Db,
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SESSION]...", help="With none, all, with blocks and items."),
    ] = None,
    schema: Schema = None,
    user: UserOption = None,
    group: GroupOption = None,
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
    if sum((bool(names), user is not None, group is not None)) > 1:
        raise typer.BadParameter("Name sessions, or pass --user, or pass --group: only one.")
    owner = next(iter(owner_of(check_user(user), group_of(group)).items()), None)
    texts: Iterable[str]
    with opened(db, schema) as memory:
        if owner:
            memory.require_known(owner)
        if names and is_html:
            texts = [memory.read(names[0], page.page)]
        else:
            ids = [memory.stored(name).id for name in names] if names else memory.session_ids(owner)
            # A progress bar would be drawn over lines that go to the terminal.
            texts = export_sessions(memory.trees, progress(ids) if path else ids)
            if not names:
                texts = chain(texts, export_shared(memory.trees, owner))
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
    table: Annotated[
        str | None, typer.Option(help='Only this chat history table, or "store".')
    ] = None,
    messages_key: Annotated[
        str, typer.Option(help="The state's channel that holds the conversation.")
    ] = "messages",
    owners: Annotated[
        Path | None, typer.Option(help="A CSV of thread ids with their users and groups.")
    ] = None,
    group: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="A group's key, to take from checkpoints and --owners."),
    ] = None,
    owned: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Who owns a store's items: memories.{user_id}"),
    ] = None,
    max_line_mib: Annotated[
        int, typer.Option(min=1, help="The longest line of an export.")
    ] = MAX_LINE_MIB,
) -> None:
    """Import from LangGraph's savers and stores, SQLChatMessageHistory or an export."""
    if any("=" in key for key in group or ()):
        raise typer.BadParameter(
            "Here it takes a key alone, as in tenant_id.", param_hint="--group"
        )
    named = read_owners(owners, group or ()) if owners else {}
    patterns = [pattern.split(".") for pattern in owned or ()]
    in_braces = {key for pattern in owned or () for key in re.findall("{(.*?)}", pattern)}
    keys = check_group_keys(sorted({*(group or ()), *chain(*named.values()), *in_braces} - {USER}))
    ownership = Ownership(patterns, keys)
    with opened(db, schema, create=True, messages_key=messages_key, groups=keys) as memory:
        arguments = source_schema, table, named.get, ownership, max_line_mib, progress
        reports = list(import_source(memory.trees, source, *arguments))
    for report in reports:
        if isinstance(report, ItemsReport):
            _say_of_items(report)
        else:
            _say_of_sessions(report)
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
        names = (
            memory.session_ids((USER, check_id(user, "user id"))) if session is None else [session]
        )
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


def _say_of_sessions(report: Report) -> None:
    say(
        f"Imported {counted(report.added, report.unit)} into "
        f"{counted(report.changed, 'sessions')}; {report.unchanged:,} already up to date."
    )
    if groups := ", ".join(report.trees.access.groups):
        say(f"The keys taken for groups: {groups}. To choose them, pass --group KEY.")
    for note in report.on_owners():
        say(note)
    for note in [*report.on_histories(), *report.failed[1:]]:
        say(one_line(note), err=True)


def _say_of_items(report: ItemsReport) -> None:
    count = counted(report.count, "items")
    say(f"Imported {count}, except any that are newer here or another owner's.")
    if report.ownerless:
        say(
            f"No owner is named for {report.ownerless:,} of them, so this command's exports and "
            "deletions of a user or a group miss those. If any has one, import again with --owned."
        )
    for note in report.failed[1:]:
        say(one_line(note), err=True)


def _duration(text: str) -> timedelta:
    # There is no "m": someone who meant months would lose all but the last minutes.
    found = re.fullmatch(r"(\d{1,8}) ?([a-z]+)", text.strip().lower())
    if not found or found[2] not in _UNITS:
        raise InvalidInputError(
            f"--idle takes a whole number and one of {', '.join(_UNITS)}, as in 90d, not {text!r}."
        )
    return timedelta(**{_UNITS[found[2]]: int(found[1])})
