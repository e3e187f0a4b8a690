"""The pool on which gRPC runs calls."""

import sys
import threading

from offramp_controller.service.thread_pool import ThreadPool
from real_site import until


def threads(name):
    return sum(thread.name == name for thread in threading.enumerate())


def test_calls_beyond_its_threads_wait_in_order_and_its_threads_end_with_it():
    pool, gates, begun = ThreadPool(2, "ordered"), [threading.Event() for _ in range(5)], []
    for number, gate in enumerate(gates):
        pool.submit(lambda number, gate: (begun.append(number), gate.wait()), number, gate)
    for number, gate in enumerate(gates[:3]):
        until(lambda number=number: len(begun) == number + 2)
        gate.set()
    pool.shutdown()
    assert threads("ordered") == 2
    for gate in gates:
        gate.set()
    until(lambda: not threads("ordered"))
    assert begun[2:] == [2, 3, 4]


def test_each_callback_runs_once_whether_its_call_ends_before_it_is_added_or_after():
    pool, gate, done = ThreadPool(4, "callbacks"), threading.Event(), []
    slow, quick = pool.submit(gate.wait), pool.submit(sys.exit)
    slow.add_done_callback(done.append)
    quick.add_done_callback(done.append)
    until(lambda: done == [quick])
    gate.set()
    calls = [pool.submit(int) for _ in range(2000)]
    for call in calls:
        call.add_done_callback(done.append)
    pool.shutdown()
    until(lambda: not threads("callbacks"))
    assert sorted(map(id, done)) == sorted(map(id, [slow, quick, *calls]))
