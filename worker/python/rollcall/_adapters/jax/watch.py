"""Lets a bare jax.distributed.initialize() find its place, and watches the group."""

from __future__ import annotations

import importlib
import os

from rollcall import _patch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

    from rollcall._watch.rank import Rank


def hook(rank: Rank, _: ModuleType) -> None:
    state = importlib.import_module("jax._src.distributed").global_state
    # The address stays after a shutdown.
    rank.groups["jax"] = lambda: state.coordinator_address is not None
    base = importlib.import_module("jax._src.clusters").ClusterEnv
    own_gpu = int(os.environ["LOCAL_RANK"]) if os.environ["LOCAL_WORLD_SIZE"] != "1" else None
    answers = {
        "is_env_present": True,
        "get_coordinator_address": os.environ["JAX_COORDINATOR_ADDRESS"],
        "get_process_count": int(os.environ["JAX_NUM_PROCESSES"]),
        "get_process_id": int(os.environ["JAX_PROCESS_ID"]),
        "get_local_process_id": own_gpu,
    }
    methods = {
        name: staticmethod(lambda *_, answer=answer, **__: answer)
        for name, answer in answers.items()
    }
    cluster = type("Rollcall", (base,), {"name": "rollcall", **methods})
    # In first place, so that JAX does not go on to ask a cloud's metadata server.
    base._cluster_types.remove(cluster)
    base._cluster_types.insert(0, cluster)


def hook_collectives(rank: Rank, multihost_utils: ModuleType) -> None:
    """Tells the rank when the program calls a collective from Python."""
    observers = _patch.Observers(rank, "exceptions")
    for name in ("process_allgather", "broadcast_one_to_all"):
        observers.before(multihost_utils, name, rank.before_collective)
