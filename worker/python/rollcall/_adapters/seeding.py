"""Gives each library's global generator the seed of the rank's first start. See _state/seeds.py."""

from __future__ import annotations

import sys

from rollcall import _patch
from rollcall._state import seeds

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def python(random: Any) -> None:
    def seed(
        method: Callable[..., None], self: object, a: object = None, *more: Any, **named: Any
    ) -> None:
        method(self, seeds.in_place_of_entropy() if a is None else a, *more, **named)

    random.seed(seeds.seed_for("python"))
    _patch.around(random.Random, "seed", seed)


def numpy(random: Any) -> None:
    """`random` is numpy.random, whose default_rng() takes its entropy from randbits()."""
    random.seed(divmod(seeds.seed_for("numpy"), 1 << 32))
    _patch.around(
        random.bit_generator,
        "randbits",
        lambda draw, bits: seeds.in_place_of_entropy() or draw(bits),
    )


def torch(module: Any) -> None:
    # Scripts derive other seeds from initial_seed(), and some of those must fit in a signed number.
    module.manual_seed(seeds.seed_for("torch") >> 2)


def shadow_of_numpy(random: Any) -> tuple[object, Callable[[Any], object]]:
    """A generator in the state of NumPy's global one, and what gives the state of either."""
    shadow = random.RandomState(0)
    shadow.set_state(random.get_state())
    return shadow, lambda each: (each.get_state()[1].tobytes(), *each.get_state()[2:])


def has_numpy_drawn() -> bool:
    """Whether its global generator has been used since it was last seeded."""
    random = sys.modules.get("numpy.random")
    # The positions of a Mersenne Twister that has not been used.
    return bool(random and random.get_state()[2] not in (623, 624))


def has_torch_drawn() -> bool:
    pytorch = sys.modules.get("torch")
    if not pytorch or not hasattr(pytorch, "Generator"):
        return False
    fresh = pytorch.Generator().manual_seed(pytorch.initial_seed())
    return not fresh.get_state().equal(pytorch.get_rng_state())
