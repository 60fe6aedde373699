"""Whose a namespace is, by the patterns or the function that a store was given."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Any

from ..errors import InvalidInputError
from ..owners import USER, Owner, check_owner
from ..storage.database import Database
from ..storage.tables import items
from ..storage.tables.items import Namespace, labels_of, name_of
from ..validation import Id

Owned = Iterable[Sequence[str]] | Callable[[Namespace], Mapping[str, Id | None] | None]
_LABEL = re.compile(r"([^.{}]*)\{([^{}]+)\}([^.{}]*)|[^.{}]+")
"""A label of a pattern: a key in braces with any text around it, or plain text."""


class _Pattern:
    def __init__(self, given: Any, keys: Sequence[str]) -> None:
        is_listed = isinstance(given, tuple | list) and all(type(text) is str for text in given)
        parsed = [_LABEL.fullmatch(text) for text in given] if is_listed else []
        self.keys = [label[2] for label in parsed if label and label[2]]
        if not (self.keys and all(parsed) and len(set(self.keys)) == len(self.keys)):
            raise InvalidInputError(
                'owned is a list of namespace prefixes, as in [("memories", "{user_id}")], or a '
                f"function. {given!r:.200} is not such a prefix: it needs a key in braces, with "
                "each key once, one key to a label, and no dot."
            )
        check_owner(dict.fromkeys(self.keys), keys)
        self.labels: tuple[str, ...] = tuple(given)
        self._tests = [(label[2], _regex(label)) for label in parsed if label]

    def owner_of(self, namespace: Namespace) -> dict[str, str]:
        # With ("files", "{tenant_id}", "{user_id}"), the namespace ("files", "acme") is acme's.
        # But with ("{user_id}", "files"), nothing says that ("faq",) is a user's.
        if len(namespace) < len(self.labels) and not _is_plain(self.labels[0]):
            return {}
        owner = {}
        for (key, regex), label in zip(self._tests, namespace, strict=False):
            if not (found := regex.fullmatch(label)):
                return {}
            if key:
                owner[key] = found[1]
        return owner

    def prefix(self, key: str, value: str) -> str:
        """The namespace at or below which it finds all of one owner's."""
        filled = [label.replace(f"{{{key}}}", value) for label in self.labels]
        last = next(n for n, label in enumerate(self.labels) if f"{{{key}}}" in label)
        return name_of(list(takewhile(_is_plain, filled[: last + 1])))


class Ownership:
    def __init__(
        self, owned: Owned, groups: Sequence[str], others: Collection["Ownership"] = ()
    ) -> None:
        """`others` are those of all the memory's stores, which share one table."""
        self._keys, self._others = (USER, *groups), others
        self._function = owned if callable(owned) else None
        is_list = isinstance(owned, Iterable) and not isinstance(owned, str | Mapping)
        listed: Any = [] if callable(owned) else owned if is_list else [owned]
        self._patterns = [_Pattern(pattern, self._keys) for pattern in listed]
        self.identity = (id(self._function), *(pattern.labels for pattern in self._patterns))
        """The same for all that were made from equal arguments."""

    def of(self, name: str) -> Owner:
        """The owner of a namespace. If this store names none, another store's patterns may."""
        namespace = labels_of(name)
        own = self._called(namespace) if self._function else self._matched(namespace)
        others = (other._matched(namespace) for other in list(self._others))
        return own or next(filter(None, others), {})

    def claim(self, database: Database, key: str, value: str) -> None:
        """Give an owner the items in their namespaces that were stored without this pattern."""
        prefixes = {p.prefix(key, value) for p in self._patterns if key in p.keys}
        for prefix in [name_of(())] if self._function else prefixes:
            for name, stored in database.read(partial(items.owners, prefix=prefix)):
                # A function need not know the namespaces that another store wrote.
                with suppress(InvalidInputError):
                    if key not in stored and (owner := self.of(name)).get(key) == value:
                        new = {**owner, **stored}
                        database.write(name, partial(items.claim, name, stored, new))

    def _matched(self, namespace: Namespace) -> Owner:
        """Each pattern that matches adds its keys, and the first to name a key decides."""
        owner: dict[str, str] = {}
        for pattern in self._patterns:
            owner = pattern.owner_of(namespace) | owner
        return owner

    def _called(self, namespace: Namespace) -> Owner:
        try:
            found = self._function and self._function(namespace)
        except Exception as error:
            raise InvalidInputError(
                f"The store's `owned` function failed on {namespace!r:.200}: {error!r}. It must "
                "return None for a namespace that has no owner."
            ) from error
        return check_owner(found, self._keys)


def _is_plain(label: str) -> bool:
    return label != "*" and "{" not in label


def _regex(label: re.Match[str]) -> re.Pattern[str]:
    if label[2]:
        return re.compile(f"{re.escape(label[1])}(.+){re.escape(label[3])}", re.DOTALL)
    return re.compile(".+" if label[0] == "*" else re.escape(label[0]), re.DOTALL)
