"""The reference job in Flax, with the batch spread over the processes."""

import functools
import os
import sys

import fashion
import flax.linen as nn
import jax
import numpy as np
import optax
import pausing
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding, PartitionSpec


class Model(nn.Module):
    @nn.compact
    def __call__(self, images):
        features = nn.relu(nn.Conv(32, (3, 3), padding="VALID")(images[..., None]))
        return nn.Dense(10)(nn.relu(nn.Dense(128)(features.reshape(len(images), -1))))


def create():
    params = Model().init(jax.random.key(0), np.zeros((1, 28, 28), "f4"))["params"]
    return TrainState.create(apply_fn=Model().apply, params=params, tx=optax.sgd(0.01, 0.9))


@functools.partial(jax.jit, donate_argnums=0)
def train_step(state, images, labels):
    def compute(params):
        logits = state.apply_fn({"params": params}, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    loss, grads = jax.value_and_grad(compute)(state.params)
    return state.apply_gradients(grads=grads), loss


def main():
    rank = int(os.environ["JAX_PROCESS_ID"])
    address = os.environ["JAX_COORDINATOR_ADDRESS"]
    jax.distributed.initialize(address, 2, rank, cluster_detection_method="deactivate")
    mesh, data = Mesh(np.array(jax.devices()), "batch"), fashion.load()
    by_rows = NamedSharding(mesh, PartitionSpec("batch"))
    kept = {"state": jax.jit(create, out_shardings=NamedSharding(mesh, PartitionSpec()))()}
    steps, manager = range(int(sys.argv[1])), None
    if "--protect" in sys.argv:
        import rollcall

        steps = rollcall.protect(kept=kept).steps(len(steps))
    elif "--save" in sys.argv:
        import orbax.checkpoint as ocp

        options = ocp.CheckpointManagerOptions(save_interval_steps=100, max_to_keep=2)
        manager = ocp.CheckpointManager(os.path.abspath("saved"), options=options)
        if first := manager.latest_step():
            kept["state"] = manager.restore(first, args=ocp.args.StandardRestore(kept["state"]))
            steps = steps[first:]
    for step in steps:
        if "--pausing" in sys.argv:
            pausing.before_step(step)
        batch = fashion.batch(data, step, rank, 2)
        images, labels = (jax.make_array_from_process_local_data(by_rows, x) for x in batch)
        kept["state"], loss = train_step(kept["state"], images, labels)
        loss.block_until_ready()
        fashion.trace(rank, step + 1)
        if manager:
            manager.save(step + 1, args=ocp.args.StandardSave(kept["state"]))


main()
