"""Protects an unedited Lightning Trainer. It has been tested with release 2.6.

A boundary is where an epoch begins, or where its loop is about to fetch a step's first batch.
Lightning's own resume is not used, as it skips no batch and misses a scheduler's step. The fit
starts as a fresh one does, and is then given the state that it had at the start of the snapshot's
epoch.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import signal
import sys
import time
from typing import TYPE_CHECKING, Any, Callable

from rollcall import _patch
from rollcall._adapters.lightning import logs, watch
from rollcall._adapters.torch import modules
from rollcall._adapters.torch import protect as pytorch
from rollcall._snapshot.cursor import Cursor
from rollcall._snapshot.gate import open_session
from rollcall._snapshot.session import IN_EPOCH
from rollcall._snapshot.settings import Kind, Setting
from rollcall._snapshot.trainers import TrainerRun, roots_of_callbacks
from rollcall._state.instances import InstanceProvider
from rollcall._state.provider import COVERED, DATA, DECLARED, GIVEN, WHOLE
from rollcall._state.walk import Root
from rollcall._watch import rank as ranks

if TYPE_CHECKING:
    from rollcall._snapshot.session import Session
    from rollcall._state.catalog import Catalog

STRATEGIES = ("SingleDeviceStrategy", "DDPStrategy", "FSDPStrategy", "ModelParallelStrategy")
METRICS = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
# A loop's attributes that are state, beside its counters.
OF_LOOPS = ("_batches_that_stepped", "_last_train_dl_reload_epoch", "_last_val_dl_reload_epoch")
# Lightning's modules whose objects belong to the process. What is state in them has a root.
MACHINERY = (
    *("accelerators", "callbacks.progress", "core.optimizer", "loggers", "loops", "profilers"),
    *("strategies", "trainer.connectors", "trainer.states", "utilities.combined_loader"),
)
TRAINING, VALIDATION = "training", "validation"


def hook(rank: ranks.Rank, lightning: Any) -> None:
    def fit(method: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        session = None
        if ranks.current is rank:
            obstacle = (
                pytorch.find_obstacle() or find_obstacle(lightning) or _find_obstacle(trainer)
            )
            session = open_session(rank, pytorch.framework_of(rank), "Trainer.fit()", obstacle)
        if not session:
            return method(trainer, *args, **kwargs)
        # Afterwards the trainer can be pickled or used again.
        with contextlib.ExitStack() as patches:
            patches.callback(session.close)
            _add_providers(session.catalog, lightning, trainer)
            Fit(session, trainer, patches).follow(_fetchers_of(lightning))
            return method(trainer, *args, **kwargs)

    _patch.around(lightning.Trainer, "fit", fit)


def _fetchers_of(lightning: Any) -> Any:
    return sys.modules.get(f"{lightning.__name__}.loops.fetchers")


def find_obstacle(lightning: Any) -> str:
    """Why this release cannot be protected, as a clause. Empty if it can."""
    if hasattr(_fetchers_of(lightning), "_PrefetchDataFetcher"):
        return ""
    return f"Lightning {lightning.__version__} is laid out in an unknown way. Use 2.0 to 2.6"


def _find_obstacle(trainer: Any) -> str:
    kinds = [kind.__name__ for kind in type(trainer.strategy).__mro__]
    advice = 'Give Trainer the strategy "ddp", "fsdp" or "deepspeed", or a ModelParallelStrategy'
    if any("XLA" in kind for kind in kinds):
        return f"only CPUs and CUDA GPUs are protected. {advice}"
    if not set(kinds) & set(STRATEGIES):
        return f"{kinds[0]} is not a strategy that Rollcall knows. {advice}"
    if getattr(trainer.strategy, "_start_method", "popen") != "popen":
        return f"Lightning starts processes of its own. {advice}"
    if any(type(each).__name__ == "StochasticWeightAveraging" for each in trainer.callbacks):
        return "StochasticWeightAveraging swaps the scheduler on the way. Use WeightAveraging"
    return ""


def _add_providers(catalog: Catalog, lightning: Any, trainer: Any) -> None:
    package = lightning.__name__
    catalog.add_machinery(*(f"{package}.{name}." for name in MACHINERY))
    # These hold the module's device, and the addresses of its metrics.
    catalog.add(
        lightning.LightningModule,
        modules.ModuleProvider(("_device", "_metric_attributes", "_trainer")),
    )
    catalog.add(
        importlib.import_module(f"{package}.loops.progress")._BaseProgress, InstanceProvider()
    )
    catalog.add(
        importlib.import_module(f"{package}.loops.loop")._Loop, InstanceProvider(only=OF_LOOPS)
    )
    catalog.add(type(trainer._logger_connector), InstanceProvider(only=METRICS))
    catalog.add(logs.Logs, InstanceProvider(only=()))


def _progress_of(loop: Any, prefix: str = "") -> dict[str, Any]:
    """The counters of a loop and of those inside it, and those loops."""
    found = {f"{prefix}loop": loop}
    for name, value in vars(loop).items():
        kinds = [kind.__name__ for kind in type(value).__mro__]
        if "_BaseProgress" in kinds:
            found[prefix + name] = value
        elif "_Loop" in kinds:
            found.update(_progress_of(value, f"{prefix}{name}."))
    return found


def _loaders_of(loop: Any) -> list[Any]:
    return list(getattr(loop._combined_loader, "flattened", ()))


class Fit(TrainerRun):
    """Follows one call of fit()."""

    def __init__(self, session: Session, trainer: Any, patches: contextlib.ExitStack) -> None:
        super().__init__(session, self._find_roots)
        self._trainer, self._patches = trainer, patches
        self._loop = trainer.fit_loop
        self._loops = {TRAINING: self._loop, VALIDATION: self._loop.epoch_loop.val_loop}
        self._logs = logs.Logs(trainer, patches)
        self._cursor: Cursor | None = None
        # Lightning begins the first pass while it sets up, and every other pass in its epoch.
        self._pass_is_from_set_up = self._is_in_epoch = False
        # The kinds of loader that Lightning has made anew, in the order in which it last did so.
        self._reloaded: list[str] = []
        self._reload: dict[str, Callable[[], None]] = {}

    def follow(self, fetchers: Any) -> None:
        trainer, loop = self._trainer, self._loop
        self._patch(trainer._checkpoint_connector, "_select_ckpt_path", self._choose_checkpoint)
        for name in ("on_run_start", "on_advance_start", "advance", "on_run_end"):
            self._patch(loop, name, getattr(self, f"_{name}"))
        self._patch(loop.epoch_loop, "advance", self._advance_batch)
        for kind, each in self._loops.items():
            self._reload[kind] = each.setup_data
            self._patch(each, "setup_data", functools.partial(self._set_up_data, kind))
        for kind in (fetchers._PrefetchDataFetcher, fetchers._DataLoaderIterDataFetcher):
            self._patch(kind, "__iter__", self._begin_pass)
        self._patch(fetchers._PrefetchDataFetcher, "__next__", self._fetch)

    def _patch(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        def unless_tuning(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            # A callback may have the tuner run trials before the fit proper.
            is_trial = not self.session.has_baseline and watch.is_tuning()
            return method(*args, **kwargs) if is_trial else wrapper(method, *args, **kwargs)

        self._patches.callback(_patch.around(owner, name, unless_tuning))

    def _find_roots(self) -> list[list[Root]]:
        trainer = self._trainer
        schedulers = (config.scheduler for config in trainer.lr_scheduler_configs)
        return [
            [Root("model", trainer.lightning_module, GIVEN | DECLARED)],
            [
                Root(f"optimizer{i}", each, GIVEN | DECLARED)
                for i, each in enumerate(trainer.optimizers)
            ],
            [Root(f"scheduler{i}", each, DECLARED) for i, each in enumerate(schedulers)],
            [
                Root(f"progress.{name}", each, WHOLE)
                for name, each in _progress_of(self._loop).items()
            ],
            [Root("metrics", trainer._logger_connector, WHOLE), Root("sums", self._logs, DECLARED)],
            [
                Root(f"{TRAINING}{i}", each, DATA | COVERED)
                for i, each in enumerate(_loaders_of(self._loop))
            ],
            [
                Root(f"{VALIDATION}{i}", x, DATA)
                for i, x in enumerate(_loaders_of(self._loops[VALIDATION]))
            ],
            [
                Root("precision", trainer.precision_plugin, DECLARED),
                Root("datamodule", trainer.datamodule, DECLARED),
            ],
            [*roots_of_callbacks(trainer.callbacks), Root("trainer", trainer)],
            [
                Root("optimizers", trainer.optimizers),
                Root("schedulers", trainer.lr_scheduler_configs),
            ],
        ]

    def progress(self) -> tuple[int, int]:
        return self._trainer.global_step, self._loop.epoch_loop.batch_progress.total.completed

    def describe_position(self, cursor: dict[str, Any] | None) -> dict[str, Any]:
        return {
            "step": self._trainer.global_step,
            "time": time.time(),
            "restarting": self._loop.restarting,
            "cursor": cursor,
            "is_from_set_up": self._pass_is_from_set_up,
            "fetched": self._loop._data_fetcher.fetched,
            "reloaded": self._reloaded,
            "loggers": self._logs.describe_loggers(),
        }

    def settings(self) -> dict[str, Setting]:
        kinds = {
            **{"max_steps": Kind.STEPS, "max_epochs": Kind.EPOCHS},
            **{"accumulate_grad_batches": Kind.BATCH, "gradient_clip_val": Kind.RATE},
        }
        return {
            name: Setting(kind, "", getattr(self._trainer, name)) for name, kind in kinds.items()
        }

    def _choose_checkpoint(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        choose = functools.lru_cache(maxsize=None)(lambda: method(*args, **kwargs))
        if self.prefers_own_checkpoint(lambda: self._step_of(choose())):
            return choose()
        assert self.session.position
        self._logs.take_over(self.session.position["loggers"], self.session.position["time"])
        return None

    def _step_of(self, path: Any) -> int:
        """The program has asked Lightning to load this file, and so trusts it."""
        try:
            return int(self._trainer.strategy.checkpoint_io.load_checkpoint(path)["global_step"])
        except Exception:
            return 0

    def _on_run_start(self, method: Callable[[], None]) -> None:
        self.report_first_step()
        method()
        # Lightning's handler ends the fit in mid-step, where no snapshot can be taken.
        handler = signal.getsignal(signal.SIGTERM)
        if type(handler).__name__ == "_HandlersCompose":
            self.session.rank.termination.may_delay = handler
        self.begin_training()
        for kind in self.session.position["reloaded"] if self.session.position else ():
            self._reload_data(kind)

    def _set_up_data(self, kind: str, method: Callable[[], None]) -> None:
        loop = self._loops[kind]
        is_due = loop._should_reload_train_dl if kind == TRAINING else loop._should_reload_val_dl
        if self.session.has_baseline and (is_due or loop._combined_loader is None):
            return self._reload_data(kind)
        return method()

    def _reload_data(self, kind: str) -> None:
        """A new process makes the same loaders from the same state, so their data is not kept."""
        session, label = self.session, f"{kind} loaders"
        self._reloaded = [*(each for each in self._reloaded if each != kind), kind]
        session.forget(label)
        session.pass_through(label, self._find_roots)
        source = self._loops[kind]._data_source
        # Lightning's own lines that follow use tensors, and none of the model's.
        undo = _patch.after(source, "dataloader", session.end_watch)
        try:
            self._reload[kind]()
        finally:
            undo()
        session.mark(label, self._find_roots)

    def _on_advance_start(self, method: Callable[[], None]) -> None:
        position, loop = self.session.position, self._loop
        self.between_epochs()
        if position and not self.session.position and loop.done:
            raise StopIteration
        if not self.session.position:
            loop.setup_data()
        self.before_first_lines()
        method()
        self.after_first_lines()

    def _advance(self, method: Callable[[], None]) -> None:
        self._is_in_epoch = True
        method()
        self._is_in_epoch = False
        if self._cursor:
            self._cursor.is_open = False

    def _batches_to_skip(self, saved: dict[str, Any]) -> int:
        self.session.fit_data(saved, next(iter(_loaders_of(self._loop)), None))
        count = self.session.rescale(saved["count"])
        return (
            count - count % self._trainer.accumulate_grad_batches if self.session.resized else count
        )

    def _begin_pass(self, method: Callable[[Any], Any], fetcher: Any) -> Any:
        if fetcher is not self._loop._data_fetcher:
            return method(fetcher)
        position, make = self.session.position, functools.partial(method, fetcher)
        saved = position and position["cursor"]
        if position and saved and position["is_from_set_up"] and self._is_in_epoch and self._cursor:
            return fetcher
        self._cursor = Cursor(self.session, _loaders_of(self._loop))
        self._pass_is_from_set_up = not self._is_in_epoch
        if position and saved and position["is_from_set_up"] == self._pass_is_from_set_up:
            return self._cursor.restart(saved, self._batches_to_skip(saved), make)
        return self._cursor.start(make)

    def _fetch(self, method: Callable[[Any], Any], fetcher: Any) -> Any:
        cursor = self._cursor
        if fetcher is not self._loop._data_fetcher or not cursor or cursor.is_replaying:
            return method(fetcher)
        return cursor.fetch(functools.partial(method, fetcher))

    def _advance_batch(self, method: Callable[[Any], None], fetcher: Any) -> None:
        session, cursor = self.session, self._cursor
        assert cursor
        if session.position:
            self._resume_epoch(session.position, cursor, fetcher)
        if not self._loop.epoch_loop.restarting:
            session.at_boundary(
                *self.progress(), self._find_roots, lambda: self.describe_position(cursor.save())
            )
            session.commit()
            self._end_if_stopped()
        if count := session.bad_steps.batches_to_drop():
            return self._drop_batches(count, fetcher)
        session.bad_steps.note_batch(cursor, cursor.count)
        method(fetcher)

    def _drop_batches(self, count: int, fetcher: Any) -> None:
        """They count as done, so that the epoch ends and is validated where it would have been."""
        epoch_loop = self._loop.epoch_loop
        progress = epoch_loop.batch_progress
        for _ in range(count):
            if fetcher.done:
                break
            next(fetcher)
            progress.is_last_batch = fetcher.done
            for stage in ("ready", "started", "processed", "completed"):
                getattr(progress, f"increment_{stage}")()
        if epoch_loop._num_ready_batches_reached():
            epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)

    def _end_if_stopped(self) -> None:
        """Lightning would first take another step, which is in no snapshot."""
        if self._trainer.received_sigterm and self.session.is_stopping:
            package = type(self._loop).__module__.rpartition(".loops.")[0]
            raise importlib.import_module(f"{package}.utilities.exceptions").SIGTERMException

    def _resume_epoch(self, position: dict[str, Any], cursor: Cursor, fetcher: Any) -> None:
        count = self._batches_to_skip(position["cursor"])
        self.resume(lambda: cursor.catch_up(position["cursor"], count, fetcher.__next__))
        self._loop._restarting = position["restarting"]
        fetcher.fetched = count if self.session.resized else position["fetched"]
        if self.session.resized:
            current = self._loop.epoch_loop.batch_progress.current
            current.ready = current.started = current.processed = current.completed = count

    def _on_run_end(self, method: Callable[[], None]) -> None:
        self.session.forget(IN_EPOCH)
        self.resume()
        self.session.at_end(
            *self.progress(), self._find_roots, lambda: self.describe_position(None)
        )
        method()
