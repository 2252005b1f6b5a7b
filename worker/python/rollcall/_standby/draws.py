"""Keeps preloading from changing a program's random draws.

An import may make a generator of its own, which would draw the same in every fork. It may also draw
from a global one, as `rich` does from Python's and JAX from NumPy's, so that the program's draws
come later in a cold start. Each fork repeats those draws, once it has its seeds.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import random

from rollcall import _patch
from rollcall._adapters import seeding
from rollcall._imports import after_import
from rollcall._state import seeds

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any


class _GlobalGenerator:
    """The calls of a module's functions, which are repeated on a `shadow` in the same state."""

    def __init__(self, module: Any, shadow: object, state_of: Callable[[Any], object]) -> None:
        self.module, self.shadow, self._state_of = module, shadow, state_of
        self.calls: list[tuple[str, Any, Any]] = []

    def functions(self) -> list[str]:
        names = (x for x in self.module.__all__ if not x.endswith(("seed", "state")))
        return [name for name in names if name.islower() and hasattr(self.shadow, name)]

    def are_all_calls_known(self) -> bool:
        return self._state_of(self.module) == self._state_of(self.shadow)


class ImportDraws:
    def __init__(self) -> None:
        self._unseeded: list[tuple[random.Random, str]] = []
        self._generators: list[_GlobalGenerator] = []
        self._is_noting = False
        self._patches: contextlib.ExitStack | None = None

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        shadow = random.Random(0)
        shadow.setstate(random.getstate())
        with contextlib.ExitStack() as self._patches:
            self._patches.callback(_patch.around(random.Random, "seed", self._note_seed))
            self._follow(_GlobalGenerator(random, shadow, lambda each: each.getstate()))
            after_import(["numpy.random"], self._follow_numpy)
            self._is_noting = True
            yield
            self._is_noting, self._patches = False, None

    def _follow_numpy(self, _: str, module: Any) -> None:
        if self._patches:
            self._follow(_GlobalGenerator(module, *seeding.shadow_of_numpy(module)))

    def _follow(self, generator: _GlobalGenerator) -> None:
        assert self._patches
        self._generators.append(generator)
        for name in generator.functions():
            note = functools.partial(self._note, generator, name)
            self._patches.callback(_patch.before(generator.module, name, note))

    def _note(
        self, generator: _GlobalGenerator, name: str, /, *args: object, **kwargs: object
    ) -> None:
        """A library that has taken the function by its name goes on calling this."""
        if self._is_noting:
            generator.calls.append((name, list(map(copy.copy, args)), kwargs))
            getattr(generator.shadow, name)(*map(copy.copy, args), **kwargs)

    def _note_seed(
        self, seed: Callable[..., None], generator: Any, a: object = None, *more: Any, **named: Any
    ) -> None:
        seed(generator, a, *more, **named)
        if a is not None:
            self._unseeded = [each for each in self._unseeded if each[0] is not generator]
        elif purpose := seeds.purpose_of_draw():
            self._unseeded.append((generator, purpose))

    def stop_repeating(self) -> None:
        """The program has used a generator, so its start cannot make up for a later draw."""
        self._is_noting = False

    def can_be_repeated(self) -> bool:
        are_known = all(each.are_all_calls_known() for each in self._generators)
        return are_known and not seeding.has_torch_drawn()

    def repeat(self) -> None:
        """Call it once the rank's global generators have their seeds."""
        for generator, purpose in self._unseeded:
            generator.seed(seeds.seed_for(purpose))
        for each in self._generators:
            for name, args, kwargs in each.calls:
                getattr(each.module, name)(*args, **kwargs)
