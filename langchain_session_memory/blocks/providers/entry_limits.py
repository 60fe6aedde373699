"""The limits on the entries of a searchable block, wherever they are kept."""

from langchain_session_memory.errors import RefusedError

MAX_RESULTS, MAX_RESULT_CHARS, MAX_KEY_CHARS = 5, 2000, 255


def check_entry_key(key: str) -> None:
    if not key.strip() or not key.isprintable() or len(key) > MAX_KEY_CHARS:
        raise RefusedError(f"Give a key of 1 to {MAX_KEY_CHARS} characters, on one line.")
