"""A Trainer script's restarts, after a calm spell and in a row, and the cost of a hang."""

import time
from statistics import median

from common import DDP, PEERS, PYTHON, RENDEZVOUS, Row, Trace, kill, scratch

TRAINER = [PEERS / "torch_language_model.py", 10_000, "trainer", "--never-pause"]
KILLS = 3
CALM_SECONDS, SOON_SECONDS = 30, 2
# PyTorch's default for NCCL, after which torchrun restarts the job. Gloo's is three times as long.
GROUP_TIMEOUT_SECONDS = 600
TORCHRUN = [PYTHON, "-m", "torch.distributed.run", *RENDEZVOUS]
TORCHRUN += ["--max-restarts=99", "--monitor-interval=0.01"]


def seconds_to_next_step(start):
    """The medians after a calm spell, and soon after a recovery."""
    with scratch(peer=True) as lab:
        trace, times = Trace(lab), []
        start(lab)
        trace.more(1)
        for pause in (CALM_SECONDS, SOON_SECONDS) * KILLS:
            time.sleep(pause)
            old = {line["pid"] for line in trace.steps()}
            killed = kill(trace.steps()[-1]["pid"])
            times.append(trace.first(lambda line, old=old: line["pid"] not in old)["time"] - killed)
    return median(times[::2]), median(times[1::2])


def seconds_lost_to_a_hang():
    """From the last step before it, until the job is past that step."""
    with scratch(peer=True) as lab:
        trace = Trace(lab)
        job = lab.run(2, *DDP, 1_000_000, "--protect", "--hang")
        job.says("has not entered")
        last = max(trace.steps(), key=lambda line: line["step"])
        return trace.first(lambda line: line["step"] > last["step"])["time"] - last["time"]


def run():
    peer = seconds_to_next_step(lambda lab: lab.spawn(*TORCHRUN, *TRAINER))
    own = seconds_to_next_step(lambda lab: lab.run(2, PYTHON, *TRAINER, flags=["--protect"]))
    for when, theirs, ours in zip(("after a calm spell", "2 s after a recovery"), peer, own):
        detail = f"Rollcall {ours:.2f} s, torchrun {theirs:.1f} s"
        yield Row(f"Trainer restart {when}, times faster", theirs / ours, detail, least=12)
    lost = seconds_lost_to_a_hang()
    for backend, timeout in (("Gloo", 3 * GROUP_TIMEOUT_SECONDS), ("NCCL", GROUP_TIMEOUT_SECONDS)):
        detail = f"{lost:.1f} s against {timeout} s"
        yield Row(
            f"Time lost to a hang, over {backend}'s time-out", lost / timeout, detail, most=0.1
        )
