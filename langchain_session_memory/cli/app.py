"""The commands, in the order in which the help lists them."""

from collections.abc import Callable

import typer

from langchain_session_memory.cli import inspection, maintenance, transfer

_COMMANDS: dict[str, Callable[..., None]] = {
    "list": inspection.list_sessions,
    "show": inspection.show,
    "calls": inspection.list_calls,
    "tree": inspection.draw_tree,
    "search": inspection.search,
    "blocks": inspection.show_blocks,
    "user": maintenance.user,
    "stats": inspection.stats,
    "export": transfer.export,
    "import": transfer.import_,
    "erase": maintenance.erase,
    "prune": maintenance.prune,
    "reindex": maintenance.reindex,
    "check": maintenance.check,
    "migrate": maintenance.migrate,
}

app = typer.Typer(
    help="Look inside, move and maintain a langchain-session-memory database.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _name, _command in _COMMANDS.items():
    app.command(_name)(_command)
