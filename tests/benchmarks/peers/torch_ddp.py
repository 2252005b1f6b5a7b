"""The reference job under DistributedDataParallel, written for torchrun."""

import os
import sys
import time

import fashion
import pausing
import torch
import torch.distributed as dist
from torch import nn


def build():
    layers = [nn.Conv2d(1, 32, 3), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(21632, 128)]
    model = nn.Sequential(*layers, nn.ReLU(), nn.Linear(128, 10))
    return model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, fused=True)


def main():
    dist.init_process_group("gloo")
    rank, data = dist.get_rank(), fashion.load()
    model, optimizer = build()
    first = 0
    if os.path.exists("saved.pt"):
        first, weights, velocities = torch.load("saved.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(velocities)
    parallel = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    steps = range(first, int(sys.argv[1]))
    if "--protect" in sys.argv:
        import rollcall

        steps = rollcall.protect(model=parallel, optimizer=optimizer).steps(len(steps))
    every = 100 if "--save-rarely" in sys.argv else 20 if "--save" in sys.argv else 0
    for step in steps:
        if "--pausing" in sys.argv:
            pausing.before_step(step)
        if "--hang" in sys.argv and (step, rank, os.environ["ROLLCALL_GENERATION"]) == (
            300,
            1,
            "1",
        ):
            time.sleep(3600)
        images, labels = map(torch.from_numpy, fashion.batch(data, step, rank, 2))
        optimizer.zero_grad()
        nn.functional.cross_entropy(parallel(images[:, None]), labels).backward()
        optimizer.step()
        fashion.trace(rank, step + 1)
        if every and rank == 0 and step % every == every - 1:
            torch.save((step + 1, model.state_dict(), optimizer.state_dict()), "saving.pt")
            os.replace("saving.pt", "saved.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
