"""The benchmarks' instruments, on which every published figure depends."""

import threading
import time
from functools import partial

import psycopg

from benchmarks.proxy import Proxy
from benchmarks.timing import Contestant, side_by_side

WORK_SECONDS = 0.02


def test_the_proxy_counts_statements_that_are_sent_together_once(postgres_url):
    with Proxy(postgres_url) as proxy, psycopg.connect(proxy.url, autocommit=True) as connection:
        start = proxy.round_trips
        for _ in range(3):
            connection.execute("SELECT 1")
        connection.execute("SELECT 1; SELECT repeat('x', 5000000); SELECT 3")
        assert proxy.round_trips - start == 4


def work():
    end = time.thread_time() + WORK_SECONDS
    while time.thread_time() < end:
        pass


def putting_off(is_threaded):
    due = []

    def act():
        due.append(threading.Thread(target=work))
        if is_threaded:
            due[-1].start()

    def catch_up():
        while due:
            due.pop().join() if is_threaded else due.pop().run()

    while True:
        yield act, catch_up


def test_work_that_is_put_off_or_left_to_a_thread_counts():
    contestants = [Contestant([partial(putting_off, threaded)]) for threaded in (False, True)]
    for cost in side_by_side(contestants, turns=6):
        assert cost.cpu_ms > 900 * WORK_SECONDS
