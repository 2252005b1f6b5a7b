"""A healthy DDP job with habits that look like hangs. Its arguments name them."""

import hashlib
import os
import random
import subprocess
import sys
import time
from pathlib import Path

HABITS, RANK = set(sys.argv[1:]), int(os.environ["RANK"])
# Longer than the minute that is given to any ranks that are all busy.
LONG_SECONDS = 70

if "slow-import" in HABITS and RANK == 1:
    # As from a cold network file system, where each module takes a while to come.
    names = [f"slow_{number}" for number in range(LONG_SECONDS // 2)]
    for name in names:
        Path(f"{name}.py").write_text("import time; time.sleep(2)")
    Path("slow_package.py").write_text("".join(f"import {name}\n" for name in names))
    sys.path.insert(0, ".")
    import slow_package  # noqa: F401

import numpy  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402


def for_long():
    end = time.monotonic() + LONG_SECONDS
    return iter(lambda: time.monotonic() < end, False)


def evaluate(module):
    module.eval()
    with torch.no_grad():
        for _ in for_long():
            module(torch.ones(512, 64)).sum().item()
            time.sleep(0.003)
    module.train()


def score():
    for _ in for_long():
        numpy.argsort(numpy.random.rand(300_000)).cumsum()


def upload():
    piece = "head -c 65536 /dev/zero; sleep 0.1"
    script = f"for _ in $(seq {10 * LONG_SECONDS}); do {piece}; done"
    subprocess.run(["sh", "-c", script], stdout=subprocess.DEVNULL, check=True)


class SlowDisk:
    def __init__(self, file):
        self.file, self.flush = file, file.flush

    def write(self, data):
        for start in range(0, len(data), 1 << 16):
            self.file.write(data[start : start + (1 << 16)])
            time.sleep(0.025)


def save(module):
    with open("saved.pt", "wb") as file:
        torch.save([module.state_dict(), torch.zeros(LONG_SECONDS * 640_000)], SlowDisk(file))


def load_batch(dice):
    """Mostly quick. Now and then one rank gets a long sample, or opens the next shard."""
    if "uneven-steps" in HABITS:
        time.sleep(dice.choices([0.02, 0.3, 2.5], [90, 8, 2])[0])
    time.sleep(0.05)
    return torch.randn(16, 64)


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(RANK)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
    optimizer, dice = torch.optim.SGD(model.parameters(), 0.01), random.Random(RANK)
    steps = range(120)
    if "protected" in HABITS:
        import rollcall

        steps = rollcall.protect(model=model, optimizer=optimizer).steps(len(steps))
    for step in steps:
        optimizer.zero_grad()
        model(load_batch(dice)).square().mean().backward()
        optimizer.step()
        if step != 60:
            continue
        if "evaluation" in HABITS or ("lone-evaluation" in HABITS and RANK == 0):
            evaluate(model.module)
        if "save" in HABITS and RANK == 0:
            save(model.module)
        if "metric" in HABITS and RANK == 0:
            score()
        if "upload" in HABITS and RANK == 0:
            upload()
        if "sleep" in HABITS and RANK == 0:
            time.sleep(LONG_SECONDS)
        if "plain-python" in HABITS and RANK == 0:
            for _ in for_long():
                sorted(map(str, range(10_000)))
        dist.barrier()
    print("final weights", hashlib.sha256(model.module.weight.detach().numpy()).hexdigest())
    if "last-save" in HABITS and RANK == 0:
        save(model.module)
    dist.destroy_process_group()


main()
