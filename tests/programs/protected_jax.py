"""A JAX script with a loop of its own. Each process has two devices.

Its arguments are any of these:
  nnx        NNX modules that change in place, where the default is a TrainState that is donated
  rebound    the state is a variable that each step replaces, and is in no dict
  sharded    the large weights are cut along both axes of the mesh
  epochs     a loop over epochs and a grain dataset, where the default is one over steps
  once       step 13 has a NaN in its batch, in the first generation
  always     the same in every generation
  by-itself  the script throws the update of step 13 away
  hidden     the noise comes from a generator that Rollcall is told to ignore
"""

import functools
import os
import sys

import faults
import flax.linen as nn
import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import rollcall
from flax import nnx
from flax.training.train_state import TrainState
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

USES = set(sys.argv[1:])
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
STEPS, EPOCHS, BAD_STEP = 24, 3, 13

jax.config.update("jax_num_cpu_devices", 2)
address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
jax.distributed.initialize(address, RANKS, RANK, cluster_detection_method="deactivate")
mesh = Mesh(np.array(jax.devices()).reshape(RANKS, 2), ("data", "model"))
hidden = np.random.default_rng(5)


def place(array):
    is_cut = "sharded" in USES and array.ndim == 2 and array.shape[0] % 6 == array.shape[1] % 2 == 0
    spec = PartitionSpec("data", "model") if is_cut else PartitionSpec()
    return jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, spec))(array)


def to_batch(indices, step):
    inputs = np.sin(np.outer(indices, np.arange(12.0))).astype("f4")
    inputs += hidden.normal(size=inputs.shape) * ("hidden" in USES)
    if step == BAD_STEP and ("always" in USES or ("once" in USES and faults.GENERATION == 1)):
        inputs[0, 0] = np.nan
    by_rows = NamedSharding(mesh, PartitionSpec("data"))
    return jax.make_array_from_process_local_data(by_rows, inputs)


def loss_of(guess, inputs):
    return jnp.square(guess - inputs.sum(1, keepdims=True)).mean()


class Linen(nn.Module):
    @nn.compact
    def __call__(self, inputs):
        middle = nn.BatchNorm(use_running_average=False)(nn.Dense(24)(inputs))
        return nn.Dense(1, param_dtype=jnp.bfloat16)(nn.Dropout(0.2, deterministic=False)(middle))


class State(TrainState):
    batch_stats: dict
    key: jax.Array


@functools.partial(jax.jit, donate_argnums=0)
def train_linen(state, frozen, inputs):
    key, own = jax.random.split(state.key)

    def compute(params):
        variables = {"params": params, "batch_stats": state.batch_stats}
        guess, changed = state.apply_fn(
            variables, inputs + frozen[0, 0], rngs={"dropout": own}, mutable=["batch_stats"]
        )
        return loss_of(guess, inputs), changed["batch_stats"]

    (loss, stats), grads = jax.value_and_grad(compute, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads, batch_stats=stats, key=key), loss


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.first, self.last = nnx.Linear(12, 24, rngs=rngs), nnx.Linear(24, 1, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(24, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, inputs):
        return self.last(self.dropout(self.norm(self.first(inputs))))


@nnx.jit
def train_nnx(model, optimizer, metrics, inputs):
    loss, grads = nnx.value_and_grad(lambda each: loss_of(each(inputs), inputs))(model)
    optimizer.update(model, grads)
    metrics.update(values=loss)
    return loss


def gather(tree):
    leaves = [x for x in jax.tree.leaves(tree) if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)]
    return [multihost_utils.process_allgather(each, tiled=True) for each in leaves]


def main():
    rule = optax.adamw(optax.linear_schedule(0.02, 0.001, STEPS))
    data = grain.MapDataset.range(32 * RANKS)[RANK::RANKS]
    metrics, total, step = nnx.metrics.Average(), 0, 0
    if "nnx" in USES:
        model = Nnx(nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, rule, wrt=nnx.Param)
        everything = (model, optimizer, metrics)
        nnx.update(everything, jax.tree.map(place, nnx.state(everything)))
        run = rollcall.protect(model=model, optimizer=optimizer)
    else:
        first = Linen().init(jax.random.key(0), np.ones((1, 12), "f4"))
        state = State.create(apply_fn=Linen().apply, tx=rule, key=jax.random.key(1), **first)
        state = jax.tree.map(lambda each: place(jnp.asarray(each)), state)
        kept = {"frozen": place(jnp.full((1500, 1500), 0.5))}
        if "rebound" in USES:
            run = rollcall.protect(state=state, kept=kept)
        else:
            kept["state"] = state
            run = rollcall.protect(kept=kept, ignore=[hidden])

    def train_on(indices):
        nonlocal state, total, step
        step += 1
        inputs = to_batch(indices, step)
        if "nnx" in USES:
            loss = train_nnx(model, optimizer, metrics, inputs)
        elif "rebound" in USES:
            state, loss = train_linen(state, kept["frozen"], inputs)
        else:
            before = jax.tree.map(jnp.copy, kept["state"]) if "by-itself" in USES else None
            state, loss = train_linen(kept["state"], kept["frozen"], inputs)
            if before and step == BAD_STEP:
                is_float = lambda each: jnp.issubdtype(each.dtype, jnp.floating)  # noqa: E731
                state = jax.tree.map(lambda x, y: x if is_float(x) else y, before, state)
            kept["state"] = state
        total += jnp.nan_to_num(loss)
        loss.block_until_ready()
        faults.after_step(step)

    if "epochs" in USES:
        for epoch in run.epochs(EPOCHS):
            for indices in run.batches(data.shuffle(seed=epoch).batch(4).to_iter_dataset()):
                train_on(indices)
    else:
        batches = iter(data.shuffle(seed=3).repeat().batch(4))
        for _ in run.steps(STEPS):
            train_on(next(batches))
    final = nnx.state((model, optimizer, metrics)) if "nnx" in USES else state
    params = nnx.to_pure_dict(nnx.state(model, nnx.Param)) if "nnx" in USES else state.params
    names = [
        jax.tree_util.keystr(x, simple=True, separator=".")
        for x, _ in jax.tree.leaves_with_path(params)
    ]
    np.savez(f"final-{RANK}.npz", **{x: y.astype("f4") for x, y in zip(names, gather(params))})
    faults.report_arrays(gather(final), total=float(total), step=step)


main()
