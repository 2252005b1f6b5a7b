"""Finds the weights in the objects that a program has given, and finds them again after a step."""

from __future__ import annotations

import collections
import weakref
from typing import Any, Callable, Iterator, Mapping, NamedTuple

from rollcall._adapters.compiled.elements import ArrayProvider, Elements
from rollcall._state.catalog import Catalog
from rollcall._state.containers import attributes_of
from rollcall._state.finder import Roots
from rollcall._state.provider import Provider

# A program may have given its dataset too.
MOST_OBJECTS = 200_000
# Flax's containers keep their content under these names, which mean nothing to a user.
INNER_NAMES = ("_raw_value", "raw_value", "_mapping", "_dict", "_buf", "_refs")


class WeightHolder(Provider):
    """A provider whose objects list their weights, as a Keras model does."""

    def weights_of(self, value: Any) -> Mapping[str, Any]:
        raise NotImplementedError


class Weight(NamedTuple):
    # The name of the object that was given, and the keys and attributes that lead on from it.
    root: str
    path: tuple[Any, ...]
    value: Any
    provider: ArrayProvider
    elements: Elements
    # None if neither it nor its place tells.
    is_trainable: bool | None

    @property
    def name(self) -> str:
        return ".".join(str(key) for key in self.path if key not in INNER_NAMES) or self.root


def _children(catalog: Catalog, value: Any) -> Mapping[Any, Any]:
    provider = catalog.handler_of(type(value))
    if isinstance(provider, WeightHolder):
        return provider.weights_of(value)
    if isinstance(value, dict):
        return value
    if isinstance(value, (list, tuple)):
        return dict(zip(getattr(value, "_fields", range(MOST_OBJECTS)), value))
    return attributes_of(value) if provider is catalog.plain_instances else {}


def _is_parameter_holder(key: object, value: object) -> bool:
    return key == "params" or any(
        kind.__name__ == "Param" and kind.__module__.startswith("flax.")
        for kind in type(value).__mro__
    )


def find_weights(catalog: Catalog, roots: Roots, with_optimizers: bool) -> Iterator[Weight]:
    """All arrays, and only on request those in the state of an Optax optimizer."""
    for root in (root for group in roots for root in group):
        seen: dict[int, object] = {}
        pending: collections.deque[tuple[tuple[Any, ...], Any, bool]] = collections.deque()
        pending.append(((), root.value, _is_parameter_holder(root.name, root.value)))
        while pending and len(seen) < MOST_OBJECTS:
            path, value, is_parameter = pending.popleft()
            provider = catalog.handler_of(type(value))
            if isinstance(provider, ArrayProvider):
                if elements := provider.elements_of(value):
                    is_trainable = is_parameter or provider.is_trainable(value)
                    yield Weight(root.name, path, value, provider, elements, is_trainable)
            elif id(value) not in seen and (
                with_optimizers or not type(value).__module__.startswith("optax.")
            ):
                seen[id(value)] = value
                pending += (
                    ((*path, key), each, is_parameter or _is_parameter_holder(key, each))
                    for key, each in _children(catalog, value).items()
                    if not isinstance(each, (str, int, float, type(None)))
                )


def trainable(weights: list[Weight]) -> list[Weight]:
    """If none is known to be, then all that could be. A lone number may be a loss or a score."""
    floats = [each for each in weights if each.elements.is_float and each.elements.nbytes]
    return [each for each in floats if each.is_trainable] or [
        each for each in floats if each.is_trainable is None and each.elements.shard_shape
    ]


def follow(catalog: Catalog, weight: Weight) -> Callable[[dict[str, Any]], Any]:
    """Gives what finds the value that is in this weight's place now, or None.

    That takes the given objects by their names. It holds nothing alive.
    """
    root, path = weight.root, weight.path
    if weight.provider.is_mutable:
        reference = weakref.ref(weight.value)
        return lambda _: reference()

    def look_up(given: dict[str, Any]) -> Any:
        value = given.get(root)
        for key in path:
            value = (value if type(value) is dict else _children(catalog, value)).get(key)
        return value

    return look_up
