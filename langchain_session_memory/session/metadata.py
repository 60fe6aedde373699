"""The application's own JSON on a session or a node. No model is ever sent it."""

import json
from collections.abc import Mapping
from hashlib import blake2b
from typing import Any

from ..errors import InvalidInputError
from ..storage.codec import Codec
from ..tree.private_copy import is_plain
from ..tree.tree import Tree
from ..validation import check_depth

MAX_BYTES = 16 * 1024


def checked(values: object) -> dict[str, Any]:
    """A copy of a JSON object. Whatever JSON would change or cannot hold is refused."""
    if not isinstance(values, Mapping):
        raise InvalidInputError(f"Metadata is a dict, not {values!r:.80}.")
    check_depth(given := dict(values), "metadata")
    try:
        copy: dict[str, Any] = json.loads(json.dumps(given, allow_nan=False))
        if copy != given and not is_plain(given):
            raise ValueError("keys must be strings, and sequences lists")
    except (TypeError, ValueError) as error:
        raise InvalidInputError(f"Metadata must be JSON: {error}.") from error
    return copy


def read(codec: Codec, data: bytes | None) -> dict[str, Any]:
    values: dict[str, Any] = json.loads(codec.load(data, "the metadata")) if data else {}
    return values


def merge(tree: Tree, seq: int, values: Mapping[str, Any]) -> None:
    """Merge checked values into a node's metadata, or with `seq` 0 into the session's."""
    session = tree.session
    old = tree.metadata.of_nodes([seq]).get(seq) if seq else session.metadata
    merged = {k: v for k, v in {**read(tree.codec, old), **values}.items() if v is not None}
    compact = json.dumps(merged, ensure_ascii=False, separators=(",", ":"))
    if (size := len(compact.encode(errors="surrogatepass"))) > MAX_BYTES:
        raise InvalidInputError(
            f"The metadata would take {size:,} bytes as JSON, above the limit of {MAX_BYTES:,} "
            "(16 KB). Store large values elsewhere, and keep a reference here."
        )
    # As ASCII JSON any value survives any serde, a huge integer or half an emoji too.
    data = tree.codec.dump(json.dumps(merged)) if merged else None
    if not seq:
        session.metadata = data
        tree.metadata.set_tags(tags_of(merged, tree.codec.opaque))
    elif data:
        tree.metadata.put({seq: data}, wanted_tags(merged, tree.codec.opaque))
    else:
        tree.metadata.remove([seq])


def tags_of(values: Mapping[str, Any], opaque: bool) -> set[int]:
    """Sessions are found by hashes of their keys and values, since SQL cannot read those."""
    return {_tag(key, None) for key in values} | wanted_tags(values, opaque).keys()


def wanted_tags(values: Mapping[str, Any], opaque: bool) -> dict[int, bool]:
    """The tags that a filter asks for. For a value of None, the key's tag must be absent.

    The hash of an encrypted value would confirm a guess at it, so then only keys have tags.
    """
    return {_tag(k, None if opaque else v): v is not None for k, v in values.items()}


def holds(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    return all(_tag(key, stored.get(key)) == _tag(key, value) for key, value in wanted.items())


def _tag(key: str, value: Any) -> int:
    # JSON has one kind of number, so 1.0 must hash as 1.
    whole = json.loads(json.dumps(value), parse_float=_number)
    text = json.dumps([key, whole], sort_keys=True)
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest()) >> 1


def _number(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number
