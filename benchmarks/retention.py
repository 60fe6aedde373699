"""Whether checkpoints level off under `Retention`, and what a turn pays for it, or for tracing."""

import statistics
import time

from opentelemetry import trace
from opentelemetry.instrumentation.psycopg import PsycopgInstrumentor
from opentelemetry.sdk.trace import TracerProvider

from benchmarks.harness import apart, databases, milliseconds, options, table
from benchmarks.workload import LeasedTalker
from langchain_session_memory import Retention, SessionMemory
from langchain_session_memory.storage import inventory

SESSIONS, QUARTERS = 40, 4


def row(location, setting, turns):
    """Sessions take turns with no pause, so that pruning always competes with one."""
    if setting == "Traced":
        trace.set_tracer_provider(TracerProvider())
        PsycopgInstrumentor().instrument(skip_dep_check=True)
    retention = Retention(keep_checkpoints=10) if setting == "Retention" else None
    with SessionMemory(location, retention=retention) as memory:
        talker, costs, counts = LeasedTalker(memory), [], []
        began = time.monotonic()
        for number in range(1, turns + 1):
            costs.append(milliseconds(lambda name=number % SESSIONS: talker.turn(name)))
            if number % (turns // QUARTERS) == 0:
                counts.append(memory._trees.database.read(inventory.figures)["checkpoints"])
    longest = statistics.quantiles(costs, n=100)[-1]
    listed = ", ".join(f"{count:,}" for count in counts)
    return [listed, statistics.mean(costs), longest, time.monotonic() - began]


def main():
    turns = options.turns or 2000
    with databases() as kinds:
        rows = [
            [name, setting, *apart(row, new(), setting, turns)]
            for name, new in kinds.items()
            for setting in ("Neither", "Retention", "Traced")
        ]
    header = ["", "", "Checkpoints after each quarter", "Mean ms", "99th percentile", "Seconds"]
    table(f"{turns:,} leased turns over {SESSIONS} sessions", header, rows)
