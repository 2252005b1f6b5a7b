"""Follows one protected call of `fit`, in Keras 3 or in tf_keras."""

from __future__ import annotations

import contextlib
import functools
from typing import TYPE_CHECKING, Any, Callable

from rollcall import _patch
from rollcall._adapters.compiled.framework import Compiled
from rollcall._adapters.keras import own_files, providers, watch
from rollcall._adapters.keras.feed import Feed
from rollcall._snapshot.session import IN_EPOCH
from rollcall._snapshot.settings import Kind, Setting
from rollcall._snapshot.trainers import TrainerRun, roots_of_callbacks
from rollcall._state.generators import get_states, put_states
from rollcall._state.provider import COVERED, DATA, GIVEN
from rollcall._state.walk import Root

if TYPE_CHECKING:
    from rollcall._snapshot.session import Session

HOOKS = ("on_train_begin", "on_epoch_begin", "on_train_batch_end", "on_train_end")
COUNTS = ("epochs", "initial_epoch", "batch_size", "steps_per_epoch")


def _may_read_weights(callback: Any) -> bool:
    """At the start of an epoch. None of Keras's own callbacks does."""
    hook = callback.on_epoch_begin
    return not getattr(hook, "__module__", "").startswith(("keras.", "tf_keras."))


class Fit(TrainerRun):
    def __init__(
        self,
        session: Session,
        keras: Any,
        model: Any,
        arguments: dict[str, Any],
        patches: contextlib.ExitStack,
    ) -> None:
        """Call it before the fit, whose `arguments` it may change."""
        super().__init__(session, self._find_roots)
        # These go into the snapshot's JSON, and a script may have computed them with NumPy.
        arguments.update({x: arguments[x].item() for x in COUNTS if hasattr(arguments[x], "item")})
        self._keras, self._model, self._arguments, self._patches = keras, model, arguments, patches
        self._is_keras_3, self._back_end = providers.is_keras_3(keras), providers.back_end_of(keras)
        self._feed = self._make_feed()
        self._feed.before_epoch, self._feed.before_batch = self._before_epoch, self._before_batch
        # Keras's CallbackList, and what counts the steps. Both are set when training begins.
        self._callbacks: Any = None
        self._steps: watch.Fit
        self._batch = 0
        self._has_data = self._has_begun = self._has_ended = False
        self._first_epoch = arguments["initial_epoch"]
        # The process that took the snapshot had made its iterator for the validation data.
        self._had_validated = False
        session.given = lambda: [[Root("model", model, GIVEN)]]
        if position := session.position:
            self._first_epoch, self._had_validated = position["first_epoch"], position["validated"]
            self._feed.epoch = arguments["epochs"] if position["stopped"] else position["epoch"]
            arguments["initial_epoch"] = self._feed.epoch if self._is_keras_3 else self._first_epoch
        for name in HOOKS:
            self._patch(keras.callbacks.CallbackList, name, getattr(self, f"_{name}"))
        self._patch(self._iterator_class(), "__init__", self._make_iterator)
        # A boundary that no batch has followed is none to go on from.
        for name in ("on_test_begin", "on_epoch_end"):
            undo = _patch.before(keras.callbacks.CallbackList, name, self._withdraw)
            patches.callback(undo)

    def _patch(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        self._patches.callback(_patch.around(owner, name, wrapper))

    def _make_feed(self) -> Feed:
        if self._is_keras_3:
            from rollcall._adapters.keras.feed_3 import Keras3Feed

            return Keras3Feed(self.session, self._arguments["x"], self._back_end)
        from rollcall._adapters.keras.feed_2 import Keras2Feed

        return Keras2Feed(self.session, self._arguments["x"], self._keras)

    def _iterator_class(self) -> Any:
        if not self._is_keras_3:
            return providers.inside(self._keras, "engine.data_adapter").DataHandler
        trainer = providers.inside(self._keras, f"backend.{self._back_end}.trainer")
        prefix = {"tensorflow": "TF", "jax": "JAX", "torch": "Torch"}[self._back_end]
        return getattr(trainer, f"{prefix}EpochIterator")

    def _make_iterator(
        self, method: Callable[..., None], iterator: Any, *args: Any, **kwargs: Any
    ) -> None:
        """The first is for the training data."""
        make = functools.partial(method, iterator, *args, **kwargs)
        if not self._has_data:
            self._has_data = True
            return self._feed.follow(iterator, make, self._patches)
        if not self._had_validated or kwargs.get("x") is not self._validation_inputs():
            return make()
        # Keras looks at a batch as it makes this one, which the old process had long done.
        generators = self.session.catalog.generators_of_process()
        states, self._had_validated = get_states(generators), False
        make()
        return put_states(generators, states)

    def _validation_inputs(self) -> Any:
        data = self._arguments["validation_data"]
        return data[0] if isinstance(data, (tuple, list)) and data else data

    def _find_roots(self) -> list[list[Root]]:
        model, callbacks, arguments = self._model, self._callbacks, self._arguments
        if self._back_end == "jax":
            model.jax_state_sync()
        if self._is_keras_3:
            # It runs some callbacks on other threads.
            callbacks._flush_futures()
        return [
            [Root(name, arguments[name], DATA | COVERED) for name in ("x", "y", "sample_weight")],
            [Root("validation", arguments["validation_data"], DATA)],
            [Root("model", model, GIVEN)],
            [Root("ddp", getattr(model, "ddp_model", None), GIVEN)],
            roots_of_callbacks(callbacks.callbacks),
        ]

    def progress(self) -> tuple[int, int]:
        return self._steps.step, self._steps.batches

    def describe_position(self, cursor: dict[str, Any] | None) -> dict[str, Any]:
        model = vars(self._model)
        return {
            "step": self._steps.step,
            "cursor": cursor,
            "first_epoch": self._first_epoch,
            "epoch": self._feed.epoch,
            "batch": self._batch,
            "stopped": self._has_ended and bool(self._model.stop_training),
            "validated": self._had_validated
            or any(model.get(x) for x in ("_eval_epoch_iterator", "_eval_data_handler")),
            "counts": self._steps.save(),
            "data": self._feed.save(),
        }

    def settings(self) -> dict[str, Setting]:
        arguments, optimizer = self._arguments, self._model.optimizer
        rate: Any = getattr(optimizer, "_learning_rate", None)
        found = {
            "epochs": Setting(Kind.EPOCHS, "", arguments["epochs"]),
            "batch_size": Setting(Kind.BATCH, "", arguments["batch_size"]),
            "steps_per_epoch": Setting(Kind.LENGTH, "", arguments["steps_per_epoch"]),
            "optimizer": Setting(Kind.RATE, "the optimizer", type(optimizer).__name__),
        }
        if hasattr(rate, "numpy"):
            found["learning_rate"] = Setting(Kind.VARIABLE, "", float(f"{float(rate.numpy()):.6g}"))
        return found

    def _on_train_begin(
        self, method: Callable[..., None], callbacks: Any, *args: Any, **kwargs: Any
    ) -> None:
        if self._callbacks is not None:
            return method(callbacks, *args, **kwargs)
        self._callbacks, session = callbacks, self.session
        if session.position:
            own_files.take_over(self._keras, callbacks.callbacks, self._feed.epoch, self._patches)
        method(callbacks, *args, **kwargs)
        self._steps = watch.fit_of(callbacks)
        if isinstance(session.framework, Compiled):
            may_read = any(map(_may_read_weights, callbacks.callbacks))
            session.framework.first_lines_read_weights = may_read
        if self._back_end == "jax":
            self._find_arrays_in_fit()
        if session.position:
            self._steps.load(session.position["counts"])
        self._feed.take_baseline()
        if session.position and self._feed.epoch >= self._arguments["epochs"]:
            self._resume_after_end()
        return None

    def _resume_after_end(self) -> None:
        """No step will be taken, and the lines after the fit need the variables all the same."""
        self._has_begun = self._has_ended = True
        self.begin_training()
        self._resume()

    def _find_arrays_in_fit(self) -> None:
        model = self._model
        indices = {id(each): index for index, each in enumerate(model.trainable_variables)}

        def find(variable: Any) -> Any:
            state, index = model._jax_state, indices.get(id(variable))
            return None if index is None or not state else state["trainable_variables"][index]

        kind = providers.inside(self._keras, "backend").Variable
        provider: Any = self.session.catalog.handler_of(kind)
        provider.find_in_fit = find

    def _begin(self, epoch: int) -> None:
        """By now the program's own resume logic has chosen the first epoch."""
        if self._has_begun:
            return
        self._has_begun, session = True, self.session
        if not session.position:
            self._steps.begin_at_epoch(epoch)
        self.begin_training()
        if session.position and session.position["cursor"] is None:
            self._resume()
            # Keras has done this for the epoch already, and the restore has undone it.
            self._model.reset_metrics()

    def _resume(self) -> None:
        session, feed = self.session, self._feed
        position = session.position
        assert position
        replay = functools.partial(
            feed.replay, position["data"], position["epoch"], position["batch"]
        )
        # At the end of a fit, the variables are needed before any step has made them.
        is_at_end = position["cursor"] is None
        if is_at_end:
            feed.build_before_restore(self._model)
        session.resume(self._roots, position["step"], replay, replays_last=feed.reads_ahead)
        self._batch = position["batch"]
        feed.after_restore(self._model, is_at_end, self._patches)

    def _on_epoch_begin(
        self, method: Callable[..., None], callbacks: Any, epoch: int, logs: Any = None
    ) -> None:
        if callbacks is not self._callbacks:
            return method(callbacks, epoch, logs)
        self._feed.epoch = epoch
        self._begin(epoch)
        self.session.forget(IN_EPOCH)
        self.before_first_lines()
        method(callbacks, epoch, logs)
        return self.after_first_lines()

    def _before_epoch(self) -> None:
        if self.session.position:
            self._resume()

    def _before_batch(self, batch: int) -> bool:
        session, feed, self._batch = self.session, self._feed, batch
        # Before an epoch's first batch, a replay could not tell which generators the data uses.
        if batch or not (feed.is_python and feed.reads_ahead):
            session.at_boundary(*self.progress(), self._roots, lambda: self.describe_position({}))
            if feed.has_known_length():
                session.commit()
        if session.bad_steps.batches_to_drop():
            session.commit()
            self._steps.leave_out(batch, feed.batches_in_execution())
            return True
        session.bad_steps.note_batch(feed, batch)
        return False

    def _on_train_batch_end(
        self, method: Callable[..., None], callbacks: Any, *args: Any, **kwargs: Any
    ) -> None:
        if callbacks is not self._callbacks:
            return method(callbacks, *args, **kwargs)
        # The batch has come, so the snapshot before it is one to go on from.
        self.session.commit()
        method(callbacks, *args, **kwargs)
        return self.session.after_step(self._steps.step)

    def _withdraw(self, callbacks: Any, *_: object, **__: object) -> None:
        if callbacks is self._callbacks:
            self.session.withdraw()

    def _on_train_end(
        self, method: Callable[..., None], callbacks: Any, *args: Any, **kwargs: Any
    ) -> None:
        if callbacks is self._callbacks:
            session, feed = self.session, self._feed
            session.forget(IN_EPOCH)
            if self._has_begun and not self._has_ended:
                feed.end(feed.epoch + 1)
                self._has_ended, self._batch = True, 0
                session.at_end(*self.progress(), self._roots, lambda: self.describe_position(None))
            elif self._has_begun:
                session.say_if_it_had_ended(self._steps.step)
            session.end_loop()
        return method(callbacks, *args, **kwargs)
