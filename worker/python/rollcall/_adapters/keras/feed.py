"""Brings the data of a new `fit` to the batch at which a snapshot was taken.

Keras's iterators cannot tell their position. So the state of the data is recorded when a pass over
it begins. A new process restores that record, begins the pass again, and drops the batches that
have been trained on. A pass may last several epochs.
"""

from __future__ import annotations

import contextlib
import sys
from typing import TYPE_CHECKING, Any, Callable, Iterator

from rollcall._snapshot.draws import DrawLog
from rollcall._state.finder import Finder
from rollcall._state.generators import States, get_states, put_states
from rollcall._state.provider import COVERED, DATA
from rollcall._state.record import GENERATORS, Record
from rollcall._state.walk import Root

if TYPE_CHECKING:
    from rollcall._snapshot.session import Session


def is_tf_data(data: object) -> bool:
    tf = sys.modules.get("tensorflow")
    return bool(tf and isinstance(data, (tf.data.Dataset, tf.distribute.DistributedDataset)))


def is_python_data(data: Any) -> bool:
    """Whether the program's own code makes the batches, and so may draw from any generator."""
    if is_tf_data(data):
        from rollcall._adapters.tensorflow.data import runs_python

        return runs_python(data)
    kinds = {kind.__name__ for kind in type(data).__mro__}
    return hasattr(data, "__next__") or bool(kinds & {"Sequence", "PyDataset", "DataLoader"})


class Feed:
    """The training data of one fit. A subclass follows the iterators of one release of Keras."""

    # Other threads read it ahead, so that its state at a snapshot is not that of any one batch.
    reads_ahead = True
    is_open = True

    def __init__(self, session: Session, data: object) -> None:
        self.session, self.data = session, data
        self.is_python = is_python_data(data)
        # Arrays have no state.
        self._sources = [data] if self.is_python or is_tf_data(data) else []
        self._finder = Finder(session.catalog, reaches_globals=False)
        self.has_baseline = False
        # The epoch that is running.
        self.epoch = 0
        # It is called after an epoch's first hooks.
        self.before_epoch: Callable[[], None] = lambda: None
        # It gets the number of each batch that is about to be fetched, and may have it dropped.
        self.before_batch: Callable[[int], bool] = lambda _: False

    def follow(
        self, iterator: Any, initialize: Callable[[], None], patches: contextlib.ExitStack
    ) -> None:
        """Initializes Keras's object that iterates over the data, and takes it over."""
        raise NotImplementedError

    def after_restore(self, model: Any, builds: bool, patches: contextlib.ExitStack) -> None:
        """With `builds`, the model has all of its variables when this returns."""

    def batches_in_execution(self) -> int:
        """How many the next call of the step function takes."""
        raise NotImplementedError

    def indices_of(self, number: int) -> list[Any]:
        """Keras does not tell which samples a batch has."""
        return []

    def end(self, epochs: int) -> None:
        """Call it before `save`, once the last epoch has ended."""
        raise NotImplementedError

    def save(self) -> dict[str, Any]:
        raise NotImplementedError

    def go_to(self, saved: dict[str, Any], epoch: int, batch: int) -> None:
        raise NotImplementedError

    def has_known_length(self) -> bool:
        """False if Keras learns only from a batch that fails to come that the epoch has ended."""
        raise NotImplementedError

    def build_before_restore(self, model: Any) -> None:
        """Has the model make its variables, if this release can do that with no data."""

    def _roots(self) -> list[list[Root]]:
        return [[Root(f"data{i}", x, DATA | COVERED) for i, x in enumerate(self._sources)]]

    def take_baseline(self) -> None:
        self.has_baseline = True
        self._finder.begin(self._roots(), will_restore=bool(self.session.stored))
        self.session.finder.recorded_elsewhere = self._sources if self.reads_ahead else []

    def record(self) -> Record:
        """Of the data and of the process's generators."""
        capture = self._finder.capture(self._roots(), thorough=True)
        return Record.of(capture.nodes, capture.arrays).copy()

    def restore(self, record: Record) -> None:
        self._finder.restore(record)

    def replay(self, saved: dict[str, Any], epoch: int, batch: int) -> None:
        """Call it after the snapshot's restore if the data is read ahead, and before if not."""
        generators = self.session.catalog.generators_of_process()
        at_snapshot = get_states(generators)
        self.go_to(saved, epoch, batch)
        self._finder.end_restore()
        # A generator that the data draws from stays where its threads have taken it.
        at_start, now = _states_in(saved["start"]), get_states(generators)
        drawn = {x for x in now if self.is_python and now[x] != at_start.get(x)}
        put_states({x: each for x, each in generators.items() if x not in drawn}, at_snapshot)

    def drop(self, skip: Callable[[], object], count: int) -> None:
        """Raises StopIteration if the data runs out."""
        for _ in range(count):
            skip()
            self.session.rank.publish()


def _states_in(record: Record) -> States:
    return {
        name[len(GENERATORS) :]: bytes(each.copy().data)
        for name, each in record.arrays.items()
        if name.startswith(GENERATORS)
    }


class LoggedIterator:
    """Notes what each fetch finds in the generators, which callbacks may draw from in between."""

    def __init__(self, iterator: Iterator[Any], draws: DrawLog, session: Session) -> None:
        self._iterator, self._draws, self._session = iterator, draws, session
        self._count = 0

    def __iter__(self) -> LoggedIterator:
        return self

    def __next__(self) -> Any:
        number, self._count = self._count, self._count + 1
        if not self._session.stored:
            return self._draws.note(number, self._iterator.__next__)
        if states := self._draws.entries.get(number):
            put_states(self._session.catalog.generators_of_process(), states)
        return next(self._iterator)
