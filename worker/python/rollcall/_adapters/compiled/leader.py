"""Keeps a rank from calling its framework's leader a moment before that listens.

Forked ranks get there at nearly the same time, and after a refused call gRPC waits for a second.
"""

from __future__ import annotations

import contextlib
import os
import socket
import time

# After this long, the framework's own retries take over.
MOST_SECONDS = 3.0
PAUSE_SECONDS = 0.005


def await_leader(address: str) -> None:
    """`address` is HOST:PORT, as the agent has given it. Rank 0 is the leader."""
    host, _, port = address.rpartition(":")
    deadline = time.monotonic() + MOST_SECONDS
    while os.environ["RANK"] != "0" and (left := deadline - time.monotonic()) > 0:
        with contextlib.suppress(OSError), socket.create_connection(
            (host.strip("[]"), int(port)), left
        ):
            return
        time.sleep(PAUSE_SECONDS)
