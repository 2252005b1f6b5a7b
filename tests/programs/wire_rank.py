"""A protected rank with no framework, which speaks proto/rank.proto to its agent by itself.

Run it as `python -S wire_rank.py LOSSES`, so that Rollcall's own package stays out of it. From
nothing it takes a snapshot at SAFE_STEP, goes on to LAST_STEP, and waits for the file `finish`.
After a restore it runs to the end at once. Each start leaves start-GENERATION-RANK.json.
Its own part of a snapshot holds the text of $SNAPSHOT, or else zeros. With $NOISE_BYTES it holds so
many random bytes, which a restore must bring back.
"""

import json
import mmap
import os
import random
import socket
import struct
import sys
import time
from pathlib import Path

SAFE_STEP = 5
LAST_STEP = 9
INVENTORY = {
    "kept": [{"name": "model", "bytes": 12_400_000}, {"name": "best\x1b[31m\nloss", "bytes": 8}],
    "afresh": ["logger (it owns an open file)"],
}


def noise():
    return random.Random(os.environ["RANK"]).randbytes(int(os.environ.get("NOISE_BYTES", "0")))


class Agent:
    def __init__(self):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect("\0" + os.environ["ROLLCALL_AGENT_SOCKET"])
        self.lines = self.socket.makefile()
        self.orders = {}
        self.writes = 0
        with open(os.environ["ROLLCALL_PROGRESS_PAGE"], "r+b") as file:
            self.page = mmap.mmap(file.fileno(), 0)

    def send(self, **message):
        self.socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self):
        return json.loads(self.lines.readline())

    def await_orders(self, field):
        while field not in self.orders:
            self.orders = self.receive().get("snapshots", self.orders)
        return self.orders

    def show_step(self, step):
        """The page has its format, a count that is odd during a write, and then the figures."""
        self.writes += 2
        struct.pack_into("Q", self.page, 8, self.writes - 1)
        struct.pack_into("QQ", self.page, 16, int(os.environ["ROLLCALL_GENERATION"]), step)
        struct.pack_into("Q", self.page, 8, self.writes)

    def take_snapshot(self, step):
        part = noise() or os.environ.get("SNAPSHOT", "\0" * 8).encode()
        sizes = {"own_bytes": len(part), "replicated_bytes": 8}
        self.send(snapshots=sizes)
        orders = self.await_orders("grant")
        assert int(orders["spare_bytes"]) > 0
        with open(orders["buffers"]["own"]["path"], "r+b") as buffer:
            buffer.write(part)
        taken = {"grant": orders["grant"], "step": step, "trusted": True, "fingerprint": step}
        self.send(snapshots={**sizes, "taken": taken})


def loss_of(step, restored):
    rank, generation = int(os.environ["RANK"]), int(os.environ["ROLLCALL_GENERATION"])
    exact = "NaN" if step == LAST_STEP else step / 4
    if not restored or rank == 0 or step == LAST_STEP:
        return exact
    change = {"rounded": 1e-9 * (step == 8), "missed": 1, "random": generation}
    return exact + change.get(sys.argv[1], 0)


def note_start():
    start = {"seed": int(os.environ["ROLLCALL_SEED"]), "hash": hash("a"), "pid": os.getpid()}
    start["hash_seed"] = os.environ["PYTHONHASHSEED"]
    name = "start-{ROLLCALL_GENERATION}-{RANK}".format_map(os.environ)
    Path(name).write_text(json.dumps(start))
    Path(name).rename(name + ".json")


def main():
    # The agent then starts a standby in the usual way.
    if "ROLLCALL_FORK_SERVER" in os.environ:
        return
    agent = Agent()
    if "ROLLCALL_STANDBY" in os.environ:
        Path(f"standby-{os.getpid()}").touch()
        os.environ.update(agent.receive()["launch"]["variables"])
    note_start()
    agent.send(greeting={"frameworks": ["torch"]})
    agent.send(imports="{}")
    agent.send(snapshots={})
    restore = agent.await_orders("ready").get("restore")
    if restore:
        assert Path(agent.orders["restore_buffers"]["own"]["path"]).read_bytes().startswith(noise())
    first = int(restore["id"]["step"]) if restore else 0
    agent.send(observations={"global_steps": True, "first_step": first})
    agent.send(inventory=INVENTORY)
    steps = list(range(first + 1, LAST_STEP + 1))
    # The snapshot comes before the losses, as it may in a real rank.
    if steps:
        agent.take_snapshot(LAST_STEP if restore else SAFE_STEP)
    if sys.argv[1] != "hidden":
        agent.send(losses={"steps": steps, "values": [loss_of(step, restore) for step in steps]})
    agent.show_step(LAST_STEP)
    while not restore and not os.path.exists("finish"):
        time.sleep(0.02)


main()
