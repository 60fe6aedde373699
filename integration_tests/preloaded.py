"""What each child of the fork server would otherwise load for itself."""

import gc
from contextlib import suppress

import psycopg  # noqa: F401
import sqlalchemy.dialects.postgresql
import sqlalchemy.dialects.sqlite  # noqa: F401
import tiktoken

with suppress(OSError):  # It is not in the cache, and the tests download nothing.
    tiktoken.get_encoding("o200k_base")

gc.freeze()
