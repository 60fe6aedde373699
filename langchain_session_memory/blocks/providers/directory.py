"""Skills in a local folder."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from langchain_session_memory.blocks.providers.skill_files import (
    Described,
    FileSkills,
    find_skills,
    read_text,
)
from langchain_session_memory.errors import InvalidInputError, ProviderError, RefusedError
from langchain_session_memory.files import replace_file

logger = logging.getLogger(__name__)


class DirectorySkills(FileSkills):
    """Skills in an existing folder: plain files, and folders with a `SKILL.md`.

    Nothing outside the folder is read or written, even through a symbolic link.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike) or not path:
            raise InvalidInputError(f"DirectorySkills needs the path of a folder, not {path!r}.")
        self._path = Path(path)
        self._root = self._path.expanduser().absolute()

    def __repr__(self) -> str:
        return f"DirectorySkills({self._path.as_posix()!r})"

    def described(self, limit: int | None = None) -> Described:
        with self._reporting():
            skills = find_skills(self._walk("", ()))
        read = {path: self._description(path) for path in list(skills.values())[:limit]}
        return [(key, read.get(path)) for key, path in skills.items()]

    def _walk(self, prefix: str, trail: tuple[Path, ...]) -> Iterator[str]:
        folder = self._resolve(prefix)
        if folder in trail:  # A link to a folder above would make the walk endless.
            return
        for name in os.listdir(folder):
            if name.startswith("."):
                continue
            try:
                target = self._resolve(prefix + name)
                if target.is_dir():
                    yield from self._walk(f"{prefix}{name}/", (*trail, folder))
                elif target.is_file():
                    yield prefix + name
            except (RefusedError, PermissionError) as error:
                logger.warning("%r: %s", self, error)

    def _names(self, folder: str) -> list[str]:
        with self._reporting():
            target = self._resolve(folder)
            return os.listdir(target) if target.is_dir() else []

    def _read(self, path: str) -> tuple[str, None] | None:
        with self._reporting():
            target = self._resolve(path)
            if not target.is_file():
                return None
            try:
                with target.open("rb") as file:
                    return read_text(file, path), None
            except PermissionError as error:
                raise RefusedError(f"No permission to read '{path}'. Go on without it.") from error

    def _write(self, path: str, data: bytes) -> None:
        with self._reporting():
            target = self._resolve(path)
            if target.is_dir():  # The caller takes an empty folder for a missing file.
                target /= "SKILL.md"
            target.parent.mkdir(parents=True, exist_ok=True)
            replace_file(target, [data])

    def _resolve(self, path: str) -> Path:
        root = os.path.realpath(self._root, strict=True)
        target = Path(os.path.realpath(os.path.join(root, path)))
        if not target.is_relative_to(root):
            raise RefusedError(f"'{path}' is a link out of the skills folder. Use another key.")
        return target

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ProviderError(f"{self!r} failed: {error}") from error
