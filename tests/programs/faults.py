"""Planted faults, and the result, of the scripts that test protection.

FAULTS lists them as KIND:RANKS:STEP. Each strikes after that step, in a generation of its own.
"""

import functools
import hashlib
import json
import os
import signal
import sys
import time
from pathlib import Path

RANK = os.environ.get("RANK", "0")
GENERATION = int(os.environ.get("ROLLCALL_GENERATION", "0"))
FAULTS = os.environ.get("FAULTS", "").split(",")
FAULT = FAULTS[GENERATION - 1] if 0 < GENERATION <= len(FAULTS) else ""
# A late kill is sure to lose this many, which gives the replay check steps to compare.
LOST_STEPS = 3


def client():
    return getattr(sys.modules.get("rollcall._snapshot.client"), "Client", None)


@functools.cache
def make_snapshots_seem_free():
    """Then they are due at every step, however busy this machine is. Gives the clients in use."""
    send, clients = client()._send, set()

    def send_as_free(self, **fields):
        clients.add(self)
        send(self, **{**fields, "cost_seconds": 1e-6, "step_seconds": 10})

    client()._send = send_as_free
    return clients


def await_room_for_snapshot(each):
    """The agent grants the next snapshot once the last one has been settled."""
    deadline = time.monotonic() + 20
    while "taken" in each._last_status or each.orders.buffers:
        if each._has_grant() or each.is_stopping() or time.monotonic() > deadline:
            return
        each._rank.read_orders(wait=True, timeout=0.1)


def after_step(step):
    """Each of the last steps before a fault is snapshot, so that a test knows what is restored."""
    clients = make_snapshots_seem_free() if FAULT and client() else ()
    kind, ranks, at = (FAULT or "none::0").split(":")
    is_near = int(at) - 8 < step <= int(at)
    if GENERATION and (kind == "none" or step <= int(at)) and not os.path.exists("hurry"):
        time.sleep(float(os.environ.get("PAUSE", "0.1" if is_near else "0")))
    for each in list(clients) if is_near and kind != "wait" else ():
        await_room_for_snapshot(each)
    if kind == "late-kill" and step == int(at) - LOST_STEPS:
        client().wants_draft = lambda *_: False
    if step != int(at) or (ranks != "all" and RANK not in ranks):
        return
    if kind in ("wait", "wait-when-safe"):
        Path(f"waiting-{RANK}").touch()
        while not os.path.exists("go") and not os.path.exists(f"go-{GENERATION}"):
            time.sleep(0.02)
    elif kind == "wait-for-stop":
        Path(f"waiting-{RANK}").touch()
        while not any(each.is_stopping() for each in clients):
            time.sleep(0.02)
    elif kind in ("kill", "late-kill"):
        os.kill(os.getpid(), signal.SIGKILL)
    elif kind == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif kind == "stall":
        time.sleep(3600)
    else:
        raise ValueError(f"bad sample at step {step}")


def add_unreadable_weight(model):
    import torch

    model.register_buffer("packed", torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8))


def digest(tensors):
    import torch

    found = hashlib.sha256()
    for tensor in tensors:
        data = (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()
        found.update(data.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes())
    return found.hexdigest()


def without_times(history):
    timed = ("runtime", "per_second", "_time")
    # As text, since a NaN is not equal to itself.
    return [{x: str(y) for x, y in entry.items() if not x.endswith(timed)} for entry in history]


def leave_values(tensors):
    """For a comparison that allows for rounding."""
    values = {name: each.flatten()[:64].tolist() for name, each in tensors.items()}
    Path(f"values-{RANK}.json").write_text(json.dumps(values))


def report(model, **more):
    """Leaves a digest of this rank's weights and buffers, with whatever else should match."""
    weights = digest(model.state_dict().values())
    leave_values({x: getattr(each, "_local_tensor", each) for x, each in model.named_parameters()})
    Path(f"result-{RANK}.json").write_text(json.dumps({"weights": weights, **more}))


def report_arrays(arrays, **more):
    """The same for anything that NumPy can read."""
    import numpy

    found = hashlib.sha256(b"".join(numpy.asarray(each).tobytes() for each in arrays))
    Path(f"result-{RANK}.json").write_text(json.dumps({"weights": found.hexdigest(), **more}))
