"""The copies of messages in the files that a deep agent keeps in its state.

It moves a large result or question to a file of its own, and appends the messages that it
summarises to a history file, with their media beside it. With `offload_binary_content` it moves a
message's media to `blobs/`. A *mark* identifies such a copy without giving its text away: it is
a file's name, or a hash of the message's element in the history file.
"""

import base64
import hashlib
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any

from langchain_core.messages import BaseMessage, get_buffer_string

from ..langgraph_compat import DEEP_EVICTED, DEEP_HISTORY, DEEP_RESULTS
from ..messages import ERASED, content_text
from ..times import to_micros
from ..tree.stand_ins import hashed
from .trail import Trail

_ELEMENT = re.compile(r'(<message type="[^"]*">)(.*?)</message>', re.DOTALL)
_ARGUMENTS = re.compile(r"<tool_call ([^>]*)>([^<]{0,20})[^<]*")
_MEDIA, _BLOBS = f"{DEEP_HISTORY}media/", "/blobs/"
"""Files in these folders are named by a hash, so messages with equal media share one."""
_NAME = re.compile(rf"(?:{DEEP_RESULTS}|{DEEP_HISTORY})[^\s<\"]+|{_BLOBS}[0-9a-f]{{64}}")


def find_file_reads(trail: Trail) -> None:
    """The results that `read_file` took from a file that holds an erased message."""
    for digest, message in trail.messages.items():
        if digest in trail.whole:
            trail.marks.update(_paths_of(message))
        with suppress(ValueError):  # LangChain cannot write every class of message as XML.
            xml = get_buffer_string([message], format="xml")
            trail.marks.update(map(_mark, _ELEMENT.finditer(xml)))
    for result in trail.scan.readings:
        if not trail.marks.isdisjoint(_NAME.findall(str(result.args.get("file_path")))):
            trail.whole.add(result.digest)


def is_file(path: object) -> bool:
    """Whether this is the path of a file that the agent wrote of its own accord."""
    return isinstance(path, str) and bool(_NAME.search(path))


class Files:
    """Takes the copies of erased messages out of one session's files."""

    def __init__(self, trail: Trail) -> None:
        scan, seqs, marks = trail.scan, trail.nodes, trail.marks
        self._marks = set(marks)
        if shared := {mark for mark in marks if mark.startswith((_MEDIA, _BLOBS))}:
            for _, message in scan.read(scan.bodies_of(scan.visible - seqs)):
                self._marks -= shared.intersection(_paths_of(message))
        self._writers: dict[str, list[tuple[int, bool]]] = {}
        """For a result's file, when each result with that call id came, and if it is erased."""
        if any(mark.startswith(DEEP_RESULTS) for mark in marks):
            rows = (row for row in scan.rows.values() if scan.askers[row.seq] != row.seq)
            for row, body in scan.tree.with_bodies(rows):
                for path in marks.intersection(_paths_of(body.message())):
                    self._writers.setdefault(path, []).append((row.created_at, row.seq in seqs))

    def scrubbed(self, path: str, file: dict[str, Any]) -> dict[str, Any]:
        name, content = _NAME.findall(path)[-1], file["content"]
        if self._is_erased(name, file):
            return {**file, "content": ERASED, "encoding": "utf-8"}
        if name.startswith(DEEP_HISTORY) and isinstance(content, str):
            return {**file, "content": _ELEMENT.sub(self._element, content)}
        return file

    def _is_erased(self, name: str, file: dict[str, Any]) -> bool:
        if self._marks.isdisjoint([name, name.rpartition(".")[0]]):
            return False
        # Some models repeat call ids, so several results may have written the file. Each version
        # belongs to the first of them that was stored after it.
        with suppress(KeyError, TypeError, ValueError):
            written = to_micros(datetime.fromisoformat(file["modified_at"]))
            return min(writer for writer in self._writers[name] if writer[0] >= written)[1]
        return True

    def _element(self, element: re.Match[str]) -> str:
        moved = (name.rstrip(".,") for name in _NAME.findall(element[2]) if "/media/" not in name)
        if _mark(element) in self._marks or any(name in self._marks for name in moved):
            return f"{element[1]}{ERASED}</message>"
        return element[0]


def _paths_of(message: BaseMessage) -> Iterator[str]:
    """The names, below the agent's root, of the files that hold parts of this message."""
    yield from _NAME.findall(str(message.additional_kwargs.get(DEEP_EVICTED)))
    if call_id := getattr(message, "tool_call_id", None):
        sha = hashlib.sha256(call_id.encode(errors="replace")).hexdigest()
        names = (DEEP_RESULTS + name for name in (re.sub(r"[./\\]", "_", call_id), f"call-{sha}"))
        yield from (name for name in names if name in content_text(message.content))
    for block in () if isinstance(message.content, str) else message.content_blocks:
        data = block.get("base64") or str(block.get("url")).partition(";base64,")[2]
        with suppress(ValueError):
            if raw := base64.b64decode(str(data)):
                yield _MEDIA + hashlib.sha256(raw).hexdigest()[:16]
    for part in message.content:
        if isinstance(part, dict) and (sha := part.get("deepagents_blob", "")):
            yield from (f"{_BLOBS}{sha}", f"{_MEDIA}{sha!s:.16}")


def _mark(element: re.Match[str]) -> str:
    """A hash of a message in the history file, which has no ids and may shorten arguments."""
    words = re.sub(r"<[^>]*>", " ", _ARGUMENTS.sub(r"\1 \2", element[2])).split()
    return hashed([element[1], words])
