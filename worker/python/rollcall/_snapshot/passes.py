"""Iterators whose place is state: those of a loader, of a loop, and any that a program holds."""

from __future__ import annotations

import functools
import weakref
from typing import TYPE_CHECKING, Any, Callable, Iterator

from rollcall._snapshot.cursor import Cursor
from rollcall._snapshot.packing import pack, unpack
from rollcall._state.arrays import Bytes
from rollcall._state.generators import get_states, put_states
from rollcall._state.instances import has_state_dict
from rollcall._state.provider import COVERED, DATA, Phase, Provider, Writer
from rollcall._state.record import Record
from rollcall._state.walk import Root

if TYPE_CHECKING:
    from rollcall._snapshot.session import Session
    from rollcall._state.restore import Reader


class Pass:
    """One pass over `data`, which is anything that can be iterated over."""

    def __init__(self, session: Session, data: Any, is_rescaled: bool = True) -> None:
        """With `is_rescaled`, a group of another size goes on at the same share of the data."""
        self.data = data
        # The batches that it has given.
        self.count = 0
        self.is_rescaled = is_rescaled
        self._session = session
        self._cursor: Cursor | None = None
        self._iterator: Iterator[Any] | None = None
        self._has_ended = self._is_resuming = False
        # The data's settings when the pass began, and the number of the baseline that they go with.
        self._settings: tuple[int, Record] | None = None

    def __iter__(self) -> Pass:
        return self

    def __getattr__(self, name: str) -> Any:
        """It may stand in for the iterator of a program that knows that iterator's methods."""
        iterator = vars(self).get("_iterator")
        return getattr(vars(self).get("data") if iterator is None else iterator, name)

    def start(self, keep_settings: bool = True) -> None:
        """A pass that leads needs no `keep_settings`, as the lines before it run again."""
        session = self._session
        self.data = session.passes.stand_in_for(self.data)
        self._cursor = Cursor(session, [self.data])
        if keep_settings and session.has_baseline and type(self.data) is not range:
            with self._cursor.deferring_failure():
                capture = session.finder.capture([[Root("data", self.data, DATA)]], partial=True)
                settings = Record.of(capture.nodes, capture.arrays).copy()
                self._settings = (session.passes.baseline, settings)
        # Data that keeps its own position has drawn for this pass already, before the fault.
        states = get_states(session.catalog.generators_of_process()) if self._is_resuming else {}
        self._iterator = self._cursor.start(functools.partial(iter, self.data))
        put_states(session.catalog.generators_of_process(), states)

    def __next__(self) -> Any:
        if self._has_ended:
            raise StopIteration
        if self._iterator is None:
            self.start()
        assert self._cursor and self._iterator is not None
        try:
            batch = self._cursor.fetch(self._iterator.__next__)
        except StopIteration:
            self.close_pass()
            raise
        self.count += 1
        return batch

    def fetch_for_training(self, after_drop: Callable[[int], object] = int) -> Any:
        """The next batch, after those that a skipped step leaves out. `after_drop` counts them."""
        bad_steps = self._session.bad_steps
        if count := bad_steps.batches_to_drop():
            self.drop(count)
            after_drop(count)
        batch = next(self)
        bad_steps.note_batch(self._cursor, self._cursor.count - 1 if self._cursor else 0)
        return batch

    def drop(self, count: int) -> None:
        for _ in range(count):
            next(self, None)

    @property
    def has_started(self) -> bool:
        return self._iterator is not None or self._has_ended

    def close_pass(self) -> None:
        self._has_ended, self._iterator, self._settings = True, None, None
        if self._cursor:
            self._cursor.is_open = False

    def save(self, unused: int = 0) -> dict[str, Any]:
        """The last `unused` batches are to be given again."""
        is_replayed = self._cursor and not self._has_ended and not self._keeps_own_position()
        return {
            "count": self.count - unused,
            "ended": self._has_ended,
            "settings": self._settings if is_replayed else None,
            "cursor": self._cursor.save(unused) if self._cursor and is_replayed else None,
        }

    def _keeps_own_position(self) -> bool:
        parts = (self.data, *(getattr(self.data, name, None) for name in ("sampler", "dataset")))
        return any(self._session.passes.keeps_own_position(each) for each in parts)

    def restore(self, saved: dict[str, Any]) -> None:
        session, cursor = self._session, saved["cursor"]
        session.fit_data(cursor, self.data)
        rescale = session.rescale if self.is_rescaled else int
        self.count = rescale(saved["count"])
        is_iterator = hasattr(type(self.data), "__next__")
        if saved["ended"]:
            return self.close_pass()
        if cursor is None or self._keeps_own_position():
            self._iterator, self._is_resuming = None, self.count > 0
            return
        count = rescale(cursor["count"])
        if type(self.data) is range:
            self._cursor, self._iterator = Cursor(session, [self.data]), iter(self.data[count:])
            self._cursor.count = count
        elif (
            self._cursor
            and self._iterator is not None
            and (is_iterator or not self._cursor.can_skip or self._cursor.count == count)
        ):
            self._cursor.catch_up(cursor, count, self._iterator.__next__)
        else:
            self.data = session.passes.stand_in_for(self.data)
            if saved["settings"] and saved["settings"][0] == session.passes.baseline:
                self._settings = (session.passes.baseline, saved["settings"][1])
                session.finder.restore(saved["settings"][1])
            self._cursor = Cursor(session, [self.data])
            self._iterator = self._cursor.restart(cursor, count, functools.partial(iter, self.data))
            self._cursor.catch_up(cursor, count, self._iterator.__next__)


class SizedPass(Pass):
    """Stands in for a loader's iterator, which has a length."""

    def __len__(self) -> int:
        return len(self.data)

    def __bool__(self) -> bool:
        return True


class Passes(Provider):
    """The provider of a session's passes."""

    phase = Phase.ITERATORS
    trains = True
    may_be_whole = False

    def __init__(self, session: Session) -> None:
        self._session = session
        # The number of the outermost loop, whose baseline the finder has.
        self.baseline = 0
        # The ids of the objects that the program has given to protect().
        self.given_ids: set[int] = set()
        self._stand_ins: weakref.WeakValueDictionary[int, Pass] = weakref.WeakValueDictionary()
        session.catalog.add(Pass, self)
        session.finder.follow = self._follow

    def _follow(self, iterator: object) -> Pass:
        if id(iterator) not in self._stand_ins:
            stand_in = Pass(self._session, iterator)
            stand_in.start(keep_settings=False)
            self._stand_ins[id(iterator)] = stand_in
        return self._stand_ins[id(iterator)]

    def stand_in_for(self, data: Any) -> Any:
        """The finder may have put a pass in an iterator's place. All reads go through it."""
        return self._stand_ins.get(id(data), data)

    def keeps_own_position(self, data: object) -> bool:
        is_stateful = has_state_dict(data) and getattr(data, "use_stateful_dataloader", True)
        return id(data) in self.given_ids and bool(is_stateful)

    def capture(self, value: Pass, writer: Writer) -> None:
        writer.items, writer.facts = [value.data], value.is_rescaled
        writer.child_context |= DATA | COVERED
        writer.array, writer.always = Bytes(pack(value.save())), True

    def create(self, kind: type, reader: Reader) -> Any:
        return kind(self._session, reader.items([])[0], reader.facts)

    def restore(self, value: Pass, reader: Reader) -> None:
        if stored := reader.array():
            value.restore(unpack(stored.data))
