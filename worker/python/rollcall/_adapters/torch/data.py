"""Follows every pass over a DataLoader, so that a new one can skip batches without loading them."""

from __future__ import annotations

import collections
import functools
import threading
import weakref
from typing import TYPE_CHECKING, Any, Callable

from torch.utils.data import DataLoader, IterableDataset, Subset, dataloader

from rollcall import _patch
from rollcall._adapters.torch.workers import Workers
from rollcall._snapshot import cursor as cursors
from rollcall._snapshot.draws import DrawLog
from rollcall._snapshot.packing import pack, unpack
from rollcall._snapshot.passes import SizedPass
from rollcall._state.arrays import Bytes
from rollcall._state.instances import InstanceProvider
from rollcall._state.provider import Phase, Writer
from rollcall._watch import rank as ranks

if TYPE_CHECKING:
    from rollcall._snapshot.session import Session
    from rollcall._state.restore import Reader

# For the class of a loader that wraps a DataLoader, what gives the result of look_ahead_of.
LOOK_AHEADS: dict[type, Callable[[Any], int | None]] = {}
# Their samplers draw only as a pass begins, unless they sample with replacement.
KNOWN_SAMPLERS = ("torch.utils.data.", "accelerate.data_loader")
# Enough for the batches of one step, and those that workers have loaded ahead.
MOST_TRACED = 1024

# By each loader's iterator.
_passes: weakref.WeakKeyDictionary[Any, LoaderPass] = weakref.WeakKeyDictionary()
_workers: weakref.WeakKeyDictionary[Any, Workers] = weakref.WeakKeyDictionary()
_exhausted: weakref.WeakSet[Any] = weakref.WeakSet()
_session: Callable[[], Session | None] = type(None)
_is_starting_workers = False


def look_ahead_of(loader: Any) -> int | None:
    """None unless each of its batches is known to be one of a DataLoader's sampler."""
    kind = type(loader)
    if kind in LOOK_AHEADS:
        return LOOK_AHEADS[kind](loader)
    if kind.__module__.startswith("tqdm."):
        return look_ahead_of(loader.iterable)
    is_usual = issubclass(kind, DataLoader) and all(
        getattr(kind, name) is getattr(DataLoader, name) for name in ("__iter__", "_get_iterator")
    )
    return 0 if is_usual and not isinstance(loader.dataset, IterableDataset) else None


def _draws_only_at_start(sampler: Any) -> bool:
    inner = getattr(sampler, "batch_sampler", None) or vars(sampler).get("sampler")
    is_known = type(sampler).__module__.startswith(KNOWN_SAMPLERS)
    return (
        is_known
        and not getattr(sampler, "replacement", False)
        and (inner is None or _draws_only_at_start(inner))
    )


class LoaderPass:
    """Sees each batch's indices as they are drawn, which with workers is ahead of the loop."""

    def __init__(self, iterator: Any, loader: Any, cursor: cursors.Cursor | None) -> None:
        self._iterator = weakref.ref(iterator)
        self._cursor: Callable[[], cursors.Cursor | None] = (
            weakref.ref(cursor) if cursor else type(None)
        )
        self._workers = _workers_of(iterator, loader)
        self._count = 0
        self._has_begun = False
        self._traced: collections.deque[tuple[int, Any]] = collections.deque(maxlen=MOST_TRACED)
        self._draws = DrawLog(cursor.generators) if cursor and cursor.can_skip else None
        sampler = iterator._index_sampler
        self._notes_all = not (hasattr(sampler, "__dict__") and _draws_only_at_start(sampler))
        saved, self._skipped = cursor.adopt(loader, self) if cursor else (None, 0)
        # The old process had drawn this many, and the new one draws them as it did.
        self._repeated = saved["count"] if saved and not cursor.session.resized else 0  # type: ignore[union-attr]
        if saved and self._draws:
            self._draws.load(saved["draws"])
        if saved and self._workers:
            self._workers.set_states(saved["workers"])

    @property
    def is_followed(self) -> bool:
        cursor = self._cursor()
        return bool(cursor and cursor.is_open)

    def _draw(self, draw: Callable[[], Any]) -> Any:
        number, cursor = self._count, self._cursor()
        self._count += 1
        if not self._draws or not cursor:
            return draw()
        if number < max(self._repeated, self._skipped) and cursor.is_replaying:
            cursor.put_generators(self._draws.entries.get(number))
            return draw()
        return self._draws.note(number, draw) if number == 0 or self._notes_all else draw()

    def skip_now(self) -> None:
        iterator = self._iterator()
        if self._has_begun or iterator is None:
            return
        self._has_begun = True
        for _ in range(self._skipped):
            self._draw(lambda: next(iterator._sampler_iter, None))
        if self._workers:
            self._workers.begin_pass(self._skipped)
            for _ in range(self._skipped % iterator._num_workers):
                next(iterator._worker_queue_idx_cycle)

    def next_task(self, draw: Callable[[], Any]) -> Any:
        self.skip_now()
        indices = self._draw(draw)
        if (cursor := self._cursor()) and cursor.session.bad_steps.is_tracing:
            self._traced.append((self._count - 1, indices))
        return self._workers.task_for(self._count - 1, indices) if self._workers else indices

    def indices_of(self, number: int) -> list[Any]:
        """They count in the whole dataset, even if the loader has only a Subset of it."""
        drawn, iterator = dict(self._traced).get(number), self._iterator()
        if drawn is None or iterator is None:
            return []
        indices, dataset = drawn if isinstance(drawn, (list, tuple)) else [drawn], iterator._dataset
        while type(dataset) is Subset and all(isinstance(each, int) for each in indices):
            indices, dataset = [int(dataset.indices[each]) for each in indices], dataset.dataset
        return [each.tolist() if hasattr(each, "tolist") else each for each in indices]

    def save(self, skipped: int) -> dict[str, Any]:
        get = functools.partial(_wait_for_data, self._iterator())
        return {
            "count": self._count,
            "draws": self._draws.save() if self._draws else [],
            "workers": self._workers.states_before(skipped, get) if self._workers else [],
        }


def _is_ours() -> bool:
    is_main = threading.current_thread() is threading.main_thread()
    return is_main and ranks.current is not None and _session() is not None


def _begin_pass(iterator: Any, loader: Any, first_iter: bool = False) -> None:
    _exhausted.discard(iterator)
    if not first_iter and (_is_ours() or iterator in _workers):
        _passes[iterator] = LoaderPass(iterator, loader, cursors.current())


def _next_index(method: Callable[[Any], Any], iterator: Any) -> Any:
    begun = _passes.get(iterator)
    return begun.next_task(lambda: method(iterator)) if begun else method(iterator)


def _next_data(method: Callable[[Any], Any], iterator: Any) -> Any:
    try:
        return method(iterator)
    except StopIteration:
        _exhausted.add(iterator)
        raise


def is_exhausted(iterator: object) -> bool:
    """A class around a loader may keep the last epoch's iterator until it begins the next."""
    return isinstance(iterator, dataloader._BaseDataLoaderIter) and iterator in _exhausted


def _workers_of(iterator: Any, loader: Any) -> Workers | None:
    if isinstance(iterator, dataloader._MultiProcessingDataLoaderIter) and iterator not in _workers:
        have_worked = "_workers" in vars(iterator)
        _workers[iterator] = Workers(loader.num_workers, loader.prefetch_factor, have_worked)
    return _workers.get(iterator)


def _wait_for_data(iterator: Any) -> Any:
    return type(iterator)._get_data.__wrapped__(iterator)


def _get_data(method: Callable[[Any], Any], iterator: Any) -> Any:
    workers = _workers.get(iterator)
    return workers.receive(lambda: method(iterator)) if workers else method(iterator)


def _iterate(method: Callable[[Any], Any], loader: Any) -> Any:
    """The program may keep the iterator from step to step, so it gets one that is followed."""
    session = _session() if _is_ours() else None
    if not session or not session.has_baseline or cursors.current() or _is_starting_workers:
        return method(loader)
    # A subclass's __iter__ has asked for this, and may do anything with it.
    if getattr(type(loader).__iter__, "__wrapped__", None) is not method:
        return method(loader)
    begun = SizedPass(session, loader)
    begun.start()
    return begun


@functools.lru_cache(maxsize=None)
def follow_passes_over(kind: type) -> None:
    _patch.around(kind, "__iter__", _iterate)


@functools.lru_cache(maxsize=None)
def _patch_loaders() -> None:
    base, with_workers = dataloader._BaseDataLoaderIter, dataloader._MultiProcessingDataLoaderIter
    _patch.after(base, "__init__", _begin_pass)
    _patch.after(base, "_reset", _begin_pass)
    _patch.around(base, "_next_index", _next_index)
    _patch.around(with_workers, "_get_data", _get_data)
    for kind in (dataloader._SingleProcessDataLoaderIter, with_workers):
        _patch.around(kind, "_next_data", _next_data)
    follow_passes_over(DataLoader)


def follow_for(session: Session) -> None:
    global _session
    _session = weakref.ref(session)
    _patch_loaders()


class DataProvider(InstanceProvider):
    """For a dataset."""

    is_data = True
    may_be_whole = False


class LoaderProvider(DataProvider):
    """Also keeps the workers that live from one pass to the next."""

    def __init__(self) -> None:
        super().__init__(skipped=("_iterator",))

    def uses_state_dict(self, value: Any) -> bool:
        return bool(vars(value).get("use_stateful_dataloader", True))

    def capture(self, value: Any, writer: Writer) -> None:
        super().capture(value, writer)
        iterator = vars(value).get("_iterator")
        begun = None if iterator is None else _passes.get(iterator)
        if iterator is not None and iterator in _workers and not (begun and begun.is_followed):
            get = functools.partial(_wait_for_data, iterator)
            owed = {
                task: info[0]
                for task, info in iterator._task_info.items()
                if len(info) == 1 and iterator._workers_status[info[0]]
            }
            states = _workers[iterator].idle_states(owed, get)
            writer.array, writer.always = Bytes(pack(states)), True

    def prepare(self, value: Any, reader: Reader) -> None:
        """The old workers had the dataset as it was before training changed it."""
        global _is_starting_workers
        if stored := reader.array():
            _is_starting_workers = True
            try:
                if vars(value).setdefault("_iterator", None) is None:
                    DataLoader.__iter__(value)
            finally:
                _is_starting_workers = False
            if value._iterator is not None and (workers := _workers_of(value._iterator, value)):
                workers.set_states(unpack(stored.data))

    def restore(self, value: Any, reader: Reader) -> None:
        super().restore(value, reader)
        if reader.is_made and isinstance(value, DataLoader) and "_iterator" not in vars(value):
            vars(value)["_iterator"] = None
            reader.later(Phase.STATE_DICTS, lambda: self.prepare(value, reader))
