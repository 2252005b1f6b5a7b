"""Keeps preloading from changing a program's random draws.

An import may make a generator of its own, which would draw the same in every fork. It may also draw
from Python's global one, as `rich` does, so that the program's draws come later in a cold start.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import random

from rollcall import _patch
from rollcall._adapters import seeding
from rollcall._state import seeds

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any


class ImportDraws:
    def __init__(self) -> None:
        self._unseeded: list[tuple[random.Random, str]] = []
        # The calls of the module's functions, and a generator on which they have been repeated.
        self._calls: list[tuple[str, Any, Any]] = []
        self._shadow = random.Random(0)
        self._shadow.setstate(random.getstate())
        self._is_noting = False

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        names = (x for x in random.__all__ if x.islower() and not x.endswith(("seed", "state")))
        with contextlib.ExitStack() as patches:
            patches.callback(_patch.around(random.Random, "seed", self._note_seed))
            for name in (x for x in names if hasattr(random.Random, x)):
                patches.callback(_patch.before(random, name, functools.partial(self._note, name)))
            self._is_noting = True
            yield
            self._is_noting = False

    def _note(self, name: str, /, *args: object, **kwargs: object) -> None:
        """A library that has taken the function by its name goes on calling this."""
        if self._is_noting:
            self._calls.append((name, list(map(copy.copy, args)), kwargs))
            getattr(self._shadow, name)(*map(copy.copy, args), **kwargs)

    def _note_seed(
        self, seed: Callable[..., None], generator: Any, a: object = None, *more: Any, **named: Any
    ) -> None:
        seed(generator, a, *more, **named)
        if a is not None:
            self._unseeded = [each for each in self._unseeded if each[0] is not generator]
        elif purpose := seeds.purpose_of_draw():
            self._unseeded.append((generator, purpose))

    def stop_repeating(self) -> None:
        """The program has seeded the generator, so its start cannot make up for a later draw."""
        self._is_noting = False

    def can_be_repeated(self) -> bool:
        return random.getstate() == self._shadow.getstate() and not seeding.has_library_drawn()

    def repeat(self) -> None:
        """Call it once the rank's global generators have their seeds."""
        for generator, purpose in self._unseeded:
            generator.seed(seeds.seed_for(purpose))
        for name, args, kwargs in self._calls:
            getattr(random, name)(*args, **kwargs)
