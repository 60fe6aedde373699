"""The commands on all that is kept for one user, or for one group."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from ..blocks.block import Block, DatabaseSearch
from ..errors import InvalidInputError
from ..owners import USER, KeyAndValue, check_group_keys, scope_of
from ..session.owner import OwnerAccess
from ..transfer.export import item_lines
from ..transfer.lines import dumps
from ..validation import check_id
from . import page
from .options import (
    Db,
    Json,
    Memory,
    Schema,
    Yes,
    app,
    confirm,
    counted,
    local_time,
    one_line,
    opened,
    say,
    say_indented,
    say_json,
    say_sessions,
    say_table,
)

WriteOption = Annotated[
    tuple[str, str] | None,
    typer.Option(metavar="LABEL TEXT", help="Replace a block's text, or with --key an entry's."),
]
EraseOption = Annotated[
    str | None, typer.Option(metavar="LABEL", help="Destroy a block, or with --key an entry.")
]
KeyOption = Annotated[str | None, typer.Option(help="The entry to write or erase.")]
ExportOption = Annotated[Path | None, typer.Option(help="Write it all to this file.")]
DeleteOption = Annotated[bool, typer.Option("--delete", help="Destroy it all.")]


class _Asked(NamedTuple):
    write: tuple[str, str] | None
    erase: str | None
    key: str | None
    export: Path | None
    delete: bool
    yes: bool
    as_json: bool


@app.command()
def user(
    user_id: Annotated[str, typer.Argument(metavar="USER")],
    db: Db,
    schema: Schema = None,
    as_json: Json = False,
    write: WriteOption = None,
    erase: EraseOption = None,
    key: KeyOption = None,
    export: ExportOption = None,
    delete: DeleteOption = False,
    yes: Yes = False,
) -> None:
    """Show a user's sessions, blocks and items, or correct, erase, export or delete them."""
    owner = USER, check_id(user_id, "user id")
    _run(db, schema, owner, _Asked(write, erase, key, export, delete, yes, as_json))


@app.command()
def group(
    name: Annotated[str, typer.Argument(metavar="KEY", help="Such as tenant_id.")],
    value: Annotated[str, typer.Argument(metavar="VALUE")],
    db: Db,
    schema: Schema = None,
    as_json: Json = False,
    write: WriteOption = None,
    erase: EraseOption = None,
    key: KeyOption = None,
    export: ExportOption = None,
    delete: DeleteOption = False,
    yes: Yes = False,
) -> None:
    """Show a group's sessions, blocks and items, or correct, erase, export or delete them."""
    owner = check_group_keys([name])[0], check_id(value, name)
    _run(db, schema, owner, _Asked(write, erase, key, export, delete, yes, as_json))


def _run(db: str, schema: str | None, owner: KeyAndValue, asked: _Asked) -> None:
    write, erase, key, export, delete, yes, as_json = asked
    if sum((write is not None, erase is not None, export is not None, delete)) > 1:
        raise typer.BadParameter("Pass only one of --write, --erase, --export and --delete.")
    if key is not None and write is None and erase is None:
        raise typer.BadParameter("--key goes with --write or --erase.")
    with opened(db, schema) as memory:
        stored = memory.trees.read("", lambda tree: page.shared(tree, owner))
    blocks, groups = [], {owner[0]} - {USER}
    if (label := write[0] if write else erase) is not None:
        blocks.append(_definition(stored, label, key, owner))
    with opened(db, schema, blocks=blocks, groups=groups) as memory:
        handle = memory.group(*owner) if groups else memory.user(owner[1])
        what = one_line(f"{f'entry {key!r} of ' if key else ''}block {label!r}")
        if write:
            handle.write_block(*write, key=key)
            say(f"Wrote {what}.")
        elif erase is not None:
            confirm(f"Erase {what}, with its history and its copies?", yes)
            handle.erase_block(erase, key)
            say(f"Erased {what}.")
        elif export:
            memory.require_known(owner)
            say(f"Exported {counted(handle.export(export), 'sessions')}.")
        elif delete:
            held = memory.holdings(owner)
            confirm(f"Delete {_named(owner)}, with {held}?", yes)
            handle.delete()
            say(one_line(f"Deleted {_named(owner)}, with {held}."))
        else:
            _show(memory, handle, owner, stored, as_json)


def _named(owner: KeyAndValue) -> str:
    return f"{scope_of(owner[0])} {owner[1]!r}"


def _definition(
    stored: list[page.StoredBlock], label: str, key: str | None, owner: KeyAndValue
) -> Block:
    """Define a block from what it holds, since the program's own definition is not at hand."""
    for block in stored:
        if block.label == label:
            is_keyed = block.entries or (key and not block.text)
            return Block(label, scope=block.scope, provider=DatabaseSearch() if is_keyed else None)
    raise InvalidInputError(f"The {_named(owner)} has no block {label!r}.")


def _show(
    memory: Memory,
    handle: OwnerAccess,
    owner: KeyAndValue,
    blocks: list[page.StoredBlock],
    as_json: bool,
) -> None:
    sessions, spent = handle.sessions(limit=2**31 - 1), handle.usage()
    items: list[dict[str, Any]] = [
        {"namespace": i.namespace, "key": i.key, "value": i.value.data, "updated_at": i.updated_at}
        for i in item_lines(memory.trees, owner)
    ]
    if as_json:
        listed = {"sessions": list(map(asdict, sessions)), "blocks": [b._asdict() for b in blocks]}
        say_json({"id": owner[1], **listed, "items": items, "usage": spent})
        return
    if not (sessions or blocks or items or spent):
        say(one_line(f"Nothing is stored for {_named(owner)}."), err=True)
        return
    say_sessions(sessions)
    if spent:
        say()
        rows = (
            (name, f"{u['input_tokens']:,}", f"{u['output_tokens']:,}") for name, u in spent.items()
        )
        say_table(["Model", "Input", "Output"], rows)
    for block in blocks:
        say()
        say(one_line(block.label), bold=True)
        entries = (f"- {key}: {text}" for key, text in block.entries.items())
        say_indented("\n".join(entries) or block.text)
    if items:
        say()
        shown = (
            (
                ".".join(i["namespace"]),
                i["key"],
                local_time(i["updated_at"]),
                one_line(dumps(i["value"]), 200),
            )
            for i in items
        )
        say_table(["Namespace", "Key", "Updated", "Value"], shown)
