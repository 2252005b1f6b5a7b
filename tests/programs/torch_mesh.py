"""FSDP on a 2x2 mesh, in which rank 3 hangs in its fifth step."""

import ctypes

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
model = fully_shard(torch.nn.Linear(8, 8), mesh=mesh)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(10):
    loss = model(torch.ones(4, 8)).sum()
    if step == 4 and torch.distributed.get_rank() == 3:
        while True:
            ctypes.PyDLL(None).pause()  # With the GIL held.
    loss.backward()
    optimizer.step()
