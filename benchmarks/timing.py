"""The mean cost of an action, for several contestants side by side, with the work it puts off."""

import time
from contextlib import ExitStack
from typing import NamedTuple

from benchmarks.harness import options, processes
from benchmarks.proxy import Proxy

TURNS = 50
"""A DeltaChannel writes its snapshot every 25 turns, so 50 cover two whole periods."""
_ROUND = 5


class Contestant(NamedTuple):
    workers: list
    """Generator functions, one for each process. Several processes take the actions in turn.

    A generator yields the next action, and a function that finishes what the actions have put off.
    The time that it takes to come up with them does not count.
    """
    proxy: Proxy | None = None


class Cost(NamedTuple):
    ms: float
    cpu_ms: float
    """Of all the process's threads. The database server's time is not in it."""
    round_trips: float


def side_by_side(contestants, turns=TURNS):
    """Each contestant's mean Cost.

    They take turns, five actions at a time, so that a drift in the machine's speed touches all
    alike. What a process does between its actions, and what is left to do at the end, is added.
    """
    turns = options.turns or turns
    with ExitStack() as stack:
        entrants = [_Entrant(contestant, stack) for contestant in contestants]
        for start in range(0, turns, _ROUND):
            for entrant in entrants:
                for number in range(start, min(start + _ROUND, turns)):
                    entrant.act(number)
        return [entrant.finish(turns) for entrant in entrants]


class _Entrant:
    """A contestant's processes, and the sum of what they have spent."""

    def __init__(self, contestant, stack):
        self._proxy, self._spent = contestant.proxy, []
        self._pools = [stack.enter_context(processes()) for _ in contestant.workers]
        for pool, worker in zip(self._pools, contestant.workers, strict=True):
            pool.submit(_start, worker).result()
            stack.callback(pool.submit, _stop)
        self._first_trip = self._trips()

    def _trips(self):
        return self._proxy.round_trips if self._proxy else 0

    def act(self, number):
        self._spent.append(self._pools[number % len(self._pools)].submit(_act).result())

    def _catch_up(self):
        return [pool.submit(_catch_up).result() for pool in self._pools], self._trips()

    def finish(self, turns):
        # Catching up has a cost even when nothing is due, which the second time measures.
        (due, trips), (idle, trips_again) = self._catch_up(), self._catch_up()
        ms, cpu_ms = (
            1000 * (sum(c[i] for c in self._spent + due) - sum(c[i] for c in idle)) / turns
            for i in (0, 1)
        )
        return Cost(ms, cpu_ms, (trips - self._first_trip - (trips_again - trips)) / turns)


def _start(worker):
    global _actions, _upcoming, _cpu_mark
    _actions = worker()
    _upcoming = next(_actions)
    _upcoming[1]()
    _cpu_mark = _other_threads()


def _act():
    global _upcoming, _cpu_mark
    spent = _timed(_upcoming[0])
    _upcoming = next(_actions)
    _cpu_mark = _other_threads()
    return spent


def _catch_up():
    return _timed(_upcoming[1])


def _timed(action):
    """Seconds and CPU seconds. Both include what other threads did since the last action."""
    global _cpu_mark
    meanwhile = _other_threads() - _cpu_mark
    cpu, start = time.process_time(), time.perf_counter()
    action()
    spent = time.perf_counter() - start + meanwhile, time.process_time() - cpu + meanwhile
    _cpu_mark = _other_threads()
    return spent


def _other_threads():
    return time.process_time() - time.thread_time()


def _stop():
    _actions.close()
