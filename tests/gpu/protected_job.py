"""protected_job.py cpu|cuda none|faults eager|graph: a protected DDP loop.

With `faults`, rank 1 dies once, and later has a NaN once. With `graph`, the optimizer's step is a
replayed CUDA graph.
"""

import copy
import hashlib
import os
import signal
import sys
import time

import rollcall
import torch
import torch.distributed as dist
from torch import nn

DEVICE, FAULT, UPDATE = sys.argv[1:]
STEPS, KILL_STEP, NAN_STEP = 150, 120, 140
# Large enough for the copy to last into the next forward pass.
WIDTH = 2048 if DEVICE == "cuda" else 64

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.use_deterministic_algorithms(True)
if DEVICE == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
torch.manual_seed(dist.get_rank())
layers = nn.Sequential(
    nn.Linear(32, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(0.1), nn.Linear(WIDTH, WIDTH // 4)
)
model = nn.parallel.DistributedDataParallel(layers.to(DEVICE))
as_graph = UPDATE == "graph" and DEVICE == "cuda"
optimizer = torch.optim.AdamW(model.parameters(), capturable=as_graph)
scaler = torch.amp.GradScaler(DEVICE, growth_interval=10, enabled=UPDATE == "eager")
# Rollcall is told of neither, and must find them.
average = copy.deepcopy(layers)
inputs = torch.randn(16, 32, device=DEVICE)


def backward(batch: torch.Tensor) -> None:
    with torch.autocast(DEVICE, torch.float16):
        loss = model(batch).float().square().mean()
    optimizer.zero_grad(set_to_none=not as_graph)
    scaler.scale(loss).backward()


if as_graph:
    backward(inputs)
    optimizer.step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        optimizer.step()

run = rollcall.protect(model=model, optimizer=optimizer)
for step in run.steps(STEPS):
    time.sleep(0.02)
    generation = (
        os.environ["ROLLCALL_GENERATION"] if (FAULT, dist.get_rank()) == ("faults", 1) else ""
    )
    if (generation, step) == ("1", KILL_STEP):
        os.kill(os.getpid(), signal.SIGKILL)
    if (generation, step) == ("2", NAN_STEP):
        # The scaler would take a NaN in the inputs for an overflow, and skip that step.
        (inputs if UPDATE == "graph" else layers[0].bias.data).fill_(float("nan"))
    backward(inputs)
    inputs = torch.randn(16, 32, device=DEVICE)
    if as_graph:
        graph.replay()
    else:
        scaler.step(optimizer)
        scaler.update()
    average[3].weight.data.lerp_(layers[3].weight.data, 0.01)

kept = (*layers.state_dict().values(), *average.state_dict().values())
tensors = (each.cpu().numpy().tobytes() for each in kept)
print("final weights", hashlib.sha256(b"".join(tensors)).hexdigest())
dist.destroy_process_group()
