"""Protects an unedited Hugging Face Trainer. loop.py says what it relies on.

A boundary is where Trainer fetches a step's batches, which is after the last step's logging,
evaluation and save. To go on from one, Trainer begins in that epoch, and is given no batches for
the updates that lie behind it. Everything else is restored when it gets there.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
from typing import TYPE_CHECKING, Any, Callable, Iterator

from rollcall import _patch
from rollcall._adapters.torch import protect as pytorch
from rollcall._adapters.transformers import loop, output_guard
from rollcall._snapshot.cursor import Cursor, length_of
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

# What TrainerState takes from the arguments, which a later launch may have changed, or the rank.
SETTINGS = (
    *("max_steps", "num_train_epochs", "logging_steps", "eval_steps", "save_steps"),
    *("is_local_process_zero", "is_world_process_zero"),
)
# The arguments that tell one run from another, beside those that reach the optimizer or the loader.
ARGUMENTS = {
    **{"gradient_accumulation_steps": Kind.BATCH, "seed": Kind.SEED, "data_seed": Kind.SEED},
    **{"max_grad_norm": Kind.RATE, "label_smoothing_factor": Kind.RATE},
}
# Trainer's attributes that are about this process, or whose parts are roots of their own.
NOT_STATE = ("accelerator", "args", "callback_handler", "control", "_memory_tracker")


def hook(rank: ranks.Rank, module: Any) -> None:
    def train(
        method: Callable[..., Any],
        trainer: Any,
        resume_from_checkpoint: Any = None,
        *args: Any,
        **kw: Any,
    ) -> Any:
        output_guard.put_back()
        session = None
        if ranks.current is rank:
            obstacle = pytorch.find_obstacle() or _find_obstacle(trainer, module.Trainer)
            session = open_session(rank, pytorch.framework_of(rank), "Trainer.train()", obstacle)
        if not session:
            return method(trainer, resume_from_checkpoint, *args, **kw)
        # Afterwards the trainer can be pickled or used again.
        with contextlib.ExitStack() as patches:
            patches.callback(session.close)
            training = Training(session, trainer, patches, module)
            return method(trainer, training.choose_checkpoint(resume_from_checkpoint), *args, **kw)

    _patch.around(module.Trainer, "train", train)


def _find_obstacle(trainer: Any, base: Any) -> str:
    if obstacle := loop.find_obstacle(base, type(trainer)):
        return obstacle
    if trainer.args.auto_find_batch_size:
        return "auto_find_batch_size starts training over. Give Trainer a fixed batch size"
    if trainer.args.device.type not in ("cpu", "cuda"):
        return f"it trains on {trainer.args.device.type}. Only CPUs and CUDA GPUs are protected"
    return ""


class TrainingData:
    """Stands in for the training loader, and follows each epoch's pass over it."""

    def __init__(self, session: Session, loader: Any) -> None:
        self._session = session
        self.loader = loader
        self.cursor: Cursor | None = None
        # Where the program's own checkpoint goes on, and the loader that Trainer has made for that.
        self._skipped, self._source = 0, loader
        # The saved cursor and the number of the batch to go on from, if the pass is being resumed.
        self.resumes: tuple[dict[str, Any], int] | None = None
        self._batches: Iterator[Any] = iter(())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def __len__(self) -> int:
        return len(self._source)

    def __bool__(self) -> bool:
        return True

    def skip(self, method: Callable[..., Any], loader: Any, count: int) -> Any:
        """Goes around Trainer's function that skips to the place of the program's checkpoint."""
        if loader is not self:
            return method(loader, count)
        self._skipped, self._source = count, method(self.loader, count)
        return self

    def __iter__(self) -> Iterator[Any]:
        cursor = self.cursor = Cursor(self._session, [self.loader])
        make = functools.partial(iter, self._source)
        batches = self._batches = (
            cursor.restart(*self.resumes, make)
            if self.resumes
            else cursor.start(make, self._skipped)
        )
        self._skipped, self._source = 0, self.loader
        return iter(lambda: cursor.fetch(batches.__next__), self)

    def catch_up(self) -> None:
        assert self.cursor and self.resumes
        self.cursor.catch_up(*self.resumes, self._batches.__next__)
        self.resumes = None


class Training(TrainerRun):
    """Follows one call of train()."""

    def __init__(
        self, session: Session, trainer: Any, patches: contextlib.ExitStack, module: Any
    ) -> None:
        super().__init__(session, self._find_roots)
        self._trainer, self._patches, self._module = trainer, patches, module
        self._data = TrainingData(session, None)
        self._variables = loop.Variables()
        self._epoch = 0
        # How many times this epoch has asked for an update's batches. None until it has.
        self._updates: int | None = None
        # The epoch's last callbacks have run, and its last logging, evaluation and save follow.
        self._is_epoch_ending = False
        # What is left to do at the start of the first epoch, after a fault.
        self._at_first_epoch = patches.enter_context(contextlib.ExitStack())
        session.catalog.add(type(trainer), InstanceProvider(skipped=NOT_STATE))
        session.catalog.add(type(trainer.state), InstanceProvider(skipped=SETTINGS))
        # Those that report to a service hold connections, and flags that say so.
        session.catalog.add_machinery(
            "transformers.integrations.integration_utils.", "transformers.utils.notebook."
        )
        for name in ("on_train_begin", "on_epoch_begin", "on_epoch_end"):
            self._patch(trainer.callback_handler, name, getattr(self, f"_{name}"))
        self._patch(trainer, "get_batch_samples", self._get_batch_samples)
        self._patch(trainer, "_maybe_log_save_evaluate", self._log_save_evaluate)

    def _patch(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        self._patches.callback(_patch.around(owner, name, wrapper))

    def _find_roots(self) -> list[list[Root]]:
        trainer = self._trainer
        return [
            [Root("model", trainer.model, GIVEN | DECLARED)],
            [Root("optimizer", trainer.optimizer, GIVEN | DECLARED)],
            [
                Root("scheduler", trainer.lr_scheduler, DECLARED),
                Root("scaler", trainer.accelerator.scaler, DECLARED),
            ],
            [
                Root("progress", trainer.state, WHOLE),
                Root("training", self._data.loader, DATA | COVERED),
                Root("variables", self._variables.values, WHOLE),
            ],
            [*roots_of_callbacks(trainer.callback_handler.callbacks, 0), Root("trainer", trainer)],
        ]

    def progress(self) -> tuple[int, int]:
        return self._trainer.state.global_step, self._trainer.state.global_step

    def describe_position(self, cursor: dict[str, Any] | None) -> dict[str, Any]:
        """It also brings the loop's variables up to date, as the capture follows at once."""
        self._variables.load()
        return {
            "step": self.progress()[0],
            "epoch": self._epoch,
            "cursor": cursor,
            "updates": self._updates or 0,
            "stopped": False,
        }

    def settings(self) -> dict[str, Setting]:
        args = self._trainer.args
        found = {
            name: Setting(kind, "", getattr(args, name, None)) for name, kind in ARGUMENTS.items()
        }
        kind = Kind.STEPS if args.max_steps > 0 else Kind.EPOCHS
        return {**found, "the steps": Setting(kind, "", self._trainer.state.max_steps)}

    def choose_checkpoint(self, given: Any) -> Any:
        return (
            given if given and self.prefers_own_checkpoint(lambda: self._step_of(given)) else None
        )

    def _step_of(self, checkpoint: Any) -> int:
        from transformers.trainer_utils import get_last_checkpoint

        try:
            folder = self._trainer.args.output_dir
            path = get_last_checkpoint(folder) if checkpoint is True else checkpoint
            with open(os.path.join(path or "", "trainer_state.json")) as file:
                return int(json.load(file)["global_step"])
        except (OSError, ValueError, KeyError):
            return 0

    def _on_train_begin(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        self.report_first_step()
        control = method(*args, **kwargs)
        self._follow_data()
        self._epoch = loop.read(loop.FIRST_EPOCH)
        self.begin_training()
        if position := self.session.position:
            self._go_to_epoch(position)
            # That evaluation is behind the snapshot.
            self._at_first_epoch.callback(_patch.replace(trainer.args, "eval_on_start", False))
        return control

    def _follow_data(self) -> None:
        trainer, data = self._trainer, TrainingData(self.session, loop.read(loop.LOADER))
        self._data = data
        loop.write(loop.LOADER, data)
        if hasattr(trainer, "get_resumed_dataloader"):
            self._patch(trainer, "get_resumed_dataloader", data.skip)
        else:
            self._patch(self._module, "skip_first_batches", data.skip)
        # Loaders with persistent workers are made at the first evaluation, and then kept.
        if trainer.args.dataloader_persistent_workers and trainer.eval_dataset is not None:
            for name in trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else [None]:
                trainer.get_eval_dataloader(name)

    def _go_to_epoch(self, position: dict[str, Any]) -> None:
        state = self._trainer.state
        has_ended = position["stopped"] or position["step"] >= state.max_steps
        self._epoch = state.num_train_epochs if has_ended else position["epoch"]
        loop.write(loop.FIRST_EPOCH, self._epoch)
        if self._epoch >= state.num_train_epochs:
            self.resume()
            self._variables.store()
            self.session.say_if_it_had_ended(state.global_step)
        elif position["cursor"] is None:
            self.resume()
            self._at_first_epoch.callback(self._variables.store)
        else:
            self._data.resumes = (position["cursor"], self._batches_to_skip(position["cursor"]))

    def _batches_to_skip(self, cursor: dict[str, Any]) -> int:
        self.session.fit_data(cursor, self._data.loader)
        count = self.session.rescale(cursor["count"])
        return count - count % self._batches_per_update if self.session.resized else count

    @property
    def _batches_per_update(self) -> int:
        return int(self._trainer.args.gradient_accumulation_steps)

    def _on_epoch_begin(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._at_first_epoch.close()
        state, length = self._trainer.state, length_of(self._data.loader)
        # A later launch with more steps may go on from the middle of the last epoch.
        is_last = length is None or state.global_step + length >= state.max_steps
        self.before_first_lines(may_skip=not is_last)
        control = method(*args, **kwargs)
        self.after_first_lines()
        self._updates = None
        return control

    def _get_batch_samples(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        session, cursor = self.session, self._data.cursor
        assert cursor
        if self._updates is None:
            self._variables.learn_names()
            self._updates = loop.read(loop.UPDATE_NUMBER)
        if self._data.resumes and self._pass_over_update():
            self._updates += 1
            return [], None
        session.at_boundary(
            *self.progress(), self._find_roots, lambda: self.describe_position(cursor.save())
        )
        self._updates += 1
        batches, items = method(*args, **kwargs)
        if not batches:
            session.withdraw()
            return batches, items
        session.commit()
        if session.bad_steps.batches_to_drop():
            loop.count_batches(len(batches))
            return [], None
        for number in range(cursor.count - len(batches), cursor.count):
            session.bad_steps.note_batch(cursor, number)
        return batches, items

    def _pass_over_update(self) -> bool:
        """Whether this update lies behind the snapshot. The last that does restores the state.

        That cannot be left to the next update, since the epoch may have no more.
        """
        position, resumes, now = self.session.position, self._data.resumes, self._updates or 0
        assert position and resumes
        behind = resumes[1] // self._batches_per_update
        behind = behind if self.session.resized else position.get("updates", behind)
        if now + 1 >= behind:
            self._resume_epoch(resumes[1])
        return bool(now < behind)

    def _resume_epoch(self, count: int) -> None:
        self.resume(self._data.catch_up)
        if self.session.resized or not self._variables.values:
            self._variables.values[loop.BATCH_NUMBER] = count - 1
        self._variables.store()

    def _on_epoch_end(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._data.resumes:
            # In a group of another size the epoch has ended sooner. Trainer takes it for empty.
            self._resume_epoch(self._data.resumes[1])
            self._trainer.control.should_training_stop = False
        self._is_epoch_ending = True
        return method(*args, **kwargs)

    def _log_save_evaluate(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        if self._is_epoch_ending:
            self._is_epoch_ending = False
            self._end_epoch()
        return result

    def _end_epoch(self) -> None:
        state, cursor, length = self._trainer.state, self._data.cursor, length_of(self._data.loader)
        assert cursor
        stops = self._trainer.control.should_training_stop
        cursor.is_open = stops and (length is None or cursor.count < length)
        self._epoch += not cursor.is_open
        if not stops and self._epoch < state.num_train_epochs:
            return self.between_epochs()
        # A later launch with more steps goes on from here, unless a callback stopped this.
        stopped = stops and state.global_step < state.max_steps
        saved = cursor.save() if cursor.is_open and not stopped else None
        if not saved:
            self.session.forget(IN_EPOCH)
        self.session.at_end(
            *self.progress(),
            self._find_roots,
            lambda: {**self.describe_position(saved), "stopped": stopped},
        )
