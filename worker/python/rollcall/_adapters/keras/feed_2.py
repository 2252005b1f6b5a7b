"""The Feed for tf_keras, whose DataHandler turns all data into a tf.data pipeline."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, Callable, Iterator

from rollcall import _patch
from rollcall._adapters.keras.feed import Feed
from rollcall._adapters.keras.providers import inside
from rollcall._adapters.tensorflow.data import pipelines, skipper_of
from rollcall._adapters.tensorflow.random_ops import random_operations

if TYPE_CHECKING:
    from rollcall._snapshot.session import Session
    from rollcall._state.record import Record


class Keras2Feed(Feed):
    def __init__(self, session: Session, data: Any, keras: Any) -> None:
        super().__init__(session, data)
        self._adapters = inside(keras, "engine.data_adapter")
        self._resumed_from = session.position
        # The record from the start of the current pass, and the batches that have been taken.
        self._start: Record | None = None
        self._count = 0
        # Those of them that the pipeline for arrays has been built to leave out.
        self._left_out = 0
        # The current pass's. None until a restore has made it.
        self.iterator: Any = None
        self._undo_restore = contextlib.ExitStack()

    @contextlib.contextmanager
    def _making_pipeline(self) -> Iterator[None]:
        """Arrays have one pass for all epochs. Its indices are skipped much faster than batches."""
        position, adapters = self.session.position, self._adapters

        def slice_inputs(
            method: Callable[..., Any], adapter: Any, indices: Any, inputs: Any
        ) -> Any:
            # With this setting each batch draws too.
            if position and adapter._shuffle != "batch":
                self._left_out = position["data"]["count"]
                indices = indices.skip(self._left_out)
            return method(adapter, indices, inputs)

        with contextlib.ExitStack() as patches:
            for kind in (adapters.TensorLikeDataAdapter, adapters.GenericArrayLikeDataAdapter):
                patches.callback(_patch.around(kind, "slice_inputs", slice_inputs))
            if not self._sources:
                patches.enter_context(random_operations().seeding_pipelines())
            yield

    def follow(
        self, iterator: Any, initialize: Callable[[], None], patches: contextlib.ExitStack
    ) -> None:
        with self._making_pipeline():
            initialize()
        self._keras = iterator
        patches.callback(_patch.around(iterator, "enumerate_epochs", self._enumerate_epochs))
        patches.callback(_patch.around(iterator, "steps", self._run_epoch))
        patches.callback(
            _patch.replace(pipelines(), "taken_over", (iterator._dataset, self._begin))
        )

    def has_known_length(self) -> bool:
        return self._keras._inferred_steps is not None

    def batches_in_execution(self) -> int:
        return int(self._keras._step_increment) + 1

    def after_restore(self, model: Any, builds: bool, patches: contextlib.ExitStack) -> None:
        """For this epoch, the fit was given None in the place of its iterator."""
        step = model.train_function
        if builds and not model.run_eagerly:
            step.get_concrete_function(self.iterator)
        undo = _patch.replace(model, "train_function", lambda _: step(self.iterator))
        self._undo_restore.callback(undo)
        patches.enter_context(self._undo_restore)

    def _begin(self, make: Callable[[], Any]) -> Any:
        if self.session.position:
            return iter(())
        self._start, self._count = self.record(), 0
        self.iterator = make()
        return self.iterator

    def end(self, epochs: int) -> None:
        self.epoch = epochs
        if self._keras._adapter.should_recreate_iterator():
            self._start, self._count = self.record(), 0

    def _enumerate_epochs(self, method: Callable[[], Any]) -> Iterator[tuple[int, Any]]:
        keras, position = self._keras, self._resumed_from
        if position:
            keras._initial_epoch, keras._initial_step = self.epoch, position["batch"]
            keras._inferred_steps = keras._inferred_steps or position["data"]["length"]
        for epoch, _ in method():
            yield epoch, self.iterator
            self._undo_restore.close()

    def _run_epoch(self, method: Callable[[], Iterator[int]]) -> Iterator[int]:
        self.before_epoch()
        for batch in method():
            size = self.batches_in_execution()
            if self.before_batch(batch):
                self.drop(skipper_of(self.iterator), size)
            else:
                yield batch
            self._count += size

    def save(self) -> dict[str, Any]:
        return {"start": self._start, "count": self._count, "length": self._keras._inferred_steps}

    def go_to(self, saved: dict[str, Any], epoch: int, batch: int) -> None:
        self._start, self._count = saved["start"], saved["count"]
        self.restore(saved["start"])
        self.iterator = pipelines().begin_pass(self._keras._dataset)
        with contextlib.suppress(StopIteration):
            self.drop(skipper_of(self.iterator), self._count - self._left_out)
