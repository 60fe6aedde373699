"""Whose a session, a block or an item is: a user's, and that of groups such as a tenant."""

import json
import re
from collections.abc import Collection, Iterable, Mapping

from .errors import InvalidInputError
from .validation import Id, check_id

USER = "user_id"
"""The key of the user, wherever it stands beside the keys of groups."""

Owner = Mapping[str, str]
"""The user's id under `USER`, and each group's value under its key. Any of them may be missing."""

KeyAndValue = tuple[str, str]
"""Names one user, or one group."""

Groups = Mapping[str, Id | None]
"""The values of some groups, as a caller passes them."""


MAX_GROUPS = 8
_KEY = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")
_TAKEN = {
    *("session", "user", "global", "lease"),  # The scopes of `sm_blocks`.
    *(USER, "thread_id", "session_id", "checkpoint_id", "checkpoint_ns", "run_id"),
    *("source", "step", "parents"),  # A checkpoint's metadata has these beside the run's keys.
}


def is_group_key(key: object) -> bool:
    return isinstance(key, str) and bool(_KEY.fullmatch(key)) and key not in _TAKEN


def check_group_keys(keys: object) -> tuple[str, ...]:
    if not isinstance(keys, Iterable) or isinstance(keys, str | Mapping):
        raise InvalidInputError(f'groups is a list of keys, as in ["tenant_id"], not {keys!r:.80}.')
    listed = list(keys)
    for key in listed:
        if not is_group_key(key):
            raise InvalidInputError(
                f"{key!r:.80} cannot be a group's key. That is a name of up to 64 letters, digits, "
                f"- and _, other than {', '.join(sorted(_TAKEN))}."
            )
    if len(set(listed)) > MAX_GROUPS:
        raise InvalidInputError(f"A memory has at most {MAX_GROUPS} groups, not {len(listed)}.")
    return tuple(dict.fromkeys(listed))


def check_owner(values: object, keys: Collection[str]) -> dict[str, str]:
    """A dict of some of these keys, with its values as text. A value of None is left out."""
    if not isinstance(values, Mapping | None):
        raise InvalidInputError(f"Give a dict with the keys {list(keys)}, not {values!r:.80}.")
    if unknown := [key for key in values or () if key not in keys]:
        raise InvalidInputError(
            f"{unknown[0]!r:.80} is not among the keys {list(keys)}. A group's key must be in "
            "SessionMemory(groups=[...])."
        )
    return {key: check_id(v, key) for key, v in (values or {}).items() if v is not None}


def owner_of(user_id: str | None, groups: Mapping[str, str]) -> Owner:
    return {USER: user_id, **groups} if user_id else groups


def groups_in(owner: Owner) -> dict[str, str]:
    return {key: value for key, value in owner.items() if key != USER}


def disagree(one: Owner, other: Owner) -> bool:
    """Whether the two have different values for a key."""
    return any(other.get(key, value) != value for key, value in one.items())


def scope_of(key: str) -> str:
    """The scope of the blocks that are kept for each value of a key."""
    return "user" if key == USER else key


def key_of(scope: str) -> str:
    return USER if scope == "user" else scope


def packed(groups: Mapping[str, str]) -> str:
    """Groups as a `group_values` column holds them. Equal groups give equal text."""
    return json.dumps(dict(groups), ensure_ascii=False, sort_keys=True) if groups else ""


def unpacked(text: str) -> dict[str, str]:
    return dict(json.loads(text)) if text else {}
