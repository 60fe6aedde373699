"""Skills as files: their keys, their front matter, their listing, and a local folder of them."""

import io
import logging
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO

import yaml

from ...errors import InvalidInputError, ProviderError, RefusedError
from ...files import replace_file

logger = logging.getLogger(__name__)


MAX_DESCRIPTION_CHARS = 1024
"""What a listing shows, and what the specification allows in a SKILL.md."""
_MAX_SAVED_DESCRIPTION_CHARS = 8192
_MAX_YAML_CHARS = 16_384  # The parser takes seconds for a header as long as a whole skill.
_MAX_NAME_CHARS = 64

_FRONT_MATTER = re.compile(r"\A\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)

MAX_SKILL_BYTES = 256 * 1024
MAX_KEY_BYTES = 255
MAX_LISTED = 200

_MAIN_FILE = "SKILL.md"
# YAML escapes can yield control characters and lone surrogates, which would spoil the prompt.
_BLANKS = re.compile(r"[\s\x00-\x1f\ud800-\udfff]+")
_CUT = "more not listed; they still load by key.)"


def check_description(description: str | None, limit: int = _MAX_SAVED_DESCRIPTION_CHARS) -> None:
    if description and len(description) > limit:
        raise RefusedError(
            f"The description has {len(description)} characters and the limit is {limit}. "
            "Shorten it."
        )


def describe(content: str) -> str | None:
    """Return the description in a text's front matter, even if that is not valid YAML."""
    header = _FRONT_MATTER.match(_normalise(content))
    if header and len(header[1]) > _MAX_YAML_CHARS:
        entry = _field("description").search(header[1])
        return _described(entry[0][:_MAX_YAML_CHARS]) if entry else None
    return _described(header[1]) if header else None


def with_description(content: str, description: str) -> str:
    """Return the text with this description in its front matter, and all other fields kept."""
    return _with_fields(content, {"description": description})


def as_skill_file(content: str, name: str, description: str | None, *, new: bool) -> str:
    """Return the text as a SKILL.md that follows https://agentskills.io/specification.

    Raises `RefusedError` if it cannot. A folder that is not `new` may keep a name or a header that
    other agents would reject, so that it can still be edited.
    """
    parts = name.split("-")
    is_name = all(part and all(c.islower() or c.isdigit() for c in part) for part in parts)
    if new and not (is_name and len(name) <= _MAX_NAME_CHARS):
        raise RefusedError(
            f"{name!r} cannot name a skill folder. Use lower-case words joined by hyphens, such as "
            f"'release-notes', in at most {_MAX_NAME_CHARS} characters."
        )
    if not (description or "").strip() and not new:
        return content
    body = _FRONT_MATTER.sub("", _normalise(content)).strip("#\n\t ")
    description = (description or "").strip() or body.partition("\n")[0][:200].strip() or name
    check_description(description, MAX_DESCRIPTION_CHARS)
    if (header := _FRONT_MATTER.match(_normalise(content))) and len(header[1]) > _MAX_YAML_CHARS:
        raise RefusedError(f"The front matter is over {_MAX_YAML_CHARS} characters. Shorten it.")
    fields = {"name": name, "description": description}
    for candidate in (_normalise(content), _with_fields(content, fields)):
        if candidate.startswith("---") and (header := _FRONT_MATTER.match(candidate)):
            with suppress(Exception):
                found = yaml.safe_load(header[1])
                if all(found[field].strip() == fields[field] for field in fields):
                    return candidate
    if new:
        raise RefusedError("The front matter is not valid YAML. Quote any value that has a colon.")
    return candidate


def _field(name: str) -> re.Pattern[str]:
    return re.compile(rf"^{name}[ \t]*:(.*\n(?:[ \t].*\n|\n)*)", re.IGNORECASE | re.MULTILINE)


@lru_cache(maxsize=4096)  # Parsing YAML is slow, and a search of skills reads every header.
def _described(header: str) -> str | None:
    entry = _field("description").search(header)
    raw = entry[1] if entry else ""
    # Published skills often have an unquoted colon or bracket, in this field or in another.
    for source in (header, f"description:{raw}"):
        with suppress(Exception):  # Bad escapes and deep nesting raise more than YAMLError.
            value = yaml.load(source, yaml.BaseLoader)["description"]
            if isinstance(value, str):
                return value.strip() or None
    return raw.strip() or None


def _with_fields(content: str, fields: dict[str, str]) -> str:
    content = _normalise(content)
    entries = yaml.safe_dump(fields, allow_unicode=True, width=2**20, sort_keys=False)
    if (header := _FRONT_MATTER.match(content)) is None:
        return f"---\n{entries}---\n{content}"
    others = header[1]
    for name in fields:
        others = _field(name).sub("", others)
    return f"---\n{others}{entries}{content[header.end(1) :]}"


def _normalise(content: str) -> str:
    return re.sub(r"\r\n?", "\n", content.removeprefix("\ufeff"))


Described = list[tuple[str, str | None]]
"""The key and the description of each skill."""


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


def without_dots(key: str) -> str:
    """Return the key without `./`, which a model copies from the links in a skill's text."""
    return re.sub(r"(?<![^/])\./", "", key) if isinstance(key, str) else key


def line(key: str, description: str | None) -> str:
    text = _BLANKS.sub(" ", description or "").strip()
    if len(text) > MAX_DESCRIPTION_CHARS:
        text = text[: MAX_DESCRIPTION_CHARS - 1] + "…"
    return f"- {key}: {text}" if text else f"- {key}"


def listing(skills: Iterable[tuple[str, str | None]]) -> str | None:
    """Return a sorted `- key: description` line for each skill, up to a cap; `None` for none."""
    ordered = sorted(skills, key=lambda skill: skill[0])
    lines = [line(*skill) for skill in ordered[:MAX_LISTED]]
    if len(ordered) > MAX_LISTED:
        lines.append(f"({len(ordered) - MAX_LISTED} {_CUT}")
    return "\n".join(lines) or None


def is_cut(text: str) -> bool:
    """Whether a listing leaves skills out."""
    return text.endswith(_CUT)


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

    def get(self) -> str | None:
        """Return the listing. Raises `ProviderError` if the store cannot be read."""
        return listing(self.described(MAX_LISTED))

    @abstractmethod
    def described(self, limit: int | None = None) -> Described:
        """Return every skill, by key. Only the first `limit` are read for their descriptions."""

    def load(self, key: str) -> str | None:
        """Return a skill, or a file beside one; `None` if there is no such key.

        Raises `RefusedError` for a bad key or file, and `ProviderError` if the store fails.
        """
        self._check(key := without_dots(key))
        found = self._read(self._main_file(key) or key)
        return found[0] if found else None

    def set(self, key: str, content: str, description: str | None = None) -> None:
        """Create or replace a skill. Raises as `load` does.

        The description goes into the front matter. If neither it nor `content` gives one, the
        skill keeps the description that it had. A SKILL.md follows the Agent Skills specification.
        """
        self._check(key := without_dots(key))
        encode(content)  # A text that is too large is refused before it is parsed.
        check_description(description or describe(content))
        for parent in _parents(key):
            if self._read(parent):
                raise RefusedError(f"'{parent}' is a single file. Use a key that is not under it.")
        existing = self._main_file(key)
        path = existing or (f"{key}/{_MAIN_FILE}" if self._names(key) else key)
        own, folder = describe(content), _skill_folder(path)
        description = description or own or self._description(path)
        if folder:
            path = existing or f"{folder}/{_MAIN_FILE}"
            content = as_skill_file(
                content, folder.rpartition("/")[2], description, new=not existing
            )
        elif description and description != own:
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


def _skill_folder(path: str) -> str:
    """Return the folder if the path is its SKILL.md, in any letter case, and else nothing."""
    folder, _, name = path.rpartition("/")
    return folder if name.lower() == _MAIN_FILE.lower() else ""


def _parents(path: str) -> list[str]:
    return [str(parent) for parent in PurePosixPath(path).parents[:-1]]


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
