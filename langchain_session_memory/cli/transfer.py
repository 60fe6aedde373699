"""The commands that move conversations out and in."""

import sys
from collections.abc import Iterable
from enum import StrEnum
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from langchain_session_memory.cli.options import (
    Db,
    Schema,
    UserOption,
    counted,
    one_line,
    opened,
    progress,
    read_session,
    say,
)
from langchain_session_memory.cli.page import page
from langchain_session_memory.storage.tables import sessions
from langchain_session_memory.transfer.export import (
    export_sessions,
    export_shared_blocks,
    write_export,
)
from langchain_session_memory.transfer.report import read_owners
from langchain_session_memory.transfer.restore import MAX_LINE_MIB
from langchain_session_memory.transfer.sources import import_source
from langchain_session_memory.validation import check_user


class Format(StrEnum):
    jsonl = "jsonl"
    html = "html"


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
    with opened(db, schema) as trees:
        if names and is_html:
            return _write([read_session(trees, names[0], page)], path)
        owner = check_user(user)
        ids = [read_session(trees, name, lambda tree: tree.session.id) for name in names or ()]
        ids = ids or trees.database.read(lambda tx: sessions.ids(tx, owner or ...))
        shared = () if names else export_shared_blocks(trees, owner)
        # A progress bar would be drawn over lines that go to the terminal.
        return _write(chain(export_sessions(trees, progress(ids) if path else ids), shared), path)


def _write(texts: Iterable[str], path: Path | None) -> None:
    if path:
        write_export(texts, path)
    else:
        sys.stdout.buffer.writelines(text.encode() for text in texts)
        sys.stdout.buffer.flush()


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
    with opened(db, schema, create=True, messages_key=messages_key) as trees:
        reports = list(
            import_source(trees, source, source_schema, table, owner, max_line_mib, progress)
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
