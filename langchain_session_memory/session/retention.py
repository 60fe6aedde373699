"""Retention: dropping old checkpoints, or idle sessions, across the store."""

from collections import defaultdict
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial

from langchain_session_memory.checkpoints import prune
from langchain_session_memory.erasure.delete import delete_session, destroy_if
from langchain_session_memory.errors import InvalidInputError, ProviderError
from langchain_session_memory.langgraph_compat import NS_END
from langchain_session_memory.storage.tables import sessions
from langchain_session_memory.storage.tables.checkpoints import Link
from langchain_session_memory.times import to_micros
from langchain_session_memory.tree.tree import Tree
from langchain_session_memory.tree.unit_of_work import Progress, Trees
from langchain_session_memory.validation import check_count


def prune_checkpoints(trees: Trees, keep: int, dry_run: bool, progress: Progress = iter) -> int:
    check_count(keep, "keep")

    def work(tree: Tree) -> int:
        choose = _older_than_newest(tree, keep)
        if dry_run:
            return sum(len(dropped) for _, _, dropped in prune.chosen(tree, choose))
        return prune.drop(tree, choose)

    run = trees.read if dry_run else partial(trees.write, create=False)
    return sum(run(name, work) or 0 for name in progress(trees.database.read(sessions.ids)))


def _older_than_newest(tree: Tree, keep: int) -> prune.Choice:
    """Keep the newest root checkpoints, and those of the subgraphs that have run since."""
    spaces: dict[str, list[str]] = defaultdict(list)
    for link in tree.checkpoints.links():
        if not link.pruned:
            spaces[link.ns].append(link.id)
    oldest_kept = min(spaces[""][-keep:], default="")

    def choose(links: list[Link]) -> list[Link]:
        # A colon marks a namespace that served one task. Other subgraphs use their state again.
        finished = links and NS_END in links[-1].ns and links[-1].id < oldest_kept
        return links if finished else links[:-keep]

    return choose


def prune_sessions(
    trees: Trees,
    idle_for: timedelta,
    dry_run: bool,
    forget: Callable[[str], None],
    progress: Progress = iter,
) -> list[str]:
    """`forget` deletes what a session has outside the database.

    If it fails, that session stays, and the error is raised once the others are deleted.
    """
    if not isinstance(idle_for, timedelta) or idle_for < timedelta(0):
        raise InvalidInputError(f"idle_for must be a timedelta of 0 or more, not {idle_for!r}.")
    since = max(to_micros(datetime.now(UTC)) - idle_for // timedelta(microseconds=1), 0)
    idle = trees.database.read(partial(sessions.ids, idle_since=since))
    if dry_run:
        return idle

    def is_idle(tree: Tree) -> bool:
        return tree.session.updated_at < since

    deleted, failures = [], []
    for name in progress(idle):
        try:
            if trees.read(name, is_idle):
                forget(name)
        except (InvalidInputError, ProviderError) as error:
            failures.append(error)
        else:
            deleted += [name] if destroy_if(trees, name, delete_session, is_idle) else []
    trees.database.empty_log()
    if failures:
        raise failures[0]
    return deleted
