"""Replacing a file in one step, and telling a database from other files."""

import os
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path

_SQLITE_HEADER = b"SQLite format 3\x00"


def replace_file(path: Path, chunks: Iterable[bytes]) -> None:
    """Write the file whole or not at all, so that a failure leaves the earlier one in place."""
    partial = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with partial.open("xb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def is_sqlite_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER
