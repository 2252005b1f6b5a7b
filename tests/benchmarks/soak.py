"""A long run with a fault every few seconds, in which nothing may keep growing."""

import os
import random
import signal
import time
from pathlib import Path
from statistics import median

from harness import PATIENCE, SMALL, state_of, step_of

from common import Row, descendants, ranks_of, scratch

SECONDS = float(os.environ.get("SOAK_SECONDS", 20 * 60))
GAP = (2, 4)
TRAINER = ["rollcall-train", *SMALL, "--lr", 0.001, "--steps", 2**31 - 1]
TRAINER += ["--checkpoint-dir", "saved", "--checkpoint-every", 1000]
FLAGS = ["--state-dir", "state", "--min-tasks", 2, "--max-restarts", 1_000_000]
MEASURES = ["memory, MB", "descriptors", "threads"]
MOST_GROWTH = [1, 1, 1]
# Its bounded lists of events and incidents, and SQLite's cache of 2 MB, fill throughout the run.
# gRPC adds a few threads when it is busy.
MOST_COORDINATOR_GROWTH = [4, 1, 4]
# 10,000 incidents of 1 kB, 10,000 events of 200 bytes, and a log of 4 MB.
MOST_HISTORY = 16


def usage(pid):
    """In the order of MEASURES. Memory leaves out mapped files, which the kernel may drop."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    status = {words[0]: words[1:] for words in map(str.split, lines)}
    kilobytes = sum(int(status[key][0]) for key in ("RssAnon:", "RssShmem:", "VmSwap:"))
    return kilobytes * 1024 / 1e6, len(os.listdir(f"/proc/{pid}/fd")), int(status["Threads:"][0])


def survivors_of(job, status):
    agents = [task["pid"] for task in status["tasks"]]
    family = {*agents, *(pid for agent in agents for pid in descendants(agent))}
    return {
        "launcher": job.pid,
        "coordinator": max(set(descendants(job.pid)) - family),
        "calm agent": agents[0],
        "restarting agent": agents[1],
        "surviving rank": ranks_of(status)[0]["pid"],
    }


def strike(lab, status, dice):
    """Commits one fault, and waits for a step of the whole group. It spares `survivors_of`."""
    fault = dice.choices(["rank", "agent", "drain", "freeze"], [7, 1, 1, 1])[0]
    rank, task = ranks_of(status)[dice.choice([1, 1, 2])]["pid"], status["tasks"][2]
    generation = status["generation"] + (fault != "freeze")
    if fault == "freeze":
        os.kill(rank, signal.SIGSTOP)
        time.sleep(1.5)
        os.kill(rank, signal.SIGCONT)
    elif fault == "drain":
        lab.call("drain", task["name"], check=True)
        lab.training(generation, world_size=2)
        lab.call("resume", task["name"], check=True)
    else:
        os.kill(rank if fault == "rank" else task["pid"], signal.SIGKILL)
    whole = lab.training(generation, world_size=3)
    lab.training(generation, past=step_of(whole), world_size=3)
    return fault


def growth_rows(name, samples):
    """Compares the medians of the second fifth of the run and the last."""
    fifth = max(len(samples) // 5, 1)
    limits = MOST_COORDINATOR_GROWTH if name == "coordinator" else MOST_GROWTH
    for what, most, values in zip(MEASURES, limits, zip(*samples)):
        early, late = median(values[fifth : 2 * fifth]), median(values[-fifth:])
        detail = f"{early:.3g} to {late:.3g}, peak {max(values):.3g}"
        yield Row(f"Growth of the {name}'s {what}", late - early, detail, most=most)


def run():
    with scratch() as lab:
        job, dice = lab.run(3, *TRAINER, flags=FLAGS), random.Random(1)
        survivors = survivors_of(job, lab.training(world_size=3))
        faults, history, samples = [], [], {name: [] for name in survivors}
        due = start = time.monotonic()
        while time.monotonic() < start + SECONDS:
            due += dice.uniform(*GAP)
            time.sleep(max(due - time.monotonic(), 0))
            status = lab.training(world_size=3)
            for name, pid in survivors.items():
                assert state_of(pid), f"the {name} did not survive"
                samples[name].append(usage(pid))
            history.append(sum(x.stat().st_size for x in lab.path.glob("state/history.*")) / 1e6)
            faults.append(strike(lab, status, dice))
        steps, family = step_of(lab.training()), descendants(job.pid)
        lab.call("stop")
        clean = job.wait(PATIENCE) == 0 and not any(map(state_of, family))
    detail = ", ".join(f"{fault} {faults.count(fault)}" for fault in sorted(set(faults)))
    least = SECONDS // GAP[1]
    yield Row(f"Faults survived in {SECONDS:g} s", len(faults), f"{detail}; {steps} steps", least)
    for name in survivors:
        yield from growth_rows(name, samples[name])
    yield Row("Peak size of the history, MB", max(history), most=MOST_HISTORY)
    yield Row("Stopped cleanly, leaving no process (1 is yes)", clean, least=1)
