"""Protected Keras and JAX jobs, against their own checkpoints under a plain restart loop."""

import json
import time
from statistics import median

from protection import throughput_kept

from common import PEERS, PYTHON, Row, Trace, kill, scratch

ENDLESS = 1_000_000
# Each job's script, its peer, the steps between the peer's saves, and its words for Rollcall.
JOBS = {
    "Keras": (PEERS / "keras_fit.py", "BackupAndRestore", 60_000 // 128, []),
    "JAX": (PEERS / "jax_flax.py", "Orbax", 100, ["--protect"]),
}
# The kills fall evenly between two saves.
SHARES = [1 / 2, 1 / 6, 5 / 6]
CALM_SECONDS = 15


def restart_loop(lab, script):
    """Gives what ends the ranks that are left, and starts both again at once."""
    ranks = []

    def start():
        while ranks:
            ranks.pop().kill()
        addresses = [f"127.0.0.1:{lab.free_port()}" for _ in range(2)]
        for rank in range(2):
            config = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": rank}}
            env = {"TF_CONFIG": json.dumps(config), "JAX_PROCESS_ID": str(rank)}
            env["JAX_COORDINATOR_ADDRESS"] = addresses[0]
            ranks.append(lab.spawn(PYTHON, script, ENDLESS, "--save", env=env))

    start()
    return start


def under_rollcall(lab, script, words):
    lab.run(2, PYTHON, script, ENDLESS, *words, flags=["--protect"])
    return lambda: None


def seconds_to_pass(start, period):
    """The median time from a kill until the job is past the step that it had reached."""
    with scratch(peer=True) as lab:
        trace, times = Trace(lab), []
        after_kill = start(lab)
        trace.first(lambda line: line["step"] > period)
        for index, share in enumerate(SHARES):
            time.sleep(CALM_SECONDS)
            step = trace.more(1)["step"]
            step += (round(share * period) - step) % period
            trace.first(lambda line, step=step: line["step"] >= step)
            pids = {line["rank"]: line["pid"] for line in trace.steps()}
            killed = kill(pids[index % 2])
            after_kill()
            old = set(pids.values())
            trace.first(
                lambda line, at=killed, old=old: line["time"] > at and line["pid"] not in old
            )
            reached = max(line["step"] for line in trace.steps() if line["pid"] in old)
            times.append(trace.first(lambda line, at=reached: line["step"] > at)["time"] - killed)
    return median(times)


def rows_of(name):
    script, peer, period, words = JOBS[name]
    cost = 100 * (1 - throughput_kept([PYTHON, script], *words, "--pausing"))
    yield Row(f"Cost of protection under {name}, percent of throughput", cost, most=3)
    theirs = seconds_to_pass(lambda lab: restart_loop(lab, script), period)
    ours = seconds_to_pass(lambda lab: under_rollcall(lab, script, words), period)
    detail = f"Rollcall {ours:.2f} s, {peer} {theirs:.1f} s"
    yield Row(f"{name}: from a kill to a new step, over {peer}'s", ours / theirs, detail, most=0.2)


def run():
    for name in JOBS:
        yield from rows_of(name)
