"""Says which provider, or which encoding, an object of a given type gets."""

from __future__ import annotations

import array
import collections
import functools
import io
import queue
import random
import sys
import threading
import types
from typing import TYPE_CHECKING, Any, Callable, Union

from rollcall._state import containers, functions, generators, instances, scopes, values
from rollcall._state.iterators import IteratorProvider, SeekableIteratorProvider
from rollcall._state.provider import Opaque, Provider, native_base
from rollcall._state.values import ValueKind

if TYPE_CHECKING:
    Handler = Union[Provider, ValueKind]

# What the objects of these packages hold is true only of the process that made them.
MACHINERY = (
    *("rollcall", "asyncio", "concurrent", "contextlib", "importlib", "logging", "multiprocessing"),
    *("queue", "selectors", "threading", "typing", "warnings", "mlflow", "tensorboard", "wandb"),
)


class Catalog:
    """Starts out with Python's own types. An adapter adds its framework's."""

    def __init__(self) -> None:
        self.scopes = scopes.Scopes()
        self.long_tuples = containers.LongTupleProvider()
        self.iterators = IteratorProvider()
        self.seekable_iterators = SeekableIteratorProvider()
        self.classes = functions.ClassProvider(self.scopes)
        self.functions = functions.FunctionProvider(self.scopes, self.is_machinery)
        # Each gives some of the process's own generators.
        self.process_generators: list[Callable[[], generators.Generators]] = [generators.of_python]
        # State that belongs to the process, by name. Any walk of the whole program reaches it.
        self.process_state: dict[str, object] = {}
        # Whether one of a framework's iterators is known to have given its last item.
        self.is_exhausted: Callable[[object], bool] = lambda _: False
        self._machinery = tuple(f"{name}." for name in MACHINERY)
        self._providers: dict[type, Provider] = {
            **dict.fromkeys((scopes.Globals, scopes.Locals), self.scopes),
            **dict.fromkeys((bytearray, array.array), containers.BufferProvider()),
            **{x: containers.CollectionProvider(x) for x in (list, set, collections.deque)},
            **{
                type(x()): functions.StatelessProvider(x) for x in (threading.Lock, threading.RLock)
            },
            **dict.fromkeys((io.BytesIO, io.StringIO), containers.MemoryFileProvider()),
            queue.Queue: containers.QueueProvider(),
            dict: containers.DictProvider(),
            type: self.classes,
            types.FunctionType: self.functions,
            types.CellType: functions.CellProvider(),
            functools.partial: functions.PartialProvider(),
            random.Random: generators.PythonGenerator(),
            random.SystemRandom: functions.StatelessProvider(random.SystemRandom),
        }
        self._kinds = {**values.EXACT_KINDS, **scopes.VALUE_KINDS}
        self._inherited_kinds = {**values.INHERITED_KINDS, types.ModuleType: values.MODULE}
        self.plain_instances = instances.InstanceProvider()
        self._handlers: dict[type, Handler] = {}
        # The libraries whose adapters have added their providers.
        self.libraries: set[str] = set()

    def add(self, kind: type, handler: Handler) -> None:
        """It counts for subclasses too, unless one of them has a handler of its own."""
        if isinstance(handler, Provider):
            self._providers[kind] = handler
        else:
            self._inherited_kinds = {kind: handler, **self._inherited_kinds}
        self._handlers.clear()

    def add_machinery(self, *prefixes: str) -> None:
        """Objects of the modules whose names begin so are not looked into."""
        self._machinery += prefixes
        self._handlers.clear()

    def is_machinery(self, module: object) -> bool:
        return f"{module}.".startswith(self._machinery)

    def is_programs_class(self, kind: type) -> bool:
        return self.scopes.is_programs(getattr(sys.modules.get(kind.__module__), "__dict__", {}))

    def generators_of_process(self) -> generators.Generators:
        return {name: each for find in self.process_generators for name, each in find().items()}

    def joiners(self) -> dict[str, Callable[..., Any]]:
        kinds = (*self._kinds.values(), *self._inherited_kinds.values(), values.SEQUENCE_ITERATOR)
        return {kind.tag: kind.join for kind in kinds}

    def handler_of(self, kind: type) -> Handler:
        if kind not in self._handlers:
            self._handlers[kind] = self._choose(kind)
        return self._handlers[kind]

    def _choose(self, kind: type) -> Handler:
        if kind in self._kinds:
            return self._kinds[kind]
        for base in kind.__mro__:
            if base in self._providers:
                return self._providers[base]
            if what := instances.CONNECTIONS.get((base.__module__, base.__name__)):
                return instances.Connection(what)
        for base, handler in self._inherited_kinds.items():
            if issubclass(kind, base):
                return handler
        if issubclass(kind, io.IOBase):
            return instances.File()
        if all(hasattr(kind, name) for name in ("__next__", "get_state", "set_state")):
            return self.seekable_iterators
        if self.is_machinery(kind.__module__):
            return Opaque(harmless=True)
        if native_base(kind) in (object, types.SimpleNamespace) and _is_written_in_python(kind):
            return self.plain_instances
        return self.iterators if hasattr(kind, "__next__") else instances.NativeProvider()


def _is_written_in_python(kind: type) -> bool:
    """A type that is written in C, and that Python code cannot call, has no __new__ of its own."""
    if issubclass(kind, types.SimpleNamespace):
        return True
    return (
        all(
            "__dict__" in vars(x) or "__slots__" in vars(x) or x.__base__ is not object
            for x in kind.__mro__[:-1]
        )
        and kind is not object
    )
