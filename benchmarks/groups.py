"""Listing a group's newest sessions, when all of them are older than everyone else's."""

from benchmarks.harness import databases, median_ms, options, table
from langchain_session_memory import SessionMemory
from langchain_session_memory.storage.tables import sessions

TOGETHER = 1000


def fill(memory, stored):
    """A tenth are the large group's, 50 the small one's, and each other group has 100."""

    def add(numbers, tx):
        for number in numbers:
            row = sessions.lock_or_create(tx, f"s{number}")
            before = row.copy()
            tenant = "small" if number < 50 else "large" if number < stored // 10 else number // 100
            row.claim(f"user{number // 10}", {"tenant_id": str(tenant)})
            sessions.save(tx, row, before)

    for start in range(0, stored, TOGETHER):
        numbers = range(start, min(start + TOGETHER, stored))
        memory._trees.database.write(None, lambda tx, numbers=numbers: add(numbers, tx))


def times(location, stored):
    with SessionMemory(location, groups=["tenant_id"]) as memory:
        fill(memory, stored)
        listings = [memory.group("tenant_id", name).sessions for name in ("small", "large")]
        return [median_ms(listing, 21) for listing in (*listings, memory.sessions)]


def main():
    with databases() as kinds:
        table(
            "Listing 50 sessions, median ms",
            ["Database", "Sessions", "A group of 50", "A group with a tenth", "Everyone's"],
            [
                (name, f"{stored:,}", *times(new(), stored))
                for name, new in kinds.items()
                for stored in options.stored or (1000, 100_000)
            ],
        )
