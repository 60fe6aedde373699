"""A session's automatic title: the start of the first human message on its current branch."""

import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

from ..errors import InvalidInputError
from ..messages import ERASED, attachment_note, content_text
from .bodies import Body
from .tree import Tree

_CHARS = 80
_MAX_CHARS = 4096


def title_of(text: str) -> str:
    """The start of the text on one line, cut at a word unless that word alone is too long."""
    line = " ".join(text.lstrip()[: 8 * _CHARS].split())
    return "".join(textwrap.wrap(line, _CHARS, break_on_hyphens=False)[:1])


def rename(tree: Tree, title: str) -> None:
    if not isinstance(title, str):
        raise InvalidInputError(f"A title is text, not {title!r}.")
    if len(title) > _MAX_CHARS:
        raise InvalidInputError(
            f"A title of {len(title):,} characters is above the limit of {_MAX_CHARS:,}."
        )
    tree.session.title, tree.session.title_node = tree.codec.dump(title), 0


def keep_current(tree: Tree) -> None:
    """Update the title after a write. A renamed one stays."""
    session, left = tree.session, tree.found.leaf
    if session.title and not session.title_node:
        return
    added: set[int] = set()
    grew = session.leaf == left
    for row in tree.walk(session.leaf, left):
        added.add(row.seq)
        grew = row.parent == left
    changed = dict(tree.changed_nodes)
    if grew and not session.title and added == changed.keys():
        # The first turn has its bodies at hand, so no turn reads anything for the title.
        _take_first(tree, sorted(changed.items()))
    elif not (grew and session.title) or session.title_node in changed.keys() - added:
        _take_first(tree, from_root(tree))


def from_root(tree: Tree) -> Iterator[tuple[int, Body]]:
    """The current branch's messages, oldest first, each read when it is needed."""
    for first, last in tree.path(tree.session.leaf).stretches:
        for seq in range(first, last + 1):
            digest = tree.node(seq).latest
            yield seq, tree.bodies.load([digest])[digest]


def _take_first(tree: Tree, messages: Iterable[tuple[int, Body]]) -> None:
    tree.session.title, tree.session.title_node = None, 0
    for seq, body in messages:
        title = title_of(_said_or_sent(body.message().content)) if body.role == "human" else ""
        if title not in ("", ERASED):
            tree.session.title, tree.session.title_node = tree.codec.dump(title), seq
            return


def _said_or_sent(content: str | list[Any]) -> str:
    """A message's text, or if it has none, the notes that name its attachments."""
    if (text := content_text(content)).strip():
        return text
    return " ".join(filter(None, map(attachment_note, content)))
