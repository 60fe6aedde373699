"""What skills are, wherever they are kept: keys, front matter, the listing, the file layout."""

import io
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from pathlib import PurePosixPath, PureWindowsPath
from typing import IO

import yaml

from langchain_session_memory.errors import RefusedError

logger = logging.getLogger(__name__)

MAX_SKILL_BYTES = 256 * 1024
MAX_KEY_BYTES = 255
MAX_LISTED = 200
MAX_DESCRIPTION_CHARS = 1024

_MAIN_FILE = "SKILL.md"
# YAML escapes can yield control characters and lone surrogates, which would spoil the prompt.
_BLANKS = re.compile(r"[\s\x00-\x1f\ud800-\udfff]+")
_FRONT_MATTER = re.compile(r"\A\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_DESCRIPTION = re.compile(r"^description[ \t]*:(.*\n(?:[ \t].*\n|\n)*)", re.I | re.MULTILINE)


def check_key(key: str) -> None:
    """Raise `RefusedError` unless the key is a relative path with no hidden part."""
    if (
        not isinstance(key, str)
        or not key.isprintable()
        or len(key.encode()) > MAX_KEY_BYTES
        or "\\" in key
        or PureWindowsPath(key).drive
        or any(not part.strip() or part.startswith(".") for part in key.split("/"))
    ):
        raise RefusedError(
            f"{key!r:.80} is not a valid key. Use a name such as 'deploy' or 'deploy/notes.md': "
            f"at most {MAX_KEY_BYTES} bytes, '/' between parts, no part empty or starting with '.'."
        )


def listing(skills: Iterable[tuple[str, str | None]]) -> str | None:
    """Return a sorted `- key: description` line for each skill, up to a cap; `None` for none."""
    ordered = sorted(skills, key=lambda skill: skill[0])
    lines = []
    for key, description in ordered[:MAX_LISTED]:
        text = _BLANKS.sub(" ", description or "").strip()
        if len(text) > MAX_DESCRIPTION_CHARS:
            text = text[: MAX_DESCRIPTION_CHARS - 1] + "…"
        lines.append(f"- {key}: {text}" if text else f"- {key}")
    if len(ordered) > MAX_LISTED:
        lines.append(f"({len(ordered) - MAX_LISTED} more not listed; they still load by key.)")
    return "\n".join(lines) or None


def describe(content: str) -> str | None:
    """Return the description in a text's front matter, even if that is not valid YAML."""
    header = _FRONT_MATTER.match(_normalise(content))
    if header is None:
        return None
    entry = _DESCRIPTION.search(header[1])
    raw = entry[1] if entry else ""
    # Published skills often have an unquoted colon or bracket, in this field or in another.
    for source in (header[1], f"description:{raw}"):
        with suppress(Exception):  # Bad escapes and deep nesting raise more than YAMLError.
            value = yaml.load(source, yaml.BaseLoader)["description"]
            if isinstance(value, str):
                return value.strip() or None
    return raw.strip() or None


def with_description(content: str, description: str) -> str:
    """Return the text with this description in its front matter, and all other fields kept."""
    content = _normalise(content)
    entry = yaml.safe_dump({"description": description}, allow_unicode=True, width=MAX_SKILL_BYTES)
    header = _FRONT_MATTER.match(content)
    if header is None:
        return f"---\n{entry}---\n{content}"
    return f"---\n{_DESCRIPTION.sub('', header[1])}{entry}{content[header.end(1) :]}"


def encode(content: str) -> bytes:
    """Return a skill as UTF-8. Raises `RefusedError` if it has no such form, or is too large."""
    try:
        data = content.encode()
    except UnicodeEncodeError as error:
        raise RefusedError(f"Remove the lone surrogate at position {error.start}.") from error
    if len(data) > MAX_SKILL_BYTES:
        raise RefusedError(
            f"The skill has {len(data)} bytes and the limit is {MAX_SKILL_BYTES}. "
            "Shorten it, or split it over several keys."
        )
    return data


def read_text(stream: IO[bytes], name: str) -> str:
    """Return a file's text with LF line ends. Raises `RefusedError` if too large or not UTF-8."""
    data = stream.read(MAX_SKILL_BYTES + 1)
    if len(data) > MAX_SKILL_BYTES:
        raise RefusedError(f"'{name}' is over the limit of {MAX_SKILL_BYTES} bytes. Split it.")
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise RefusedError(
            f"'{name}' is not UTF-8 text ({error.reason} at byte {error.start}). "
            "It cannot be loaded until it is saved as UTF-8."
        ) from error


def find_skills(paths: Iterable[str]) -> dict[str, str]:
    """Map each skill's key to its file. Hidden files and those beside a SKILL.md are no skills."""
    files = sorted(path for path in paths if "/." not in f"/{path}")
    folders: dict[str, str] = {}
    for path in files:
        if folder := _skill_folder(path):
            folders.setdefault(folder, path)
    plain = {path: path for path in files if folders.keys().isdisjoint(_parents(path))}
    skills = {}
    for key, path in sorted((plain | folders).items()):
        try:
            check_key(key)
            skills[key] = path
        except RefusedError as error:
            logger.warning("A skill is not listed: %s", error)
    return skills


class FileSkills(ABC):
    """Loading and saving for skills laid out as files. Paths are relative, with `/`."""

    def load(self, key: str) -> str | None:
        """Return a skill, or a file beside one; `None` if there is no such key.

        Raises `RefusedError` for a bad key or file, and `ProviderError` if the store fails.
        """
        self._check(key)
        found = self._read(self._main_file(key) or key)
        return found[0] if found else None

    def set(self, key: str, content: str, description: str | None = None) -> None:
        """Create or replace a skill. Raises as `load` does.

        The description goes into the front matter. If neither it nor `content` gives one, the
        skill keeps the description that it had.
        """
        self._check(key)
        for parent in _parents(key):
            if self._read(parent):
                raise RefusedError(f"'{parent}' is a single file. Use a key that is not under it.")
        path = self._main_file(key) or (f"{key}/{_MAIN_FILE}" if self._names(key) else key)
        own = describe(content)
        description = description or own or self._description(path)
        if description and description != own:
            content = with_description(content, description)
        self._write(path, encode(content))

    def _check(self, key: str) -> None:
        check_key(key)

    def _main_file(self, key: str) -> str | None:
        folder = _skill_folder(key) or key
        paths = (f"{folder}/{name}" for name in self._names(folder))
        return min(filter(_skill_folder, paths), default=None)

    def _description(self, path: str) -> str | None:
        try:
            found = self._read(path)
        except RefusedError as error:
            logger.warning("%r: %s", self, error)
            return None
        return (found[1] or describe(found[0])) if found else None

    @abstractmethod
    def _names(self, folder: str) -> list[str]:
        """Return the names directly inside a folder, or none if there is no such folder."""

    @abstractmethod
    def _read(self, path: str) -> tuple[str, str | None] | None:
        """A file's text and any description kept outside it; `None` if there is no such file."""

    @abstractmethod
    def _write(self, path: str, data: bytes) -> None:
        """Replace a file in one step."""


def _normalise(content: str) -> str:
    return re.sub(r"\r\n?", "\n", content.removeprefix("\ufeff"))


def _skill_folder(path: str) -> str:
    """Return the folder if the path is its SKILL.md, in any letter case, and else nothing."""
    folder, _, name = path.rpartition("/")
    return folder if name.lower() == _MAIN_FILE.lower() else ""


def _parents(path: str) -> list[str]:
    return [str(parent) for parent in PurePosixPath(path).parents[:-1]]
