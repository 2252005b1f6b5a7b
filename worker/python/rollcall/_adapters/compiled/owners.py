"""The provider for layers, optimizers, metrics and modules: objects that own variables.

Such an object often makes its variables in its first step, and notes that in flags and tables of
its own. A new process must build it again in the same way. So only the variables' values are
restored, and the plain attributes that cannot be such notes.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, Iterator, Mapping

from rollcall._adapters.compiled.weights import WeightHolder
from rollcall._state.catalog import Catalog
from rollcall._state.containers import Attributes, dict_of
from rollcall._state.errors import CannotKeep
from rollcall._state.provider import (
    AFRESH,
    COVERED,
    DATA,
    WEIGHT,
    Slots,
    Writer,
    slot_in,
    split_slot,
)

if TYPE_CHECKING:
    from rollcall._state.restore import Reader

# The group of the slots that lead to variables and to other owners. They are never written.
HELD = "held"
SCALARS = frozenset((bool, int, float, str, type(None)))
# These are the libraries' own, in a class of the program's too.
SKIPPED = frozenset(("built", "name", "history", "stop_training", "training", "ddp_model"))
# While a fit runs, tf_keras changes this variable and puts it back.
SKIPPED_VARIABLES = frozenset(("_steps_per_execution",))


class Ownership:
    """Tells which objects are variables or own some. There is one for each catalog."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.variable_types: tuple[type, ...] = ()
        # Gives the number by which a variable is known while a new process has yet to make it.
        self.serial_of: Callable[[Any], int | None] = lambda _: None
        # Takes such a number, and a variable that this process has made sooner than the old one.
        self.pair: Callable[[int, Any], None] = lambda *_: None

    def is_owner(self, value: object) -> bool:
        return isinstance(self.catalog.handler_of(type(value)), OwnerProvider)

    def held_in(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        """The variables and the owners in an attribute, by their paths."""
        if type(value) in SCALARS:
            return
        if issubclass(type(value), self.variable_types) or self.is_owner(value):
            yield name, value
        elif isinstance(value, (dict, list, tuple)) and value:
            pairs = list(value.items() if isinstance(value, dict) else enumerate(value))
            for index, (key, each) in enumerate(pairs):
                if type(each) not in SCALARS:
                    is_named = type(key) is str and key.isidentifier()
                    yield from self.held_in(f"{name}.{key if is_named else index}", each)

    def held_by(
        self, owner: object, enters: Callable[[object], bool], seen: set[int] | None = None
    ) -> dict[str, Any]:
        """In the place of an inner owner that it `enters`, it gives what that one holds."""
        seen = {id(owner)} if seen is None else seen
        found = {}
        # A public attribute gives the better name.
        for name, value in sorted(dict_of(owner).items(), key=lambda each: each[0][:1] == "_"):
            for path, each in () if name in SKIPPED_VARIABLES else self.held_in(name, value):
                if id(each) in seen:
                    continue
                seen.add(id(each))
                if self.is_owner(each) and enters(each):
                    inner = self.held_by(each, enters, seen)
                    found.update({f"{path}.{key}": x for key, x in inner.items()})
                else:
                    found[path] = each
        return found


def ownership_of(catalog: Catalog) -> Ownership:
    provider = catalog.handler_of(Ownership)
    if not isinstance(provider, OwnerProvider):
        provider = OwnerProvider(Ownership(catalog))
        catalog.add(Ownership, provider)
    return provider.ownership


class _PlainSlots(Attributes):
    def __setitem__(self, name: str, value: object) -> None:
        if split_slot(name)[0] != HELD:
            super().__setitem__(name, value)


class OwnerProvider(WeightHolder):
    trains = goes_first = True
    may_be_whole = is_whole = False

    def __init__(self, ownership: Ownership, private: tuple[str, ...] = ("_",)) -> None:
        """The attributes whose names begin with one of `private` are the library's."""
        self.ownership, self._private = ownership, private

    def weights_of(self, value: Any) -> Mapping[str, Any]:
        return self.ownership.held_by(value, lambda _: True)

    def capture(self, value: Any, writer: Writer) -> None:
        if writer.is_made:
            # An owner of the baseline has taken its variables in, if it holds this one.
            if id(value) in writer.walk.once(_entered):
                writer.opaque = writer.harmless = True
                return
            raise CannotKeep(
                f"a new process could not rebuild {writer.name}, a {type(value).__name__} that "
                "training has made. Make it ahead of the loop, or in the first lines of an epoch"
            )
        entered = writer.walk.once(_entered)

        def enters(inner: object) -> bool:
            entered.update([id(inner)] if writer.walk.is_made(inner) else ())
            return id(inner) in entered

        held = {**self.ownership.held_by(value, enters), **self.also_held_by(value)}
        made = {path: each for path, each in held.items() if writer.walk.is_made(each)}
        writer.slots = self._plain_attributes(value, is_built_late=bool(made))
        writer.slots.update({slot_in(HELD, path): each for path, each in held.items()})
        writer.facts = {path: self.ownership.serial_of(each) for path, each in made.items()} or None
        writer.child_context = writer.child_context & ~(DATA | COVERED) | WEIGHT

    def also_held_by(self, value: Any) -> dict[str, Any]:
        """What no attribute leads to."""
        return {}

    def _plain_attributes(self, owner: object, is_built_late: bool) -> dict[str, Any]:
        """Of a library's own class, only the numbers, such as an optimizer's settings."""
        is_programs = self.ownership.catalog.is_programs_class(type(owner))
        found = {}
        for name, value in dict_of(owner).items():
            if name in SKIPPED or name.startswith(self._private):
                continue
            if type(value) is bool and is_built_late:
                found[name] = AFRESH
            elif type(value) in (int, float) or (
                is_programs and not callable(value) and not any(self.ownership.held_in("", value))
            ):
                found[name] = value
        return found

    def slots_of(self, value: Any) -> Slots:
        return _PlainSlots(value)

    def restore(self, value: Any, reader: Reader) -> None:
        super().restore(value, reader)
        if reader.facts:
            held = {**self.ownership.held_by(value, lambda _: True), **self.also_held_by(value)}
            for path in reader.facts.keys() & held.keys():
                self.ownership.pair(reader.facts[path], held[path])


def _entered() -> set[int]:
    """For each walk: the ids of the owners that training has made inside others."""
    return set()
