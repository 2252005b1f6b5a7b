"""Reports the global step, loss and samples of `fit`, in Keras 3 and in Keras 2 (tf_keras).

It adds no callback: one that has batch hooks makes Keras wait for the GPU at every step.
"""

from __future__ import annotations

import importlib
import weakref

from rollcall import _patch
from rollcall._adapters.keras import data as keras_data
from rollcall._adapters.keras import scalars
from rollcall._watch.rank import Rank, Source

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

SOURCE = Source.FRAMEWORK
# After its last step, fit can wait many seconds for tf.data's threads to end.
END_OF_FIT_SECONDS = 300.0
SAVED = ("_batches", "_stepped_batches", "_not_applied", "_applied_at_start", "_global")
# Each fit that is being followed, by its CallbackList.
_fits: weakref.WeakKeyDictionary[object, Fit] = weakref.WeakKeyDictionary()


def _batches_applied(optimizer: Any) -> int:
    """The optimizer's count, which a checkpoint restores. Read it only while the GPU is idle."""
    count = getattr(optimizer, "_iterations", None)
    if count is None:
        count = getattr(optimizer, "iterations", None)
    return 0 if count is None else int(count.numpy())


def _copies_in_loss(model: Any) -> int:
    """On several workers, Keras 2 adds up the replicas' logs, though a metric is their mean."""
    strategy: Any = getattr(model, "distribute_strategy", None)
    summed = getattr(model, "distribute_reduction_method", None) in ("auto", "sum")
    on_workers = summed and strategy.extended._in_multi_worker_mode()
    return strategy.num_replicas_in_sync if on_workers and "loss" in model.metrics_names else 1


class Fit:
    """Follows one call of fit. A step is an update of the weights, which may take many batches."""

    def __init__(self, rank: Rank, model: Any, data: Any, batch_size: keras_data.BatchSize) -> None:
        self._rank = rank
        self._data = weakref.ref(data)
        self._batch_size = batch_size
        optimizer = getattr(model, "optimizer", None)
        self._optimizer = getattr(optimizer, "inner_optimizer", optimizer)
        self._accumulation = getattr(self._optimizer, "gradient_accumulation_steps", None) or 1
        self._epoch = 0
        self._epoch_length: int | None = None
        self._begun = self._in_epoch = False
        # False if training has resumed at an epoch, and nothing says how many steps that is.
        self._global = True
        # Batches since training began: up to now, up to the last step, and before this epoch.
        self._batches = self._stepped_batches = self._before_epoch = 0
        # The batches that the optimizer has not counted.
        self._not_applied = 0
        self._applied_at_start = 0
        self._loss_step = 0
        self._model = weakref.ref(model)
        self._copies_in_loss = 0

    @property
    def batches(self) -> int:
        return self._batches

    @property
    def step(self) -> int:
        return self._batches // self._accumulation

    def save(self) -> dict[str, Any]:
        """What a protected fit's new process needs to count on."""
        return {name: getattr(self, name) for name in SAVED}

    def load(self, saved: dict[str, Any]) -> None:
        vars(self).update({name: saved[name] for name in SAVED}, _begun=True)
        if self._global:
            self._rank.begin_at(self.step)
        self._rank.resumed_at = self.step

    def begin_at_epoch(self, epoch: int) -> None:
        self.begin_epoch(epoch)
        self._begin(0)

    def leave_out(self, batch: int, count: int) -> None:
        """So many batches, from this one of the epoch, are dropped, and count as no step."""
        self.begin_batch(batch)
        self._before_epoch -= count

    def begin_epoch(self, epoch: int) -> None:
        data = self._data()
        self._epoch, self._in_epoch = epoch, False
        self._epoch_length = getattr(data, "num_batches", getattr(data, "inferred_steps", None))
        self._rank.restart_clock()

    def begin_batch(self, batch: int) -> None:
        if self._in_epoch:
            return
        if not self._begun:
            self._begin(batch)
        self._in_epoch, self._before_epoch = True, self._batches - batch

    def _begin(self, batch: int) -> None:
        """By now the callbacks have restored what they will."""
        self._begun = True
        applied = self._applied_at_start = _batches_applied(self._optimizer)
        # A program that loads only the weights says where it is with `initial_epoch`.
        by_epoch = self._epoch * (self._epoch_length or 0) + batch
        self._batches = self._stepped_batches = max(applied, by_epoch)
        self._not_applied = self._batches - applied
        self._global = self._batches > 0 or self._epoch == 0
        if self._global:
            self._rank.begin_at(self._batches // self._accumulation)

    def _batches_after(self, batch: int) -> int:
        """With steps_per_execution, Keras 3 can name a batch beyond the epoch's last."""
        return self._before_epoch + min(batch + 1, self._epoch_length or batch + 1)

    def step_of(self, batch: int) -> int:
        """The step that a batch of this epoch belongs to."""
        return -(-self._batches_after(batch) // self._accumulation)

    def end_batch(self, batch: int) -> None:
        self._advance(self._batches_after(batch))

    def _advance(self, batches: int) -> None:
        self._batches = batches
        step = batches // self._accumulation
        count = step - self._stepped_batches // self._accumulation
        if count == 0:
            return self._rank.publish()
        self._stepped_batches = batches
        samples = count * self._accumulation * self._batch_size.mean()
        self._rank.step(SOURCE, samples=samples, number=step if self._global else None, count=count)

    def end_epoch(self) -> None:
        """In Keras 3 an execution can be cut short unseen, so the optimizer has the last word.

        In Keras 2 it is the optimizer that errs: it counts the call that finds the data's end.
        """
        in_keras_3 = hasattr(self._data(), "num_batches")
        applied = _batches_applied(self._optimizer) if self._begun and in_keras_3 else 0
        # A custom train_step may use other optimizers than this one.
        if applied > self._applied_at_start and self._rank.source == SOURCE:
            batches = applied + self._not_applied
            self._rank.steps += batches // self._accumulation - self._batches // self._accumulation
            self._batches = self._stepped_batches = batches
        self._loss_step = 0
        self._rank.publish()

    def show_loss(self, loss: float, step: int) -> None:
        """Keras 3 finishes batches on a pool of threads, and so not always in order."""
        if step >= self._loss_step and self._rank.source == SOURCE:
            self._loss_step = step
            # The model has no metrics before its first step.
            self._copies_in_loss = self._copies_in_loss or _copies_in_loss(self._model())
            self._rank.set_loss(loss / self._copies_in_loss, step)


class FitWatch:
    """Observes the CallbackList that fit makes. One in a loop of the program's own is ignored."""

    def __init__(self, rank: Rank, keras: Any) -> None:
        self._rank = rank
        self.hooks = _patch.Observers(rank, "Keras's figures", SOURCE)
        self.sizes = keras_data.BatchSizes(keras)
        self._newest_data: Callable[[], Any] = lambda: None
        self._newest_fit: Callable[[], Fit | None] = lambda: None
        self._ending = False
        self.losses = scalars.LossReader(self.hooks, self._show_loss)

    def note_data(self, data: object, *_: object, **__: object) -> None:
        self._newest_data = weakref.ref(data)

    def on_train_begin(self, callbacks: Any, *_: object, **__: object) -> None:
        data, self._newest_data = self._newest_data(), lambda: None
        # Keras 3's `model` is a property, which would copy JAX's state back into the model.
        model = vars(callbacks).get("_model", vars(callbacks).get("model"))
        if data is not None and model is not None:
            self._rank.claim(SOURCE)
            adapter = data.data_adapter if hasattr(data, "data_adapter") else data._adapter
            fit = Fit(self._rank, model, data, self.sizes.follow(adapter, model))
            _fits[callbacks], self._newest_fit = fit, weakref.ref(fit)

    def on_epoch_begin(self, callbacks: object, epoch: int, logs: object = None) -> None:
        if fit := _fits.get(callbacks):
            fit.begin_epoch(epoch)

    def on_train_batch_begin(self, callbacks: object, batch: int, logs: object = None) -> None:
        if fit := _fits.get(callbacks):
            fit.begin_batch(batch)

    def on_train_batch_end(self, callbacks: object, batch: int, logs: object = None) -> None:
        if fit := _fits.get(callbacks):
            fit.end_batch(batch)

    def note_unread_loss(self, callbacks: object, batch: int, logs: Any = None) -> None:
        if (fit := _fits.get(callbacks)) and isinstance(logs, dict):
            self.losses.add(logs.get("loss"), fit.step_of(batch))

    def note_read_loss(self, callbacks: object, batch: int, logs: Any = None) -> None:
        """Keras 3 has just waited for these logs on this thread, so reading them waits no more."""
        if (fit := _fits.get(callbacks)) and isinstance(logs, dict) and "loss" in logs:
            loss = logs["loss"]
            if len(getattr(loss, "shape", ())) == 0:
                value = loss.item() if hasattr(loss, "item") else float(loss)
                fit.show_loss(value, fit.step_of(batch))

    def _show_loss(self, loss: float, step: int) -> None:
        if fit := self._newest_fit():
            fit.show_loss(loss, step)

    def on_epoch_end(self, callbacks: object, *_: object, **__: object) -> None:
        """Keras has waited for the epoch's results."""
        if fit := _fits.get(callbacks):
            self.losses.read_all()
            fit.end_epoch()

    def on_train_end(self, callbacks: object, *_: object, **__: object) -> None:
        if _fits.pop(callbacks, None):
            self._rank.release(SOURCE)
            self.after_fit()
            self._ending = True
            self._rank.begin_phase("ending fit", END_OF_FIT_SECONDS)

    def after_fit(self, *_: object, **__: object) -> None:
        if self._ending:
            self._ending = False
            self._rank.end_phase()

    def note_progress(self, *_: object, **__: object) -> None:
        self._rank.publish()


def fit_of(callbacks: object) -> Fit:
    return _fits[callbacks]


def hook(rank: Rank, keras: Any) -> None:
    watch, callbacks = FitWatch(rank, keras), keras.callbacks.CallbackList
    hooks = watch.hooks
    for name in ("on_train_begin", "on_train_batch_begin", "on_train_batch_end", "on_epoch_end"):
        hooks.before(callbacks, name, getattr(watch, name))
    hooks.before(callbacks, "on_train_end", watch.on_train_end)
    hooks.after(keras.Model, "fit", watch.after_fit)
    hooks.after(callbacks, "on_epoch_begin", watch.on_epoch_begin)
    hooks.before(callbacks, "on_test_batch_end", watch.note_progress)
    hooks.before(callbacks, "on_predict_batch_end", watch.note_progress)

    # Such as keras.src, or keras before 2.13.
    package = callbacks.__module__.partition(".callbacks")[0]
    if hasattr(callbacks, "_process_logs"):
        adapters = importlib.import_module(f"{package}.engine.data_adapter")
        data, yielding = adapters.DataHandler, adapters.GeneratorDataAdapter
        hooks.before(callbacks, "on_train_batch_end", watch.note_unread_loss)
        rank.checks.append(watch.losses.read_in_background)
    else:
        data = importlib.import_module(f"{package}.trainers.epoch_iterator").EpochIterator
        adapters = importlib.import_module(f"{package}.trainers.data_adapters.py_dataset_adapter")
        yielding = adapters.PyDatasetAdapter
        # Releases that can finish a batch on another thread do it in this private method.
        name = "_on_train_batch_end"
        hooks.after(callbacks, name if hasattr(callbacks, name) else name[1:], watch.note_read_loss)
    hooks.after(data, "__init__", watch.note_data)
    hooks.before(yielding, "_standardize_batch", watch.sizes.note_batch)
