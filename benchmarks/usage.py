"""Reading a month of one owner's usage, in a ledger that holds more."""

import random
from datetime import UTC, datetime, timedelta
from functools import partial

from benchmarks.harness import databases, median_ms, options, table
from langchain_session_memory import SessionMemory
from langchain_session_memory.storage.tables import usage
from langchain_session_memory.times import now

MONTH = 30 * 86_400 * 10**6
TOGETHER = 2000


def fill(memory, calls):
    """One group makes so many calls in each of two months. One user makes a hundredth of them."""
    trees, rng, end = memory._trees, random.Random(1), now()

    def add(numbers, tx):
        for number in numbers:
            tokens = rng.randrange(9000)
            report = {"input_tokens": tokens, "output_tokens": 90, "total_tokens": tokens + 90}
            report["input_token_details"] = {"cache_read": tokens // 2, "audio": 0}
            time = end - 2 * MONTH + number * MONTH // calls
            owners = {"user_id": f"user{number % 100}", "tenant_id": "acme"}
            spent = usage.Spent(time, number, f"model{number % 3}", "agent", report)
            usage.add(tx, trees.codec, usage.Account.all_of(owners), [spent])

    for start in range(0, 2 * calls, TOGETHER):
        trees.database.write(None, partial(add, range(start, min(start + TOGETHER, 2 * calls))))


def times(location, calls):
    with SessionMemory(location, groups=["tenant_id"]) as memory:
        fill(memory, calls)
        owners = memory.user("user1"), memory.group("tenant_id", "acme")
        periods = [datetime.now(UTC) - timedelta(days) for days in (1, 30)]
        return [median_ms(partial(o.usage, since), 21) for o in owners for since in periods]


def main():
    with databases() as kinds:
        table(
            "Reading usage, median ms",
            ["", "Calls a month", "A user's day", "Month", "The group's day", "Month"],
            [
                (name, f"{calls:,}", *times(new(), calls))
                for name, new in kinds.items()
                for calls in options.stored or (100_000,)
            ],
        )
