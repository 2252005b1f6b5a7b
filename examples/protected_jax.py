"""A JAX loop that keeps its progress through any fault, by the lines that mention `run`.

rollcall run --workers 3 -- python examples/protected_jax.py
"""

import jax
import numpy as np
import optax
import rollcall
from jax.sharding import Mesh, NamedSharding, PartitionSpec

OPTIMIZER = optax.adam(0.01)


@jax.jit
def train_step(state: dict, inputs: jax.Array) -> tuple[dict, jax.Array]:
    def compute(params: jax.Array) -> jax.Array:
        return ((inputs @ params - jax.numpy.sin(inputs).sum(1)) ** 2).mean()

    loss, gradient = jax.value_and_grad(compute)(state["params"])
    update, moments = OPTIMIZER.update(gradient, state["moments"])
    return {"params": state["params"] + update, "moments": moments}, loss


def main() -> None:
    jax.distributed.initialize()
    by_rows = NamedSharding(Mesh(np.array(jax.devices()), "batch"), PartitionSpec("batch"))
    random = np.random.default_rng(jax.process_index())
    params = jax.numpy.zeros(32)
    kept = {"state": {"params": params, "moments": OPTIMIZER.init(params)}}

    run = rollcall.protect(kept=kept)
    for step in run.steps(1000):
        inputs = jax.make_array_from_process_local_data(by_rows, random.normal(size=(32, 32)))
        kept["state"], loss = train_step(kept["state"], inputs)
        if step % 100 == 99:
            print(f"step {step + 1}: loss {float(loss):.6f}")


if __name__ == "__main__":
    main()
