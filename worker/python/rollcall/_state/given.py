"""The objects that a program has given to protect(). Being given does not keep one alive."""

from __future__ import annotations

import functools
import sys
import weakref
from types import FrameType
from typing import Any, Callable

from rollcall._state.catalog import Catalog
from rollcall._state.provider import DECLARED, GIVEN
from rollcall._state.scopes import read_locals, stack
from rollcall._state.walk import Root


class _Strong:
    def __init__(self, value: object) -> None:
        self.value = value

    def __call__(self) -> Any:
        return self.value

    def is_only_holder(self) -> bool:
        # The other reference is getrefcount's own argument.
        return sys.getrefcount(self.value) <= 2


def _reader_of(depth: int, frame: FrameType, name: str) -> Callable[[], Any]:
    """It holds no frame alive, and gives None once the function has returned."""
    if frame.f_locals is frame.f_globals:
        return functools.partial(frame.f_globals.get, name)
    code = frame.f_code

    def read() -> Any:
        running = [each for each in stack()[depth : depth + 1] if each.f_code is code]
        return read_locals(running[0]).get(name) if running else None

    return read


class Given:
    def __init__(self, catalog: Catalog, objects: dict[str, object]) -> None:
        self._catalog = catalog
        # For an object that steps replace: what reads the variable that had it.
        self._variables: dict[str, Callable[[], Any]] = {}
        self._held: dict[str, Callable[[], Any]] = {}
        self._is_settled = False
        # These were built for the call, as an adapter with a state_dict may be. Only we hold them.
        self._owned: set[str] = set()
        for name, value in objects.items():
            self._add(name, value)

    def follow_variables(self, objects: dict[str, object]) -> None:
        """Each name then stands for what the caller's variable has, as in state = step(state)."""
        # The innermost frame is that of protect() itself.
        depth, frame = self._catalog.scopes.frames_from(0)[-2]
        variables = {id(value): name for name, value in read_locals(frame).items()}
        for name, value in objects.items():
            if value is not None and id(value) in variables:
                self._variables[name] = _reader_of(depth, frame, variables[id(value)])

    def _add(self, name: str, value: object) -> None:
        # A module with a length, such as a ModuleList, may have been built for the call.
        is_model = self._trait(value, "trains") and not hasattr(type(value), "__len__")
        if value is not None:
            self._held[name] = self._weakly(value) if is_model else _Strong(value)

    def _trait(self, value: object, name: str) -> bool:
        return getattr(self._catalog.handler_of(type(value)), name, False)

    def _weakly(self, value: object) -> Callable[[], Any]:
        may = self._trait(value, "weak") and type(value).__weakrefoffset__
        return weakref.ref(value) if may else _Strong(value)

    def _settle(self) -> None:
        """By now the call has returned, and what only we hold was built for it."""
        self._is_settled = True
        pending = list(self._held)
        for name in pending:
            held = self._held[name]
            if not isinstance(held, _Strong):
                continue
            if not held.is_only_holder():
                self._held[name] = self._weakly(held.value)
            elif type(held.value) in (list, tuple, dict):
                pending += self._unpack(name)
            else:
                self._owned.add(name)

    def _unpack(self, name: str) -> list[str]:
        container = self._held[name]()
        items = container.items() if type(container) is dict else enumerate(container)
        named = {f"{name}.{key}": item for key, item in items if item is not None}
        self._held[name] = lambda: None
        for each, item in named.items():
            self._add(each, item)
        return list(named)

    def names(self) -> list[str]:
        """As the call had them."""
        return sorted(name for name in self._held if "." not in name)

    def roots(self) -> list[list[Root]]:
        """One group for each, the modules first, so that a weight is named by its module."""
        if not self._is_settled:
            self._settle()
        for name, held in self._held.items():
            if isinstance(held, _Strong) and name not in self._owned and held.is_only_holder():
                held.value = None
        alive = [
            (name, value)
            for name, held in self._held.items()
            if (value := self._variables.get(name, type(None))()) is not None
            or (value := held()) is not None
        ]
        alive.sort(key=lambda each: (not self._trait(each[1], "goes_first"), each[0]))
        return [[Root(name, value, GIVEN | DECLARED)] for name, value in alive]
