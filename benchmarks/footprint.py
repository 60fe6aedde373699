"""Resident memory while serving many sessions, and while paging through a long transcript."""

import os
import tempfile
from pathlib import Path

from benchmarks.flat import fill
from benchmarks.harness import apart, table
from benchmarks.workload import Talker, past_turns
from langchain_session_memory import SessionMemory

SESSIONS = (250, 500, 1000, 1500, 2000)


def resident_megabytes():
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def serving(location):
    with SessionMemory(location) as memory:
        talker = Talker(memory.checkpointer, middleware=[memory.middleware()])
        talker.turn("warm-up")
        base, growth = resident_megabytes(), []
        for number in range(1, SESSIONS[-1] + 1):
            talker.turn(number, past_turns(24, number * 24))
            if number in SESSIONS:
                growth.append(resident_megabytes() - base)
    return growth


def paging(location):
    with SessionMemory(location) as memory:
        session = memory.session("t")
        page = session.transcript(limit=100)
        base = peak = resident_megabytes()
        count = 0
        while page:
            count += len(page)
            page = session.transcript(limit=100, before=page[0].id)
            peak = max(peak, resident_megabytes())
    return count, peak - base


def main():
    with tempfile.TemporaryDirectory() as folder:
        growth = apart(serving, f"{folder}/many.db")
        table("Growth in MiB, by sessions of 100 messages served", SESSIONS, [growth])
        apart(fill, f"{folder}/long.db", 100_000)
        table("Paging", ["messages", "growth in MiB"], [apart(paging, f"{folder}/long.db")])
