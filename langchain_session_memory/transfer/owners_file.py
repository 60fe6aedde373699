"""Reading the CSV file that names the user and the groups of each imported session."""

import csv
import io
import json
import re
from collections.abc import Sequence
from pathlib import Path

from ..errors import InvalidInputError
from ..owners import USER, is_group_key, scope_of
from ..validation import check_id

_HEADINGS = (
    re.compile(r"(thread|session|conversation|chat)[ _-]?(id)?", re.IGNORECASE),
    re.compile(r"(user|owner)[ _-]?(id)?", re.IGNORECASE),
)


_MISSING = ("", "NULL", "\\N", "#N/A")
"""How databases and spreadsheets write a missing value."""


_ROUNDED = re.compile(r"\d([.,]\d+)?E\+\d+|\d+\.0")


def read_owners(path: Path, groups: Sequence[str] = ()) -> dict[str, dict[str, str]]:
    """Each session's user and groups. With no header, the columns are just the id and the user."""
    rows, of_id, columns, has_header = _rows(path), 0, {USER: 1}, False
    for index, (_, cells) in enumerate(rows):
        ids, users = ([i for i, cell in enumerate(cells) if h.fullmatch(cell)] for h in _HEADINGS)
        of_groups = _group_columns(cells, {*ids, *users}, groups)
        if len(ids) == 1 and len(users) <= 1 and (users or of_groups):
            rows, of_id, has_header = rows[index + 1 :], ids[0], True
            columns = {USER: users[0], **of_groups} if users else of_groups
            break
    owners: dict[str, dict[str, str]] = {}
    for number, cells in rows:
        where = f"Line {number} of {path}"
        if len(cells) <= max(of_id, *columns.values()) or (not has_header and any(cells[2:])):
            raise InvalidInputError(
                f"{where} is not a thread id and a user id: {cells!r:.200}. Save just these two "
                "columns as CSV, or head them thread_id and user_id, and a group's by its key."
            )
        session_id = cells[of_id]
        named = {key: cells[i] for key, i in columns.items() if cells[i] not in _MISSING}
        if not named:
            continue
        if rounded := next(filter(_ROUNDED.fullmatch, (session_id, *named.values())), None):
            raise InvalidInputError(
                f"{where} has the id {rounded}, which was saved as a number. Save ids as text."
            )
        check_id(session_id, f"thread id on line {number} of {path}")
        for key, value in named.items():
            if owners.setdefault(session_id, {}).setdefault(key, value) != value:
                raise InvalidInputError(
                    f"{where} gives thread {session_id!r} a second {scope_of(key)}."
                )
    if not owners:
        raise InvalidInputError(f"{path} names no owner. Each row is a thread id and a user id.")
    return owners


def _group_columns(cells: list[str], taken: set[int], groups: Sequence[str]) -> dict[str, int]:
    """The columns that are headed by these keys. With no key, by any name that ends in `_id`."""
    names = {_plain(cell): index for index, cell in enumerate(cells) if index not in taken}
    keys = groups or [name for name in names if name.endswith("_id") and is_group_key(name)]
    return {key: names[_plain(key)] for key in keys if _plain(key) in names}


def _plain(heading: str) -> str:
    return re.sub("[ -]", "_", heading.lower())


def _rows(path: Path) -> list[tuple[int, list[str]]]:
    """The rows that hold anything, with their line numbers."""
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
        lines = text.splitlines()
        delimiter = max("\t;,|", key=lambda mark: sum(mark in line for line in lines))
        file = io.StringIO(text, newline="")
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except (UnicodeDecodeError, csv.Error) as error:
        raise InvalidInputError(f"Cannot read {path}: {error}. Save it as CSV in UTF-8.") from error
    return [row for row in rows if any(row[1])]
