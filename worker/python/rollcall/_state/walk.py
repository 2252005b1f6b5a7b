"""One walk over all that the roots reach. It encodes what it meets, and subclasses judge it."""

from __future__ import annotations

import collections
import contextlib
import gc
import itertools
import sys
import types
from typing import TYPE_CHECKING, Any, Callable, Iterable, Iterator, Mapping, NamedTuple, TypeVar

from rollcall._state import bulk, values
from rollcall._state.known import Known
from rollcall._state.provider import (
    AFRESH,
    DATA,
    DEFINED,
    GROUP_CONTEXTS,
    WHOLE,
    Provider,
    Writer,
    split_slot,
)
from rollcall._state.values import FALSE, GLOBAL, ID, IGNORED, LOST, REF, TRUE, ValueKind

if TYPE_CHECKING:
    from rollcall._state.finder import Finder

Result = TypeVar("Result")
# An integer above this may be an object's address.
LEAST_ADDRESS = 1 << 24
MOST_NAME_LENGTH = 240
CONTAINERS = frozenset((list, dict, set, tuple, frozenset))
AS_THEY_ARE = frozenset((str, type(None)))


class Root(NamedTuple):
    name: str
    value: object
    context: int = 0


class Visit(NamedTuple):
    value: Any
    known: Known
    provider: Provider
    name: str
    context: int

    def size(self) -> int:
        return self.provider.size_of(self.value)

    def has_moved(self) -> bool:
        """Whether training has given an array of the baseline other memory."""
        return self.known.address not in (0, self.provider.address_of(self.value))


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """All that a walk allocates lives until its end, and would set off full collections."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


class Walk:
    """It visits each object once, breadth first, so that each is named by a short path."""

    # Objects that are new to the finder join this layer of the baseline. With None they are made.
    layer: str | None = None
    # Objects that are not in the baseline are passed over.
    only_baseline = False
    # It is one of the rare walks that may cost more, in order to leave nothing in doubt.
    thorough = False

    def __init__(self, finder: Finder) -> None:
        self.finder = finder
        self.reaches_globals = finder.reaches_globals
        self._catalog = finder.catalog
        self._known = finder.known
        # The encoding of each object that has been met, by its address.
        self.seen: dict[int, Any] = dict.fromkeys(finder.ignored_ids(), IGNORED)
        # No address may be used twice in a walk, though a provider's objects are often temporary.
        self._alive: list[object] = []
        self._first: collections.deque[Visit] = collections.deque()
        self._ordinary: collections.deque[Visit] = collections.deque()
        # What the program reaches directly counts as such, even if a dataset holds it too.
        self._data: collections.deque[Visit] = collections.deque()
        # Whether a long container is a dataset's is known only once the datasets have been visited.
        self._long: collections.deque[Visit] = collections.deque()
        # How objects were reached again after their first sighting, where that matters.
        self._later_contexts: dict[int, int] = {}
        self._arrays: list[Visit] = []
        self._answers: dict[Any, Any] = {}
        self.reported: list[Visit] = []
        # The names under which something that is ignored was met.
        self.ignored: list[str] = []

    @collector_paused()
    def run(self, roots: Iterable[Iterable[Root]]) -> None:
        """Each group of roots is walked before the next, and so names what it reaches."""
        constants = self.finder.check_constants() if self.reaches_globals else None
        self.seen.update(constants.seen if constants else ())
        self.seen.update(self.finder.passed_over() if self.layer is None else ())
        of_process = self._catalog.process_state.items() if self.reaches_globals else ()
        for group in (*roots, itertools.starmap(Root, of_process)):
            for root in group:
                self.encode(root.value, root.name, root.context)
            while queue := self._first or self._ordinary:
                self._visit(queue.popleft())
        for visit in constants.definitions if constants else ():
            self.encode(visit.value, visit.name, DEFINED)
        while (queue := self._first or self._ordinary or self._data or self._long) or self._arrays:
            if queue:
                self._visit(queue.popleft())
                continue
            arrays, self._arrays = self._arrays, []
            arrays.sort(key=lambda x: (x.known.layer is None, x.has_moved(), -x.size()))
            for visit in arrays:
                self._visit(visit)

    def judge(self, visit: Visit, writer: Writer) -> None:
        raise NotImplementedError

    def judge_bulk(self, visit: Visit) -> bool:
        """False if the container must be walked after all."""
        raise NotImplementedError

    def _visit(self, visit: Visit) -> None:
        value, known, provider, name, context = visit
        later = self._later_contexts.get(id(value), 0)
        context |= later if type(value) in CONTAINERS else later & WHOLE
        if not provider.may_be_whole:
            context &= ~WHOLE
        if context != visit.context:
            visit = visit._replace(context=context)
        is_long = type(value) in CONTAINERS and len(value) >= bulk.LEAST_LENGTH
        if (is_long or known.bulk) and self.judge_bulk(visit):
            return
        writer = Writer(self, name, context, known.layer is None)
        writer.has_moved = provider.is_array and visit.has_moved()
        provider.capture(value, writer)
        self._alive += (writer.slots, writer.items)
        if provider.reported:
            self.reported.append(visit)
        if not writer.opaque:
            self.encode(type(value), "", 0)
            for part in writer.reaches:
                self._reach(part, name)
        self.judge(visit, writer)

    def encode(self, value: Any, name: str, context: int) -> Any:
        """An object that is new to this walk gets `name`, and is visited later."""
        kind = type(value)
        if kind is int:
            owner = self._known.by_id.get(value) if value > LEAST_ADDRESS else None
            return (ID, owner.key) if owner else value
        if kind is bool:
            return TRUE if value else FALSE
        if kind is float:
            return values.encode_float(value)
        if kind in AS_THEY_ARE:
            return value
        if (met := self.seen.get(id(value))) is not None:
            if context & (DATA | WHOLE):
                earlier = self._later_contexts.get(id(value), 0)
                self._later_contexts[id(value)] = earlier | context & (DATA | WHOLE)
            if met is IGNORED:
                self.ignored.append(name)
            return met
        if kind is bytes:
            return ("bytes", value)
        if value is AFRESH:
            return LOST
        handler = self._catalog.handler_of(kind)
        if kind in (tuple, frozenset) and len(value) >= bulk.LEAST_LENGTH:
            handler = self._catalog.long_tuples
        elif handler is self._catalog.iterators and self.layer is None and self.is_made(value):
            has_returned = kind is types.GeneratorType and value.gi_frame is None
            if has_returned or self._catalog.is_exhausted(value):
                value = iter(())
            if type(value) in values.SEQUENCE_ITERATORS:
                handler = values.SEQUENCE_ITERATOR
        if isinstance(handler, ValueKind):
            return self._encode_value(value, handler, name, context)
        if handler in (self._catalog.classes, self._catalog.functions):
            return self._encode_definition(value, handler, name, context)
        return self._refer(value, handler, name, context)

    def _encode_value(self, value: Any, kind: ValueKind, name: str, context: int) -> Any:
        if kind is values.MODULE:
            variables = object.__getattribute__(value, "__dict__")
            if self._catalog.scopes.is_programs(variables):
                self._reach(self._catalog.scopes.of_globals(variables), name)
        parts = enumerate(kind.split(value))
        return (kind.tag, *[self.encode(part, f"{name}.{i}", context) for i, part in parts])

    def _encode_definition(self, value: Any, provider: Provider, name: str, context: int) -> Any:
        """A class or a function that its module has is known by its name."""
        module, own_name = getattr(value, "__module__", None) or "", value.__qualname__
        if not self.is_imported(module) or values.look_up(module, own_name) is not value:
            return self._refer(value, provider, name or own_name, context)
        is_programs = self._catalog.scopes.is_programs(vars(sys.modules[module]))
        if is_programs and (self.layer is not None or not self.is_made(value)):
            self._refer(value, provider, own_name, DEFINED)
        self.seen[id(value)] = (GLOBAL, module, own_name)
        return self.seen[id(value)]

    def _reach(self, part: object, name: str) -> None:
        """A part of the program is never rebuilt, so one outside the baseline is passed over."""
        if self.reaches_globals and (self.layer is not None or not self.is_made(part)):
            self.encode(part, "" if isinstance(part, type) else name, DEFINED)

    def _refer(self, value: Any, provider: Provider, name: str, context: int) -> Any:
        if self.finder.ignored_names and self.finder.is_ignored(name):
            self.ignored.append(name)
            return IGNORED
        if len(name) > MOST_NAME_LENGTH:
            name = f"{name[: MOST_NAME_LENGTH // 3]}..{name[-MOST_NAME_LENGTH // 3 :]}"
        known = self._known.find(value)
        if self.only_baseline and (known is None or known.layer is None):
            return (REF, known.key) if known else LOST
        if known is None:
            key = self._known.key_for(provider.name_of(value, name), self.layer)
            known = self._known.add(value, key, self.layer, provider.weak)
        self._alive.append(value)
        visit = Visit(value, known, provider, name, context)
        if provider.is_array:
            self._arrays.append(visit)
        elif type(value) in CONTAINERS and len(value) >= bulk.LEAST_LENGTH:
            self._long.append(visit)
        elif provider.is_data or context & DATA:
            self._data.append(visit)
        else:
            (self._first if provider.goes_first else self._ordinary).append(visit)
        reference = self.seen[id(value)] = (REF, known.key)
        return reference

    def encode_slots(self, visit: Visit, slots: Mapping[Any, Any], context: int) -> dict[Any, Any]:
        prefix = visit.provider.prefix_of(visit.value, visit.name)
        prefix += "." if prefix else ""
        encoded = {}
        # Another thread of the program's may add to a dict meanwhile.
        for index, (key, value) in enumerate(list(slots.items())):
            if type(key) is not str:
                key = self.encode(key, f"{prefix}key{index}", context)
            if type(value) in AS_THEY_ARE:
                encoded[key] = value
            elif type(key) is not str:
                encoded[key] = self.encode(value, prefix + _label_of(key, index), context)
            elif key[:1] != "\0":
                encoded[key] = self.encode(value, prefix + key, context)
            else:
                group, label = split_slot(key)
                inner = context | GROUP_CONTEXTS.get(group, 0)
                encoded[key] = self.encode(value, prefix + label if label else prefix[:-1], inner)
        return encoded

    def encode_items(self, name: str, items: Iterable[Any], context: int) -> list[Any]:
        listed = list(items)
        if set(map(type, listed)) <= AS_THEY_ARE:
            return listed
        return [self.encode(item, f"{name}.{i}", context) for i, item in enumerate(listed)]

    def provider_of(self, value: object) -> object:
        return self._catalog.handler_of(type(value))

    def trains(self, value: object) -> bool:
        return getattr(self.provider_of(value), "trains", False)

    def is_made(self, value: object) -> bool:
        known = self._known.find(value)
        return known.layer is None if known else self.layer is None

    def is_imported(self, module: str) -> bool:
        """Whether a new process will have imported it by the time that it restores."""
        return module in self.finder.imported and module in sys.modules

    def runs_the_loop(self, iterator: object) -> bool:
        return self.finder.runs_the_loop(iterator)

    def once(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Calls the function once in this walk, however often a provider asks."""
        if (function, arguments) not in self._answers:
            self._answers[function, arguments] = function(*arguments)
        answer: Result = self._answers[function, arguments]
        return answer


def _label_of(key: Any, index: int) -> str:
    """What a dict's entry is called, if its key is no string. It must not depend on an address."""
    if type(key) is int and abs(key) <= LEAST_ADDRESS:
        return str(key)
    is_named = type(key) is tuple and key[0] == REF and not key[1].startswith("#")
    return f"[{key[1]}]" if is_named else f"entry{index}"
