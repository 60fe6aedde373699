"""The commands, in the order in which the help lists them."""

from collections.abc import Callable

import typer

from langchain_session_memory.cli import moving, reading, upkeep

_COMMANDS: dict[str, Callable[..., None]] = {
    "list": reading.list_sessions,
    "show": reading.show,
    "tree": reading.draw_tree,
    "search": reading.search,
    "blocks": reading.show_blocks,
    "stats": reading.stats,
    "export": moving.export,
    "import": moving.import_,
    "prune": upkeep.prune,
    "reindex": upkeep.reindex,
    "check": upkeep.check,
    "migrate": upkeep.migrate,
}

app = typer.Typer(
    help="Look inside, move and maintain a langchain-session-memory database.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _name, _command in _COMMANDS.items():
    app.command(_name)(_command)
