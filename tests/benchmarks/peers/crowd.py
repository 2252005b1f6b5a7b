"""Runs a barrier's server, or times its clients: `PROGRAM serve|time PORT CLIENTS`."""

import mmap
import multiprocessing
import os
import sys
import threading
import time
from pathlib import Path
from statistics import median

WARM_UP = 10
BARRIERS = 40
# The clients block, so each needs a thread. Few share a process, and so an interpreter lock.
PROCESSES = 8


def sockets_of(process):
    return sum("socket:" in os.readlink(x) for x in Path(f"/proc/{process.pid}/fd").iterdir())


def time_barriers(connect, port, clients):
    """The median time from one barrier's last release to the next one's."""
    rounds, forks = WARM_UP + BARRIERS, multiprocessing.get_context("fork")
    released = memoryview(mmap.mmap(-1, 8 * rounds * clients)).cast("d")
    finished = forks.Semaphore(0)

    def client(index):
        barrier = connect(port, index, clients)
        for number in range(rounds):
            barrier(f"barrier-{number}")
            released[number * clients + index] = time.monotonic()
        finished.release()
        threading.Event().wait()

    def host(first):
        for index in range(first, clients, PROCESSES):
            threading.Thread(target=client, args=[index]).start()

    hosts = [forks.Process(target=host, args=[first], daemon=True) for first in range(PROCESSES)]
    for process in hosts:
        process.start()
    assert all(finished.acquire(timeout=100) for _ in range(clients)), "a client did not finish"
    assert sum(map(sockets_of, hosts)) >= clients, "clients shared a connection"
    for process in hosts:
        process.kill()
    ends = [max(released[number * clients :][:clients]) for number in range(WARM_UP - 1, rounds)]
    return median(later - earlier for earlier, later in zip(ends, ends[1:]))


def main(serve, connect):
    """`serve` gives the running server, and `connect` a client's function of a barrier's name."""
    role, port, clients = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    if role == "time":
        print("seconds", time_barriers(connect, port, clients), flush=True)
        return
    _server = serve(port, clients)
    print("serving", flush=True)
    threading.Event().wait()
