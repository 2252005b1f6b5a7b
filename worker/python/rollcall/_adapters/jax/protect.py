"""Adds JAX's types, and Flax's, to a session. It has been tested with JAX 0.10."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rollcall import _patch
from rollcall._adapters.compiled.leader import await_leader
from rollcall._state.instances import InstanceProvider
from rollcall._state.values import ValueKind

if TYPE_CHECKING:
    from rollcall._snapshot.session import Session
    from rollcall._watch.rank import Rank

OLDEST_RELEASE = (0, 6)
# The objects of these modules belong to the process: its compiler and its devices.
MACHINERY = ("jax._src.", "jaxlib.", "orbax.")


def find_obstacle(_: object = None) -> str:
    """Why this release cannot be protected, as a clause. Empty if it can."""
    if jax.__version_info__ < OLDEST_RELEASE:
        return f"JAX {jax.__version__} is too old. Use 0.6 or later"
    try:
        importlib.import_module("rollcall._adapters.jax.arrays")
        known = hasattr(_load("array").ArrayImpl, "_replace_with")
    except (ImportError, AttributeError):
        known = False
    return "" if known else f"JAX {jax.__version__} is laid out in an unknown way. Use 0.6 to 0.10"


@functools.lru_cache(maxsize=None)
def prepare(rank: Rank, _: object) -> None:
    """Speeds up the set-up of a restarted rank."""
    if find_obstacle():
        return
    from rollcall._adapters.jax import compile_cache

    def before_joining(_: object, address: str | None = None, *__: object, **___: object) -> None:
        if address in (None, given := os.environ["JAX_COORDINATOR_ADDRESS"]):
            await_leader(given)

    compile_cache.keep_in_agent()
    _patch.before(_load("distributed").State, "initialize", before_joining)


def _load(name: str) -> Any:
    return importlib.import_module(f"jax._src.{name}")


def _split_key(key: Any) -> tuple[str, Any]:
    return key._impl.name, key._base_array


def _split_tree(tree: Any) -> tuple[Any, list[Any]]:
    return tree.node_data(), *tree.children()


def _join_tree(node: Any, *children: Any) -> Any:
    kind = jax.tree_util.PyTreeDef
    return kind.from_node_data_and_children(jax.tree_util.default_registry, node, children)


def add_providers(session: Session, _: object) -> None:
    from rollcall._adapters.jax import arrays

    catalog = session.catalog
    catalog.add_machinery(*MACHINERY)
    catalog.add(_load("array").ArrayImpl, arrays.JaxArrayProvider())
    catalog.add(Mesh, arrays.MeshProvider())
    prng = sys.modules.get("jax._src.prng") or _load("random.prng")
    kinds = {
        prng.PRNGKeyArray: ValueKind(
            "jax key", _split_key, lambda impl, data: jax.random.wrap_key_data(data, impl=impl)
        ),
        jax.tree_util.PyTreeDef: ValueKind("jax tree", _split_tree, _join_tree),
        PartitionSpec: ValueKind("jax spec", tuple, PartitionSpec),
        NamedSharding: ValueKind("jax sharding", lambda x: (x.mesh, x.spec), NamedSharding),
    }
    for kind, handler in kinds.items():
        catalog.add(kind, handler)
    # A jax.Ref holds an array, which each write replaces.
    for name, kept in (("Ref", "_refs"), ("ArrayRefImpl", "_buf")):
        if hasattr(_load("core"), name):
            catalog.add(getattr(_load("core"), name), InstanceProvider(only=[kept]))


def add_flax_providers(session: Session, tracers: Any) -> None:
    """An NNX object notes the trace that it was made in. Between steps there is none."""
    session.catalog.add(
        tracers.TraceState, ValueKind("nnx trace", lambda _: (), tracers.TraceState)
    )


def add_grain_providers(session: Session, _: object) -> None:
    """Its datasets have no state, and its iterators tell their own."""
    session.catalog.add_machinery("grain.")
