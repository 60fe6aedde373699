"""Whose a namespace is, by the patterns or the function that a store was given."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import takewhile

from ..errors import InvalidInputError
from ..owners import USER, Owner, check_owner
from ..storage.database import Database
from ..storage.sql import Transaction
from ..storage.tables import items
from ..storage.tables.items import Namespace, labels_of, name_of
from ..validation import Id

Owned = Iterable[Sequence[str]] | Callable[[Namespace], Mapping[str, Id | None] | None]
_LABEL = re.compile(r"([^.{}]*)\{([^{}]*)\}([^.{}]*)|[^.{}]+")
"""A label of a pattern: a key in braces with any text around it, or plain text."""


class Ownership:
    def __init__(self, owned: Owned, groups: Sequence[str]) -> None:
        self._keys = (USER, *groups)
        self._function = owned if callable(owned) else None
        listed = [] if callable(owned) else owned if isinstance(owned, Iterable) else [owned]
        self._patterns = [(pattern, *self._compiled(pattern)) for pattern in listed]

    def of(self, name: str) -> Owner:
        """The owner of a namespace. Each pattern that matches adds its keys."""
        if self._function:
            return check_owner(self._function(labels_of(name)), self._keys)
        owner: dict[str, str] = {}
        for _, regex, keys in self._patterns:
            if found := regex.match(name):
                owner = dict(zip(keys, found.groups(), strict=True)) | owner
        return owner

    def claim(self, database: Database, key: str, value: str) -> None:
        """Give an owner the items in their namespaces that were stored without this pattern."""

        def work(tx: Transaction) -> list[tuple[str, Owner]]:
            found = (
                pair for prefix in self._prefixes(key, value) for pair in items.owners(tx, prefix)
            )
            return [(name, stored) for name, stored in found if key not in stored]

        for name, stored in database.read(work):
            if (owner := self.of(name)).get(key) == value:
                claim = partial(
                    items.set_owner, namespace=name, old=stored, new={**owner, **stored}
                )
                database.write(name, claim)

    def _prefixes(self, key: str, value: str) -> set[str]:
        """The namespaces at or below which all of an owner's are."""
        if self._function:
            return {name_of(())}
        prefixes = set()
        for pattern in (pattern for pattern, _, keys in self._patterns if key in keys):
            labels = (label.replace(f"{{{key}}}", value) for label in pattern)
            prefixes.add(name_of([*takewhile(lambda x: x != "*" and "{" not in x, labels)]))
        return prefixes

    def _compiled(self, pattern: object) -> tuple[re.Pattern[str], list[str]]:
        """A regular expression for the names that a pattern matches, and the key of each group."""
        is_listed = isinstance(pattern, tuple | list) and all(type(x) is str for x in pattern)
        labels = [_LABEL.fullmatch(x) for x in pattern] if is_listed else []  # type: ignore[attr-defined]
        keys = [label[2] for label in labels if label and label[2] is not None]
        if not (keys and all(labels)):
            raise InvalidInputError(
                'owned is a list of namespace prefixes, as in [("memories", "{user_id}")]. Each '
                f"has a key in braces, and no dot. {pattern!r:.200} is not such a prefix."
            )
        check_owner(dict.fromkeys(keys), self._keys)
        parts = [
            f"{re.escape(label[1])}([^.]+){re.escape(label[3])}"
            if label[2]
            else ("[^.]+" if label[0] == "*" else re.escape(label[0]))
            for label in filter(None, labels)
        ]
        return re.compile(r"\.".join(["", *parts, ""])), keys
