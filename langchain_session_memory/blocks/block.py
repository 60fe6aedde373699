"""A block's definition, and what its provider can do."""

import inspect
from collections.abc import Awaitable, Callable, Collection, Iterable
from dataclasses import KW_ONLY, dataclass
from enum import Flag, auto
from os import PathLike
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from ..errors import InvalidInputError
from ..owners import is_group_key
from ..validation import check_count
from .providers.s3 import S3Text
from .providers.skills import FileSkills
from .providers.vector_store import VectorStoreSearch

if TYPE_CHECKING:
    from ..session.session import Session

Text = str | None | Awaitable[str | None]

_MAX_LABEL_CHARS = 64


@runtime_checkable
class ContextProvider(Protocol):
    """A read-only block. Any method of a provider may be sync or async, and may return None."""

    def get(self) -> Text:
        """What the system prompt shows."""


@runtime_checkable
class WritableProvider(ContextProvider, Protocol):
    def set(self, content: str, /) -> object:
        """Replace the whole text."""


@runtime_checkable
class SearchProvider(ContextProvider, Protocol):
    """`get` gives a short summary. With `set(key, content)` too, the model can add entries."""

    def search(self, query: str, /) -> Text:
        """The results as the model will read them."""


@runtime_checkable
class SkillProvider(ContextProvider, Protocol):
    """`get` lists the keys. With `set(key, content, description)` too, the model can write."""

    def load(self, key: str, /) -> Text:
        """The skill's text, or None if there is no such key."""


class Can(Flag):
    READ = 0
    WRITE = auto()
    SEARCH = auto()
    LOAD = auto()
    LEARN = auto()
    """The block fills itself, and the only write is to forget a fact."""

    @property
    def is_keyed(self) -> bool:
        return bool(self & (Can.SEARCH | Can.LOAD))


UNKNOWN = Can.WRITE | Can.SEARCH | Can.LOAD
"""What a function's block may be able to do, until the function has given its provider."""


class InDatabase:
    """A provider that keeps entries in the memory's own database, in the block's scope."""

    can: Can

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class DatabaseSearch(InDatabase):
    """Keyed entries in the memory's database, found by the same search as messages."""

    can = Can.WRITE | Can.SEARCH


class DatabaseSkills(InDatabase):
    """Skills in the memory's database."""

    can = Can.WRITE | Can.LOAD


Provider = str | PathLike[str] | ContextProvider | InDatabase
ProviderFunction = Callable[["Session"], Provider | Awaitable[Provider | None] | None]


@dataclass(frozen=True)
class Block:
    """A section of the system prompt. Its provider decides its kind, and which tools it gets.

    With no provider it is writable text in the database. A function as provider is called with
    the `Session`. `max_tokens` caps a writable text, or each entry of a searchable or loadable
    block. `scope` says who shares what the database keeps: a "session", a "user", a group by its
    key, or with "global" everyone. `writable` says whether a model may write, which by default it
    may not where other users would read it. A program always may.
    """

    label: str
    _: KW_ONLY
    description: str | None = None
    max_tokens: int | None = None
    provider: Provider | ProviderFunction | None = None
    scope: str = "session"
    writable: bool | None = None

    def __post_init__(self) -> None:
        label = self.label
        printable = isinstance(label, str) and label.isprintable() and "═" not in label
        if not (printable and label == label.strip() and 0 < len(label) <= _MAX_LABEL_CHARS):
            raise InvalidInputError(
                f"A block's label is one line of 1 to {_MAX_LABEL_CHARS} characters, not {label!r}."
            )
        if not isinstance(self.description, str | None):
            raise InvalidInputError(f"The description of block {label!r} must be text.")
        if self.max_tokens is not None:
            check_count(self.max_tokens, f"max_tokens of block {label!r}")
        if self.scope not in ("session", "user", "global") and not is_group_key(self.scope):
            raise _bad_scope(self)
        if not isinstance(self.writable, bool | None):
            raise InvalidInputError(f"writable of block {label!r} must be True, False or None.")
        can = abilities(self.provider, label)
        if Can.WRITE not in can and self.writable:
            raise InvalidInputError(f"Block {label!r} cannot be writable: its provider has no set.")
        if Can.LEARN in can and self.scope != "user":
            raise InvalidInputError(f'Block {label!r} holds facts, so it needs scope="user".')
        if is_owned(self.scope) and isinstance(self.provider, FileSkills | S3Text):
            raise InvalidInputError(
                f"Block {label!r} has scope={self.scope!r}, but {self.provider!r} is the same for "
                "all users. Leave the scope out, or pass a function that returns each one's "
                "provider."
            )


def is_owned(scope: str) -> bool:
    """Whether the blocks of a scope are a user's or a group's."""
    return scope == "user" or is_group_key(scope)


def _bad_scope(block: Block) -> InvalidInputError:
    return InvalidInputError(
        f"The scope of block {block.label!r} is 'session', 'user', 'global' or a key of "
        f"SessionMemory(groups=[...]), not {block.scope!r:.80}."
    )


def is_function(provider: object) -> bool:
    return callable(provider) and not isinstance(provider, type) and not hasattr(provider, "get")


def abilities(provider: object, label: str) -> Can:
    """What a provider can do. A function has every ability, unless it is annotated as text."""
    if provider is None:
        return Can.WRITE
    if isinstance(provider, str | PathLike):
        return Can.READ
    if isinstance(provider, InDatabase):
        return provider.can
    if is_function(provider):
        returns = getattr(provider, "__annotations__", {}).get("return")
        return Can.READ if returns in (str, str | None, "str", "str | None") else UNKNOWN
    if not accepts(getattr(provider, "get", None)):
        raise InvalidInputError(
            f"The provider of block {label!r} must be text, a Path, a function, or an instance "
            f"with a get() that takes no arguments, not {provider!r:.80}."
        )
    can = Can.READ
    for ability, method in ((Can.WRITE, "set"), (Can.SEARCH, "search"), (Can.LOAD, "load")):
        if callable(getattr(provider, method, None)):
            can |= ability
    return can


def model_abilities(block: Block, provider: object) -> Can:
    """What a model may do with a block, given its provider or the one that its function gave."""
    if block.writable is not None:
        writable = block.writable
    elif isinstance(provider, FileSkills | VectorStoreSearch):
        # In any other scope, all users read what a model writes there.
        writable = block.scope == "user"
    else:
        # Who reads what a provider of the program's own keeps is for the program to know.
        is_private = block.scope in ("session", "user")
        writable = is_private or not isinstance(provider, InDatabase | None)
    can = abilities(provider, block.label)
    return can if writable else can & ~Can.WRITE


def accepts(method: Any, *arguments: object) -> bool:
    try:
        inspect.signature(method).bind(*arguments)
    except (TypeError, ValueError):
        return False
    return True


def by_label(blocks: Iterable[Block], groups: Collection[str]) -> dict[str, Block]:
    found: dict[str, Block] = {}
    for block in blocks if isinstance(blocks, Iterable) else [None]:
        if not isinstance(block, Block):
            raise InvalidInputError(f"blocks must be a list of Block objects, not {blocks!r:.80}.")
        if is_group_key(block.scope) and block.scope not in groups:
            raise _bad_scope(block)
        # The prompt shows labels in capitals, so labels that differ only in case would clash.
        if any(label.upper() == block.label.upper() for label in found):
            raise InvalidInputError(f"Duplicate block label {block.label!r}. Labels must differ.")
        found[block.label] = block
    learning = [label for label, b in found.items() if Can.LEARN in abilities(b.provider, label)]
    if len(learning) > 1:
        raise InvalidInputError(f"Only one block may have Facts, but all of {learning} do.")
    return found
