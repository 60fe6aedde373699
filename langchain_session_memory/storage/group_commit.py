"""Group commit: writes that arrive while one is committing share the next commit."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

W = TypeVar("W")


class _Job(Generic[W]):
    def __init__(self, work: W) -> None:
        self.work = work
        self.done = False
        self.result: Any = None
        self.error: Exception | None = None


class _Line(Generic[W]):
    def __init__(self) -> None:
        self.turn = threading.Lock()
        self.waiting: list[_Job[W]] = []
        self.users = 0


class Batcher(Generic[W]):
    """Queues work by name, and commits each queue in batches on the thread of one caller."""

    def __init__(self, commit: Callable[[Sequence[W]], list[Any]]) -> None:
        self._commit = commit
        self._lock = threading.Lock()
        self._lines: dict[Hashable, _Line[W]] = {}

    def run(self, name: Hashable, work: W) -> Any:
        job = _Job(work)
        with self._lock:
            line = self._lines.get(name) or self._lines.setdefault(name, _Line())
            line.waiting.append(job)
            line.users += 1
        try:
            with line.turn:
                if not job.done:
                    with self._lock:
                        others = [other for other in line.waiting if other is not job]
                        line.waiting = []
                    self._attempt([job, *others])
                    if not job.done:
                        self._attempt([job])
        finally:
            with self._lock:
                line.users -= 1
                if job in line.waiting:
                    line.waiting.remove(job)
                if not line.users:
                    del self._lines[name]
        if job.error:
            raise job.error
        return job.result

    def _attempt(self, jobs: list[_Job[W]]) -> None:
        # When a batch fails its jobs stay undone, and each caller runs its own again on its turn.
        try:
            results = self._commit([job.work for job in jobs])
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].error, jobs[0].done = error, True
        else:
            for job, result in zip(jobs, results, strict=True):
                job.result, job.done = result, True
