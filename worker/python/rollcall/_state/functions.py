"""Providers for functions and classes, which hold state in closures and in class attributes."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from typing import TYPE_CHECKING, Any, Callable, Iterator

from rollcall._state.containers import Attributes, attributes_of
from rollcall._state.errors import SnapshotMismatch
from rollcall._state.liveness import nested_code
from rollcall._state.provider import Provider, Slots, Writer
from rollcall._state.scopes import Scopes, stack

if TYPE_CHECKING:
    from rollcall._state.restore import Reader

FUNCTION_FIELDS = ("__defaults__", "__kwdefaults__", "__name__", "__qualname__", "__module__")


class _Fields:
    """Writes slots with setattr()."""

    def __init__(self, owner: object, set_field: Callable[..., None] = setattr) -> None:
        self._owner, self._set_field = owner, set_field

    def __setitem__(self, name: str, value: object) -> None:
        self._set_field(self._owner, name, value)

    def pop(self, name: str, default: object) -> object:
        with contextlib.suppress(AttributeError, ValueError):
            delattr(self._owner, name)
        return default


def code_in(module: dict[str, Any]) -> Iterator[types.CodeType]:
    """All that can be found of a module's code, from its functions and its running frames."""
    outer = [frame.f_code for frame in stack() if frame.f_globals is module]
    members = list(module.values())
    for kind in [x for x in members if isinstance(x, type) and x.__module__ == module["__name__"]]:
        members += [
            x.__func__ if type(x) in (staticmethod, classmethod) else x for x in vars(kind).values()
        ]
    for member in members:
        while type(member) is types.FunctionType:
            if member.__globals__ is module:
                outer.append(member.__code__)
            member = vars(member).get("__wrapped__")
    for code in dict.fromkeys(outer):
        yield code
        yield from nested_code(code)


def _place_of(code: types.CodeType) -> list[Any]:
    """It tells a function from the others of its module, two lambdas on one line too."""
    constants = [repr(x) for x in code.co_consts if not isinstance(x, (types.CodeType, frozenset))]
    return [code.co_name, code.co_firstlineno, code.co_code.hex(), *code.co_names, *constants]


class FunctionProvider(Provider):
    """A function that training has made, such as a lambda, is rebuilt from its module's code."""

    may_be_whole = False
    is_mutable = False

    def __init__(self, scopes: Scopes, is_machinery: Callable[[str], bool]) -> None:
        self._scopes = scopes
        self._is_machinery = is_machinery

    def capture(self, value: types.FunctionType, writer: Writer) -> None:
        module = value.__globals__
        name = module.get("__name__", "")
        if self._scopes.is_programs(module):
            writer.reaches = [self._scopes.of_globals(module)]
        if self._is_machinery(name) and not writer.is_made:
            writer.slots = {"__wrapped__": vars(value).get("__wrapped__")}
            return
        writer.slots = slots = attributes_of(value)
        writer.items = value.__closure__ or ()
        slots.update(
            {x: getattr(value, x) for x in FUNCTION_FIELDS[: None if writer.is_made else 2]}
        )
        if writer.is_made:
            is_imported = writer.walk.is_imported(name) and vars(sys.modules[name]) is module
            if not is_imported or value.__code__ not in writer.walk.once(_code_set, name):
                writer.opaque = True
            writer.facts = [name, _place_of(value.__code__)]

    def create(self, kind: type, reader: Reader) -> Any:
        name, place = reader.facts
        module = vars(sys.modules[name]) if name in sys.modules else {"__name__": name}
        code = next((each for each in code_in(module) if _place_of(each) == place), None)
        if code is None:
            raise SnapshotMismatch(
                f"it has {place[0]} from line {place[1]} of {name}, which is gone"
            )
        cells = tuple(types.CellType() if x is None else x for x in reader.items([]))
        return types.FunctionType(code, module, closure=cells or None)

    def slots_of(self, value: Any) -> Slots:
        return _Fields(value)


def _code_set(module: str) -> set[types.CodeType]:
    return set(code_in(vars(sys.modules[module])))


class CellProvider(Provider):
    """For a variable that a closure shares with the function that made it."""

    may_be_whole = False

    def capture(self, value: types.CellType, writer: Writer) -> None:
        writer.slots = {}
        with contextlib.suppress(ValueError):
            writer.slots = {"cell_contents": value.cell_contents}

    def create(self, kind: type, reader: Reader) -> Any:
        return types.CellType()

    def slots_of(self, value: Any) -> Slots:
        return _Fields(value)


class ClassProvider(Provider):
    may_be_whole = False

    def __init__(self, scopes: Scopes) -> None:
        self._scopes = scopes

    def capture(self, value: type, writer: Writer) -> None:
        module = getattr(sys.modules.get(value.__module__), "__dict__", {})
        if writer.is_made or not self._scopes.is_programs(module):
            writer.opaque = True
            return
        writer.reaches = [self._scopes.of_globals(module), *value.__bases__]
        writer.slots = {
            name: each
            for name, each in vars(value).items()
            if not name.startswith("__") or type(each) is types.FunctionType
        }

    def slots_of(self, value: Any) -> Slots:
        return _Fields(value, type.__setattr__)


class PartialProvider(Provider):
    def capture(self, value: functools.partial[Any], writer: Writer) -> None:
        writer.slots, writer.items = attributes_of(value), (value.func, value.args, value.keywords)

    def create(self, kind: type, reader: Reader) -> Any:
        return functools.partial.__new__(kind, int)

    def restore(self, value: Any, reader: Reader) -> None:
        if reader.has_items:
            functools.partial.__setstate__(value, (*reader.items([]), vars(value)))  # type: ignore[attr-defined]
        reader.fill(Attributes(value))


class StatelessProvider(Provider):
    """For a lock or the like. One that training has made is replaced by a new one."""

    def __init__(self, make: Callable[[], object]) -> None:
        self._make = make

    def capture(self, value: Any, writer: Writer) -> None:
        pass

    def create(self, kind: type, reader: Reader) -> Any:
        return self._make()

    def restore(self, value: Any, reader: Reader) -> None:
        pass
