"""One PyTorch job with a kill every minute, under Rollcall, torchrun, ft_launcher and torchft."""

import functools
import os
import time
from statistics import median
from typing import NamedTuple

from common import DDP, PEERS, PYTHON, RENDEZVOUS, Row, Trace, kill, scratch, torchrun

PERIOD_SECONDS = 60
# The end of each period shows the job's own speed with no fault, so drift falls on both figures.
CALM_SECONDS = 25
CHECKPOINT_EVERY = 100
# One kill in each period. They fall evenly between two checkpoints.
STEPS_AFTER_CHECKPOINT = [50, 17, 83]
BATCH = 64
ENDLESS = 1_000_000
RESTARTS = ["--max-restarts=99", "--monitor-interval=0.01"]


class Figures(NamedTuple):
    # From a kill until the whole group takes a step, and until it is past the step it had reached.
    seconds_to_step: float
    seconds_to_pass: float
    samples_per_second: float
    share_kept: float


def start_ft_launcher(lab):
    launcher = [PYTHON, "-m", "nvidia_resiliency_ext.fault_tolerance.launcher"]
    flags = [*RENDEZVOUS, *RESTARTS, "--ft-log-level=ERROR", "--ignore-missing-fault-tol-cfg"]
    packages = {"PYTHONPATH": os.environ["FT_LAUNCHER_PACKAGES"]}
    lab.spawn(*launcher, *flags, DDP[1], ENDLESS, "--save-rarely", env=packages)


def start_torchft(lab):
    """Gives the function that starts a replica again, as a scheduler would at once."""
    port = lab.free_port()

    def launch(role):
        return lab.spawn(PYTHON, PEERS / "torchft_ddp.py", role, port)

    launch("lighthouse").says("serving")
    launch(0)
    launch(1)
    return launch


CONTENDERS = {
    "Rollcall": lambda lab: lab.run(2, *DDP, ENDLESS, "--protect"),
    "Rollcall, --no-preload": lambda lab: lab.run(
        2, *DDP, ENDLESS, "--protect", flags=["--no-preload"]
    ),
    "torchrun": lambda lab: torchrun(lab, ENDLESS, "--save-rarely", flags=RESTARTS),
    "ft_launcher": start_ft_launcher,
    "torchft": start_torchft,
}


def replicas_in(line):
    """Only torchft takes steps with fewer than both."""
    return line.get("replicas", 2)


def samples_per_second(steps, begin, seconds):
    """A step that is taken again counts only the first time."""
    first = {line["step"]: line for line in reversed(steps)}
    done = (line for line in first.values() if begin < line["time"] <= begin + seconds)
    return BATCH * sum(map(replicas_in, done)) / seconds


def figures_of(steps, killed):
    before = [line for line in steps if line["time"] <= killed]
    old = {line["pid"] for line in before}
    after = [line for line in steps[len(before) :] if line["pid"] not in old]
    whole = [line for line in after if replicas_in(line) == 2]
    past = next(line for line in whole if line["step"] > max(x["step"] for x in before[-4:]))
    rate = samples_per_second(steps, killed, PERIOD_SECONDS)
    calm = samples_per_second(steps, killed + PERIOD_SECONDS - CALM_SECONDS, CALM_SECONDS)
    return Figures(whole[0]["time"] - killed, past["time"] - killed, rate, rate / calm)


@functools.cache
def measure(name):
    """The medians over the kills. The other benchmarks take the peers' figures from here too."""
    with scratch(peer=True) as lab:
        trace, kills = Trace(lab), []
        started = CONTENDERS[name](lab)
        trace.first(lambda line: line["step"] > 2 * CHECKPOINT_EVERY)
        for index, offset in enumerate(STEPS_AFTER_CHECKPOINT):
            step = trace.more(1)["step"]
            step += (offset - step) % CHECKPOINT_EVERY
            trace.first(lambda line, step=step: line["step"] >= step)
            kills.append(kill({line["rank"]: line["pid"] for line in trace.steps()}[index % 2]))
            if name == "torchft":
                started(index % 2)
            time.sleep(PERIOD_SECONDS)
        each = [figures_of(trace.steps(), killed) for killed in kills]
    return Figures(*map(median, zip(*each)))


def run():
    for name in CONTENDERS:
        figures = measure(name)
        detail = f"the whole group steps after {figures.seconds_to_step:.2f} s"
        yield Row(f"{name}: seconds from a kill to a new step", figures.seconds_to_pass, detail)
        least = 0.97 if name == "Rollcall" else float("-inf")
        detail = f"{figures.samples_per_second:.0f} samples a second"
        yield Row(f"{name}: share of throughput kept", figures.share_kept, detail, least)
    for peer, least in (("torchrun", 12), ("torchft", 8)):
        ratio = measure(peer).seconds_to_pass / measure("Rollcall").seconds_to_pass
        yield Row(f"From a kill to a new step, times faster than {peer}", ratio, least=least)
