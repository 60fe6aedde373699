"""The commands on the facts that are learned about users."""

import os
import sys
from dataclasses import asdict
from pkgutil import resolve_name
from typing import Annotated

import typer
from langchain.chat_models import init_chat_model

from ..blocks.block import Block
from ..blocks.facts import Fact, Facts
from ..errors import InvalidInputError, NotFoundError
from .options import (
    Db,
    Json,
    Schema,
    UserOption,
    Yes,
    app,
    confirm,
    counted,
    local_time,
    one_line,
    opened,
    say,
    say_json,
    say_table,
)


@app.command()
def facts(
    user_id: Annotated[str, typer.Argument(metavar="USER", help="A user's id.")],
    db: Db,
    schema: Schema = None,
    as_json: Json = False,
    replaced: Annotated[bool, typer.Option("--replaced", help="Also those that gave way.")] = False,
    forget: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Destroy this fact. It can be repeated.")
    ] = None,
    yes: Yes = False,
) -> None:
    """List a user's facts with their sources, or forget some."""
    with opened(db, schema) as memory:
        user = memory.user(user_id)
        if forget:
            what = counted(len(set(forget)), "facts")
            for fact in (f for f in user.facts(replaced=True) if f.id in forget and not yes):
                say(one_line(f"{fact.id}: {fact.text}"))
            confirm(f"Forget {what} of user {user_id!r}, and keep the sources private?", yes)
            user.forget(forget)
            say(f"Forgot {what}.")
            return
        found = user.facts(replaced)
    if as_json:
        say_json(list(map(asdict, found)))
    elif not found:
        say(one_line(f"User {user_id!r} has no facts."), err=True)
    else:
        headings = ["Id", "Said", "Fact", "Sources", *(["Replaced by"] if replaced else [])]
        say_table(headings, (_cells(fact)[: len(headings)] for fact in found))


def _cells(fact: Fact) -> list[str | None]:
    sources = ", ".join(map(" ".join, fact.sources))
    return [fact.id, local_time(fact.created_at), fact.text, sources, fact.replaced_by]


@app.command()
def learn(
    db: Db,
    schema: Schema = None,
    model: Annotated[
        str | None, typer.Option(metavar="PROVIDER:NAME", help="The chat model that extracts.")
    ] = None,
    extractor: Annotated[
        str | None,
        typer.Option(metavar="MODULE:NAME", help="Your program's Facts, chat model or function."),
    ] = None,
    user_id: UserOption = None,
) -> None:
    """Read all that is unread for facts, old and imported chats too. The model calls cost money."""
    if (model is None) == (extractor is None):
        raise typer.BadParameter("Pass either --model or --extractor.")
    try:
        if extractor:
            sys.path.append(os.getcwd())
        found = resolve_name(extractor) if extractor else init_chat_model(str(model))
    except Exception as error:  # Each model provider has its own error for a missing key.
        raise InvalidInputError(f"Cannot load {model or extractor}: {error}") from error
    provider = found if isinstance(found, Facts) else Facts(found)
    with opened(db, schema, blocks=[Block("facts", scope="user", provider=provider)]) as memory:
        if user_id is not None and not memory.sessions(user_id=user_id, limit=1):
            raise NotFoundError(f"User {user_id!r} has no sessions. See `session-memory list`.")
        say(f"Learned {counted(memory.learn_for(user_id), 'facts')}.")
