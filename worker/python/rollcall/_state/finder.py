"""The state finder: it takes a baseline, records what has changed since, and restores a record."""

from __future__ import annotations

import contextlib
import sys
import weakref
from typing import Any, Callable, Iterable, Sequence

from rollcall._state.arrays import Bytes
from rollcall._state.catalog import Catalog
from rollcall._state.changes import Capture, Mark
from rollcall._state.constants import Constants
from rollcall._state.generators import Generators, get_states
from rollcall._state.known import KnownObjects
from rollcall._state.record import GENERATORS, Record
from rollcall._state.restore import Restore
from rollcall._state.values import REF
from rollcall._state.walk import Root, Visit

# Groups of roots. What several groups reach is named by the first.
Roots = Sequence[Sequence[Root]]


class Finder:
    def __init__(
        self, catalog: Catalog, ignored: Iterable[object] = (), reaches_globals: bool = True
    ) -> None:
        """`ignored` has objects, and names of variables or attributes, to keep out of.

        With `reaches_globals`, a function or a class of the program's leads on to the globals of
        its module, and the catalog's process state is walked too.
        """
        self.catalog, self.reaches_globals = catalog, reaches_globals
        # Objects of the baseline that another finder records. They are referred to and not entered.
        self.recorded_elsewhere: list[object] = []
        self.known = KnownObjects()
        self.ignored_names = tuple(each for each in ignored if type(each) is str)
        self._ignored = [_refer_to(each) for each in ignored if type(each) is not str]
        # The modules that the program has imported outside its loops.
        self.imported: set[str] = set()
        self._imported_in_loops: set[str] = set()
        # While a restore is pending: the objects of this process, by their keys.
        self.objects: dict[str, Any] | None = None
        self.has_replayed = False
        self._constants: Constants | None = None
        # Those that the last baseline met, by their keys.
        self._generators: Generators = {}
        # Gives an iterator that counts, for the place of one whose position cannot be read.
        self.follow: Callable[[Any], object] = lambda iterator: iterator
        # Whether the loop that takes the snapshots gets its items through this iterator.
        self.runs_the_loop: Callable[[Any], bool] = lambda _: False

    def begin(self, roots: Roots, will_restore: bool) -> list[Visit]:
        """Takes a new baseline. Gives the objects whose providers ask to be reported."""
        self.known, self._constants = KnownObjects(), None
        self.imported |= sys.modules.keys() - self._imported_in_loops
        self.objects = {} if will_restore else None
        return self.mark("", roots)

    def end_loop(self) -> None:
        """A new process skips a loop that has ended, and so also its imports."""
        self._imported_in_loops = sys.modules.keys() - self.imported

    def mark(self, layer: str, roots: Roots) -> list[Visit]:
        """Adds what has been made since the last record to the baseline, as a layer.

        Call it after lines that a new process will run again, such as the first of an epoch.
        """
        walk = Mark(self, layer)
        walk.run(roots)
        self._generators = walk.generators
        return walk.reported

    def forget(self, prefix: str) -> None:
        """The objects of the layers whose labels begin so count as made by training from now on."""
        self.known.forget_layers(prefix)

    def capture(self, roots: Roots, thorough: bool = False, partial: bool = False) -> Capture:
        """Its arrays are the live ones. Raises CannotKeep.

        With `thorough`, a dataset's bulk is compared in full. With `partial` the roots are only
        some of the loop's, and only objects of the baseline are recorded, without the model's
        weights.
        """
        walk = Capture(self, thorough, only_baseline=partial)
        walk.run(roots)
        walk.finish()
        if not partial:
            self.known.forget_unseen(walk.seen)
            self._constants = self._constants or walk.constants()
        for name, state in get_states(self.catalog.generators_of_process()).items():
            walk.arrays[GENERATORS + name] = Bytes(state)
        return walk

    def check_constants(self) -> Constants | None:
        """Those that a walk may pass over."""
        if self._constants and self._constants.have_changed():
            self._constants = None
        return self._constants

    def restore(self, record: Record) -> None:
        """Raises SnapshotMismatch. Only between `begin(will_restore=True)` and `end_restore`."""
        assert self.objects is not None
        Restore(self, record, self.objects).run()

    def end_restore(self) -> None:
        self.objects, self.has_replayed = None, False

    def generators(self) -> Generators:
        return {**self._generators, **self.catalog.generators_of_process()}

    def ignored_ids(self) -> list[int]:
        return [id(value) for get in self._ignored if (value := get()) is not None]

    def passed_over(self) -> dict[int, object]:
        """The encodings of the objects that are recorded elsewhere, by their addresses."""
        found = ((each, self.known.find(each)) for each in self.recorded_elsewhere)
        return {id(each): (REF, known.key) for each, known in found if known}

    def is_ignored(self, name: object) -> bool:
        return any(f".{name}".endswith(f".{each}") for each in self.ignored_names)


def _refer_to(value: object) -> Callable[[], object]:
    with contextlib.suppress(TypeError):
        return weakref.ref(value)
    return lambda: value
