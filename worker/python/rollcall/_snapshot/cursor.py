"""Follows a pass over some loaders, and brings a new pass to the same batch.

The order of the data comes from random draws, when the iterator is made and as batches are fetched.
The new pass goes through the same moments with the generators in the same states. It skips the
batches unread where the framework knows how, and otherwise reads and discards them.
"""

from __future__ import annotations

import contextlib
import copy
import threading
from typing import TYPE_CHECKING, Any, Callable, Iterator, Protocol, Sequence, TypeVar

from rollcall import _patch
from rollcall._snapshot.draws import DrawLog
from rollcall._state.generator_search import find_generators
from rollcall._state.generators import Generators, States, get_states, put_states

if TYPE_CHECKING:
    from rollcall._snapshot.session import Session

Result = TypeVar("Result")
# To load a batch that was read ahead with the same draws, the two before it are loaded too.
RELOADED_BEFORE_LOOK_AHEAD = 2
# Reading from these draws nothing.
SEQUENCES = (list, tuple, range)

_thread = threading.local()


def current() -> Cursor | None:
    """The one whose pass the calling thread is beginning, or fetching from."""
    return getattr(_thread, "cursor", None)


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


class LoaderPass(Protocol):
    """A pass over one of a framework's loaders, which the framework's adapter follows."""

    def save(self, skipped: int) -> Any:
        """What it takes to begin it again after that many batches."""

    def skip_now(self) -> None: ...

    def indices_of(self, number: int) -> list[Any]:
        """Those of that batch's samples, if it was drawn while bad steps were being traced."""


class Cursor:
    def __init__(self, session: Session, loaders: Sequence[object]) -> None:
        """Each batch of the pass takes one from each of the loaders."""
        self.session = session
        self.count = 0
        self.is_open = True
        self._loaders = loaders
        self._is_sequence = all(type(each) in SEQUENCES for each in loaders)
        ahead = [session.framework.look_ahead_of(each) for each in loaders]
        # A loader that is shorter than another may begin again in the middle of the pass.
        known = None not in ahead and len({length_of(each) for each in loaders}) == 1
        self._look_ahead = any(ahead) if known else None
        self._data = session.framework.describe_data(loaders[0]) if loaders else None
        self._start: States | None = None
        self._generators: Generators | None = None
        self._draws = DrawLog(self.generators)
        # The first pass over each of the framework's loaders, by the loader's id.
        self._passes: dict[int, LoaderPass] = {}
        self._failure: Exception | None = None
        self._replay: tuple[list[Any], int] | None = None
        # The pass's iterator, if it can tell its position and go to one.
        self._seekable: object = None

    @property
    def can_skip(self) -> bool:
        return self._look_ahead is not None

    @property
    def is_replaying(self) -> bool:
        return self._replay is not None

    @contextlib.contextmanager
    def deferring_failure(self) -> Iterator[None]:
        """A failure to follow the pass must not end training. It is raised by `save`."""
        try:
            yield
        except Exception as error:
            if self.session.stored or _patch.came_from_signal_handler(error):
                raise
            self._failure = error.with_traceback(None)

    def generators(self) -> Generators:
        """All that the pass may draw from."""
        if self._generators is None:
            loaders = {f"loader{index}": each for index, each in enumerate(self._loaders)}
            self._generators = self.session.finder.generators()
            with self.deferring_failure():
                self._generators.update(find_generators(self.session.catalog, loaders))
        return self._generators

    def adopt(self, loader: object, begun: LoaderPass) -> tuple[Any, int]:
        """In a replay, gives what that pass had saved, and how many batches it is to skip."""
        if id(loader) in self._passes:
            return None, 0
        self._passes[id(loader)] = begun
        saved, skipped = self._replay or ([], 0)
        index = len(self._passes) - 1
        return saved[index] if index < len(saved) else None, skipped

    @contextlib.contextmanager
    def _as_current(self) -> Iterator[None]:
        outer, _thread.cursor = current(), self
        try:
            yield
        finally:
            _thread.cursor = outer

    def start(self, make: Callable[[], Result], count: int = 0) -> Result:
        """`make` gives the iterator, whose first batch is number `count`."""
        self.count, self._passes = count, {}
        self._start = {} if self._is_sequence else get_states(self.generators())
        return self._make(make)

    def _make(self, make: Callable[[], Result]) -> Result:
        with self._as_current():
            iterator = make()
        catalog = self.session.catalog
        is_seekable = catalog.handler_of(type(iterator)) is catalog.seekable_iterators
        self._seekable = iterator if is_seekable else None
        return iterator

    def fetch(self, get: Callable[[], Result]) -> Result:
        """`get` gives the next batch."""
        number = self.count
        self.count += 1
        if self._is_sequence or self._seekable is not None:
            return get()
        with self._as_current():
            if self._look_ahead is False:
                return get()
            if self._look_ahead and number > RELOADED_BEFORE_LOOK_AHEAD:
                self._draws.drop(number - RELOADED_BEFORE_LOOK_AHEAD)
            return self._draws.note(number, get, alone=self.can_skip)

    def indices_of(self, number: int) -> list[Any]:
        """Empty unless the batch is known to be one of a loader's sampler."""
        passes = self._passes.values() if self.can_skip else ()
        return [index for each in passes for index in each.indices_of(number)]

    def _skipped_for(self, count: int) -> int:
        if not self.can_skip:
            return 0
        return max(count - RELOADED_BEFORE_LOOK_AHEAD, 0) if self._look_ahead else count

    def save(self, unused: int = 0) -> dict[str, Any]:
        """The last `unused` batches are to be given again."""
        if self._failure:
            raise copy.copy(self._failure)
        count = self.count - unused
        passes = [each.save(self._skipped_for(count)) for each in self._passes.values()]
        seekables, can_tell = self.session.catalog.seekable_iterators, self._seekable is not None
        return {
            "position": seekables.tell(self._seekable) if can_tell and not unused else None,
            "count": count,
            "data": self._data,
            "start": self._start,
            "draws": self._draws.save(),
            "passes": passes,
        }

    def restart(self, saved: dict[str, Any], count: int, make: Callable[[], Result]) -> Result:
        """Begins the saved pass again. Follow it with `catch_up`, with the same count.

        They leave the generators and the loaders' settings changed, so restore those afterwards.
        """
        self._start, self._passes = saved["start"], {}
        self._replay = (saved["passes"], self._skipped_for(count))
        self.put_generators(self._start)
        return self._make(make)

    def catch_up(self, saved: dict[str, Any], count: int, get: Callable[[], object]) -> None:
        """Goes on until the next batch is number `count`, from 0. `get` gives the next batch."""
        self.session.finder.has_replayed = True
        _, skipped = self._replay = self._replay or (saved["passes"], 0)
        self._draws.load(saved["draws"])
        if saved.get("position") and count == saved["count"] and not self.session.resized:
            self.session.catalog.seekable_iterators.seek(self._seekable, saved["position"])
            self.count = count
        with self._as_current():
            if skipped:
                # A loader that reads ahead begins its pass at its first fetch, and may draw then.
                self.put_generators(self._draws.entries.get(0))
                for each in self._passes.values():
                    each.skip_now()
            for number in range(max(self.count, skipped), count):
                if not skipped or number > skipped:
                    self.put_generators(self._draws.entries.get(number))
                with contextlib.suppress(StopIteration):
                    get()
                if not self._is_sequence:
                    self.session.rank.publish()
        self.count, self._replay = max(self.count, count), None

    def put_generators(self, states: States | None) -> None:
        if states:
            put_states(self.generators(), states)
