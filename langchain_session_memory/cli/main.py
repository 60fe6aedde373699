"""The entry point. It must load without the `cli` extra."""

import io
import logging
import re
import sys
from collections.abc import Sequence

from ..errors import MissingExtraError, SessionMemoryError

_PASSWORD = re.compile(
    r"(://[^\s:/@]*:)\S+(?=@)|(password\s*=\s*)(?:'(?:\\.|[^'])*'|[^\s&]+)", re.IGNORECASE
)
_MAX_ERROR_CHARS = 2000
_SHARED_OPTIONS = ("--db", "--schema")


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        from typer import Abort

        # Importing a module of commands adds them to `app`.
        from . import facts, inspection, maintenance, owners  # noqa: F401
        from .options import app, one_line
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in ("typer", "rich"):
            raise
        print(MissingExtraError.of("The session-memory command", "cli"), file=sys.stderr)
        return 1

    # LangGraph's serde warns of each stored class of the user's, with advice meant for programs.
    logging.getLogger("langgraph.checkpoint.serde").setLevel(logging.ERROR)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A terminal may not be UTF-8.
    given = _command_first(list(sys.argv[1:] if arguments is None else arguments))
    try:
        return app(given or ["--help"], prog_name="session-memory", standalone_mode=False) or 0
    except Abort:
        message, status = "Nothing was changed. Pass --yes to go ahead without a question.", 1
    except (SessionMemoryError, OSError) as error:
        message, status = str(error), 1
    except Exception as error:
        # A usage error. Its class is Click's or Typer's, depending on Typer's version.
        if not hasattr(error, "format_message"):
            raise
        message, status = f"{error.format_message()} See --help.", 2
    print("Error:", one_line(_PASSWORD.sub(r"\1\2***", message), _MAX_ERROR_CHARS), file=sys.stderr)
    return status


def _command_first(arguments: list[str]) -> list[str]:
    """Move `--db` and `--schema` behind the command's name, since they may also come before it."""
    start = 0
    while start < len(arguments) and arguments[start].partition("=")[0] in _SHARED_OPTIONS:
        start += 1 if "=" in arguments[start] else 2
    return [*arguments[start : start + 1], *arguments[:start], *arguments[start + 1 :]]
