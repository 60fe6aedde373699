"""Turn time and disk use against conversation length, beside the official savers."""

import itertools
from pathlib import Path

from deepagents import create_deep_agent

from benchmarks.harness import apart, databases, disk_bytes, side_by_side, table
from benchmarks.workload import Talker, past_turns, saver_of

NAMES = {
    "floor": "floor",
    "ours": "this package",
    "stock": "official saver",
    "delta": "official saver, DeltaChannel",
}
LENGTHS = (0, 100, 300, 1000)
DISK_TURNS = {
    "ours": (10, 30, 100, 300, 1000),
    "stock": (10, 30, 100),
    "delta": (10, 30, 100, 300, 1000),
}
PLOT = Path(__file__).parent.parent / "docs" / "performance.png"


def a_turn(contestant, location, length, deep=False):
    with saver_of(contestant, location) as saver:
        options = {"build": create_deep_agent} if deep else {"delta": contestant == "delta"}
        talker, names = Talker(saver, **options), itertools.count()
        for _ in range(5):
            talker.turn(next(names))
        if length:
            talker.turn(before=past_turns(length // 4 - 1))
        yield talker.turn if length else lambda: talker.turn(next(names))


def turn_times(names, lengths, new, deep=False):
    columns = [side_by_side(a_turn, [(name, new(), n, deep) for name in names]) for n in lengths]
    return dict(zip(names, zip(*columns, strict=True), strict=True))


def disk_megabytes(contestant, location):
    sizes, done = [], 0
    for turns in DISK_TURNS[contestant]:
        with saver_of(contestant, location) as saver:
            talker = Talker(saver, delta=contestant == "delta")
            talker.numbers = itertools.count(done)
            for _ in range(done, turns):
                talker.turn()
        done = turns
        sizes.append(disk_bytes(location) / 1e6)
    return sizes


def plot(times, sizes):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    for (contestant, label), colour in zip(NAMES.items(), ("C7", "C0", "C3", "C1"), strict=True):
        left.plot(LENGTHS, times[contestant], "o-", label=label, color=colour)
        if contestant in sizes:
            messages = [4 * turns for turns in DISK_TURNS[contestant]]
            right.loglog(messages, sizes[contestant], "o-", color=colour)
    left.set(title="One turn, SQLite", xlabel="messages", ylabel="ms", ylim=0)
    right.set(title="File size, SQLite", xlabel="messages", ylabel="MB")
    left.legend(frameon=False)
    figure.savefig(PLOT, dpi=110)


def main():
    with databases() as kinds:
        for kind, new in kinds.items():
            times = turn_times(NAMES, LENGTHS, new)
            rows = [[NAMES[name], *row] for name, row in times.items()]
            table(f"{kind}: one turn in ms, by messages in state", ["", *LENGTHS], rows)

            deep = turn_times(("ours", "stock"), (0, 100, 1000), new, deep=True)
            rows = [[NAMES[name], *row] for name, row in deep.items()]
            table(f"{kind}: a deep agent's turn in ms", ["", 0, 100, 1000], rows)

            sizes = {name: apart(disk_megabytes, name, new()) for name in DISK_TURNS}
            rows = [[NAMES[name], *(f"{size:.2f}" for size in row)] for name, row in sizes.items()]
            table(f"{kind}: MB on disk, by turns", ["", *DISK_TURNS["ours"]], rows)
            if kind == "SQLite":
                plot(times, sizes)
