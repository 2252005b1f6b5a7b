"""The Feed for Keras 3, whose EpochIterator serves all back ends."""

from __future__ import annotations

import contextlib
import functools
import itertools
from typing import TYPE_CHECKING, Any, Callable, Iterator

from rollcall import _patch
from rollcall._adapters.keras.feed import Feed, LoggedIterator, is_tf_data
from rollcall._snapshot.draws import DrawLog

if TYPE_CHECKING:
    from rollcall._snapshot.session import Session

# The first batch of one call of the step function, its last, and the iterator to take them from.
Execution = Any


class Keras3Feed(Feed):
    def __init__(self, session: Session, data: Any, back_end: str) -> None:
        super().__init__(session, data)
        self._back_end = back_end
        has_workers = getattr(data, "workers", 1) > 1 or getattr(data, "use_multiprocessing", False)
        self.reads_ahead = back_end == "tensorflow" or is_tf_data(data) or bool(has_workers)
        # How the current pass began. See `_describe_start`.
        self._start: dict[str, Any] | None = None
        # The same for an iterator that Keras has made at the end of an epoch, for the next.
        self._ahead: dict[str, Any] | None = None
        self._draws = DrawLog(session.catalog.generators_of_process)
        # What is left of the epoch that a restore has gone into.
        self._rest: Iterator[Execution] | None = None
        self._is_replaying = self._is_in_epoch = False

    def follow(
        self, iterator: Any, initialize: Callable[[], None], patches: contextlib.ExitStack
    ) -> None:
        initialize()
        self._keras = iterator
        self._enumerate = iterator._enumerate_iterator
        patches.callback(_patch.replace(iterator, "_enumerate_iterator", self._run_epoch))
        patches.callback(_patch.around(iterator, "_get_iterator", self._get_iterator))

    def has_known_length(self) -> bool:
        return bool(self._keras.steps_per_epoch or self._keras.data_adapter.num_batches)

    def batches_in_execution(self) -> int:
        return int(self._keras.steps_per_execution)

    def build_before_restore(self, model: Any) -> None:
        """On the other back ends, and under a strategy, the fit has done so."""
        if self._back_end == "tensorflow" and model._distribute_strategy is None:
            model._symbolic_build(data_batch=self._keras._distributed_dataset.element_spec)

    def _describe_start(self) -> dict[str, Any]:
        return {
            "start": self.record(),
            "epoch": self.epoch,
            "length": self._keras._num_batches,
            "adapter_epoch": getattr(self._keras.data_adapter, "_epoch", None),
        }

    def _go_to_start(self, start: dict[str, Any]) -> None:
        self.restore(start["start"])
        self._keras._num_batches = start["length"]
        if start["adapter_epoch"] is not None:
            self._keras.data_adapter._epoch = start["adapter_epoch"]

    def _get_iterator(self, get: Callable[[], Any]) -> Any:
        if self._is_in_epoch and self._keras.steps_per_epoch and not self._is_replaying:
            self._ahead = self._describe_start()
        if self.has_baseline and self.is_python and not self.reads_ahead:
            return LoggedIterator(iter(get()), self._draws, self.session)
        return get()

    def _note_start(self) -> None:
        """Call it between epochs. A generator has one pass, whatever Keras makes of it."""
        keras = self._keras
        goes_on = keras._current_iterator is not None and keras.steps_per_epoch
        if self._start and hasattr(self.data, "__next__"):
            return
        if not (self._start and goes_on and keras._steps_seen):
            self._start = {**self._describe_start(), "ahead": self._ahead if goes_on else None}
            self._draws.load([])

    def end(self, epochs: int) -> None:
        self.epoch = epochs
        self._note_start()

    def _run_epoch(self) -> Iterator[Execution]:
        # Keras looks at a batch before training begins, to build the model.
        if not self.has_baseline:
            yield from self._enumerate()
            return
        self.before_epoch()
        rest, self._rest = self._rest, None
        if rest is None:
            self._note_start()
        self._is_in_epoch = False
        for execution in rest or self._enumerate():
            self._is_in_epoch = True
            if self.before_batch(execution[0]):
                self._drop(execution)
            else:
                yield execution
        self._is_in_epoch = False

    def _drop(self, execution: Execution) -> None:
        skip: Callable[[], object] = functools.partial(next, execution[2])
        if self._back_end == "tensorflow":
            from rollcall._adapters.tensorflow.data import skipper_of

            skip = skipper_of(execution[2])
        # JAX stacks the batches of an execution into one.
        count = 1 if self._back_end == "jax" else self._keras.steps_per_execution
        skip()
        with contextlib.suppress(StopIteration):
            self.drop(skip, count - 1)
        self.session.rank.publish()

    def save(self) -> dict[str, Any]:
        assert self._start
        return {**self._start, "draws": self._draws.save()}

    def go_to(self, saved: dict[str, Any], epoch: int, batch: int) -> None:
        keras, self._is_replaying = self._keras, True
        self._start, self._ahead = saved, saved["ahead"]
        self._draws.load(saved["draws"])
        if saved["ahead"]:
            self._go_to_start(saved["ahead"])
            keras._current_iterator = iter(keras._get_iterator())
        self._go_to_start(saved)
        for _ in range(saved["epoch"], epoch):
            with keras.catch_stop_iteration():
                for execution in self._enumerate():
                    self._drop(execution)
        if batch:
            self._rest = self._enumerate()
            with contextlib.suppress(StopIteration):
                for execution in itertools.islice(self._rest, batch // keras.steps_per_execution):
                    self._drop(execution)
        self._is_replaying = False
