"""The commands that maintain a database, and what it keeps for one user."""

import re
from contextlib import closing
from dataclasses import asdict
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from langchain.embeddings import init_embeddings

from langchain_session_memory.blocks.block import Block, DatabaseSearch
from langchain_session_memory.cli import consistency
from langchain_session_memory.cli.options import (
    Db,
    Json,
    Schema,
    UserOption,
    Yes,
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
from langchain_session_memory.cli.page import StoredBlock, of_user
from langchain_session_memory.erasure.blocks import require_none
from langchain_session_memory.erasure.finders import check_wanted, holds
from langchain_session_memory.errors import InvalidInputError, NotFoundError, StorageError
from langchain_session_memory.memory import SessionMemory
from langchain_session_memory.search.searcher import Searcher
from langchain_session_memory.session.retention import prune_checkpoints, prune_sessions
from langchain_session_memory.session.user import User
from langchain_session_memory.storage import inventory
from langchain_session_memory.storage.locations import open_database
from langchain_session_memory.storage.tables import sessions
from langchain_session_memory.tree.unit_of_work import Trees
from langchain_session_memory.validation import check_id

_UNITS = {"s": "seconds", "min": "minutes", "h": "hours", "d": "days", "w": "weeks"}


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
    with opened(db, schema) as trees:
        serde, names = trees.codec.serde, _stored_sessions(trees, session, user)
        if containing is not None and not _may_hold(trees, names, check_wanted(containing)):
            raise NotFoundError("No message holds exactly that text, in that letter case.")
    what = counted(len(ids), "messages") if ids else "every message that holds the text"
    with SessionMemory(db, schema=schema, serde=serde) as memory:
        if user is not None and containing is not None:
            confirm(f"Erase {what} in all sessions of user {user!r}?", yes)
            memory.user(user).erase(containing=containing)
        else:
            confirm(f"Erase {what} in session {session!r}?", yes)
            memory.session(names[0]).erase(ids or None, containing=containing)
    say(f"Erased {what}.")


def _stored_sessions(trees: Trees, session: str | None, user: str | None) -> list[str]:
    if session is not None:
        names = [session] if trees.read(check_id(session, "session id"), lambda t: t.key) else []
    else:
        names = trees.database.read(partial(sessions.ids, owner=check_id(user, "user id")))
    if not names:
        raise NotFoundError(f"No session is stored for {session or user!r}. Check the id.")
    return names


def _may_hold(trees: Trees, names: list[str], text: str) -> bool:
    try:
        return any(trees.read(name, partial(holds, text=text)) for name in names)
    except StorageError:
        return True  # The erasure goes on past a damaged session, and then reports it.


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

    def run(trees: Trees, dry: bool) -> tuple[int, str]:
        if idle_for is None:
            count = prune_checkpoints(trees, keep or 1, dry, progress)
            return count, counted(count, "checkpoints")
        names = prune_sessions(trees, idle_for, dry, partial(require_none, trees), progress)
        for name in names if dry_run else ():
            say(one_line(name))
        return len(names), f"{counted(len(names), 'sessions')} with all their messages"

    with opened(db, schema) as trees:
        if dry_run or not yes:
            count, what = run(trees, True)
            if dry_run or not count:
                return say(f"Would delete {what}." if count else "Nothing to delete.")
            confirm(f"Delete {what}?", yes)
        return say(f"Deleted {run(trees, False)[1]}.")


def _duration(text: str) -> timedelta:
    # There is no "m": someone who meant months would lose all but the last minutes.
    found = re.fullmatch(r"(\d{1,8}) ?([a-z]+)", text.strip().lower())
    if not found or found[2] not in _UNITS:
        raise InvalidInputError(
            f"--idle takes a whole number and one of {', '.join(_UNITS)}, as in 90d, not {text!r}."
        )
    return timedelta(**{_UNITS[found[2]]: int(found[1])})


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
    with opened(db, schema) as trees:
        say(f"Indexed {counted(Searcher(trees, model).reindex(progress), 'sessions')}.")


def check(db: Db, schema: Schema = None, as_json: Json = False) -> None:
    """Check that trees, windows, digests and blocks are consistent."""
    with opened(db, schema) as trees:
        problems = list(consistency.check(trees, progress))
    if as_json:
        say_json(problems)
    else:
        say("\n".join(map(one_line, problems)) or "No problem found.")
    if problems:
        raise StorageError(f"Found {counted(len(problems), 'problems')}.")


def migrate(
    db: Db,
    schema: Schema = None,
    sql: Annotated[bool, typer.Option("--sql", help="Print the SQL, and change nothing.")] = False,
) -> None:
    """Create the tables, or bring them up to date."""
    if sql:
        with closing(open_database(db, schema)) as database:
            statements = inventory.pending_sql(database)
        script = ";\n\n".join(["BEGIN", *statements, "COMMIT;"])
        typer.echo(script if statements else "-- The schema is up to date.")
    else:
        with closing(open_database(db, schema)) as database:
            database.migrate(lambda pages: progress(pages, "Converting"))
            say(f"The schema is at version {inventory.version(database)}.")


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
    with opened(db, schema) as trees:
        stored = trees.read("", lambda tree: of_user(tree, check_id(user_id, "user id")))
        serde, label = trees.codec.serde, write[0] if write else erase
    # The program's definitions are not at hand, so a block's kind is told from what it holds.
    blocks = [
        Block(
            b.label,
            scope="user",
            provider=DatabaseSearch() if b.entries or (key and not b.text) else None,
        )
        for b in stored
        if b.label == label
    ]
    if label is not None and not blocks:
        raise InvalidInputError(f"User {user_id!r} has no block {label!r}.")
    with SessionMemory(db, schema=schema, serde=serde, blocks=blocks) as memory:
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
            _show(handle, stored, as_json)


def _show(handle: User, blocks: list[StoredBlock], as_json: bool) -> None:
    sessions = handle.sessions(limit=2**31 - 1)
    if as_json:
        listed = {"sessions": list(map(asdict, sessions)), "blocks": [b._asdict() for b in blocks]}
        return say_json({"id": handle.id, **listed, "usage": handle.usage()})
    if not sessions and not blocks:
        return say(one_line(f"Nothing is stored for user {handle.id!r}."), err=True)
    rows = ((s.id, local_time(s.updated_at), s.message_count, s.title or "") for s in sessions)
    say_table(["Session", "Updated", "Messages", "Title"], rows)
    for block in blocks:
        say()
        say(one_line(block.label), bold=True)
        say_indented(
            "\n".join(f"- {key}: {text}" for key, text in block.entries.items()) or block.text
        )
    return None
