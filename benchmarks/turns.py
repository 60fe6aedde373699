"""The cost of a turn and the disk that it takes, beside the official savers."""

import itertools
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import disk
from benchmarks.harness import databases, options, table
from benchmarks.proxy import Proxy
from benchmarks.timing import TURNS, Contestant, side_by_side
from benchmarks.workload import SAVERS, past_turns, talker_of

PLOT = Path(__file__).parent.parent / "docs" / "performance.png"


class Cell(NamedTuple):
    title: str
    messages: int = 0
    """The thread's mean length over the timed turns. With 0, each turn has a new thread."""
    deep: bool = False
    cold: bool = False
    workers: int = 1
    distant: bool = False
    leased: bool = False
    """Whether this package runs with its middleware, in `session.run()`."""


TIMED = {
    "new": Cell("New thread"),
    "100": Cell("100 messages", 100),
    "300": Cell("300 messages", 300),
    "1000": Cell("1,000 messages", 1000),
    "cold": Cell("1,000 messages, cold", 1000, cold=True),
    "alternating": Cell("1,000 messages, two processes in turn", 1000, workers=2),
    "leased-new": Cell("New thread, middleware and lease", leased=True),
    "leased-1000": Cell("1,000 messages, middleware and lease", 1000, leased=True),
    "deep-new": Cell("Deep agent, new thread", deep=True),
    "deep-1000": Cell("Deep agent, 1,000 messages", 1000, deep=True),
    "latency-new": Cell("New thread, 1 ms each way", distant=True),
    "latency-1000": Cell("1,000 messages, 1 ms each way", 1000, distant=True),
}
CELLS = (*TIMED, "disk-100", "disk-1000")


def warm_turns(saver, location, cell, past, worker):
    with talker_of(saver, location, cell.deep, cell.leased) as talker:
        talker.numbers = itertools.count(1_000_000 * (worker + 1))
        for _ in range(5):
            talker.turn(f"warm-up {worker}")
        talker.turn(before=() if worker else past_turns(past))
        for number in itertools.count():
            yield partial(talker.turn, "t" if cell.messages else number), talker.catch_up


def cold_turns(saver, location, cell, past, worker):
    """Each turn has a new saver, which has its connection but has never seen the thread."""
    with talker_of(saver, location, cell.deep) as talker:
        talker.turn(before=past_turns(past))
        numbers = talker.numbers
    for number in itertools.count():
        with talker_of(saver, location, cell.deep) as talker:
            talker.numbers = numbers
            talker.turn(number)
            talker.catch_up()
            yield partial(turn_and_catch_up, talker), lambda: None


def turn_and_catch_up(talker):
    """A saver that is closed after one turn has no later moment for the work that it put off."""
    talker.turn()
    talker.catch_up()


def measure(cell, savers, new):
    """The Cost of each saver that can run the cell."""
    if cell.cold or cell.workers > 1 or cell.distant:
        savers = [saver for saver in savers if saver != "floor"]
    if cell.deep:  # A deep agent brings its own DeltaChannel.
        savers = [saver for saver in savers if saver != "delta"]
    turns = options.turns or (TURNS if cell.messages else 2 * TURNS)
    # The thread starts short of its length, since each timed turn adds four messages.
    past = max(0, cell.messages // 4 - turns // 2 - 1)
    actions, contestants = cold_turns if cell.cold else warm_turns, []
    with ExitStack() as stack:
        for saver in savers:
            location = new()
            proxy = stack.enter_context(Proxy(location)) if cell.distant else None
            worker = partial(actions, saver, proxy.url if proxy else location, cell, past)
            contestants.append(Contestant([partial(worker, n) for n in range(cell.workers)], proxy))
        return dict(zip(savers, side_by_side(contestants, turns), strict=True))


def report(title, field, costs, savers):
    rivals = [saver for saver in ("stock", "delta") if {saver, "ours"} <= {*savers}]
    rows = []
    for name, row in costs.items():
        found = {saver: getattr(cost, field) for saver, cost in row.items()}
        if any(found.values()):
            ratios = (f"{found[r] / found['ours']:.2f}×" if r in found else "" for r in rivals)
            rows.append([TIMED[name].title, *(found.get(saver, "") for saver in savers), *ratios])
    if rows:
        header = ["", *map(SAVERS.get, savers), *(f"{SAVERS[r]} ÷ this package" for r in rivals)]
        table(title, header, rows)


def plot(costs, sizes):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    names = ("new", "100", "300", "1000")
    for (saver, label), colour in zip(SAVERS.items(), ("C7", "C0", "C3", "C1"), strict=True):
        times = [costs[name][saver].ms for name in names]
        left.plot([TIMED[name].messages for name in names], times, "o-", label=label, color=colour)
        if found := sizes.get(("SQLite", saver)):
            right.loglog([4 * turns for turns in found], [*found.values()], "o-", color=colour)
    left.set(title="One turn, SQLite", xlabel="messages", ylabel="ms", ylim=0)
    right.set(title="File size, SQLite", xlabel="messages", ylabel="MB")
    left.legend(frameon=False)
    figure.savefig(PLOT, dpi=110)


def main():
    names = options.cell or CELLS
    savers = [saver for saver in SAVERS if saver in (options.saver or SAVERS)]
    costs, sizes = {}, {}
    with databases() as kinds:
        for kind, new in kinds.items():
            costs[kind] = {
                name: measure(cell, savers, new)
                for name, cell in TIMED.items()
                if name in names and not (cell.distant and kind == "SQLite")
            }
            report(f"{kind}: one turn, mean ms", "ms", costs[kind], savers)
            report(f"{kind}: one turn, mean CPU ms", "cpu_ms", costs[kind], savers)
            report(f"{kind}: round trips a turn", "round_trips", costs[kind], savers)
        if "disk-100" in names or "disk-1000" in names:
            sizes = disk.measure(kinds, savers, 1000 if "disk-1000" in names else 100)
    if not (options.cell or options.saver or options.turns) and "SQLite" in costs:
        plot(costs["SQLite"], sizes)
