"""Chooses the framework of a program that calls rollcall.protect."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Iterable, Iterator

from rollcall import _adapters
from rollcall._state.containers import attributes_of

if TYPE_CHECKING:
    from rollcall._snapshot.framework import Framework
    from rollcall._watch.rank import Rank

COMPILED = frozenset(("jax", "jaxlib", "flax", "optax", "tensorflow", "keras", "tf_keras"))
MOST_OBJECTS = 10_000


def _packages_in(objects: Iterable[object]) -> Iterator[set[str]]:
    """For each object inside them, the nearest first: where its class and its bases are from."""
    pending = list(objects)
    for value in pending:
        yield {str(kind.__module__).partition(".")[0] for kind in type(value).__mro__}
        inner = value if isinstance(value, dict) else attributes_of(value)
        items = value if isinstance(value, (list, tuple)) else inner.values()
        pending += (each for each, _ in zip(items, range(MOST_OBJECTS - len(pending))))


def _is_pytorch(objects: Iterable[object]) -> bool:
    """A program may import one framework only to load its data or to write its logs."""
    if not any(sys.modules.get(name) for name in _adapters.PREPARE):
        return True
    for packages in _packages_in(objects):
        if "torch" in packages or packages & COMPILED:
            return "torch" in packages
    return bool(sys.modules.get("torch"))


def compiled_framework(rank: Rank) -> tuple[Framework, str]:
    """With why one of its libraries cannot be protected, as a clause. Empty if all can."""
    from rollcall._adapters.compiled.framework import framework_of

    imported = [name for name in _adapters.PREPARE if sys.modules.get(name)]
    for name in imported:
        _adapters.load(_adapters.PREPARE[name])(rank, sys.modules[name])
    obstacles = (_adapters.load(f"{name}.protect:find_obstacle")() for name in imported)
    return framework_of(rank), next(filter(None, obstacles), "")


def choose(rank: Rank, objects: Iterable[object]) -> tuple[Framework, str]:
    if not _is_pytorch(objects):
        return compiled_framework(rank)
    from rollcall._adapters.torch import protect as pytorch

    return pytorch.framework_of(rank), pytorch.find_obstacle()
