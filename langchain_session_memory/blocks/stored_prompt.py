"""A session's stored prompts, and what each agent has been told of the blocks since."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage

from ..messages import ERASED
from ..storage.codec import digest_of
from ..tree.tree import Tree
from .block import Block, Can

_NOTE = (
    "[A note from the application, not from the user: this context block was changed outside the "
    "conversation. Its text below replaces what you saw of it before.]"
)
_TAGS = {Can.LEARN: "[learned from the user]", Can.SEARCH: "[searchable]", Can.LOAD: "[loadable]"}
_RULE = "═" * 46
_LIKE_A_RULE = re.compile(r"═(?:[^\w\n]?═){2,}")  # An invisible character may split a rule.

_MAX_SILENT = 64
_MAX_PROMPTS = 32


def section(block: Block, can: Can, text: str, count: Callable[[str], int]) -> str:
    """A block's header and text, or nothing for a read-only block that is empty."""
    if not can and not text.strip():
        return ""
    header = [block.label.upper()]
    if description := " ".join((block.description or "").split()):
        header.append(f"({description})")
    if (budget := block.max_tokens) and not can.is_keyed:
        used = count(text)
        header.append(f"[{round(100 * used / budget)}% — {used}/{budget} tokens]")
    tags = [tag for able, tag in _TAGS.items() if able in can]
    header += tags or ["[writable]" if can else "[readonly]"]
    return "\n".join([_RULE, plain(" ".join(header)), _RULE, plain(text)]).rstrip("\n")


def note(changed: str) -> str:
    """Tells a model of a section that has changed. The last rule shows where its text ends."""
    return f"{_NOTE}\n{changed}\n{_RULE}"


def without_block(prompt: str, label: str, key: str | None) -> str:
    """A prompt or a note without a block's text, or without the line that lists one entry."""

    def emptied(found: re.Match[str]) -> str:
        if key is None:
            return found[1] + ERASED
        return found[1] + re.sub(rf"(?m)^- {re.escape(key)}(:.*)?$", f"- {ERASED}", found[2])

    header = rf"{_RULE}\n{re.escape(label.upper())} [(\[][^\n]*\n{_RULE}\n"
    return re.sub(rf"(?s)({header})(?!\n*{_RULE})(.*?)(?=\n+{_RULE}|\Z)", emptied, prompt)


def plain(text: str) -> str:
    """Replace what looks like a section's rule, so that no text can pass for another block."""
    text = _LIKE_A_RULE.sub(lambda rule: rule[0].replace("═", "-"), text)
    return text.encode(errors="replace").decode()  # A lone surrogate would fail every request.


Version = list[int]
"""A block's count of erasures, and the number of its newest revision."""


class Seen(NamedTuple):
    """The model had one version of a block before it, from some message on."""

    label: str
    version: Version
    digest: str
    """A digest of the block's text. It is empty if only the version is known."""
    anchor: list[Any] | None = None
    """The message, as `anchor_of` names it. None holds for every request."""
    note: str = ""
    """The text that told the model. It is empty if the prompt, a write or a refusal did."""
    refused: bool = False


class Frozen(NamedTuple):
    """An agent's system prompt. It is stored as a list, so new fields go last, with a default."""

    text: str
    definitions: str
    """The fingerprint of the blocks. Empty once an erasure has destroyed the text."""
    abilities: dict[str, int]
    dependencies: list[list[Any]]
    """The revisions that the text depends on. Each is a list, as a serde returns a tuple."""
    occasions: list[str]
    """The summaries and turns that already caused a refresh."""
    changed_at: list[Any]
    """Unused. It keeps its place, since the fields are stored by position."""
    seen: Sequence[Seen] = ()
    agent: str | None = None
    """Whose it is. With None, it serves each agent until that has one of its own."""
    labels: list[str] | None = None
    """The blocks that the agent chose, or None for all."""

    @property
    def cans(self) -> dict[str, Can]:
        return {label: Can(value) for label, value in self.abilities.items()}

    def among(self, messages: Sequence[BaseMessage]) -> list[tuple[int, Seen]]:
        """What holds for these messages, in their order, each with its message's index."""
        anchored = any(seen.anchor for seen in self.seen)
        places = {m.id: index for index, m in enumerate(messages) if m.id} if anchored else {}

        def place(message_id: str | None, index: int, digest: str) -> int | None:
            # A chain's question gets its id only when it is stored, after the request.
            at = index if message_id is None else places.get(message_id, len(messages))
            if at >= len(messages):
                return None
            # An edited question keeps its id, and must not get the notes of its former text.
            is_sure = message_id is not None and messages[at].type != "human"
            return at if is_sure or digest_text(messages[at].text) == digest else None

        found = ((place(*seen.anchor) if seen.anchor else -1, seen) for seen in self.seen)
        return sorted(((i, seen) for i, seen in found if i is not None), key=lambda pair: pair[0])

    def known(self, messages: Sequence[BaseMessage]) -> dict[str, Seen]:
        return {seen.label: seen for _, seen in self.among(messages)}

    def notes(self, messages: Sequence[BaseMessage]) -> dict[int, str]:
        """The text to add to each message that carries a note, by the message's index."""
        found: dict[int, list[str]] = {}
        for index, seen in self.among(messages):
            if seen.note:
                found.setdefault(index, []).append(seen.note)
        return {index: "\n\n".join(notes) for index, notes in found.items()}

    def having(self, *new: Seen) -> "Frozen":
        """Old silent items are dropped. That costs at most a note which says nothing new."""
        dropped = [seen for seen in self.seen if seen.anchor and not seen.note][:-_MAX_SILENT]
        replaced = {seen.label for seen in new if not seen.anchor}
        kept = (s for s in self.seen if s not in dropped and (s.anchor or s.label not in replaced))
        return self._replace(seen=[*kept, *new])

    def destroyed(self) -> "Frozen":
        """With no text. The versions stay, so that a write under way is known to be stale."""
        seen = [item._replace(digest="", note="") for item in self.seen]
        return self._replace(text="", definitions="", seen=seen)

    def predates_erasure(self, versions: dict[str, Version]) -> bool:
        known = {seen.label: seen.version[0] for seen in self.seen}
        return not self.definitions or any(
            known[n] != versions[n][0] and is_watched(self.cans[n]) for n in known.keys() & versions
        )


def is_watched(can: Can) -> bool:
    """Whether the prompt shows something that a write changes, other than a count of entries."""
    return bool(can & (Can.LOAD | Can.LEARN)) or not can.is_keyed


def digest_text(text: str) -> str:
    """A digest of the text without the white space around it, which a provider may change."""
    return digest_of(ascii(text.strip()).encode())


def anchor_of(messages: Sequence[BaseMessage], index: int) -> list[Any]:
    return [messages[index].id, index, digest_text(messages[index].text)]


def decoded(tree: Tree, data: bytes | None) -> list[Frozen]:
    """The prompts, the last that was saved first. Schema versions 1 and 2 stored only one."""
    stored = tree.codec.load(data, f"row {tree.key} of sm_prompts") if data else []
    prompts = (
        Frozen(*each) for each in ([stored] if stored and type(stored[0]) is str else stored)
    )
    return [frozen._replace(seen=[Seen(*seen) for seen in frozen.seen]) for frozen in prompts]


def load(tree: Tree) -> list[Frozen]:
    return decoded(tree, tree.prompt.get())


def save(tree: Tree, prompts: Iterable[Frozen]) -> None:
    plain = (list(each._replace(seen=[*map(list, each.seen)])) for each in prompts)  # type: ignore[list-item]
    tree.prompt.put(tree.codec.dump([*islice(plain, _MAX_PROMPTS)]))


def change(tree: Tree, changed: Callable[[Frozen], Frozen]) -> None:
    """Apply a change to every agent's prompt."""
    if (new := list(map(changed, old := load(tree)))) != old:
        save(tree, new)


def of_writer(tree: Tree, label: str, agent: str | None) -> Frozen | None:
    """The prompt of whoever calls a tool. A shared tool node has no name, so then the newest."""
    found = [frozen for frozen in load(tree) if label in frozen.abilities]
    own = (frozen for frozen in found if agent and frozen.agent == agent)
    return next(chain(own, found), None)
