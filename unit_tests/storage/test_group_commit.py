"""Work that lingers shares the commit of the work that follows it."""

import time
from concurrent.futures import ThreadPoolExecutor

from langchain_session_memory.storage.group_commit import Batcher


def batcher_with_log():
    batches = []
    return Batcher(lambda _, works: batches.append(sorted(works)) or list(works)), batches


def test_work_that_lingers_is_committed_with_the_next():
    batcher, batches = batcher_with_log()
    with ThreadPoolExecutor(1) as pool:
        early = pool.submit(batcher.run, "t", "writes", 200)
        while not any(line.waiting for line in list(batcher._lines.values())):
            time.sleep(0.001)

        assert batcher.run("t", "checkpoint") == "checkpoint"
        assert early.result() == "writes"
    assert batches == [["checkpoint", "writes"]]


def test_work_that_nothing_follows_is_committed_alone():
    batcher, batches = batcher_with_log()

    assert batcher.run("t", "writes", 0.001) == "writes"
    assert batches == [["writes"]]
