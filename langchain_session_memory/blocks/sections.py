"""The text of the system prompt, and its place after the user's own."""

import re
from collections.abc import Callable

from langchain_session_memory.blocks.block import Block, Can

_RULE = "═" * 46
_LIKE_A_RULE = re.compile(r"═(?:[^\w\n]?═){2,}")  # Also with invisible characters between.


def section(block: Block, can: Can, text: str, count: Callable[[str], int]) -> str:
    """Empty for a block that has nothing to show and no tool."""
    if not can and not text.strip():
        return ""
    header = [block.label.upper()]
    if description := " ".join((block.description or "").split()):
        header.append(f"({description})")
    if block.max_tokens and not can.is_keyed:
        used = count(text)
        header.append(
            f"[{round(100 * used / block.max_tokens)}% — {used}/{block.max_tokens} tokens]"
        )
    tags = [
        tag for able, tag in ((Can.SEARCH, "[searchable]"), (Can.LOAD, "[loadable]")) if able in can
    ]
    header += tags or ["[writable]" if can else "[readonly]"]
    return "\n".join([_RULE, _plain(" ".join(header)), _RULE, _plain(text)]).rstrip("\n")


def _plain(text: str) -> str:
    """Only we draw rules, so that no text can pass for another block."""
    text = _LIKE_A_RULE.sub(lambda rule: rule[0].replace("═", "-"), text)
    return text.encode(errors="replace").decode()  # A lone surrogate would fail every request.
